"""What a rank needs to know of the other ranks' rows, worked out once for all of them."""

import threading
import time
from collections import deque

import numpy as np

from feedline_server.jobs.batches.blocks import Block, BlockSize, Ints
from feedline_server.jobs.batches.splits import Split
from feedline_server.jobs.batches.streamed import ShardResolver

_KEPT_BLOCKS = 1024


class GlobalStepStats:
    """Each step's labelled tokens, longest row and longest target, over all ranks.

    A rank needs them to scale its loss and to pad as its peers do, and finding them means planning
    every rank's rows. So a replica does that once for all its readers of a job, and keeps the
    result while they pass through those steps. Frame threads and the event loop share it.
    """

    def __init__(self, shard_resolver: ShardResolver) -> None:
        self.shard_resolver = shard_resolver
        self._split: Split | None = None
        self._known: deque[tuple[range, Ints]] = deque(maxlen=_KEPT_BLOCKS)
        self._lock, self._block_size = threading.Lock(), BlockSize()

    def step_stats(self, split: Split, steps: range) -> Ints:
        """Return `Block.step_stats` for these steps, over all ranks."""
        parts = []
        while steps:
            known, step_stats = self._covering(split, steps.start)
            parts.append(step_stats[steps.start - known.start :][: len(steps)])
            steps = steps[len(parts[-1]) :]
        return np.concatenate(parts)

    def knows(self, split: Split, steps: range) -> bool:
        """Tell whether `step_stats` would neither wait nor plan."""
        if self._lock.locked() or split is not self._split:
            return False
        step = steps.start
        for known, _ in self._known.copy():
            step = known.stop if step in known else step
        return step >= steps.stop

    def _covering(self, split: Split, step: int) -> tuple[range, Ints]:
        with self._lock:
            if split is not self._split:
                self._split = split
                self._known.clear()
            for known in reversed(self._known):
                if step in known[0]:
                    return known
            started, rows = time.thread_time(), self._block_size.rows
            block = Block.starting(split, self.shard_resolver, step, most_rows=rows)
            self._known.append((block.steps, block.step_stats))
            self._block_size.adapt(block, started)
            return self._known[-1]
