"""Reading version 1 of a layout, which holds its own copy of the tokens in sample order."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.data.cache.sample_files import (
    INDEX,
    MASKS,
    SAMPLE,
    SEGMENT,
    SEGMENT_LENGTHS,
    SEGMENT_RECORDS,
    TOKENS,
)
from feedline_server.data.cache.token_files import count_labelled
from feedline_server.data.datasets.segments import Ints, Rows
from feedline_server.data.datasets.tokens import TokenDataset
from feedline_server.util.arrays import bounds_of, ranges

_SCANNED_AT_ONCE = 1 << 22


class CopiedDataset(TokenDataset):
    """It has one token file, in which a sample's segments are neighbours."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.has_mask, self.id_bytes = MASKS in self._files, np.dtype(self._meta["dtype"]).itemsize
        for file in self._files.values():
            file.read(len)

    def _array(self, name: str, dtype: Any) -> NDArray[Any]:
        """Once built again, the layout is of a later version, and has none of these files."""
        return self._guarded(super()._array, name, dtype)

    def rows(self, samples: Ints) -> Rows:
        index = self._array(INDEX, SAMPLE).take(samples)
        counts = index["pieces"].astype(np.int64)
        numbers, firsts = ranges(index["first_piece"], counts), bounds_of(counts)[:-1]
        segments = np.zeros(len(numbers), SEGMENT)
        segments["record"] = self._array(SEGMENT_RECORDS, "<i8")[numbers]
        segments["length"] = lengths = self._array(SEGMENT_LENGTHS, "<i4")[numbers]
        before = bounds_of(lengths)[:-1]
        segments["start"] = before + np.repeat(index["start"] - before[firsts], counts)
        if self._batch_schema.mode.shares_rows:  # Only the sum of each row is stored.
            segments["labelled"] = count_labelled(
                segments, self.mask_view if self.has_mask else None
            )
        else:
            segments["labelled"] = index["labelled"]
        return Rows(segments, counts)

    def samples_of(self, records: Ints) -> tuple[Ints, Ints]:
        stored = self._array(SEGMENT_RECORDS, "<i8")
        found = np.concatenate(
            [
                first + np.flatnonzero(np.isin(stored[first : first + _SCANNED_AT_ONCE], records))
                for first in range(0, len(stored), _SCANNED_AT_ONCE)
            ]
        )
        firsts = self._array(INDEX, SAMPLE)["first_piece"]
        return stored[found], np.searchsorted(firsts, found, side="right") - 1

    def token_view(self, file: int) -> memoryview:
        return self._array(TOKENS, self._meta["dtype"]).data

    def mask_view(self, file: int) -> memoryview | None:
        return self._array(MASKS, "u1").data if self.has_mask else None
