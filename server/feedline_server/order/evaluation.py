"""The order of an evaluation: every sample once, and as many steps on one rank as on another."""

from collections.abc import Sequence

import numpy as np

from feedline_server.order.mixture_spec import Source
from feedline_server.order.phase import Draws
from feedline_server.order.shuffle import Ints


class EvalOrder:
    """Goes through the buckets in turn, and in each through the sources in turn.

    A bucket's last step is filled up with copies of its last sample, marked as not valid. Copies
    rather than blanks, because some models cannot take a row that is all padding.
    """

    def __init__(self, sources: Sequence[Source], rows: Sequence[int]) -> None:
        self.sources, self.rows = sources, tuple(rows)
        self._sizes = np.array([source.sizes for source in sources], np.int64)
        self._first_steps = np.append(0, np.cumsum(-(-self._sizes.sum(axis=0) // rows)))
        self.steps = int(self._first_steps[-1])

    def steady_until(self, step: int) -> int:
        """Return the first step of the next bucket."""
        return int(self._first_steps[self._bucket(step) + 1])

    def draws(self, steps: range, rank: int = 0, world_size: int = 1) -> Draws:
        """Return one rank's rows of some steps of one bucket."""
        bucket = self._bucket(steps.start)
        rows = self.rows[bucket]
        own = rows // world_size
        turns = np.arange(steps.start, steps.stop) - self._first_steps[bucket]
        positions = (turns[:, None] * rows + rank * own + np.arange(own)).ravel()
        ends: Ints = np.cumsum(self._sizes[:, bucket])
        valid, positions = positions < ends[-1], np.minimum(positions, ends[-1] - 1)
        source = np.searchsorted(ends, positions, "right")
        # Counted back from the end of the source's own samples in this bucket.
        sample = self._sizes[:, : bucket + 1].sum(axis=1)[source] - (ends[source] - positions)
        zeros = np.zeros_like(sample)
        return Draws(np.full(len(steps), own), source, sample, zeros, zeros, valid)

    def _bucket(self, step: int) -> int:
        return int(np.searchsorted(self._first_steps, step, "right")) - 1
