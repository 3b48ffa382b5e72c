"""Where a job's epochs begin and where it is set to end. Neither alters a batch."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from feedline_server.order.timeline import FOREVER


class Epoch(NamedTuple):
    """One of a job's epochs: a count of steps, which its sources' own epochs need not follow."""

    number: int
    start: int
    length: int

    @property
    def known_length(self) -> int | None:
        """Its length, unless it goes on for ever."""
        return None if self.length == FOREVER else self.length

    def at(self, step: int) -> "Epoch":
        """Return the epoch of a later step, if the length stays."""
        passed = (step - self.start) // self.length
        return Epoch(self.number + passed, self.start + passed * self.length, self.length)


class Shape(NamedTuple):
    """The size of a job's steps, from `step` on."""

    step: int
    rows: tuple[int, ...]
    """The batch size of each bucket. A job without buckets has one."""
    seq_len: int | None = None

    @property
    def tokens(self) -> int:
        """The tokens in a step with its padding; its rows, if they have no tokens."""
        return self.rows[0] * (self.seq_len or 1)

    def steps_for(self, tokens: int) -> int:
        """Count the steps that so many tokens fill. The last row need not be full."""
        return -(-tokens // (self.seq_len or 1)) // self.rows[0]

    def after(self, change: "Rescheduling") -> "Shape":
        """Return the shape from a change on."""
        rows = (change.batch_size,) if change.batch_size else self.rows
        return Shape(change.step, rows, change.seq_len or self.seq_len)


class Rescheduling(NamedTuple):
    """A new end, a new length of epochs or a new shape of steps, from `step` on."""

    step: int
    steps: int | None = None
    steps_per_epoch: int | None = None
    pass_size: int | None = None
    """If `steps_per_epoch` follows the data: how much there is, in the unit of `Shape.tokens`."""
    forgotten: int | None = None
    """If it follows the data: how much of what the running epoch has had is now excluded. In the
    same unit or, without a `pass_size`, in steps.
    """
    batch_size: int | None = None
    seq_len: int | None = None

    @property
    def reshapes(self) -> bool:
        """Whether steps get a new size."""
        return bool(self.batch_size or self.seq_len)


_ONE_ROW = Shape(0, (1,))


class EpochSchedule:
    """A job's epochs and end. What is set for a step past the end never comes about.

    Given a `pass_size`, an epoch is one pass through that much data, and given `tokens`, the job
    ends once it has had that many. A new shape works both out again for what is left.
    """

    def __init__(
        self,
        steps_per_epoch: int,
        steps: int | None,
        epochs: int | None,
        changes: Iterable[Rescheduling] = (),
        *,
        shape: Shape = _ONE_ROW,
        pass_size: int | None = None,
        tokens: int | None = None,
    ) -> None:
        self.end = steps if epochs is None else epochs * steps_per_epoch
        self.epochs = epochs
        """The epochs that set the end, unless a number of steps does."""
        self._steps, self._epochs = [0], [Epoch(0, 0, steps_per_epoch)]
        self._shape, self._pass_size, self._tokens_left = shape, pass_size, tokens
        self._used = 0
        """How much of its epoch's pass was used up where the shape begins."""
        self._end_by_tokens()
        for change in changes:
            if self.end is not None and change.step > self.end:
                break
            self._apply(change)

    def epoch_at(self, step: int) -> Epoch:
        """Return the epoch that holds a step."""
        return self._epochs[bisect_right(self._steps, step) - 1].at(step)

    def next_change(self, step: int) -> int | None:
        """Return the next step at which the length of epochs changes."""
        index = bisect_right(self._steps, step)
        return self._steps[index] if index < len(self._steps) else None

    def _apply(self, change: Rescheduling) -> None:
        step, start, before = change.step, self.epoch_at(change.step).start, self._shape
        carried = self._used if start < before.step else 0
        self._used = carried + (step - max(start, before.step)) * before.tokens
        self._shape = before.after(change)
        if self._tokens_left is not None:
            self._tokens_left -= (step - before.step) * before.tokens
        if change.steps_per_epoch is not None:
            self._pass_size = change.pass_size
        if self._pass_size is not None and (change.reshapes or change.steps_per_epoch):
            self._used = max(self._used - (change.forgotten or 0), 0)
            whole = max(1, self._shape.steps_for(self._pass_size))
            left = self._shape.steps_for(self._pass_size - self._used) if step > start else whole
            self._resize(step, left, whole)
        elif length := change.steps_per_epoch:
            self._resize(step, start + length - step + (change.forgotten or 0), length)
        if change.steps is not None:
            self.end, self.epochs, self._tokens_left = change.steps, None, None
        self._end_by_tokens()

    def _end_by_tokens(self) -> None:
        if self._tokens_left is not None:
            self.end = self._shape.step + max(0, -(-self._tokens_left // self._shape.tokens))

    def _resize(self, step: int, left: int, length: int) -> None:
        """Give the running epoch so many more steps, if any, and those after it a new length."""
        number, start, _ = self.epoch_at(step)
        kept = bisect_right(self._steps, step)
        del self._steps[kept:], self._epochs[kept:]
        stop = step + max(left, 0)
        if stop > step:
            self._steps.append(step)
            self._epochs.append(Epoch(number, start, stop - start))
        if stop == step or stop - start != length:
            self._steps.append(stop)
            self._epochs.append(Epoch(number + 1, stop, length))
        if self.epochs is not None:
            self.end = max(step, stop + (self.epochs - number - 1) * length)
