"""Rows of tokens as lists of segments."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline_server.data.cache.sample_files import RAW_SEGMENT, SEGMENT, take_segments
from feedline_server.util.arrays import bounds_of, ranges

Ints = NDArray[np.int64]
Segments = NDArray[Any]


class Rows(NamedTuple):
    """The segments of some rows end to end, and how many each row has."""

    segments: Segments
    counts: Ints

    @classmethod
    def interleaved(cls, parts: Iterable[tuple["Rows", Ints]]) -> "Rows":
        """Join some rows, each lot given with its places among all."""
        lots, places = zip(*parts, strict=True)
        segments = np.concatenate([lot.segments.view(RAW_SEGMENT) for lot in lots]).view(SEGMENT)
        joined = cls(segments, np.concatenate([lot.counts for lot in lots]))
        order = np.empty(len(joined.counts), np.int64)
        order[np.concatenate(places)] = np.arange(len(order))
        return joined.take(order)

    @property
    def bounds(self) -> Ints:
        """Where each row starts among the segments, and where the last ends."""
        return bounds_of(self.counts)

    def take(self, rows: Ints) -> "Rows":
        """Return these rows in this order."""
        counts = self.counts[rows]
        return Rows(take_segments(self.segments, ranges(self.bounds[rows], counts)), counts)

    def totals(self, field: str) -> Ints:
        """Return each row's sum of `length` or `labelled`."""
        return np.diff(bounds_of(self.segments[field])[self.bounds])


class Binning(Protocol):
    """Which segments share each sample."""

    def rows(self, samples: Ints) -> Rows:
        """Return the segments of these samples."""

    def samples_of(self, records: Ints) -> tuple[Ints, Ints]:
        """Return the record and the sample of each segment that these records have."""
