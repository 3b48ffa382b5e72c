"""What a rank needs to know of the other ranks' rows, worked out once for all of them."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline_server.jobs.batches.blocks import Block, BlockSize, Ints
from feedline_server.jobs.batches.splits import Split
from feedline_server.jobs.batches.streamed import ShardResolver
from feedline_server.order.arrays import NONE
from feedline_server.util.arrays import bounds_of, ranges

_KEPT_BLOCKS = 1024
_KEPT_BYTES = 32 << 20
"""Of orders, which grow with the batch size."""


class _Known(NamedTuple):
    """What is kept of a block of whole steps."""

    steps: range
    stats: Ints
    rows: Ints
    order: NDArray[Any]

    @classmethod
    def of(cls, block: Block) -> "_Known":
        rows, order = block.draws.rows, NONE if block.order is None else block.order
        return cls(
            block.steps, block.step_stats, rows, order.astype(np.min_scalar_type(rows.max()))
        )


class GlobalStepStats:
    """Each step's labelled tokens, longest row, longest target and order, over all ranks.

    A rank needs them to scale its loss, to pad as its peers do and to take its part of a balanced
    step, and finding them means planning every rank's rows. So a replica does that once for all its
    readers of a job, and keeps the result while they pass through those steps. Frame threads and
    the event loop share it.
    """

    def __init__(self, shard_resolver: ShardResolver) -> None:
        self.shard_resolver = shard_resolver
        self._split: Split | None = None
        self._known: deque[_Known] = deque()
        self._kept_bytes = 0
        self._lock, self._block_size = threading.Lock(), BlockSize()

    def step_stats(self, split: Split, steps: range) -> Ints:
        """Return `Block.step_stats` for these steps, over all ranks."""
        return np.concatenate([known.stats[own] for known, own in self._parts(split, steps)])

    def picks(self, split: Split, steps: range, rank: int, world_size: int) -> Ints:
        """Return one rank's slices of `Block.order` for these steps."""
        parts = []
        for known, own in self._parts(split, steps):
            firsts, counts = bounds_of(known.rows)[own], known.rows[own] // world_size
            parts.append(known.order[ranges(firsts + rank * counts, counts)])
        return np.concatenate(parts, dtype=np.int64)

    def knows(self, split: Split, steps: range) -> bool:
        """Tell whether `step_stats` would neither wait nor plan."""
        if self._lock.locked() or split is not self._split:
            return False
        step = steps.start
        for known, *_ in self._known.copy():
            step = known.stop if step in known else step
        return step >= steps.stop

    def _parts(self, split: Split, steps: range) -> Iterator[tuple[_Known, slice]]:
        """Yield what covers some steps, and where in each they are."""
        while steps:
            known = self._covering(split, steps.start)
            own = steps[: known.steps.stop - steps.start]
            yield known, slice(own.start - known.steps.start, own.stop - known.steps.start)
            steps = steps[len(own) :]

    def _covering(self, split: Split, step: int) -> _Known:
        with self._lock:
            if split is not self._split:
                self._split, self._kept_bytes = split, 0
                self._known.clear()
            latest_first: Iterator[_Known] = reversed(self._known)
            if known := next((each for each in latest_first if step in each.steps), None):
                return known
            started, rows = time.thread_time(), self._block_size.rows
            block = Block.starting(split, self.shard_resolver, step, most_rows=rows)
            self._keep(planned := _Known.of(block))
            self._block_size.adapt(block, started)
            return planned

    def _keep(self, known: _Known) -> None:
        self._known.append(known)
        self._kept_bytes += known.order.nbytes
        while len(self._known) > _KEPT_BLOCKS or self._kept_bytes > _KEPT_BYTES:
            self._kept_bytes -= self._known.popleft().order.nbytes
