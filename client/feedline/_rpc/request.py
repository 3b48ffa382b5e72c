"""From a Loader's arguments to what it asks of the server."""

from collections.abc import Iterable

from feedline._checks import whole_number
from feedline._wire import FEATURES, LONGEST_REASON
from feedline.errors import InvalidError
from feedline.v1 import feedline_pb2 as pb

MOST_ROWS = 2**31


def open_request(
    job: str, split: str, start_step: int | None, observe: bool, fields: object, sources: object
) -> pb.Open:
    """Check the arguments that say what to read, and return an Open that has no rank yet."""
    if not isinstance(job, str):
        raise InvalidError(f"job must be the name of a job on the server, not {job!r}.")
    if split not in ("train", "eval"):
        raise InvalidError(f"split must be 'train' or 'eval', not {split!r}.")
    if split == "eval" and start_step is not None:
        raise InvalidError("An evaluation always starts at its beginning. Remove start_step.")
    if split == "train" and sources is not None:
        raise InvalidError("sources picks what to evaluate on. Pass split='eval' with it.")
    return pb.Open(
        job=job,
        start=None if start_step is None else position_at("start_step", start_step),
        observe=bool(observe) or split == "eval",
        evaluate=split == "eval",
        sources=names("sources", sources),
        fields=names("fields", fields),
        features=FEATURES,
    )


def shape_limits(
    rows_multiple: int, batch_size: int | None, seq_len: int | None, reason: str
) -> pb.ShapeLimits:
    """Check the arguments of `Loader.limit_shapes`."""
    if not (isinstance(reason, str) and len(reason) <= LONGEST_REASON):
        raise InvalidError(f"reason must be text of at most {LONGEST_REASON} characters.")
    sizes = {"rows_multiple": rows_multiple, "batch_size": batch_size, "seq_len": seq_len}
    given = {
        n: whole_number(n, size, 1, MOST_ROWS) for n, size in sizes.items() if size is not None
    }
    return pb.ShapeLimits(reason=reason, **given)


def position_at(argument: str, step: int) -> pb.Position:
    """Check a step."""
    return pb.Position(step=whole_number(argument, step))


def names(argument: str, given: object) -> pb.Names | None:
    """Check a list of names."""
    if given is None:
        return None
    if isinstance(given, Iterable) and not isinstance(given, str):
        listed = list(given)
        if all(isinstance(name, str) for name in listed):
            return pb.Names(names=listed)
    raise InvalidError(f"{argument} must be a list of names, not {given!r}.")
