"""Laying out rows of tokens without copying one: the only copy is the join that makes a frame."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feedline_server.jobs.batches.blocks import Block, Ints


@dataclass
class Grid:
    """See `Grid` in the proto. The ids and the mask are slices of the cache, and of padding."""

    ids: list[memoryview]
    id_bytes: int
    widths: Ints
    lengths: NDArray[np.int32]
    pieces: bytes = b""
    mask: list[memoryview] | None = None


class TokenGatherer:
    """Turns the steps of one block into grids: rows of ids, each padded to its step's width.

    Segments that are neighbours in a row and in a file become one slice. The slices are worked out
    once for the block, and the maps are looked up for each grid. It belongs to one `FrameBuilder`,
    and runs on whichever thread that does.
    """

    def __init__(self, block: Block, fields: Sequence[str]) -> None:
        segments, files = block.rows.segments, block.rows.segments["file"]
        self._files = {n: block.file(n) for n in np.flatnonzero(np.bincount(files)).tolist()}
        data = {each for each, _ in self._files.values()}
        self._block, pad_id = block, block.split.batch_schema.pad_id
        is_wide = pad_id > 0xFFFF or any(each.id_bytes > 2 for each in data)
        self._dtype = np.dtype("<u4" if is_wide else "<u2")
        self._pad_id = self._dtype.type(pad_id)
        self._has_segments = "labels" in fields or "position_ids" in fields
        self._is_masked = "labels" in fields and any(each.has_mask for each in data)
        self._first_segments = block.rows.bounds
        self._segment_lengths = np.ascontiguousarray(segments["length"])
        self._lengths = block.rows.totals("length").astype(np.int32)
        starts, stops = segments["start"], segments["start"] + self._segment_lengths
        is_edge = np.ones(len(segments) + 1, np.bool_)
        is_edge[1:-1] = (starts[1:] != stops[:-1]) | (files[1:] != files[:-1])
        is_edge[self._first_segments] = True
        edges = np.flatnonzero(is_edge)
        self._slices = np.stack([files[edges[:-1]], starts[edges[:-1]], stops[edges[1:] - 1]])
        self._first_slices = np.cumsum(is_edge)[self._first_segments] - 1

    def grid(self, steps: range, widths: Ints) -> Grid:
        """Return what a reader needs to make its fields of some steps."""
        block, rows = self._block, self._block.rows_of(steps)
        lengths, bounds = self._lengths[rows], self._first_slices[rows.start : rows.stop + 1]
        gaps = np.repeat(widths, block.draws.rows[block.steps_of(steps)]) - lengths
        files, starts, stops = self._slices[:, bounds[0] : bounds[-1]].tolist()
        spans, bounds = list(zip(files, starts, stops, strict=True)), bounds - bounds[0]
        places = {file: self._files[file] for file in set(files)}
        views = {file: data.token_view(own) for file, (data, own) in places.items()}
        ids = [views[file][start:stop] for file, start, stop in spans]
        if any(view.itemsize != self._dtype.itemsize for view in views.values()):
            ids = [np.asarray(part, self._dtype).data for part in ids]
        grid = Grid(_padded(ids, bounds, gaps, self._pad_id), self._dtype.itemsize, widths, lengths)
        if self._has_segments:
            first, stop = self._first_segments[[rows.start, rows.stop]]
            grid.pieces = self._segment_lengths[first:stop].tobytes()
        if self._is_masked:
            masks = {file: data.mask_view(own) for file, (data, own) in places.items()}
            ones = np.ones(widths.max(), np.uint8).data
            flags = [
                ones[: stop - start] if (mask := masks[file]) is None else mask[start:stop]
                for file, start, stop in spans
            ]
            grid.mask = _padded(flags, bounds, gaps, np.uint8(0))
        return grid


def _padded(
    slices: list[memoryview], bounds: Ints, gaps: Ints, filling: np.generic
) -> list[memoryview]:
    """`bounds` tells where each row starts among the slices."""
    if not gaps.any():
        return slices
    padding, short = np.full(gaps.max(), filling).data, np.flatnonzero(gaps)
    padded: list[memoryview] = []
    done = 0
    for stop, gap in zip(bounds[short + 1].tolist(), gaps[short].tolist(), strict=True):
        padded += slices[done:stop]
        padded.append(padding[:gap])
        done = stop
    return padded + slices[done:]
