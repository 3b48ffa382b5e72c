"""Which shapes readers can follow. A *shape* is a batch size and a `seq_len`.

A training loop that met a shape that it cannot use would fail in mid-run. So each reader states its
limits when it opens. They are checked against the job's shapes then, and against each change of
shape for as long as it is in a run. Both are transactions, so neither can overtake the other.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from feedline_server.errors import Invalid
from feedline_server.order import Shape


@dataclass(frozen=True)
class ShapeLimits:
    """See `ShapeLimits` in the proto. It is stored as JSON, so its fields keep their names."""

    rows_multiple: int = 1
    batch_size: int = 0
    seq_len: int = 0
    reason: str = ""


def strictest(limits: Iterable[ShapeLimits | None]) -> ShapeLimits | None:
    """Return the limits that hold all of these. None stands for a reader that has stated none."""
    distinct = set(limits)
    if len(stated := [each for each in distinct if each]) < len(distinct):
        return None
    return ShapeLimits(
        math.lcm(*(each.rows_multiple for each in stated)),
        # Those that fix a value agree on it, since each was checked against the same job.
        max((each.batch_size for each in stated), default=0),
        max((each.seq_len for each in stated), default=0),
        max((each.reason for each in stated), default=""),
    )


def check_shape(
    limits: ShapeLimits | None, ranks: int, batch_size: int | None, seq_len: int | None
) -> None:
    """Refuse a new batch size or `seq_len` that a run's readers cannot follow."""
    if batch_size is None and seq_len is None:
        return
    if limits is None:
        raise Invalid(
            f"The run cannot follow a new {'batch_size' if batch_size else 'seq_len'}: one of its "
            "readers, or a replica that serves the job, is of release 0.1.0. Upgrade the feedline "
            "package on the trainers and the servers."
        )
    for key, value, fixed in (
        ("batch_size", batch_size, limits.batch_size),
        ("seq_len", seq_len, limits.seq_len),
    ):
        if value and fixed and value != fixed:
            raise Invalid(f"The run takes only {key} {fixed}, not {value}. {limits.reason}")
    if batch_size:
        check_rows([batch_size], ranks, limits.rows_multiple)


def check_reader(
    limits: ShapeLimits | None, ranks: int, start: Shape, shapes: Sequence[Shape]
) -> None:
    """Refuse a reader that began with one shape unless it can take all of some others."""
    every_size = [rows for shape in shapes for rows in shape.rows]
    for shape in shapes:
        try:
            check_rows(shape.rows, ranks, limits.rows_multiple if limits else 1, every_size)
            batch_size = shape.rows[0] if limits or shape.rows != start.rows else None
            seq_len = shape.seq_len if limits or shape.seq_len != start.seq_len else None
            check_shape(limits, ranks, batch_size, seq_len)
        except Invalid as error:
            if shape.step <= start.step:
                raise
            raise Invalid(f"The job's shape changes at step {shape.step}. {error}") from None


def check_rows(
    batch_sizes: Sequence[int], ranks: int, multiple: int = 1, others: Sequence[int] = ()
) -> None:
    """Refuse sizes that do not give all ranks equally many rows, a multiple of `multiple`.

    The world sizes that the error suggests suit the `others` too.
    """
    unit = ranks * multiple
    if (rows := next((size for size in batch_sizes if size % unit), None)) is None:
        return
    sizes = _either([size for size in (rows // unit * unit, rows // unit * unit + unit) if size])
    if rows % ranks == 0:
        raise Invalid(
            f"batch_size {rows} gives each of {ranks} rank(s) {rows // ranks} rows, which do not "
            f"divide into its micro-batches: they must be a multiple of {multiple}.\n"
            f"Use a batch_size of {sizes}."
        )
    common = math.gcd(*batch_sizes, *others)
    worlds = [n for n in range(1, common + 1) if common % n == 0]
    raise Invalid(
        f"batch_size {rows} does not divide over {ranks} ranks, so they would take different "
        f"numbers of rows.\nUse a batch_size of {sizes}, or a world size of {_either(worlds)}."
    )


def _either(numbers: list[int]) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last
