"""Reading version 1 of a layout, which holds its own copy of the tokens in sample order."""

from typing import Any

import numpy as np
import pyarrow as pa

from feedline_server.data.cache.sample_files import (
    INDEX,
    MASKS,
    SAMPLE,
    SEGMENT,
    SEGMENT_LENGTHS,
    SEGMENT_RECORDS,
    TOKENS,
)
from feedline_server.data.datasets.segments import Ints, Rows
from feedline_server.data.datasets.tokens import TokenDataset
from feedline_server.util.arrays import bounds_of, ranges

_SCANNED_AT_ONCE = 1 << 22


def _view(buffer: pa.Buffer, dtype: str) -> memoryview:
    return np.frombuffer(buffer, dtype).data


class CopiedDataset(TokenDataset):
    """It has one token file, in which a sample's segments are neighbours."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.has_mask, self.id_bytes = MASKS in self._files, np.dtype(self._meta["dtype"]).itemsize
        for file in self._files.values():
            file.read(len)

    def rows(self, samples: Ints) -> Rows:
        index = self._array(INDEX, SAMPLE).take(samples)
        counts = index["pieces"].astype(np.int64)
        numbers, firsts = ranges(index["first_piece"], counts), bounds_of(counts)[:-1]
        segments = np.zeros(len(numbers), SEGMENT)
        segments["record"] = self._array(SEGMENT_RECORDS, "<i8")[numbers]
        segments["length"] = lengths = self._array(SEGMENT_LENGTHS, "<i4")[numbers]
        before = bounds_of(lengths)[:-1]
        segments["start"] = before + np.repeat(index["start"] - before[firsts], counts)
        if not self._batch_schema.mode.shares_rows:
            segments["labelled"] = index["labelled"]
        elif (mask := self.mask_view(0)) is None:
            segments["labelled"] = lengths - 1
        else:  # Only the sum of each row is stored.
            flags, spans = np.asarray(mask), segments[["start", "length"]].tolist()
            segments["labelled"] = [np.count_nonzero(flags[s + 1 : s + n]) for s, n in spans]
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
        return self._files[TOKENS].read(_view, self._meta["dtype"])

    def mask_view(self, file: int) -> memoryview | None:
        return self._files[MASKS].read(_view, "u1") if self.has_mask else None
