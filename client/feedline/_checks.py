"""Checks of arguments, and that a loader is not used where it would give the wrong batches."""

import operator
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from feedline.errors import InvalidError
from feedline.v1 import feedline_pb2 as pb

IN_A_WORKER = (
    "A Loader cannot run in a DataLoader or be passed to another process: each worker would give "
    "the same batches. It batches, shards and prefetches by itself, so iterate over it directly, "
    "and prepare batches with Loader(transform=...). Do not wrap it even with num_workers=0: "
    "accelerator.prepare has rank 0 alone read such a DataLoader, and the other ranks' rows are "
    "lost. Trainer and Lightning take it through feedline.integrations."
)

forks = 0
"""Differs between a process and its forked children, and costs less to read than a process id."""


def _count_fork() -> None:
    global forks  # noqa: PLW0603
    forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


def whole_number(name: str, value: Any, least: int = 0, most: int = 10**15) -> int:
    """Check an argument."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not least <= number <= most:
        raise InvalidError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")
    return number


def check_shift(shift: bool, request: pb.Open) -> None:
    """Refuse to shift labels that are not asked for. A reader of no fields only keeps in step."""
    if shift and request.fields.names and "labels" not in request.fields.names:
        raise InvalidError("shift moves the labels, which `fields` leaves out. Add them to it.")


def check_not_in_a_worker() -> None:
    """Refuse to start inside a worker of torch's DataLoader."""
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info() is not None:
        raise InvalidError(IN_A_WORKER)


def caller_of_kind(kinds: type | tuple[type, ...]) -> Any:
    """Return the nearest object of these kinds of which a method is running, or None."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((each for each in callers if isinstance(each, kinds)), None)


def check_lightning_resume(batches_before: Callable[[], int]) -> None:
    """Refuse to serve a Lightning Trainer that resumes elsewhere than where the loader is.

    Lightning saves a loader's state, but does not always load it, and gives a loader no sign that
    it resumes. So the Trainer is looked for among the callers.
    """
    modules = (sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning"))
    if not (kinds := tuple(module.Trainer for module in modules if module)):
        return
    trainer = caller_of_kind(kinds)
    if trainer is None or not (trainer.training and trainer.ckpt_path):
        return
    # A loader without a length is read before the Trainer has restored its step.
    trained = trainer.global_step * trainer.accumulate_grad_batches
    if not trained or trained != batches_before():
        raise InvalidError(
            f"Lightning resumes from {trainer.ckpt_path} but has not loaded the loader's state, so "
            f"the data would go on at batch {batches_before()}. Pass FeedlineDataModule(loader) to "
            "fit(), from feedline.integrations.lightning. For a checkpoint that was written "
            "without it, call loader.seek(step) before fit()."
        )
