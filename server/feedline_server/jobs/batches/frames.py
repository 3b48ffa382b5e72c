"""Building a frame: one rank's rows of several steps."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline._gather import Gatherer, Slices
from feedline._wire import FIELDS as TOKEN_FIELDS
from feedline_server.jobs.batches.answers import RowShapes, answer_columns, collate_answers
from feedline_server.jobs.batches.blocks import Block, BlockSize, Ints
from feedline_server.jobs.batches.columns import (
    ColumnReader,
    as_stream,
    row_size,
)
from feedline_server.jobs.batches.splits import Split
from feedline_server.jobs.batches.step_stats import GlobalStepStats
from feedline_server.jobs.batches.tokens import Grid, TokenGatherer
from feedline_server.order import Epoch

_LARGE_ROW = 32 << 10
"""From this size on, to copy a row costs more than to say where it is."""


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
    skipped_labelled: bool = False
    grid: Grid | None = None
    columns: Slices | None = None
    """An Arrow IPC stream."""


class FrameBuilder:
    """Builds the frames of one reader's stream.

    Planning rows is slow and gathering them is quick, so it plans a `Block` of many steps and cuts
    frames from that. Its sender calls it on the event loop when `is_planned` says that a frame is
    quick, and on a frame thread otherwise; never from two threads at once.
    """

    def __init__(
        self, rank: int, world_size: int, fields: Sequence[str], global_stats: GlobalStepStats
    ) -> None:
        self._rank, self._world_size, self._fields = rank, world_size, fields
        self._global_stats = global_stats
        self._block: Block | None = None
        self._block_size = BlockSize()
        self._gatherer: TokenGatherer | None = None
        self._sent_sources: object = None
        self._disk, self._column_reader = Gatherer(), ColumnReader()
        self.may_wait = True
        """Whether it is on a thread that may wait for the disk. If not, it raises NotInMemory."""
        self.row_bytes = 0
        """The size of a row: measured in the last frame, or estimated for new sources."""
        self.skip_labelled = False

    def is_planned(self, split: Split, wanted: range) -> bool:
        """Tell whether these steps are planned already, so that a frame only gathers them."""
        return self._holds(split, wanted.start) and (
            not self._needs_global_stats(split) or self._global_stats.knows(split, wanted)
        )

    def frame(self, split: Split, wanted: range) -> Frame | None:
        """Lay out as many of these steps as can share a frame; None if the split has ended."""
        if (block := self._block_at(split, wanted.start)) is None:
            return None
        steps = wanted[: block.steps.stop - wanted.start]
        is_tokens = split.batch_schema.mode.has_tokens
        stored = self._stored(split)
        columns = [name for name in stored if not (is_tokens and name in TOKEN_FIELDS)]
        names = self._new_names(block)
        if columns and names:  # New sources may have far larger rows than the last ones.
            steps = steps[:1]
            self.row_bytes = row_size(block, steps, columns)
        rows, valid = block.rows_of(steps), block.draws.valid
        frame = Frame(
            steps,
            rows=block.draws.rows[block.steps_of(steps)],
            history=split.history(steps.stop),
            epoch=split.epoch_at(steps.start),
            seed=split.seed,
            source_names=names,
            sources=block.draws.source[rows],
            valid=None if valid is None else valid[rows],
        )
        batches, reader = [], self._column_reader
        if columns and self.row_bytes >= _LARGE_ROW and stored == list(self._fields):
            size = self.row_bytes
            frame.columns = reader.in_place(block, steps, columns, size, may_wait=self.may_wait)
        elif columns:
            batches = reader.read(block, steps, columns, may_wait=self.may_wait)
        if is_tokens:
            batches = self._add_tokens(block, frame, stored, batches)
        if batches:
            frame.columns = as_stream(batches)
        return frame

    @property
    def was_cold(self) -> bool:
        """Whether the last frame came from disk, as the next then will."""
        return self._disk.was_cold or self._column_reader.was_cold

    def gather(self, slices: Slices, before: bytes = b"", after: bytes = b"") -> bytes:
        """Return a payload, between two other things."""
        return bytes(self._disk.gather(slices, before, after, may_wait=self.may_wait))

    def sent(self) -> None:
        """Note that a frame has reached the stream, so later ones need not name its sources."""
        self._sent_sources = self._block and self._block.sources

    def start_afresh(self) -> None:
        """Keep nothing that came from a damaged entry, and have streamed files fetched again."""
        shard_resolver = self._global_stats.shard_resolver
        shard_resolver.prefetcher.forget_fetched(shard_resolver.job)
        self._block = self._gatherer = self._sent_sources = None

    def _block_at(self, split: Split, step: int) -> Block | None:
        if not self._holds(split, step):
            if split.end_by(step) is not None:
                return None
            shard_resolver, self._block, self._gatherer = (
                self._global_stats.shard_resolver,
                None,
                None,
            )
            place = step, self._rank, self._world_size
            started, stored = time.thread_time(), self._stored(split)
            rows, picks = self._block_size.rows, self._global_stats.picks
            block = Block.starting(split, shard_resolver, *place, most_rows=rows, picks_of=picks)
            if split.batch_schema.mode.has_tokens and not set(TOKEN_FIELDS).isdisjoint(stored):
                self._gatherer = TokenGatherer(block, stored)
            self._block_size.adapt(block, started)
            self._block = block
        return self._block

    def _stored(self, split: Split) -> list[str]:
        answers = answer_columns(split.batch_schema.row_schema)
        return [answers.get(name, name) for name in self._fields]

    def _holds(self, split: Split, step: int) -> bool:
        block = self._block
        return block is not None and block.split is split and step in block.steps

    def _needs_global_stats(self, split: Split) -> bool:
        """Tell whether a frame depends on the other ranks' rows."""
        if self._world_size == 1 or not split.batch_schema.mode.has_tokens:
            return False
        return split.batch_schema.mode.is_ragged or not self.skip_labelled

    def _add_tokens(
        self, block: Block, frame: Frame, stored: Sequence[str], batches: list[pa.RecordBatch]
    ) -> list[pa.RecordBatch]:
        split, steps = block.split, frame.steps
        if self._needs_global_stats(split):
            frame.labelled, widths, target_widths = self._global_stats.step_stats(split, steps).T
        elif self._world_size == 1:
            frame.labelled, widths, target_widths = block.step_stats[block.steps_of(steps)].T
        else:
            frame.skipped_labelled = True
        if not split.batch_schema.mode.is_ragged:
            widths = np.full(len(steps), split.seq_len_at(steps.start))
        if self._gatherer:
            frame.grid = self._gatherer.grid(steps, widths, self.gather)
        if stored != list(self._fields):
            valid = np.ones(len(frame.sources), bool) if frame.valid is None else frame.valid
            shapes = RowShapes(widths.repeat(frame.rows), target_widths.repeat(frame.rows), valid)
            return [collate_answers(batches, shapes)]
        return batches

    def _new_names(self, block: Block) -> list[str]:
        """The sources' names, unless the last frame had the same sources."""
        is_same = self._sent_sources is block.sources or self._sent_sources == block.sources
        return [] if is_same else [source.name for source in block.sources]
