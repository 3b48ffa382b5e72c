"""Small tools for arrays of positions, and for the tables that are made for them."""

from collections.abc import Callable, Collection, Iterator
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline_server.order.shuffle import Ints

NONE: Ints = np.empty(0, np.int64)
_T = TypeVar("_T")


def distinct(numbers: Ints) -> Ints:
    """Return each number once, in order."""
    # Without counts, NumPy hashes instead of sorting, which is many times slower for integers.
    return np.unique(numbers, return_counts=True)[0]


def runs(numbers: Ints) -> Iterator[tuple[int, slice]]:
    """Yield each run of equal numbers."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    for start, stop in zip(starts, [*starts[1:], len(numbers)], strict=False):
        yield int(numbers[start]), slice(start, stop)


def groups(numbers: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each of some numbers that lie close together, with the places where it occurs."""
    least = int(numbers.min()) if len(numbers) else 0
    counts = np.bincount(numbers := numbers - least)
    # NumPy sorts narrow integers by radix, ten times as fast.
    order = np.argsort(numbers.astype(np.min_scalar_type(len(counts))), kind="stable")
    present = np.flatnonzero(counts)
    stops = np.cumsum(counts[present]).tolist()
    for number, start, stop in zip(present.tolist(), [0, *stops], stops, strict=False):
        yield least + number, order[start:stop]


def is_among(numbers: Ints, ordered: Ints) -> NDArray[np.bool_]:
    """Tell for each number whether a sorted array has it, without a pass over that."""
    if not len(ordered):
        return np.zeros(len(numbers), np.bool_)
    return np.asarray(ordered.take(np.searchsorted(ordered, numbers), mode="clip") == numbers)


class Recent(Generic[_T]):
    """Keeps what was made lately: twice as much as has been asked for at once.

    The ranks of a run ask for much the same at about one time. Threads may share it.
    """

    def __init__(self) -> None:
        self._kept: dict[int, _T] = {}
        self._room = 0

    def each(self, numbers: Collection[int], make: Callable[[int], _T]) -> list[_T]:
        """Return `make(number)` for each number."""
        kept = self._kept
        found = {number: kept[number] if number in kept else make(number) for number in numbers}
        self._room = max(self._room, 2 * len(found))
        older = [item for item in self._kept.items() if item[0] not in found]
        self._kept = dict([*older, *found.items()][-self._room :])
        return list(found.values())
