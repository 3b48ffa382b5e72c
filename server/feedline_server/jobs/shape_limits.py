"""Which shapes readers can follow. A *shape* is a batch size and a `seq_len`.

A training loop that met a shape that it cannot use would fail in mid-run. So each reader states its
limits when it opens. They are checked against the job's shapes then, and against each change of
shape for as long as it is in a run. Both are transactions, so neither can overtake the other.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from feedline_server.errors import Invalid


@dataclass(frozen=True)
class ShapeLimits:
    """See `ShapeLimits` in the proto. It is stored as JSON, so its fields keep their names."""

    rows_multiple: int = 1
    fixed_batch_size: str = ""
    fixed_seq_len: str = ""


def strictest(limits: Iterable[ShapeLimits | None]) -> ShapeLimits | None:
    """Return the limits that hold all of these. None stands for a reader that has stated none."""
    distinct = set(limits)
    if len(stated := [each for each in distinct if each]) < len(distinct):
        return None
    return ShapeLimits(
        math.lcm(*(each.rows_multiple for each in stated)),
        max((each.fixed_batch_size for each in stated), default=""),
        max((each.fixed_seq_len for each in stated), default=""),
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
    for key, value, reason in (
        ("batch_size", batch_size, limits.fixed_batch_size),
        ("seq_len", seq_len, limits.fixed_seq_len),
    ):
        if value and reason:
            raise Invalid(f"The run cannot follow a change to {key} {value}. {reason}")
    if batch_size:
        check_rows([batch_size], ranks, limits.rows_multiple)


def check_rows(batch_sizes: Sequence[int], ranks: int, multiple: int = 1) -> None:
    """Refuse sizes that do not give all ranks equally many rows, a multiple of `multiple`."""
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
    common = math.gcd(*batch_sizes)
    worlds = [n for n in range(1, common + 1) if common % n == 0]
    raise Invalid(
        f"batch_size {rows} does not divide over {ranks} ranks, so they would take different "
        f"numbers of rows.\nUse a batch_size of {sizes}, or a world size of {_either(worlds)}."
    )


def _either(numbers: list[int]) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last
