"""Laying out rows of tokens without copying one: the only copy is the join that makes a frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from feedline_server.data import TokenSamples
from feedline_server.jobs.blocks import Block, Ints


@dataclass
class Grid:
    """See `Grid` in the proto. The ids and the mask are slices of the cache, and of padding."""

    ids: list[memoryview]
    id_bytes: int
    widths: Ints
    lengths: NDArray[np.int32]
    pieces: bytes = b""
    mask: list[memoryview] | None = None


def gather_grid(block: Block, steps: range, widths: Ints, fields: Sequence[str]) -> Grid:
    """Return what a reader needs to make these fields of some steps."""
    rows = block.rows_of(steps)
    index, sources = block.index[rows], block.draws.source[rows].tolist()
    data = {source: cast(TokenSamples, block.data[source]) for source in set(sources)}
    gaps = np.repeat(widths, block.draws.rows[block.steps_of(steps)]) - index["length"]
    pad_id = block.course.contract.pad_id

    tokens = {source: samples.tokens.data for source, samples in data.items()}
    ids = _slices(tokens, sources, index["start"], index["length"])
    sizes = {view.itemsize for view in tokens.values()}
    dtype = np.dtype("<u4" if 4 in sizes or pad_id > 0xFFFF else "<u2")
    if sizes != {dtype.itemsize}:
        ids = [np.asarray(row, dtype).data for row in ids]
    grid = Grid(_padded(ids, gaps, dtype.type(pad_id)), dtype.itemsize, widths, index["length"])

    if "labels" in fields or "position_ids" in fields:
        lengths = {source: samples.piece_lengths.data for source, samples in data.items()}
        grid.pieces = b"".join(_slices(lengths, sources, index["first_piece"], index["pieces"]))
    masks = {source: each.mask.data for source, each in data.items() if each.mask is not None}
    if masks and "labels" in fields:
        starts = np.where(np.isin(sources, list(masks)), index["start"], 0)
        masks = dict.fromkeys(data, np.ones(widths.max(), np.uint8).data) | masks
        grid.mask = _padded(_slices(masks, sources, starts, index["length"]), gaps, np.uint8(0))
    return grid


def _slices(
    arrays: Mapping[int, memoryview], sources: list[int], starts: NDArray[Any], counts: NDArray[Any]
) -> list[memoryview]:
    spans = zip(sources, starts.tolist(), (starts + counts).tolist(), strict=True)
    return [arrays[source][start:stop] for source, start, stop in spans]


def _padded(rows: list[memoryview], gaps: Ints, filling: np.generic) -> list[memoryview]:
    if not gaps.any():
        return rows
    padding, padded = np.full(gaps.max(), filling).data, rows * 2
    padded[::2], padded[1::2] = rows, [padding[:gap] for gap in gaps.tolist()]
    return padded
