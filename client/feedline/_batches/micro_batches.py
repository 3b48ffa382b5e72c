"""Dividing a rank's rows of a step into micro-batches."""

from collections import deque
from typing import NamedTuple

from feedline._batches.frame import Frame
from feedline.errors import InvalidError


class MicroBatch(NamedTuple):
    """One batch's worth of a frame: a rank's rows of a step, or a micro-batch of them."""

    frame: Frame
    step: int
    rows: range


class PendingStep(deque[MicroBatch]):
    """The micro-batches that are left of a step that has been begun."""

    def check_empty(self, action: str) -> None:
        """Refuse what can only be done between two steps."""
        if self:
            raise InvalidError(
                f"{action} needs a whole step, and {len(self)} micro-batch(es) of step "
                f"{self[0].step} are yet to be yielded. Call it after the step's last one."
            )


def split_step(frame: Frame, step: int, parts: int) -> list[MicroBatch]:
    """Return a step's micro-batches. The server sends no step that does not divide into them."""
    rows = frame.rows[step - frame.start]
    if parts == 1:
        return [MicroBatch(frame, step, range(rows))]
    size = rows // parts
    return [MicroBatch(frame, step, range(first, first + size)) for first in range(0, rows, size)]
