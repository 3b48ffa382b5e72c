"""Ordering a step's rows so that every rank's slice of them costs about the same."""

import numpy as np
from numpy.typing import NDArray

from feedline_server.order.arrays import groups
from feedline_server.order.shuffle import Ints

_MOST_GREEDY = 64
"""Greedy halving calls into NumPy for each row of a part, so larger ones go by turns."""


def balanced_order(costs: Ints, rows: Ints) -> Ints:
    """Return, for each place in some steps, the row of its step that goes there.

    `costs` has the steps end to end, and `rows` says how long each is. A step is split into two
    halves of like cost, then each half again, for as long as they have an even number of rows.
    That balances equal slices at every world size that is a power of two, without knowing it.
    """
    order = np.empty_like(costs)
    for size, steps in groups(rows):
        own = slice(None) if len(steps) == len(rows) else np.repeat(rows == size, rows)
        order[own] = _halved(costs[own].reshape(-1, size)).ravel()
    return order


def _halved(costs: Ints) -> Ints:
    """Order steps of one size, all at once: each line of `parts` is a part of one of them."""
    size = costs.shape[1]
    # A cost carries its row's number, so no two are equal and any sort gives the same. A step has
    # under 2**31 tokens, which keeps its sum of these under 2**63.
    parts = np.sort(costs * size + np.arange(size)[::-1])[:, ::-1]
    while (count := parts.shape[1]) > 2 and count % 2 == 0:
        is_second = (_greedily if count <= _MOST_GREEDY else _by_turns)(parts).ravel()
        halves = [parts.compress(side).reshape(len(parts), -1) for side in (~is_second, is_second)]
        parts = np.hstack(halves).reshape(-1, count // 2)
    return np.asarray(size - 1 - parts % size)


def _greedily(parts: Ints) -> NDArray[np.bool_]:
    """From the dearest on, give each row to the cheaper half, until one of them is full."""
    half, is_second = parts.shape[1] // 2, np.empty(parts.shape[::-1], np.bool_)
    lead, seconds = np.zeros((2, len(parts)), np.int64)
    for done, costs in enumerate(parts.T.copy()):
        side = lead > 0
        if done >= half:
            side = (side & (seconds < half)) | (seconds == done - half)
        is_second[done] = side
        seconds += side
        lead += np.where(side, -costs, costs)
    return is_second.T


def _by_turns(parts: Ints) -> NDArray[np.bool_]:
    """From the dearest on, give the rows to the halves as A, B, B, A."""
    return np.broadcast_to((np.arange(parts.shape[1]) + 1) % 4 >= 2, parts.shape)
