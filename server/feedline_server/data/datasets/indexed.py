"""Reading version 2 of a layout: an index of segments into the token files of its shards."""

from functools import cached_property
from typing import Any

import numpy as np

from feedline_server.data.cache.sample_files import (
    BOUNDS,
    BY_LENGTH,
    BY_RECORD,
    LENGTH_BOUNDS,
    LENGTH_PLACES,
    SEGMENT,
    SEGMENTS,
    joined_name,
    take_segments,
)
from feedline_server.data.cache.token_files import TokenFiles, shards_version
from feedline_server.data.datasets.rebinning import LengthOrder, rebin
from feedline_server.data.datasets.segments import Binning, Ints, Rows, Segments
from feedline_server.data.datasets.tokens import TokenDataset
from feedline_server.util.arrays import SIDES, bounds_of, find_runs, ranges

_FEW_SEGMENTS = 8
"""Up to so many in a stretch, it is quicker to read it for each row than to sort the rows."""


class IndexedDataset(TokenDataset):
    """Its token files are those of its shards, or the user's own.

    The index lists the segments of each stretch, which is one sample in every mode but `pack`.
    There it is as many as hold about two documents, and is cut into rows when they are asked for.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.has_mask, self.id_bytes = self._meta["masked"], self._meta["id_bytes"]
        self._stretch: int = self._meta["stretch"]
        self._width = self._batch_schema.shaping.width
        self._joined = {int(file): dtype for file, dtype in self._meta["joined"].items()}
        self._files[SEGMENTS].read(len)

    @property
    def segments(self) -> Segments:
        return self._array(SEGMENTS, SEGMENT)

    def rows(self, samples: Ints) -> Rows:
        if self._stretch > 1:
            return self._cut_from_stretches(samples)
        numbers, counts = self.segments_in(samples)
        return Rows(take_segments(self.segments, numbers), counts)

    def segments_in(self, stretches: Ints) -> tuple[Ints, Ints]:
        """Return the numbers of the segments of some stretches, and how many each has."""
        if BOUNDS not in self._files:
            return stretches, np.ones(len(stretches), np.int64)
        firsts, counts = self._runs(stretches)
        return ranges(firsts, counts), counts

    def _runs(self, stretches: Ints) -> tuple[Ints, Ints]:
        bounds = self._array(BOUNDS, "<i8")
        firsts = bounds.take(stretches)
        return firsts, bounds.take(stretches + 1) - firsts

    def _cut_from_stretches(self, samples: Ints) -> Rows:
        stretches, owners = samples // self._stretch, np.arange(len(samples))
        if self._runs(stretches)[1].sum() > _FEW_SEGMENTS * len(samples):
            stretches, owners = np.unique(stretches, return_inverse=True)
        whole, edges, limits = self._end_to_end(stretches)
        starts = limits[owners] + samples % self._stretch * self._width
        stops = np.minimum(starts + self._width, limits[owners + 1])
        firsts = np.searchsorted(edges, starts, side="right") - 1
        counts = np.searchsorted(edges, stops) - firsts
        numbers = ranges(firsts, counts)
        segments, begins = take_segments(whole, numbers), edges[numbers]
        starts = np.maximum(begins, np.repeat(starts, counts))
        segments["start"] += starts - begins
        segments["length"] = np.minimum(edges[numbers + 1], np.repeat(stops, counts)) - starts
        segments["labelled"] = segments["length"] - 1
        return Rows(segments, counts)

    def _end_to_end(self, stretches: Ints) -> tuple[Segments, Ints, Ints]:
        """Join some stretches. Return their segments, and the tokens before each of either."""
        numbers, counts = self.segments_in(stretches)
        segments = take_segments(self.segments, numbers)
        edges = bounds_of(segments["length"])
        return segments, edges, edges[bounds_of(counts)]

    def samples_of(self, records: Ints) -> tuple[Ints, Ints]:
        records, numbers = self.segments_of(records)
        stretches = self.stretches_of(numbers)
        if self._stretch == 1:
            return records, stretches
        distinct, owners = np.unique(stretches, return_inverse=True)
        _, edges, limits = self._end_to_end(distinct)
        places = np.searchsorted(self.segments_in(distinct)[0], numbers)
        firsts = (edges[places] - limits[owners]) // self._width
        counts = (edges[places + 1] - 1 - limits[owners]) // self._width + 1 - firsts
        return np.repeat(records, counts), ranges(stretches * self._stretch + firsts, counts)

    def segments_of(self, records: Ints) -> tuple[Ints, Ints]:
        """Return the record and the number of each segment that these records have."""
        records, stored = np.sort(np.asarray(records, np.int64)), self.segments["record"]
        if BY_RECORD not in self._files:
            firsts, counts = find_runs(stored, records)
            return np.repeat(records, counts), ranges(firsts, counts)
        order = self._array(BY_RECORD, "<i8")
        firsts, stops = (np.searchsorted(stored, records, side, order) for side in SIDES)
        return np.repeat(records, stops - firsts), order[ranges(firsts, stops - firsts)]

    def span_of(self, record: int) -> range:
        segments = take_segments(self.segments, self.segments_of(np.array([record]))[1])
        return range(segments["start"].min(), (segments["start"] + segments["length"]).max())

    def stretches_of(self, numbers: Ints) -> Ints:
        """Return the stretch that has each of these segments."""
        if BOUNDS not in self._files:
            return numbers
        return np.searchsorted(self._array(BOUNDS, "<i8"), numbers, side="right") - 1

    @property
    def length_order(self) -> LengthOrder:
        names = BY_LENGTH, LENGTH_PLACES, LENGTH_BOUNDS
        return LengthOrder(*(self._array(name, "<i8") for name in names))

    def rebinned(self, key: int, excluded: Ints) -> Binning:
        return rebin(self, self.manifest.samples, self._width, key, excluded)

    def token_view(self, file: int) -> memoryview:
        if file in self._joined:
            return self._guarded(self._array, joined_name(file), self._joined[file]).data
        return self._guarded(lambda: self._token_files.ids(file))

    def mask_view(self, file: int) -> memoryview | None:
        return self._guarded(lambda: self._token_files.mask(file)) if self.has_mask else None

    @cached_property
    def _token_files(self) -> TokenFiles:
        parts = self._records.shards
        if self._meta["shards"] != shards_version(parts.contents):
            raise self._cache.condemn("layouts", self._key, "its shards have been built again")
        return TokenFiles(self._cache, parts, self.manifest.files)
