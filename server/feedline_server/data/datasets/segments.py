"""Rows of tokens as lists of segments."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline_server.data.cache.sample_files import SEGMENT
from feedline_server.util.arrays import bounds_of, ranges

Ints = NDArray[np.int64]
Segments = NDArray[Any]
_OPAQUE = np.dtype((np.void, SEGMENT.itemsize))
"""A segment as plain bytes, which NumPy moves whole and not field by field."""


def take_segments(segments: Segments, places: Ints) -> Segments:
    """Return `segments[places]`, several times as fast."""
    return segments.view(_OPAQUE).take(places).view(SEGMENT)


class Rows(NamedTuple):
    """The segments of some rows end to end, and how many each row has."""

    segments: Segments
    counts: Ints

    @classmethod
    def interleaved(cls, parts: Iterable[tuple["Rows", Ints]]) -> "Rows":
        """Join some rows, each lot given with its places among all."""
        lots, places = zip(*parts, strict=True)
        segments = np.concatenate([lot.segments.view(_OPAQUE) for lot in lots]).view(SEGMENT)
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
