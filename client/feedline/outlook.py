"""Outlook: a job's batch sizes, epoch and mixture at a step, known without reading a batch."""

import math
from dataclasses import dataclass

from feedline.errors import InvalidError
from feedline.v1 import feedline_pb2 as pb


@dataclass(frozen=True)
class Shape:
    """The size of a job's batches from some step on."""

    step: int
    batch_sizes: tuple[int, ...]
    seq_len: int | None
    """None in modes `rows` and `bucket`."""


@dataclass(frozen=True)
class Outlook:
    """A job at a loader's next step, as its log stands."""

    step: int
    batch_sizes: tuple[int, ...]
    """Rows per step over all ranks: one item, or one for each bucket."""
    fields: tuple[str, ...]
    epoch: int
    epoch_start: int
    steps_per_epoch: int | None
    """None if the job streams a source, and does not give one."""
    end: int | None
    """The first step that the job, or the evaluation, does not have."""
    shares: dict[str, float]
    epochs: dict[str, float]
    """How often each source of known size has been passed through."""
    mode: str = ""
    vocabulary: str = ""
    """A hash of the tokenizer's vocabulary. Empty if the job has no model's tokenizer."""
    seq_len: int | None = None
    later_shapes: tuple[Shape, ...] = ()
    """The batch sizes and lengths that changes bring after `step`."""
    fixed_epochs: bool = False
    """Whether the length of an epoch is given. If not, a new shape alters it."""

    @classmethod
    def of(cls, opened: pb.Opened) -> "Outlook":
        """Read the server's description."""
        sources = sorted(opened.sources.items())
        shapes = [Shape(s.step, tuple(s.batch_sizes), s.seq_len or None) for s in opened.shapes]
        return cls(
            opened.step,
            tuple(opened.batch_sizes),
            tuple(opened.fields),
            opened.epoch.number,
            opened.epoch.start,
            opened.epoch.length or None,
            opened.end if opened.HasField("end") else None,
            {name: source.share for name, source in sources},
            {name: source.epochs for name, source in sources if source.HasField("epochs")},
            opened.mode,
            opened.vocabulary,
            shapes[0].seq_len if shapes else None,
            tuple(shapes[1:]),
            opened.fixed_epochs,
        )

    def check_divides(self, world_size: int, parts: int) -> None:
        """Refuse a number of micro-batches that would not all have as many rows."""
        shapes = Shape(self.step, self.batch_sizes, self.seq_len), *self.later_shapes
        own = [
            (s.step, rows // world_size)
            for s in shapes
            for rows in s.batch_sizes
            if rows % world_size == 0
        ]
        if uneven := [(step, rows) for step, rows in own if rows % parts]:
            (step, rows), common = uneven[0], math.gcd(*(rows for _, rows in own))
            fitting = [n for n in range(1, common + 1) if common % n == 0]
            when = "in a step" if step == self.step else f"from step {step} on"
            raise InvalidError(
                f"Each rank has {rows} rows {when}, which do not divide into {parts} "
                f"micro-batches. Use one of {', '.join(map(str, fitting))}."
            )
