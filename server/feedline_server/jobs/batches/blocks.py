"""Planning many steps at once, because one call into NumPy costs as much as thousands of rows."""

from collections.abc import Iterator
from functools import cached_property
from typing import cast

import numpy as np
from numpy.typing import NDArray

from feedline_server.data import Dataset, Rows, TokenDataset
from feedline_server.jobs.batches.splits import Split
from feedline_server.jobs.batches.streamed import ResidentShards, ShardResolver

BLOCK_ROWS = 16_384
_LEAST_ROWS = 256

Ints = NDArray[np.int64]


def groups(sources: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each source that occurs, with the places where it does."""
    counts = np.bincount(sources)
    # NumPy sorts narrow integers by radix, ten times as fast.
    order = np.argsort(sources.astype(np.min_scalar_type(len(counts))), kind="stable")
    present = np.flatnonzero(counts)
    stops = np.cumsum(counts[present]).tolist()
    for source, start, stop in zip(present.tolist(), [0, *stops], stops, strict=False):
        yield source, order[start:stop]


class Block:
    """One rank's rows of some steps in which nothing changes: which sample of which dataset.

    Its arrays have an item for each row, with the steps end to end. It holds no data, but keeps
    the streamed shards that it draws from on disk. A frame thread makes it.
    """

    def __init__(
        self, split: Split, resident: ResidentShards, rank: int = 0, world_size: int = 1
    ) -> None:
        sampler = split.sampler_at(resident.steps.start)
        self.split, self.sources, self.steps = split, sampler.sources, resident.steps
        self.draws = sampler.draws(self.steps, rank, world_size)
        self._resident = resident  # Its shards are not evicted while this refers to it.
        self.dataset_ids, self._files = resident.place(self.draws, len(self.sources))
        """For each row, the key in `data` of the dataset that has its sample."""
        self._bounds = np.concatenate([[0], np.cumsum(self.draws.rows)])

    @classmethod
    def starting(
        cls,
        split: Split,
        shard_resolver: ShardResolver,
        start: int,
        rank: int = 0,
        world_size: int = 1,
    ) -> "Block":
        """Plan the steps from one on, as far as their streamed shards are on disk."""
        # With many ranks, a replica keeps a block for each of thousands.
        rows = max(_LEAST_ROWS, BLOCK_ROWS // max(1, world_size // 64))
        most = max(1, rows * world_size // max(split.rows))
        steps = range(start, min(start + most, split.steady_until(start)))
        return cls(split, shard_resolver.resident(split, steps), rank, world_size)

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
        for dataset_id, places in groups(self.dataset_ids[rows]):
            yield self.data[dataset_id], samples[places], places

    @cached_property
    def data(self) -> dict[int, Dataset]:
        """Each prepared source and each streamed file that is drawn from."""
        present = np.flatnonzero(np.bincount(self.dataset_ids)).tolist()
        return {n: self._files.get(n) or self.split.samples(self.sources[n]) for n in present}

    @cached_property
    def rows(self) -> Rows:
        """In a token mode, the segments of each row."""
        return Rows.interleaved(
            (cast(TokenDataset, data).rows(samples), places)
            for data, samples, places in self.by_source(self.steps)
        )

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
