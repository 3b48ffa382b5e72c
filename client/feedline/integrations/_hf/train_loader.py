"""Adapters that align the steps and epochs of Hugging Face's Trainer with the job's."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from transformers.trainer_callback import CallbackHandler

from feedline._batches.pipeline import Batch
from feedline.errors import InvalidError
from feedline.loader import Loader
from feedline.outlook import Outlook

logger = logging.getLogger("feedline")


class TrainLoader:
    """The `train_dataloader` of one call of `train()`. The Trainer's step N is the job's step N.

    It is no DataLoader, so nothing shards it again, reads ahead or draws from torch's generator.
    A change is durable and is known by its number within its step, so a resumed run must make
    exactly the calls that its checkpoint does not cover. `phase` records how far the events got.
    """

    def __init__(
        self, loader: Loader, args: Any, saved: dict[str, Any] | None, repeats: int
    ) -> None:
        if saved:
            loader.load_state_dict(saved["loader"])
        else:
            loader.seek(0)
        loader.micro_batches = args.gradient_accumulation_steps // repeats
        self.loader, self.outlook = loader, loader.outlook()
        self._asked = [args.max_steps, args.num_train_epochs]
        self.steps: int = _planned_steps(args, self.outlook)
        """The steps that the learning rate's schedule is laid over."""
        if saved and saved["asked"] == self._asked and saved["steps"] > self.outlook.step:
            self.steps = saved["steps"]
        self.phase: Literal["open", "ending", "ended"] = saved["phase"] if saved else "ended"
        """Whether the epoch is under way, has had its last step, or has had `on_epoch_end` too."""
        self.resuming = self.muted = saved is not None
        self.paused = self.saving = False

    def __iter__(self) -> Iterator[Batch]:
        return iter(()) if self.paused else self.loader

    def __len__(self) -> int:
        return (self.loader.outlook().steps_per_epoch or self.steps) * self.loader.micro_batches

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint holds."""
        position = {"loader": self.loader.state_dict(), "phase": self.phase}
        return position | {"steps": self.steps, "asked": self._asked}

    def epochs_done(self) -> float:
        """Return the job's epochs up to the end of the last step. It needs no network."""
        return self.loader.epochs_done(self.steps)  # A job without epochs is one epoch.

    @contextmanager
    def running(self) -> Iterator[None]:
        """Guard the loader's changes, and at the end leave the run, which stores the cursor."""
        try:
            with self.loader.intercept_changes(self._guard_change), self.loader.running():
                yield
        finally:
            self.loader.limit_shapes()

    def _guard_change(self, change: dict[str, Any], send: Callable[[dict[str, Any]], Any]) -> Any:
        if self.saving:
            raise InvalidError(
                "A change from on_save comes after its checkpoint, so a resumed run would not "
                "repeat it. Make it from on_step_end, on_evaluate or an epoch's event."
            )
        if self._asked[0] <= 0 and any(change.get(key) for key in ("steps", "steps_per_epoch")):
            raise InvalidError(
                f"The Trainer took its {self.steps} steps from the job and laid the learning rate "
                "over them. To change `steps` or `steps_per_epoch`, set max_steps yourself."
            )
        if self.muted:
            logger.info("Ignoring a change from an event that an unbroken run would not have.")
            return None
        return send(change)


class EpochCallbackHandler(CallbackHandler):  # type: ignore[misc]
    """Ends the Trainer's epochs where the job's end, and takes up a checkpoint's phase.

    To the Trainer an epoch is longer than the whole run, and is always stopped early. So epochs
    may differ in length, and a resume never skips one.
    """

    train_loader: TrainLoader

    def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> Any:
        outlook = self.train_loader.outlook
        left = (self.train_loader.steps - outlook.epoch_start) / (
            outlook.steps_per_epoch or self.train_loader.steps
        )
        state.num_train_epochs = outlook.epoch + math.ceil(left)
        return super().on_train_begin(args, state, control, **more)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **more: Any) -> Any:
        train_loader = self.train_loader
        done = state.global_step >= train_loader.steps
        train_loader.paused = done or (train_loader.resuming and train_loader.phase != "open")
        if train_loader.paused:
            # An epoch of no steps restores the random state and leads to any on_epoch_end owed.
            control.should_epoch_stop, control.should_training_stop = True, done
            control.should_save = False
        else:
            train_loader.phase = "open"
            control = super().on_epoch_begin(args, state, control, **more)
        train_loader.resuming = train_loader.muted = False
        return control

    def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> Any:
        state.epoch = self.train_loader.epochs_done()
        control.should_epoch_stop |= state.epoch.is_integer()
        control = super().on_step_end(args, state, control, **more)
        if control.should_epoch_stop:
            self.train_loader.phase = "ending"
        return control

    def on_epoch_end(self, args: Any, state: Any, control: Any, **more: Any) -> Any:
        train_loader = self.train_loader
        if train_loader.phase == "ended":
            return control
        # The Trainer also calls this when it stops in mid-epoch, where a later run may go on.
        train_loader.muted = train_loader.phase == "open" and control.should_training_stop
        control = super().on_epoch_end(args, state, control, **more)
        train_loader.phase, train_loader.muted = "open" if train_loader.muted else "ended", False
        return control

    def on_save(self, args: Any, state: Any, control: Any, **more: Any) -> Any:
        self.train_loader.saving = True
        control = super().on_save(args, state, control, **more)
        self.train_loader.saving = False
        return control


def _planned_steps(args: Any, outlook: Outlook) -> int:
    """Return max_steps, or else the steps of a num_train_epochs that is set, or else the job's."""
    if args.max_steps > 0:
        return int(args.max_steps)
    if outlook.end is not None and args.num_train_epochs == type(args).num_train_epochs:
        return outlook.end
    if outlook.steps_per_epoch is None:
        raise InvalidError(
            "The job streams a source, so the length of an epoch is unknown. Set max_steps, or "
            "give the job `steps` or `steps_per_epoch`."
        )
    epochs: float = args.num_train_epochs - outlook.epoch
    return outlook.epoch_start + math.ceil(epochs * outlook.steps_per_epoch)
