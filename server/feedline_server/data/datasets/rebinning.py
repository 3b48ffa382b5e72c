"""`binpack` with `repack`: new neighbours for each epoch, in as many samples as the stored binning.

Segments of equal length trade places, which needs no pass over the source. A small source has few
equal lengths, so its samples also exchange sets of segments whose lengths add up alike.

The result is part of the order of batches: a change to it would change those of existing jobs.
"""

from typing import NamedTuple, Protocol

import numpy as np

from feedline_server.data.cache.sample_files import take_segments
from feedline_server.data.datasets.segments import Binning, Ints, Rows, Segments
from feedline_server.order.shuffle import derive_key, permute, scramble, unpermute
from feedline_server.util.arrays import SIDES, ranges

_SMALL = 1 << 16
"""The most segments of a source whose samples exchange."""
_WORK, _WORK_PER_ROUND = 1 << 20, 4096
"""The segments that all rounds of exchanges may visit, and what a round costs besides."""


class LengthOrder(NamedTuple):
    """The segments' numbers by length, each one's place in that, and where each length starts."""

    numbers: Ints
    places: Ints
    bounds: Ints


class Index(Protocol):
    """The stored binning. See `IndexedDataset`."""

    @property
    def segments(self) -> Segments: ...

    @property
    def length_order(self) -> LengthOrder: ...

    def segments_in(self, stretches: Ints) -> tuple[Ints, Ints]: ...

    def segments_of(self, records: Ints) -> tuple[Ints, Ints]: ...

    def stretches_of(self, numbers: Ints) -> Ints: ...


def rebin(index: Index, samples: int, width: int, key: int, excluded: Ints) -> Binning:
    """Return the binning of one key. Excluded records stay where they are stored."""
    traded = _EqualLengths(index, key, excluded)
    if len(index.segments) > _SMALL:
        return traded
    rows = traded.rows(np.arange(samples))
    noise_key = derive_key("exchange", key)
    homes = _exchange(rows, ~np.isin(rows.segments["record"], excluded), width, noise_key)
    order = np.lexsort([_noise(noise_key, -1, len(homes)), homes])
    return _Listed(Rows(take_segments(rows.segments, order), np.bincount(homes)))


class _EqualLengths:
    """Each slot of the stored binning holds a segment of the same length as its own."""

    def __init__(self, index: Index, key: int, excluded: Ints) -> None:
        self._index, self._key = index, key
        self._fixed = np.unique(index.length_order.places[index.segments_of(excluded)[1]])
        self._free_below = self._fixed - np.arange(len(self._fixed))

    def rows(self, samples: Ints) -> Rows:
        slots, counts = self._index.segments_in(samples)
        return Rows(take_segments(self._index.segments, self._trade(slots, back=False)), counts)

    def samples_of(self, records: Ints) -> tuple[Ints, Ints]:
        records, numbers = self._index.segments_of(records)
        return records, self._index.stretches_of(self._trade(numbers, back=True))

    def _trade(self, numbers: Ints, *, back: bool) -> Ints:
        """Permute within each length, counting only the places that are not fixed."""
        order = self._index.length_order
        places = order.places.take(numbers)
        moves = self._rank(places + 1) > self._rank(places)
        lengths = np.searchsorted(order.bounds, places[moves], side="right") - 1
        firsts, stops = self._rank(order.bounds[lengths]), self._rank(order.bounds[lengths + 1])
        keys = scramble(np.full(len(lengths), self._key, np.uint64), lengths)
        shuffle = unpermute if back else permute
        ranks = firsts + shuffle(self._rank(places[moves]) - firsts, stops - firsts, keys)
        places[moves] = ranks + np.searchsorted(self._free_below, ranks, side="right")
        return order.numbers.take(places)

    def _rank(self, places: Ints) -> Ints:
        """Count the places below these that are not fixed."""
        return places - np.searchsorted(self._fixed, places)


def _noise(key: int, turn: int, size: int) -> Ints:
    keys = np.full(size, derive_key(key, turn), np.uint64)
    return scramble(keys, np.arange(size)).view(np.int64)


def _exchange(rows: Rows, is_free: np.ndarray, width: int, key: int) -> Ints:
    """Return each segment's new sample.

    In a round, each sample offers a random half of its segments. The offers are sorted by their
    tokens, and neighbours in that order swap if the larger offer fits.
    """
    count, lengths = len(rows.counts), rows.segments["length"] * is_free.astype(np.int64)
    homes, room = np.repeat(np.arange(count), rows.counts), width - rows.totals("length")
    # A tiny source has many epochs, so its rounds must cost no more than its rows.
    for turn in range(min(_WORK // (len(homes) + _WORK_PER_ROUND), 4 + len(homes) // 2)):
        if turn % 64 == 0:
            noise = _noise(key, turn, len(homes))
        offered = np.flatnonzero((noise >> turn % 64) & is_free)
        givers, offers = homes[offered], np.zeros(count, np.int64)
        np.add.at(offers, givers, lengths[offered])
        order = np.argsort(offers, kind="stable")[turn % 2 :]
        lesser, greater = order[: len(order) - 1 : 2], order[1::2]
        gains = offers[greater] - offers[lesser]
        fits = (offers[lesser] > 0) & (gains <= room[lesser])
        lesser, greater, gains = lesser[fits], greater[fits], gains[fits]
        room[lesser] -= gains
        room[greater] += gains
        partners = np.arange(count)
        partners[lesser], partners[greater] = greater, lesser
        homes[offered] = partners[givers]
    return homes


class _Listed:
    """A binning that is held in memory."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._bounds = rows, rows.bounds
        order = np.argsort(rows.segments["record"], kind="stable")
        self._records = rows.segments["record"][order]
        self._samples = np.repeat(np.arange(len(rows.counts)), rows.counts)[order]

    def rows(self, samples: Ints) -> Rows:
        counts = self._rows.counts[samples]
        numbers = ranges(self._bounds[samples], counts)
        return Rows(take_segments(self._rows.segments, numbers), counts)

    def samples_of(self, records: Ints) -> tuple[Ints, Ints]:
        firsts, stops = (np.searchsorted(self._records, np.sort(records), side) for side in SIDES)
        found = ranges(firsts, stops - firsts)
        return self._records[found], self._samples[found]
