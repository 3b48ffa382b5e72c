"""Training with Lightning, so that every checkpoint resumes at exactly the right batch."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, LightningDataModule

from feedline._batches.pipeline import Batch
from feedline.errors import InvalidError
from feedline.loader import Loader

_KEY = "feedline"


class FeedlineDataModule(LightningDataModule):  # type: ignore[misc]
    """Gives a Trainer a job's batches: `trainer.fit(model, FeedlineDataModule(loader))`.

    Lightning would save a bare loader's state, but does not load it at an epoch's end, nor after
    `estimated_stepping_batches`, and may ask for it in the middle of an accumulation. So the state
    goes through a callback, which this adds to the Trainer. The caller closes the loaders.
    """

    def __init__(self, loader: Loader, eval_loader: Loader | None = None) -> None:
        super().__init__()
        if loader.split != "train" or (eval_loader and eval_loader.split != "eval"):
            raise InvalidError("loader must have split='train', and eval_loader split='eval'.")
        self.loader, self.eval_loader = loader, eval_loader

    def setup(self, stage: str) -> None:
        """Check the loaders against the Trainer, and set the micro-batches of a step."""
        trainer = self.trainer
        for loader in filter(None, (self.loader, self.eval_loader)):
            _check_rank(loader, trainer)
        if stage != "fit":
            return
        per_step = trainer.accumulate_grad_batches
        if self.loader.micro_batches not in (1, per_step):
            raise InvalidError(
                f"The loader has micro_batches={self.loader.micro_batches}, but the Trainer has "
                f"accumulate_grad_batches={per_step}. Leave micro_batches out: the Trainer sets it."
            )
        self.loader.micro_batches = per_step
        self._callback = _CheckpointCallback(self.loader)
        others = [each for each in trainer.callbacks if not isinstance(each, _CheckpointCallback)]
        trainer.callbacks = [self._callback, *others]

    def train_dataloader(self) -> "_Epochs":
        """Return the training batches."""
        return _Epochs(self._callback, self.trainer)

    def val_dataloader(self) -> Any:
        """Return the evaluation, if there is one."""
        return self.eval_loader or []


class _CheckpointCallback(Callback):  # type: ignore[misc]
    """Keeps checkpoints on whole steps. They hold no gradients, so a step half done is redone."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._before_step: dict[str, Any] | None = None
        """The loader's state before the step in progress, if there is one."""

    def fetch(self) -> Batch | None:
        state = self._before_step or self.loader.state_dict()
        if (batch := next(self.loader, None)) is not None:
            self._before_step = state
        return batch

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        per_step, batches = self.loader.micro_batches, trainer.num_training_batches
        if trainer.accumulate_grad_batches != per_step:
            raise InvalidError(
                f"accumulate_grad_batches went from {per_step} to "
                f"{trainer.accumulate_grad_batches}, but an optimizer step is always one of the "
                "job's steps. Keep it constant."
            )
        if batches % per_step and not trainer.fast_dev_run:
            raise InvalidError(
                f"An epoch of {batches} batches would end inside a step of {per_step}. "
                f"Make limit_train_batches a multiple of {per_step}."
            )

    def on_train_batch_end(self, *_: Any) -> None:
        if self._before_step and self.loader.step > self._before_step["step"]:
            self._before_step = None

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        state = self._before_step or self.loader.state_dict()
        checkpoint[_KEY] = {"loader": state, "micro_batches": self.loader.micro_batches}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        if _KEY not in checkpoint:
            raise InvalidError(
                f"The checkpoint {trainer.ckpt_path} has no Feedline state, so it does not say "
                "where the data was. Load its weights with load_from_checkpoint(), give the Loader "
                f"start_step={checkpoint.get('global_step', 0)} or the step you want, and call "
                "fit() without ckpt_path."
            )
        self.loader.load_state_dict(checkpoint[_KEY]["loader"])
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        _recount(progress, checkpoint[_KEY]["micro_batches"], self.loader.micro_batches)


class _Epochs:
    """An epoch at each iteration. It has a length, or Lightning would read a batch ahead."""

    def __init__(self, callback: _CheckpointCallback, trainer: Any) -> None:
        self.loader, self._callback, self._trainer = callback.loader, callback, trainer
        outlook, self._length = self.loader.outlook(), len(self.loader)
        outlook.check_divides(self.loader.world_size, self.loader.micro_batches)
        if not outlook.fixed_epochs and len(outlook.batch_sizes) == 1:
            self.loader.limit_shapes(
                batch_size=outlook.batch_sizes[0],
                seq_len=outlook.seq_len,
                reason=(
                    "Lightning takes an epoch's length once, and a new shape would alter it. Give "
                    "the job a `steps_per_epoch`, and Lightning follows."
                ),
            )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        yield from iter(self._callback.fetch, None)
        self._trainer.should_stop = True  # The job has ended, and further epochs would be empty.

    # Lightning warns of a mid-epoch resume unless these exist. The callback does their work.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _recount(progress: dict[str, Any], old_per_step: int, new_per_step: int) -> None:
    """Round Lightning's counts of batches down to whole steps, in this run's micro-batches."""
    current = progress["current"]
    if current["ready"] > current["processed"] // old_per_step * old_per_step:
        progress["is_last_batch"] = False
    for counts in (progress["total"], current):
        whole = counts["processed"] // old_per_step * new_per_step
        lag = counts["processed"] - counts["completed"]  # It tells Lightning which hook saved.
        counts.update(ready=whole, started=whole, processed=whole, completed=whole - lag)


def _check_rank(loader: Loader, trainer: Any) -> None:
    sampler = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    rank, ranks = sampler["rank"], sampler["num_replicas"]
    if (loader.rank, loader.world_size) != (rank, ranks):
        raise InvalidError(
            f"The loader is rank {loader.rank} of {loader.world_size}, but the Trainer's process "
            f"is data-parallel rank {rank} of {ranks}, so rows would be lost or repeated. Pass "
            f"rank={rank}, world_size={ranks}, or leave both out and do not use the loader "
            "before fit() has started the processes."
        )
