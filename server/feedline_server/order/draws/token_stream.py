"""An epoch of `pack` under `repack`: the documents in a seeded order, end to end.

A row is any range of that stream, so finding one takes running totals of the shuffled lengths,
which must not cost a pass over 10⁹ documents. So blocks of pieces are permuted, and pieces are
shuffled fully only within a window of blocks. An epoch then needs one total for each window, and a
table for the window that is being read. An excluded piece has the length 0.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from feedline_server.order.arrays import Recent, is_among, runs
from feedline_server.order.catalog import PieceTable
from feedline_server.order.shuffle import Ints, derive_key, permute, unpermute
from feedline_server.util.arrays import bounds_of, ranges

BLOCK = 256
"""Pieces that stay in one window. Like the next, it is part of the order."""
_WINDOW_BLOCKS = 256
_WINDOWS_AT_ONCE = 64


class Cuts(NamedTuple):
    """Ranges of a stream as parts of pieces, end to end."""

    counts: Ints
    """For each range, how many parts it has."""
    partition: Ints
    piece: Ints
    offset: Ints
    length: Ints


class _Window(NamedTuple):
    """Its pieces in order, without the empty ones, and the stream's offset at each one's edges."""

    slots: Ints
    edges: Ints


class TokenStream:
    """The tokens of some partitions in one epoch. Threads may share it.

    Each partition is filled up to whole blocks, and a slot is a piece's number in all those.
    Without a key, the pieces keep their order.
    """

    def __init__(
        self, tables: Sequence[PieceTable], excluded: Sequence[Ints], key: int | None
    ) -> None:
        self._tables, self._key = tables, key
        self._sizes = np.array([len(table.pieces) for table in tables])
        self._first_blocks = bounds_of(-(-self._sizes // BLOCK))
        self._excluded = self._slots(excluded)
        blocks = int(self._first_blocks[-1])
        windows = -(-blocks // _WINDOW_BLOCKS)
        self._bounds = np.arange(windows + 1) * blocks // windows
        """Where each window begins among the permuted blocks. All are alike in size."""
        self._windows = Recent[_Window]()

    def cut(self, starts: Ints, width: int) -> Cuts:
        """Return the ranges of this width that begin at some rising offsets."""
        stops = np.minimum(starts + width, self._edges[-1])
        first, last = (np.searchsorted(self._edges, at, "right") - 1 for at in (starts, stops - 1))
        numbers = ranges(first, last - first + 1)
        owners = np.repeat(np.arange(len(starts)), last - first + 1)
        needed = dict(runs(numbers))
        windows = self._windows.each(needed, self._window)
        found = [
            _cut(window, owners[places], starts, stops)
            for window, places in zip(windows, needed.values(), strict=True)
        ]
        owners, slots, offsets, lengths = map(np.concatenate, zip(*found, strict=True))
        counts = np.bincount(owners, minlength=len(starts))
        return Cuts(counts, *self._pieces(slots), offsets, lengths)

    def spans(self, pieces: Sequence[Ints]) -> tuple[Ints, Ints]:
        """Return where some pieces of each partition start and stop, unless they are excluded."""
        slots = self._slots(pieces)
        found = [self._spans_in(n, slots) for n in np.unique(self._windows_of(slots)).tolist()]
        starts, stops = np.concatenate([np.empty((2, 0), np.int64), *found], axis=1)
        return starts, stops

    def tokens_before(self, offset: int, pieces: Sequence[Ints]) -> int:
        """Count the tokens of these pieces that lie before an offset, with one window's table."""
        slots = np.setdiff1d(self._slots(pieces), self._excluded, assume_unique=True)
        if not (offset and len(slots)):
            return 0
        current = int(np.searchsorted(self._edges, offset - 1, "right")) - 1
        starts, stops = self._spans_in(current, slots)
        earlier = self._lengths(slots[self._windows_of(slots) < current])
        return int(earlier.sum() + (np.minimum(stops, offset) - starts).clip(0).sum())

    @cached_property
    def _edges(self) -> Ints:
        """The offset at which each window begins, and the stream's length."""
        each, totals = [table.block_tokens for table in self._tables], []
        tokens = np.concatenate(each) if each[1:] else each[0]
        for first in range(0, len(self._bounds) - 1, _WINDOWS_AT_ONCE):
            bounds = self._bounds[first : first + _WINDOWS_AT_ONCE + 1]
            blocks = self._blocks(bounds[0], bounds[-1])
            totals.append(np.add.reduceat(tokens[blocks], bounds[:-1] - bounds[0]))
        sizes = np.concatenate(totals)
        if len(self._excluded):
            np.subtract.at(sizes, self._windows_of(self._excluded), self._lengths(self._excluded))
        return bounds_of(sizes)

    def _window(self, number: int) -> _Window:
        blocks = self._blocks(self._bounds[number], self._bounds[number + 1])
        partition, firsts = self._pieces(blocks * BLOCK)
        slots = ranges(blocks * BLOCK, np.minimum(self._sizes[partition] - firsts, BLOCK))
        lengths = self._lengths(slots)
        lengths[is_among(slots, self._excluded)] = 0
        order = self._shuffled(np.arange(len(slots)), len(slots), number)
        order = order[lengths[order] > 0]
        return _Window(slots[order], np.cumsum(np.append(self._edges[number], lengths[order])))

    def _spans_in(self, number: int, slots: Ints) -> Ints:
        (window,) = self._windows.each([number], self._window)
        places = np.flatnonzero(np.isin(window.slots, slots))
        return np.stack([window.edges[places], window.edges[places + 1]])

    def _blocks(self, start: int, stop: int) -> Ints:
        return self._shuffled(np.arange(start, stop), self._bounds[-1], "blocks")

    def _windows_of(self, slots: Ints) -> Ints:
        places = slots // BLOCK
        if self._key is not None:
            key = np.array([derive_key(self._key, "blocks")], np.uint64)
            places = unpermute(places, self._bounds[-1:], key)
        return np.searchsorted(self._bounds, places, "right") - 1

    def _shuffled(self, places: Ints, size: int, use: int | str) -> Ints:
        if self._key is None:
            return places
        return permute(places, np.array([size]), np.array([derive_key(self._key, use)], np.uint64))

    def _slots(self, pieces: Sequence[Ints]) -> Ints:
        firsts = self._first_blocks[:-1] * BLOCK
        slots: Ints = np.concatenate(pieces) + np.repeat(firsts, [len(each) for each in pieces])
        return slots

    def _pieces(self, slots: Ints) -> tuple[Ints, Ints]:
        partition = np.searchsorted(self._first_blocks[1:] * BLOCK, slots, "right")
        return partition, slots - self._first_blocks[partition] * BLOCK

    def _lengths(self, slots: Ints) -> Ints:
        partition, pieces = self._pieces(slots)
        lengths = np.empty(len(slots), np.int64)
        for number, places in runs(partition):
            lengths[places] = self._tables[number].pieces.take(pieces[places])["length"]
        return lengths


def _cut(window: _Window, owners: Ints, starts: Ints, stops: Ints) -> tuple[Ints, ...]:
    """Return the parts that some ranges have in one window: owner, slot, offset and length."""
    slots, edges = window
    first = (np.searchsorted(edges, starts[owners], "right") - 1).clip(0)
    counts = np.minimum(np.searchsorted(edges, stops[owners]), len(slots)) - first
    places, owners = ranges(first, counts), np.repeat(owners, counts)
    begins = np.maximum(edges[places], starts[owners])
    lengths = np.minimum(edges[places + 1], stops[owners]) - begins
    return owners, slots[places], begins - edges[places], lengths
