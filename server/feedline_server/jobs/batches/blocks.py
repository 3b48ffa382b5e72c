"""Planning many steps at once, because one call into NumPy costs as much as thousands of rows."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import cast

import numpy as np
from numpy.typing import NDArray

from feedline_server.data import Dataset, Rows, TokenDataset
from feedline_server.data.datasets.segments import Segments
from feedline_server.jobs.batches.segments import Lot, SegmentFinder
from feedline_server.jobs.batches.splits import Split
from feedline_server.jobs.batches.streamed import ResidentShards, ShardResolver
from feedline_server.jobs.state.plan import Plan
from feedline_server.order import Draws, Phase, balanced_order
from feedline_server.order.arrays import groups
from feedline_server.util.arrays import bounds_of

BLOCK_ROWS = 16_384
_LEAST_ROWS_PER_SOURCE, _ROWS_PER_SOURCE, _SECONDS_PER_SOURCE = 32, 128, 0.002
"""Each source costs a block as much as hundreds of rows, so one of many sources is larger."""
_FIRST_ROWS = 256
_PLANNING_SECONDS = 0.5
_MOST_GLOBAL_ROWS = 1 << 17
"""Over all ranks: a replica keeps a block for each of thousands, and the tables that they share."""

Ints = NDArray[np.int64]


class BlockSize:
    """How many rows to plan next: few at first, and fewer again where planning is slow.

    That is so for a thousand appends, or a source that is repacked many times in one block.
    """

    def __init__(self) -> None:
        self.rows = _FIRST_ROWS

    def adapt(self, block: "Block", started: float) -> None:
        """Learn from a block whose planning began at a `time.thread_time()`."""
        rate = len(block.draws.source) / max(time.thread_time() - started, 1e-6)
        seconds = _PLANNING_SECONDS + _SECONDS_PER_SOURCE * len(block.sources)
        most = max(BLOCK_ROWS, _ROWS_PER_SOURCE * len(block.sources))
        least = max(_FIRST_ROWS, _LEAST_ROWS_PER_SOURCE * len(block.sources))
        self.rows = max(least, min(int(rate * seconds), 4 * self.rows, most))


class Block:
    """One rank's rows of some steps in which nothing changes: which sample of which dataset.

    Its arrays have an item for each row, with the steps end to end. It holds no data, but keeps
    the streamed shards that it draws from on disk. A frame thread makes it.

    Under `balance`, a block of whole steps orders them itself. One of a part of each step cannot,
    so it is given `picks`: its slices of the `order` of such a block.
    """

    def __init__(
        self,
        split: Split,
        resident: ResidentShards,
        rank: int = 0,
        world_size: int = 1,
        picks: Ints | None = None,
    ) -> None:
        self._sampler = sampler = split.sampler_at(resident.steps.start)
        self.split, self.sources, self.steps = split, sampler.sources, resident.steps
        if split.balance and world_size > 1:
            assert isinstance(sampler, Phase)
            assert picks is not None
            self.draws = sampler.draws(self.steps, rank, world_size, picks)
        else:
            self.draws = sampler.draws(self.steps, rank, world_size)
        self._resident = resident  # Its shards are not evicted while this refers to it.
        self._first_ids = np.cumsum([0, *(len(source.grown) or 1 for source in self.sources)])
        self._dataset_ids = self._first_ids[self.draws.source] + self.draws.partition
        """For each row, the partition of a source or the streamed file that has its sample."""
        self._files = resident.place(self.draws, self._dataset_ids, int(self._first_ids[-1]))
        self._bounds = np.concatenate([[0], np.cumsum(self.draws.rows)])
        self._finder = SegmentFinder()
        self.order = self._balance() if split.balance and world_size == 1 else picks
        """Under `balance`, the number that each row would have in its step without that."""

    @classmethod
    def starting(
        cls,
        split: Split,
        shard_resolver: ShardResolver,
        start: int,
        rank: int = 0,
        world_size: int = 1,
        *,
        most_rows: int = BLOCK_ROWS,
        picks_of: Callable[[Split, range, int, int], Ints] | None = None,
    ) -> "Block":
        """Plan the steps from one on, as far as their streamed shards are on disk."""
        rows = min(most_rows * world_size, _MOST_GLOBAL_ROWS)
        most = max(1, rows // max(split.sampler_at(start).rows))
        steps = range(start, min(start + most, split.steady_until(start)))
        resident, picks = shard_resolver.resident(split, steps), None
        if picks_of and split.balance and world_size > 1:
            picks = picks_of(split, resident.steps, rank, world_size)
        return cls(split, resident, rank, world_size, picks)

    def steps_of(self, steps: range) -> slice:
        """Return where some of its steps are, in an array with an item for each step."""
        return slice(steps.start - self.steps.start, steps.stop - self.steps.start)

    def rows_of(self, steps: range) -> slice:
        """Return where some of its steps are, in an array with an item for each row."""
        span = self.steps_of(steps)
        return slice(self._bounds[span.start], self._bounds[span.stop])

    def by_source(self, steps: range) -> Iterator[tuple[Dataset, Ints, Ints]]:
        """Yield the data of each source in some steps, its samples, and their places among all."""
        rows = self.rows_of(steps)
        samples = self.draws.sample[rows]
        for dataset_id, places in groups(self._dataset_ids[rows]):
            yield self._dataset(dataset_id), samples[places], places

    @cached_property
    def rows(self) -> Rows:
        """In a token mode, the segments of each row. `file` tells where a segment lies."""
        return Rows.interleaved(self._lots())

    def file(self, number: int) -> tuple[TokenDataset, int]:
        """Return the dataset of a segment's `file`, and its own number for that."""
        return self._finder.file(number)

    def by_file(self, segments: Segments) -> Iterator[tuple[TokenDataset, Segments, Ints]]:
        """Yield the dataset of some of `rows`' segments, those as it has them, and their places."""
        for number, places in groups(segments["file"].astype(np.int64)):
            own = segments[places]
            data, own["file"] = self.file(number)
            yield data, own, places

    def _balance(self) -> Ints:
        """Move the rows within each step, by what attention to each document alone costs."""
        rows, draws = self.rows, self.draws
        squares = np.square(rows.segments["length"], dtype=np.int64)
        order = balanced_order(np.diff(bounds_of(squares)[rows.bounds]), draws.rows)
        moved = order + self._bounds[:-1].repeat(draws.rows)
        self.rows, self._dataset_ids = rows.take(moved), self._dataset_ids[moved]
        columns = draws.source, draws.sample, draws.epoch, draws.partition
        self.draws = Draws(draws.rows, *(column[moved] for column in columns))
        return order

    def _dataset(self, dataset_id: int) -> Dataset:
        if file := self._files.get(dataset_id):
            return file
        member = int(np.searchsorted(self._first_ids, dataset_id, "right")) - 1
        return self.split.samples(self.sources[member], dataset_id - int(self._first_ids[member]))

    def _lots(self) -> Iterator[Lot]:
        plan, phase, finder = self.split, self._sampler, self._finder
        samples, epochs, partitions = self.draws.sample, self.draws.epoch, self.draws.partition
        is_file = self._dataset_ids >= self._first_ids[-1]
        owners = np.where(is_file, self._dataset_ids, self._first_ids[self.draws.source])
        for owner, places in groups(owners):
            source, own = self.sources[self.draws.source[places[0]]], samples[places]
            lots: Iterable[Lot]
            if isinstance(plan, Plan) and isinstance(phase, Phase) and not source.is_streamed:
                lots = finder.of_source(
                    plan, phase, source, own, epochs[places], partitions[places]
                )
            else:
                data = cast(TokenDataset, self._dataset(owner))
                if isinstance(phase, Phase) and plan.batch_schema.shaping.repack:
                    lots = finder.of_streamed_file(phase, data, own, epochs[places])
                else:
                    lots = [(finder.laid_out(data, data.rows(own)), np.arange(len(own)))]
            yield from ((rows, places[among]) for rows, among in lots)

    @cached_property
    def step_stats(self) -> Ints:
        """In a token mode, three columns: each step's labels, longest row and longest target."""
        labelled, valid = self.rows.totals("labelled"), self.draws.valid
        most_labels = np.maximum.reduceat(labelled, self._bounds[:-1])
        labelled = np.add.reduceat(
            labelled if valid is None else labelled * valid, self._bounds[:-1]
        )
        longest = np.maximum.reduceat(self.rows.totals("length"), self._bounds[:-1])
        return np.stack([labelled, longest, most_labels], axis=1)
