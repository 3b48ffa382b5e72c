"""Hugging Face's Trainer, and its subclasses, on a Feedline job."""

import sys
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from transformers import Trainer
from transformers.trainer_utils import denumpify_detensorize, get_last_checkpoint

from feedline.errors import InvalidError
from feedline.integrations._hf import checks, packing
from feedline.integrations._hf.evaluation import EvalLoader
from feedline.integrations._hf.train_loader import EpochCallbackHandler, TrainLoader, logger
from feedline.integrations._hf.trl import collator_for
from feedline.loader import Loader

__all__ = ["FeedlineTrainer", "FeedlineTrainerMixin"]

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


class FeedlineTrainerMixin(_Base):  # type: ignore[misc,valid-type]
    """Makes a Trainer read from a loader. Name it before the Trainer among the bases.

    The Trainer's step N is the job's step N. A collator turns each batch into inputs for the kind
    of Trainer at hand, and the mixin weights their losses so that a step's is one exact mean.

    Args:
        loader: The job to train on. Callbacks reach it as `train_dataloader.loader`.
        eval_loader: A loader with `split="eval"`, in place of `eval_dataset`.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *,
        loader: Loader,
        eval_loader: Loader | None = None,
        **options: Any,
    ) -> None:
        checks.check_trainer(type(self), FeedlineTrainerMixin)
        checks.check_options(options, args)
        checks.check_loader("loader", loader, "train")
        checks.check_parallelism(getattr(args, "parallelism_config", None), loader)
        self.loader = loader
        self._collator = collator_for(self, args)
        if eval_loader is not None:
            checks.check_loader("eval_loader", eval_loader, "eval")
            self._collator.check_evaluation()
            if options.get("eval_dataset") is not None:
                raise InvalidError("Pass eval_loader or eval_dataset, not both.")
        with self._collator.constructing(args) as dataset:
            options["train_dataset"] = dataset
            if eval_loader is not None:
                options["eval_dataset"] = dataset
            super().__init__(model=model, args=args, **options)
        # A launcher's configuration reaches the accelerator without passing through `args`.
        checks.check_parallelism(self.accelerator.parallelism_config, loader)
        if eval_loader is not None:
            self.eval_dataset = eval_loader
        self.callback_handler: Any = EpochCallbackHandler(
            self.callback_handler.callbacks,
            self.model,
            self.processing_class,
            self.optimizer,
            self.lr_scheduler,
        )
        self._evaluation: EvalLoader | None = None
        self._mean_weight: Any = None
        self._probed = False

    def train(self, resume_from_checkpoint: Any = None, *given: Any, **options: Any) -> Any:
        """Train from the job's step 0, or from a checkpoint's step."""
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        saved = checks.saved_state(checkpoint) if checkpoint else None
        checks.check_rank(self.loader, self.args, self._data_ranks())
        train_loader = self.callback_handler.train_loader = TrainLoader(
            self.loader, self.args, saved, self._collator.repeats
        )
        checks.check_tokenizer(train_loader.outlook, self.processing_class)
        self._collator.start_training(train_loader.outlook, self._data_ranks())
        checks.limit_shapes(self.loader, train_loader.outlook, self.args)
        with train_loader.running():
            return super().train(checkpoint or resume_from_checkpoint, *given, **options)

    def get_train_dataloader(self) -> Any:
        """Return the TrainLoader during `train()`, and otherwise the loader."""
        return self.callback_handler.train_loader if self.is_in_train else self.loader

    def get_resumed_dataloader(self, dataloader: TrainLoader, num_batches: int) -> TrainLoader:
        """Skip nothing: the loader is at the checkpoint's step."""
        return dataloader

    def set_initial_training_values(self, args: Any, dataloader: TrainLoader) -> tuple[int, ...]:
        """Describe endless epochs that outlast the run, for `EpochCallbackHandler` to cut short."""
        steps, outlook = dataloader.steps, dataloader.outlook
        rows, epoch = self.get_total_train_batch_size(args), max(steps, outlook.step) + 1
        batches = epoch * args.gradient_accumulation_steps
        samples = (outlook.steps_per_epoch or steps) * rows
        return sys.maxsize, epoch, samples, steps * rows, rows, batches, steps

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """Read a step, and weigh it if the Trainer does not. Stop at the job's end."""
        collator, train_loader = self._collator, self.callback_handler.train_loader
        read = list(islice(epoch_iterator, num_batches // collator.repeats))
        inputs = [collator(batch) for batch in read for _ in range(collator.repeats)]
        if read and not self._probed:
            self._probed = True
            packing.warn_of_leaks(self, read[0], train_loader.outlook.mode)
        batches, items = super().get_batch_samples(iter(inputs), num_batches, device)
        self._mean_weight = None
        if not batches and not train_loader.paused:
            self._stop_at_the_end()
        elif batches and items is None and collator.weight(batches[0]) is not None:
            own = torch.stack([collator.weight(batch) for batch in batches]).to(device)
            weights = self.accelerator.gather(own)
            self._mean_weight = weights.sum().clamp(min=1) / len(weights)
        return batches, items

    def compute_loss(self, model: Any, inputs: Any, *given: Any, **options: Any) -> Any:
        """Weight a micro-batch by its tokens or examples, where its loss is only their mean."""
        weighted = self._mean_weight is not None and model.training
        weight = self._collator.weight(inputs) if weighted else None
        with self._collator.computing_loss(inputs) as own:
            loss = super().compute_loss(model, own, *given, **options)
        if weight is None or isinstance(loss, tuple) or self.loss_is_scaled_for_ga:
            return loss
        return torch.where(weight > 0, loss, 0) * weight / self._mean_weight

    def log(self, logs: dict[str, float], *given: Any, **options: Any) -> None:
        """Add the mixture and the wait for data to each log of the training loss."""
        if "loss" in logs:
            outlook = self.loader.outlook()
            logs |= {f"data/share/{name}": share for name, share in outlook.shares.items()}
            logs |= {f"data/epochs/{name}": count for name, count in outlook.epochs.items()}
            logs["data/wait_seconds"] = self.loader.waited
        super().log(logs, *given, **options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Wrap an evaluation loader in an EvalLoader. Leave other datasets to the Trainer."""
        loader = self.eval_dataset if eval_dataset is None else eval_dataset
        if not isinstance(loader, Loader):
            return super().get_eval_dataloader(eval_dataset)
        checks.check_loader("What is evaluated", loader, "eval")
        checks.check_rank(loader, self.args, self._data_ranks())
        checks.check_tokenizer(loader.outlook(), self.processing_class)
        self._collator.check_evaluation()
        if self.args.batch_eval_metrics or self.args.include_for_metrics:
            raise InvalidError(
                "With an eval_loader, compute_metrics gets all predictions and labels at once. "
                "Remove batch_eval_metrics and include_for_metrics."
            )
        return EvalLoader(loader, self._collator)

    def evaluation_loop(self, dataloader: Any, *given: Any, **options: Any) -> Any:
        """Let the Trainer run the model, and take the metrics from the evaluation's own count."""
        if not isinstance(dataloader, EvalLoader):
            return super().evaluation_loop(dataloader, *given, **options)
        self._evaluation = dataloader
        try:
            output = super().evaluation_loop(dataloader, *given, **options)
        finally:
            self._evaluation = None
        metrics, samples = dataloader.finish(self.compute_metrics)
        prefix = options.get("metric_key_prefix", "eval") + "_"
        for name, value in denumpify_detensorize(metrics).items():
            output.metrics[prefix + name.removeprefix(prefix)] = value
        return output._replace(num_samples=samples)

    def prediction_step(self, *given: Any, **options: Any) -> Any:
        """Hand a batch's results to the evaluation, so that the Trainer averages nothing."""
        loss, logits, labels = super().prediction_step(*given, **options)
        if self._evaluation is None:
            return loss, logits, labels
        if logits is not None and self.preprocess_logits_for_metrics:
            logits = self.preprocess_logits_for_metrics(logits, labels)
        self._evaluation.record(loss, logits, labels)
        return None, None, None

    def _get_num_items_in_batch(self, *given: Any) -> Any:
        # An evaluation weights each batch's own mean loss.
        if self._evaluation or (_may_ignore_item_count(self.model) and not self.compute_loss_func):
            return None
        return super()._get_num_items_in_batch(*given)

    def _prepare_dataset(self, dataset: Any, *given: Any, **options: Any) -> Any:
        # trl's evaluate() sends here whatever it is given.
        if isinstance(dataset, Loader):
            return dataset
        return super()._prepare_dataset(dataset, *given, **options)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *given: Any) -> None:
        others = {name: each for name, each in datasets.items() if not isinstance(each, Loader)}
        super()._reject_skip_prepare_without_labels(others, *given)

    def _save_checkpoint(self, *given: Any, **options: Any) -> None:
        self.state.stateful_callbacks[checks.STATE_KEY] = self.callback_handler.train_loader.state()
        super()._save_checkpoint(*given, **options)

    def _load_callback_state(self) -> None:
        del self.state.stateful_callbacks[checks.STATE_KEY]
        super()._load_callback_state()

    def _data_ranks(self) -> int:
        own = self._train_batch_size * self.args.gradient_accumulation_steps
        return int(self.get_total_train_batch_size(self.args) // own)

    def _stop_at_the_end(self) -> None:
        step, planned = self.state.global_step, self.state.max_steps
        logger.warning("The job ended at step %d, before the %d planned.", step, planned)
        self.control.should_training_stop = True
        self.control.should_save = self.args.save_strategy == "steps"


class FeedlineTrainer(FeedlineTrainerMixin, Trainer):  # type: ignore[misc]
    """Hugging Face's Trainer on a Feedline job."""


def _may_ignore_item_count(model: Any) -> bool:
    """Tell whether this is a model of transformers other than a decoder.

    Many, such as BERT and T5, accept `num_items_in_batch` and return their mean loss all the same.
    The Trainer then sums the losses of a step's micro-batches and ranks, where it should average.
    """
    return hasattr(model, "can_generate") and bool(
        model.config.is_encoder_decoder or not model.can_generate()
    )
