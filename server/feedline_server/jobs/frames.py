"""Gathering one rank's rows of several steps, without copying a token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.data import RowSamples, TokenSamples
from feedline_server.jobs.blocks import Block, Ints, groups
from feedline_server.jobs.plan import Plan
from feedline_server.jobs.totals import Totals
from feedline_server.order import Epoch

FRAME_BYTES = 1 << 20


@dataclass
class Grid:
    """Token ids, as slices of the cache and of padding that make up the rows when joined."""

    slices: list[memoryview]
    id_bytes: int
    widths: Ints
    lengths: NDArray[np.int32]
    pieces: bytes


@dataclass
class Frame:
    """See `Frame` in the proto."""

    steps: range
    rows: Ints
    history: str
    epoch: Epoch
    source_names: Sequence[str]
    sources: Ints
    labelled: Ints | None = None
    grid: Grid | None = None
    columns: pa.RecordBatch | None = None


class Framer:
    """Makes the frames of one stream."""

    def __init__(self, rank: int, world_size: int, fields: Sequence[str], totals: Totals) -> None:
        self._rank, self._world_size, self._fields = rank, world_size, fields
        self._totals = totals
        self._block: Block | None = None
        self._sent_sources: object = None

    def frame(self, plan: Plan, wanted: range) -> Frame | None:
        """Gather as many of these steps as can share a frame; None if the job has ended."""
        block = self._block
        if block is None or block.plan is not plan or wanted.start not in block.steps:
            if plan.end_by(wanted.start) is not None:
                return None
            block = self._block = Block(plan, wanted.start, self._rank, self._world_size)
        steps = wanted[: block.steps.stop - wanted.start]
        frame = Frame(
            steps,
            rows=block.draws.rows[block.steps_of(steps)],
            history=plan.timeline.history(steps.stop),
            epoch=plan.calendar.epoch_at(steps.start),
            source_names=self._new_names(block),
            sources=block.draws.source[block.rows_of(steps)],
        )
        if plan.contract.shaping.mode == "rows":
            frame.columns = _columns(block, steps, self._fields) if self._fields else None
            return frame
        if self._world_size == 1:
            frame.labelled = block.labelled[block.steps_of(steps)]
        else:
            frame.labelled = self._totals.labelled(plan, steps)
        if self._fields:
            widths = np.full(len(steps), plan.contract.shaping.seq_len)
            with_pieces = not {"labels", "position_ids"}.isdisjoint(self._fields)
            frame.grid = _grid(block, frame, widths, with_pieces=with_pieces)
        return frame

    def _new_names(self, block: Block) -> list[str]:
        if block.sources is self._sent_sources:
            return []
        self._sent_sources = block.sources
        return [source.name for source in block.sources]


def _columns(block: Block, steps: range, names: Sequence[str]) -> pa.RecordBatch:
    rows = block.rows_of(steps)
    samples, taken, places = block.draws.sample[rows], [], []
    for source, where in groups(block.draws.source[rows]):
        taken.append(cast(RowSamples, block.data[source]).take(samples[where], names))
        places.append(where)
    if len(taken) == 1:
        return taken[0]
    return pa.concat_batches(taken).take(np.argsort(np.concatenate(places)))


def _grid(block: Block, frame: Frame, widths: Ints, *, with_pieces: bool) -> Grid:
    index, sources = block.index[block.rows_of(frame.steps)], frame.sources.tolist()
    data = cast(dict[int, TokenSamples], block.data)
    tokens = {source: data[source].tokens.data for source in set(sources)}
    slices = _slices(tokens, sources, index["start"], index["length"])
    pad_id = block.plan.contract.pad_id
    sizes = {view.itemsize for view in tokens.values()}
    dtype = np.dtype("<u4" if 4 in sizes or pad_id > 0xFFFF else "<u2")
    if sizes != {dtype.itemsize}:
        slices = [np.asarray(row, dtype).data for row in slices]
    gaps = np.repeat(widths, frame.rows) - index["length"]
    if gaps.any():
        padding = np.full(gaps.max(), pad_id, dtype).data
        rows, slices = slices, slices * 2
        slices[::2], slices[1::2] = rows, [padding[:gap] for gap in gaps.tolist()]
    pieces = b""
    if with_pieces:
        lengths = {source: data[source].piece_lengths.data for source in tokens}
        pieces = b"".join(_slices(lengths, sources, index["first_piece"], index["pieces"]))
    return Grid(slices, dtype.itemsize, widths, index["length"], pieces)


def _slices(
    arrays: dict[int, memoryview], sources: list[int], starts: NDArray[Any], counts: NDArray[Any]
) -> list[memoryview]:
    spans = zip(sources, starts.tolist(), (starts + counts).tolist(), strict=True)
    return [arrays[source][start:stop] for source, start, stop in spans]
