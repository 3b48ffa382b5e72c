"""What the ranks of the Lightning tests run."""

import os
import signal

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from feedline import InvalidError, Loader
from feedline.integrations.lightning import FeedlineDataModule


class Model(LightningModule):
    """Has dropout and a schedule, and notes what it is given."""

    def __init__(self, seeded=True):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(2, 16), nn.Dropout(0.5), nn.Linear(16, 1))
        self.seeded, self.rows, self.held_out = seeded, {}, []

    def training_step(self, batch, index):
        if self.seeded:
            torch.manual_seed(hash((self.global_step, index, self.global_rank)))
        self.rows.setdefault(self.global_step, []).extend(batch["id"])
        inputs = torch.tensor([[ord(row[0]) - 97.0, int(row[1:]) / 10] for row in batch["id"]])
        return (self.net(inputs) - 1).square().mean()

    def on_validation_start(self):
        self.held_out = []

    def validation_step(self, batch, index):
        valid = self.trainer.datamodule.eval_loader.last.valid
        self.held_out += [row for row, real in zip(batch["id"], valid, strict=True) if real]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        steps = self.trainer.estimated_stepping_batches  # This makes Lightning open the data early.
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Script(Callback):
    """Reweights before step 4, and saves a checkpoint or dies at each point that it is told to."""

    def __init__(self, folder=None, die_at=None):
        self.folder, self.die_at = folder, die_at

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        whole = (index + 1) % trainer.accumulate_grad_batches == 0
        if whole and trainer.global_step == 4:
            trainer.datamodule.loader.change(weights={"a": 0, "b": 1})
        self.reach(trainer, "step" if whole else "inside")

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.reach(trainer, "validation")

    def on_train_epoch_end(self, trainer, module):
        self.reach(trainer, "epoch")

    def reach(self, trainer, kind):
        point = f"{kind}-{trainer.global_step}"
        if self.folder:
            trainer.save_checkpoint(self.folder / point)
        if point == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)


def new_trainer(*callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": int(os.environ["WORLD_SIZE"]),
        "accumulate_grad_batches": 2,
        "max_epochs": 3,
        "enable_checkpointing": any(isinstance(each, ModelCheckpoint) for each in callbacks),
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "logger": False,
    }
    return Trainer(callbacks=list(callbacks), **defaults | options)


def fit(address, job, checkpoint=None, *, callbacks=(), seeded=True, evaluate=True, **options):
    model, trainer = Model(seeded), new_trainer(*callbacks or [Script()], **options)
    with Loader(address, job, start_step=0) as loader, Loader(address, job, split="eval") as held:
        data = FeedlineDataModule(loader, held if evaluate else None)
        trainer.fit(model, data, ckpt_path=checkpoint)
    weights = [each.tolist() for each in model.parameters()]
    return {"weights": weights, "rows": model.rows, "held_out": model.held_out}


def fit_and_resume(address, job, folder, points, options):
    whole = fit(address, job, callbacks=[Script(folder)], **options)
    return whole, {point: fit(address, job, folder / point, **options) for point in points}


def fit_with(address, job, checkpoint, options):
    return fit(address, job, checkpoint, **options)


def fit_and_die(address, job, folder, point):
    fit(address, job, callbacks=[Script(folder, point)])


def resume_twice_with_lightnings_own_checkpoints(address, job, folder):
    last = None
    for steps in (2, 4, 9):
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
        callbacks = [Script(), saver, StopAt(steps)]
        result = fit(address, job, last, callbacks=callbacks)
        last = saver.best_model_path
    return result


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step >= self.step


def resume_a_bare_loader(address, job, folder):
    """The rows of a resume at the checkpoint's step, and the refusal of one at step 0."""

    def fit_bare(checkpoint, epochs, start):
        model, trainer = Model(), new_trainer(max_epochs=epochs, limit_val_batches=0)
        with Loader(address, job, start_step=start, micro_batches=2) as loader:
            trainer.fit(model, loader, ckpt_path=checkpoint)
            trainer.save_checkpoint(folder / f"bare-{epochs}")
        return model.rows

    fit_bare(None, 1, 0)
    with pytest.raises(InvalidError) as caught:
        fit_bare(folder / "bare-1", 2, 0)
    return fit_bare(folder / "bare-1", 2, 3), str(caught.value)


def fit_across_sizes(address, fixed_epochs, derived_epochs):
    """The rows of a run that can follow a new batch size, and the refusal of one that cannot."""
    with pytest.raises(InvalidError) as caught:
        fit(address, derived_epochs, evaluate=False)
    return fit(address, fixed_epochs, evaluate=False, max_epochs=1)["rows"], str(caught.value)


def refusals(address, job, folder):
    def refusal(checkpoint=None, loader=None, **options):
        with (
            Loader(address, job, start_step=0, **loader or {}) as given,
            pytest.raises(InvalidError) as caught,
        ):
            new_trainer(**options).fit(Model(), FeedlineDataModule(given), ckpt_path=checkpoint)
        return str(caught.value)

    foreign = new_trainer(max_steps=1, limit_val_batches=0)
    foreign.fit(Model(), iter([{"id": ["a1"]}] * 4))
    foreign.save_checkpoint(folder / "foreign")
    return {
        "checkpoint": refusal(folder / "foreign"),
        "world size": refusal(loader={"rank": 0, "world_size": 2}),
        "accumulation": refusal(accumulate_grad_batches=3),
        "micro_batches": refusal(loader={"micro_batches": 4}),
        "limit": refusal(limit_train_batches=3),
    }
