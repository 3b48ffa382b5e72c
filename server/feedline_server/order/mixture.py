"""Exact mixing, with random access.

Drawing members by chance drifts from their shares, and serving whoever is owed most has to be
replayed from the start. Here the members are the leaves of a Huffman tree. A node that has been
asked for n draws has sent `clamp((n * left weight + phase) // weight, 0, n)` of them left, so any
position is a matter of arithmetic. Each node errs by half a draw at most, and a Huffman tree keeps
the sum over a path below two.
"""

import heapq
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from feedline_server.order.shuffle import Ints

UNIT = 1 << 48
"""Shares and debts are whole multiples of 1 / UNIT of a draw."""


def apportion(weights: Sequence[float]) -> list[int]:
    """Turn weights into integer shares that add up to UNIT, with no rounding of floats."""
    ratios = [weight.as_integer_ratio() for weight in weights]
    scale = max(denominator for _, denominator in ratios)  # All are powers of two.
    exact = [numerator * (scale // denominator) for numerator, denominator in ratios]
    total = sum(exact)
    if not total:
        return exact
    shares = [(part * UNIT // total or 1) if part else 0 for part in exact]
    shares[shares.index(max(shares))] += UNIT - sum(shares)
    return shares


class _Node(NamedTuple):
    left: int
    right: int
    left_weight: int
    weight: int
    phase: int


class Mixture:
    """An endless sequence of members. Those with a debt, being owed draws, catch up first."""

    def __init__(self, shares: Sequence[int], debts: Sequence[int]) -> None:
        """Build the tree. Members are numbered from 0, and the nodes after them."""
        self._members = len(shares)
        self._nodes: list[_Node] = []
        heap = [(share, member, debts[member]) for member, share in enumerate(shares) if share]
        heapq.heapify(heap)
        while len(heap) > 1:
            left_weight, left, left_debt = heapq.heappop(heap)
            right_weight, right, right_debt = heap[0]
            weight, debt = left_weight + right_weight, left_debt + right_debt
            phase = weight // 2 + (weight * left_debt - left_weight * debt) // UNIT
            heapq.heapreplace(heap, (weight, self._members + len(self._nodes), debt))
            self._nodes.append(_Node(left, right, left_weight, weight, phase))
        self._root = heap[0][1]

    def counts(self, draws: int) -> list[int]:
        """Count each member's part of the first `draws` draws."""
        asked = [0] * (self._members + len(self._nodes))
        asked[self._root] = draws
        for left, right, left_weight, weight, phase in reversed(self._nodes):
            total = asked.pop()
            asked[left] = sent = min(max((total * left_weight + phase) // weight, 0), total)
            asked[right] = total - sent
        return asked

    def draws_until(self, quotas: Sequence[int | None]) -> int | None:
        """Count the draws after which some member has first met its quota, if one has any."""
        needed = list(quotas)
        for left, right, left_weight, weight, phase in self._nodes:
            totals = []
            if quota := needed[left]:
                totals.append(max(quota, -((phase - quota * weight) // left_weight)))
            if quota := needed[right]:
                right_weight = weight - left_weight
                totals.append(max(quota, (phase + (quota - 1) * weight) // right_weight + 1))
            needed.append(min(totals, default=None))
        return needed[self._root]

    def position_of(self, member: int, turn: int) -> int:
        """Return the position at which a member with a share is drawn after so many times."""
        draws = self.draws_until([turn + 1 if n == member else None for n in range(self._members)])
        assert draws is not None
        return draws - 1

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Return the member drawn at each position, and how often it was drawn before."""
        members = np.full(len(positions), self._root)
        turns = positions.copy()
        pending = np.flatnonzero(members >= self._members)
        while pending.size:
            nodes = self._table.take(members[pending] - self._members, axis=1)
            left, right, left_weight, weight, phase = nodes
            asked = turns[pending]
            quotient, remainder = _divide(asked, left_weight, phase, weight)
            sent = np.clip(quotient, 0, asked)
            goes_left = np.minimum(quotient + (remainder + left_weight >= weight), asked + 1) > sent
            members[pending] = below = np.where(goes_left, left, right)
            turns[pending] = np.where(goes_left, sent, asked - sent)
            pending = pending[below >= self._members]
        return members, turns

    @cached_property
    def _table(self) -> Ints:
        return np.array(self._nodes, np.int64).T.copy()


class Concatenation:
    """In place of a `Mixture`, for members that are read one after another, each to its size."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = np.array(sizes, np.int64)
        self._starts = np.cumsum(self._sizes) - self._sizes

    def counts(self, draws: int) -> list[int]:
        return list((draws - self._starts).clip(0, self._sizes).tolist())

    def position_of(self, member: int, turn: int) -> int:
        return int(self._starts[member]) + turn

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        members = np.searchsorted(self._starts, positions, "right") - 1
        return members, positions - self._starts[members]


def _divide(a: Ints, b: Ints, c: Ints, divisor: Ints) -> tuple[Ints, Ints]:
    """Return `divmod(a * b + c, divisor)` exactly, though the product overflows 64 bits.

    Floats guess the quotient. What the guess leaves over is small, so it is right even where its
    terms wrap around, and it corrects the guess.
    """
    guess = (a * (b / divisor)).astype(np.int64)
    correction, remainder = np.divmod(a * b + c - guess * divisor, divisor)
    return guess + correction, remainder
