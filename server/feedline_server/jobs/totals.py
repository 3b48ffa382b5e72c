"""What a rank needs to know of the other ranks' rows, worked out once for all of them."""

import threading
from collections import deque
from typing import NamedTuple

import numpy as np

from feedline_server.jobs.blocks import Block, Ints
from feedline_server.jobs.plan import Plan

_KEPT_BLOCKS = 1024


class _Known(NamedTuple):
    steps: range
    labelled: Ints


class Totals:
    """Figures of whole steps of one job, kept while its ranks pass through them."""

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._known: deque[_Known] = deque(maxlen=_KEPT_BLOCKS)
        self._lock = threading.Lock()

    def labelled(self, plan: Plan, steps: range) -> Ints:
        """Count the labelled tokens of each step."""
        parts = []
        while steps:
            known = self._covering(plan, steps.start)
            first = steps.start - known.steps.start
            parts.append(known.labelled[first : first + len(steps)])
            steps = steps[len(parts[-1]) :]
        return np.concatenate(parts)

    def _covering(self, plan: Plan, step: int) -> _Known:
        with self._lock:
            if plan is not self._plan:
                self._plan = plan
                self._known.clear()
            for known in reversed(self._known):
                if step in known.steps:
                    return known
            block = Block(plan, step)
            self._known.append(_Known(block.steps, block.labelled))
            return self._known[-1]
