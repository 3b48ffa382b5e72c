"""Runs of integers, for arrays that hold many short lists end to end."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

SIDES: tuple[Literal["left"], Literal["right"]] = "left", "right"
"""Both sides of `searchsorted`, between which lie the items equal to a value."""


def ranges(firsts: NDArray[Any], counts: NDArray[Any]) -> NDArray[np.int64]:
    """Return `range(first, first + count)` of each pair, end to end."""
    bounds = bounds_of(counts)
    numbers: NDArray[np.int64] = np.repeat(firsts - bounds[:-1], counts)
    numbers += np.arange(len(numbers))
    return numbers


def bounds_of(counts: NDArray[Any]) -> NDArray[np.int64]:
    """Return where each of some lists starts, and where the last ends."""
    bounds = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=bounds[1:])
    return bounds


def find_runs(
    ordered: NDArray[Any], values: NDArray[Any]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return where each value first is among some rising integers, and how often.

    They often simply count up. So one page of a large map is tried before a search touches many.
    """
    firsts, counts = values - ordered[0], np.ones(len(values), np.int64)
    around = [ordered[np.clip(firsts + step, 0, len(ordered) - 1)] for step in (-1, 0, 1)]
    others = (around[0] == values) | (around[1] != values) | (around[2] == values)
    firsts[others], stops = (np.searchsorted(ordered, values[others], side) for side in SIDES)
    counts[others] = stops - firsts[others]
    return firsts, counts
