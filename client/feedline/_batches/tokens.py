"""From stored token ids to a model's inputs.

Ids travel at their stored width, with the lengths of rows and documents. Labels, positions and
masks follow from those lengths alone, never from the ids: padding may look like an end of document.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._wire import IGNORED
from feedline.errors import InvalidError
from feedline.v1 import feedline_pb2 as pb

_LONGEST_KEPT = 8192

Ints = NDArray[np.int64]


def bounds_of(counts: Any) -> Ints:
    """Return where each of some consecutive stretches starts, and where the last one ends."""
    bounds = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=bounds[1:])
    return bounds


class TokenCollator:
    """Builds `input_ids`, `labels`, `position_ids` and `attention_mask` from a frame's tokens.

    Sending all four as int64 would take up to 16 times the bytes of the ids. So a frame holds only
    the ids, each row's length, the lengths of its segments (the stretches of one document within a
    row) and perhaps a loss mask. Offsets are computed once for the frame.

    The methods take a step's index within the frame and a range of its rows, and return a new
    int64 array [rows, sequence length]. The thread that makes the batch calls them.
    """

    def __init__(
        self, grid: pb.Grid, rows: Sequence[int], payload: memoryview, valid: bytes
    ) -> None:
        self._rows, self._widths = rows, list(grid.widths)
        self._lengths, self._segment_lengths = np.frombuffer(grid.lengths, "<i4"), grid.pieces
        self._step_offsets: list[int] = bounds_of(np.multiply(rows, self._widths)).tolist()
        self._ids = np.frombuffer(payload, f"<u{grid.id_bytes}", self._step_offsets[-1])
        self._mask = None
        if grid.masked:
            self._mask = np.frombuffer(payload, np.uint8, self._step_offsets[-1], self._ids.nbytes)
        self._capacity, self._pad_id = grid.capacity, grid.pad_id
        self._valid = np.frombuffer(valid, bool) if 0 in valid else None

    def input_ids(self, step: int, rows: range) -> Ints:
        """Return the ids of some rows of one of the frame's steps."""
        return self._cut(self._ids, step, rows).astype(np.int64)

    def labels(self, step: int, rows: range) -> Ints:
        """Return the ids, but for padding, filler, masked turns and each document's first."""
        labels = self.input_ids(step, rows)
        first, last = self._first_rows[step] + rows.start, self._first_rows[step] + rows.stop
        starts, _, firsts = self._segments
        own = starts[firsts[first] : firsts[last]]
        labels.put(own - own[0], IGNORED)
        for row in self._padded[bisect_left(self._padded, first) : bisect_left(self._padded, last)]:
            labels[row - first, self._lengths[row] :] = IGNORED
        if self._mask is not None:
            np.putmask(labels, self._cut(self._mask, step, rows) == 0, IGNORED)
        if self._valid is not None:
            labels[~self._valid[first:last]] = IGNORED
        return labels

    def shifted_labels(self, step: int, rows: range) -> Ints:
        """Return each token's successor. A document's first has no label, so none is lost."""
        labels = self.labels(step, rows)
        labels[:, :-1] = labels[:, 1:]
        labels[:, -1] = IGNORED
        return labels

    def position_ids(self, step: int, rows: range) -> Ints:
        """Return positions that start again with each document, and with the padding."""
        _, lengths, firsts = self._segments
        first = self._first_rows[step]
        own = lengths[firsts[first + rows.start] : firsts[first + rows.stop]]
        ranges = _position_ranges((self._widths[step] - 1).bit_length())
        joined = bytearray().join(map(ranges.__getitem__, own))
        return np.ndarray((len(rows), self._widths[step]), np.int64, joined)

    def attention_mask(self, step: int, rows: range) -> Ints:
        """Return 1 for tokens and 0 for padding."""
        first = self._first_rows[step]
        lengths = self._lengths[first + rows.start : first + rows.stop, None]
        return (np.arange(self._widths[step], dtype=np.int32) < lengths).astype(np.int64)

    def flattened(self, step: int, rows: range, labels: Ints) -> dict[str, Any]:
        """Return the rows as one, without padding, and with bounds for flash attention."""
        real = self.attention_mask(step, rows).astype(bool)
        ids, positions = self.input_ids(step, rows), self.position_ids(step, rows)
        return _one_row(ids[real], labels[real], positions[real])

    def flattened_to_capacity(self, step: int, rows: range, labels: Ints) -> dict[str, Any]:
        """Return the rows as one that is equally long at every step, with padding as segments."""
        if not self._capacity:
            raise InvalidError("flatten='fixed' needs a later server than 0.1.0. Upgrade it.")
        ids, positions = self.input_ids(step, rows), self.position_ids(step, rows)
        size = self._capacity * len(rows) // self._rows[step]
        if size == ids.size:
            return _one_row(ids.ravel(), labels.ravel(), positions.ravel())
        # A row of `pad` or `bucket` is one document. What equal rows leave over goes to the end.
        width, rest = divmod(size, len(rows))
        first = self._first_rows[step]
        lengths, columns = (
            self._lengths[first + rows.start : first + rows.stop, None],
            np.arange(width),
        )
        positions = np.where(columns < lengths, columns, columns - lengths)
        return _one_row(
            _widened(ids, width, rest, self._pad_id),
            _widened(labels, width, rest, IGNORED),
            np.append(positions, np.arange(rest)),
        )

    def _cut(self, values: NDArray[Any], step: int, rows: range) -> NDArray[Any]:
        width = self._widths[step]
        start = self._step_offsets[step] + rows.start * width
        return values[start : start + len(rows) * width].reshape(-1, width)

    @cached_property
    def _first_rows(self) -> list[int]:
        return [0, *accumulate(self._rows)]

    @cached_property
    def _padding(self) -> Ints:
        padding: Ints = np.repeat(self._widths, self._rows) - self._lengths
        return padding

    @cached_property
    def _padded(self) -> list[int]:
        rows: list[int] = np.flatnonzero(self._padding).tolist()
        return rows

    @cached_property
    def _segments(self) -> tuple[Ints, list[int], list[int]]:
        """Segments, padding included: their starts, their lengths, and each row's first one."""
        lengths = np.frombuffer(self._segment_lengths, "<i4")
        if self._padded:
            row_ends = np.cumsum(self._lengths)[self._padded]
            indices = np.searchsorted(np.cumsum(lengths), row_ends, "right")
            lengths = np.insert(lengths, indices, self._padding[self._padded])
        starts = bounds_of(lengths)
        firsts = np.searchsorted(starts, bounds_of(self._lengths + self._padding))
        return starts, lengths.tolist(), firsts.tolist()


def _widened(rows: Ints, width: int, rest: int, filling: int) -> Ints:
    """Return the rows end to end, each filled up to `width`, and then `rest` more of filling."""
    joined = np.full(len(rows) * width + rest, filling, np.int64)
    joined[: len(rows) * width].reshape(-1, width)[:, : rows.shape[1]] = rows
    return joined


def _one_row(ids: Ints, labels: Ints, positions: Ints) -> dict[str, Any]:
    bounds = np.append(np.flatnonzero(positions == 0), len(positions)).astype(np.int32)
    longest = int(np.diff(bounds).max())
    return {
        "input_ids": ids[None],
        "labels": labels[None],
        "position_ids": positions[None],
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
    }


class _PositionRanges(dict[int, memoryview]):
    """Caches `arange(length)` by length. Joining these is faster than computing positions."""

    def __init__(self, bits: int) -> None:
        self._numbers = np.arange(1 << bits, dtype=np.int64).data

    def __missing__(self, length: int) -> memoryview:
        run = self._numbers[:length]
        if length <= _LONGEST_KEPT:
            self[length] = run
        return run


_position_ranges = lru_cache(maxsize=None)(_PositionRanges)
