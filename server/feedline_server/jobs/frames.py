"""Gathering one rank's rows of several steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.grid import FIELDS as TOKEN_FIELDS
from feedline_server.jobs.blocks import Block, Ints, groups
from feedline_server.jobs.courses import Course
from feedline_server.jobs.grids import Grid, gather_grid
from feedline_server.jobs.totals import Totals
from feedline_server.order import Epoch

FRAME_BYTES = 1 << 20


@dataclass
class Frame:
    """See `Frame` in the proto."""

    steps: range
    rows: Ints
    history: str
    epoch: Epoch
    seed: int
    source_names: Sequence[str]
    sources: Ints
    valid: NDArray[np.bool_] | None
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

    def frame(self, course: Course, wanted: range) -> Frame | None:
        """Gather as many of these steps as can share a frame; None if the course has ended."""
        block = self._block
        if block is None or block.course is not course or wanted.start not in block.steps:
            if course.end_by(wanted.start) is not None:
                return None
            block = self._block = Block(course, wanted.start, self._rank, self._world_size)
        steps = wanted[: block.steps.stop - wanted.start]
        rows, valid = block.rows_of(steps), block.draws.valid
        frame = Frame(
            steps,
            rows=block.draws.rows[block.steps_of(steps)],
            history=course.history(steps.stop),
            epoch=course.epoch_at(steps.start),
            seed=course.seed,
            source_names=self._new_names(block),
            sources=block.draws.source[rows],
            valid=None if valid is None else valid[rows],
        )
        columns = self._fields
        if course.contract.shaping.mode != "rows":
            self._add_tokens(block, frame)
            columns = [name for name in columns if name not in TOKEN_FIELDS]
        if columns:
            frame.columns = _columns(block, steps, columns)
        return frame

    def _add_tokens(self, block: Block, frame: Frame) -> None:
        if self._world_size == 1:
            figures = block.figures[block.steps_of(frame.steps)]
        else:
            figures = self._totals.figures(block.course, frame.steps)
        frame.labelled, widths = figures.T
        contract = block.course.contract
        if "attention_mask" not in contract.fields:  # Only documents one to a row are ragged.
            widths = np.full(len(frame.steps), contract.shaping.seq_len)
        if not set(TOKEN_FIELDS).isdisjoint(self._fields):
            frame.grid = gather_grid(block, frame.steps, widths, self._fields)

    def _new_names(self, block: Block) -> list[str]:
        if block.sources is self._sent_sources:
            return []
        self._sent_sources = block.sources
        return [source.name for source in block.sources]


def _columns(block: Block, steps: range, names: Sequence[str]) -> pa.RecordBatch:
    rows = block.rows_of(steps)
    samples, taken, places = block.draws.sample[rows], [], []
    for source, where in groups(block.draws.source[rows]):
        taken.append(block.data[source].take(samples[where], names))
        places.append(where)
    if len(taken) == 1:
        return taken[0]
    return pa.concat_batches(taken).take(np.argsort(np.concatenate(places)))
