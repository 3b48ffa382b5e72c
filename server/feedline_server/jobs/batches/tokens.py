"""Laying out rows of tokens without copying one: the only copy is the join that makes a frame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feedline._gather import Region, Slices
from feedline_server.data.cache.maps import region_of
from feedline_server.jobs.batches.blocks import Block, Ints
from feedline_server.util.arrays import bounds_of

_Gather = Callable[[Slices], bytes]


@dataclass
class Grid:
    """See `Grid` in the proto. The ids and the mask are slices of the cache, and of padding."""

    ids: Slices
    id_bytes: int
    widths: Ints
    lengths: NDArray[np.int32]
    pieces: bytes = b""
    mask: Slices | None = None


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
        self._regions: dict[int, tuple[memoryview, Region]] = {}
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

    def grid(self, steps: range, widths: Ints, gather: _Gather) -> Grid:
        """Return what a reader needs to make its fields of some steps."""
        block, rows = self._block, self._block.rows_of(steps)
        lengths, bounds = self._lengths[rows], self._first_slices[rows.start : rows.stop + 1]
        gaps = np.repeat(widths, block.draws.rows[block.steps_of(steps)]) - lengths
        files, starts, stops = self._slices[:, bounds[0] : bounds[-1]]
        is_present = np.bincount(files) > 0
        places = [self._files[file] for file in np.flatnonzero(is_present).tolist()]
        table = np.array([(np.cumsum(is_present) - 1)[files], starts, stops])
        row_ends = bounds[1:] - bounds[0]
        ids = self._ids([data.token_view(own) for data, own in places], table, gather)
        ids = _padded(ids, row_ends, gaps, self._pad_id)
        grid = Grid(ids, self._dtype.itemsize, widths, lengths)
        if self._has_segments:
            first, stop = self._first_segments[[rows.start, rows.stop]]
            grid.pieces = self._segment_lengths[first:stop].tobytes()
        if self._is_masked:
            masks = _masks([data.mask_view(own) for data, own in places], table)
            grid.mask = _padded(masks, row_ends, gaps, np.uint8(0))
        return grid

    def _region(self, view: memoryview) -> Region:
        """A file gives the same view for as long as it keeps its map."""
        if id(view) not in self._regions:
            self._regions[id(view)] = view, region_of(view)
        return self._regions[id(view)][1]

    def _ids(self, views: list[memoryview], table: Ints, gather: _Gather) -> Slices:
        """Those that are stored at another width are copied."""
        size, regions = self._dtype.itemsize, list(map(self._region, views))
        ids = Slices(regions, table * np.array([[1], [size], [size]]))
        for number, view in enumerate(views):
            if view.itemsize != size:
                own = table[0] == number
                stored = Slices(regions, table[:, own] * np.array([[1], *[[view.itemsize]] * 2]))
                cast = np.frombuffer(gather(stored), view.format).astype(self._dtype)
                edges = bounds_of(table[2, own] - table[1, own]) * size
                regions[number], ids.table[1:, own] = (
                    Region(cast.data.cast("B")),
                    (edges[:-1], edges[1:]),
                )
        return ids


def _masks(views: list[memoryview | None], table: Ints) -> Slices:
    """A file without a mask is labelled throughout."""
    ones = Region(np.ones((table[2] - table[1]).max(), np.uint8).data)
    moved = np.where(np.array([view is None for view in views])[table[0]], table[1], 0)
    regions = [ones if view is None else region_of(view) for view in views]
    return Slices(regions, np.array([table[0], table[1] - moved, table[2] - moved]))


def _padded(rows: Slices, row_ends: Ints, gaps: Ints, filling: np.generic) -> Slices:
    """`row_ends` tells where each row ends among the slices."""
    if not (short := np.flatnonzero(gaps)).size:
        return rows
    padding = np.zeros((3, len(short)), np.int64)
    padding[0], padding[2] = len(rows.regions), gaps[short] * filling.itemsize
    regions = [*rows.regions, Region(np.full(gaps.max(), filling).data.cast("B"))]
    return Slices(regions, np.insert(rows.table, row_ends[short], padding, axis=1))
