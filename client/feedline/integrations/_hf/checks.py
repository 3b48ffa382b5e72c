"""Checks that refuse Trainer settings which contradict the Feedline job."""

import json
from pathlib import Path
from typing import Any

import transformers
from packaging.version import Version

from feedline._wire import hash_vocabulary
from feedline.errors import InvalidError
from feedline.integrations._hf.packing import PACKED_MODES
from feedline.loader import Loader
from feedline.outlook import Outlook

STATE_KEY = "Feedline"
"""Where the state lies among the `stateful_callbacks` of a checkpoint's trainer_state.json."""

_OLDEST_TRANSFORMERS = "5.26"

_REFUSED_ARGUMENTS = {
    "train_dataset": "the loader gives the data",
    "data_collator": "batches come ready made, and Loader(transform=...) can alter them",
    "formatting_func": "the source's `text` template does that",
}
_REFUSED_SETTINGS = {
    "dataloader_num_workers": (
        "each worker would give the same batches. Loader(workers=...) runs a transform in parallel"
    ),
    "auto_find_batch_size": "the job fixes the batch size",
    "ignore_data_skip": "a resume seeks, and skips nothing",
    "data_seed": "the job's `seed` sets the order",
    "shuffle_dataset": "the job's `shuffle` does that",
    "train_sampling_strategy": "the job's `shuffle` and `mode: bucket` do that",
    "sortish_sampler": "the job's `mode: bucket` does that",
    "padding_free": "Loader(flatten=True) does that, in a token mode",
    "precompute_ref_log_probs": "the records are not known ahead, since the job can change",
}
_REFUSED_FOR_ACCELERATE = dict.fromkeys(
    ("split_batches", "dispatch_batches"), "each rank reads its own rows"
)
REFUSED_IN_SFT = {
    **dict.fromkeys(("packing", "packing_strategy", "eval_packing"), "the job's `mode` does that"),
    "assistant_only_loss": "a source of `messages` labels only the assistant's turns",
    "completion_only_loss": "a source's `prompt` and `completion`, or `train_on`, set the labels",
    "chat_template_path": "the job's `chat_template` does that",
    "dataset_text_field": "the source's `text` names the column",
    "eos_token": "the job's tokenizer ends each document",
    "truncation_mode": "the job's `overlong` does that",
    "pad_to_multiple_of": "the job pads the rows",
}


def check_trainer(trainer: type, mixin: type) -> None:
    """Refuse a transformers that lacks the mixin's hooks, and a base that loads its own data."""
    if Version(transformers.__version__).release < Version(_OLDEST_TRANSFORMERS).release:
        raise InvalidError(
            f"Feedline's Trainer needs transformers {_OLDEST_TRANSFORMERS} or later, and this is "
            f"{transformers.__version__}. Run `pip install --upgrade transformers`."
        )
    for base in trainer.__mro__[trainer.__mro__.index(mixin) + 1 :]:
        known = base.__module__.startswith(("transformers.", "trl."))
        if not known and "get_train_dataloader" in vars(base):
            raise InvalidError(
                f"{base.__name__} has a get_train_dataloader of its own, which would never run. "
                "Remove that method, and alter batches with Loader(transform=...)."
            )


def check_options(options: dict[str, Any], args: Any) -> None:
    """Refuse the arguments of a Trainer, and the settings in its `args`, that would be ignored."""
    for name, reason in _REFUSED_ARGUMENTS.items():
        if options.get(name):
            raise InvalidError(f"Remove {name}: with Feedline, {reason}.")
    check_config(args, _REFUSED_SETTINGS)
    for name, reason in _REFUSED_FOR_ACCELERATE.items():
        if args and getattr(args.accelerator_config, name):
            raise InvalidError(f"Remove {name} from accelerator_config: with Feedline, {reason}.")


def check_config(args: Any, refused: dict[str, str]) -> None:
    """Refuse these settings, unless they are absent or have their defaults."""
    for name, reason in refused.items():
        if getattr(args, name, None) not in (None, getattr(type(args), name, None)):
            raise InvalidError(f"Remove {name}: with Feedline, {reason}.")


def check_parallelism(config: Any, loader: Loader) -> None:
    """Refuse a ParallelismConfig that would repeat batches, or join packed documents."""
    if config is None:
        return
    if config.sp_size > 1:
        raise InvalidError(
            "DeepSpeed Ulysses gathers a batch from each of its peers, and Feedline gives them all "
            "the same one, which would be trained on several times. Remove sp_size."
        )
    if config.cp_size > 1 and (mode := loader.outlook().mode) in PACKED_MODES:
        raise InvalidError(
            "accelerate's context parallelism drops the mask that keeps packed documents apart. "
            f"Remove cp_size, or give the job `mode: pad` in place of `mode: {mode}`."
        )


def check_tokenizer(outlook: Outlook, processing_class: Any) -> None:
    """Refuse a tokenizer other than the job's. It may have more tokens, such as one for padding."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    if not outlook.vocabulary or not hasattr(tokenizer, "get_added_vocab"):
        return
    vocabulary, added = dict(tokenizer.get_vocab()), tokenizer.get_added_vocab()
    oldest_first = sorted(added, key=added.get)
    while hash_vocabulary(vocabulary) != outlook.vocabulary:
        if not oldest_first or added[oldest_first[-1]] < len(vocabulary) - 1:
            raise InvalidError(
                f"The processing_class {tokenizer.name_or_path!r} has another vocabulary than the "
                "job's `tokenizer`, so the model would be saved with one that it was not trained "
                "on. Use the same tokenizer for both."
            )
        del vocabulary[oldest_first.pop()]


def check_loader(name: str, loader: object, split: str) -> None:
    """Refuse what is not a loader of tensors from the start of this split."""
    if not isinstance(loader, Loader) or loader.split != split:
        raise InvalidError(f"{name} must be a feedline.Loader with split={split!r}.")
    if loader._pipeline.shift:
        raise InvalidError(f"Remove shift from {name}: the Trainer's models shift their labels.")
    if loader._request.start.step and not loader._request.left_generation and split == "train":
        raise InvalidError(
            "The Trainer's step N is the job's step N, so it positions the loader itself. Remove "
            "start_step, and go on from a checkpoint with train(resume_from_checkpoint=...)."
        )


def check_rank(loader: Loader, args: Any, ranks: int) -> None:
    """Refuse a loader whose slice is not that of this process among `ranks` data-parallel ones."""
    if loader.world_size != ranks or (
        ranks == args.world_size and loader.rank != args.process_index
    ):
        raise InvalidError(
            f"The loader is rank {loader.rank} of {loader.world_size}, but this is process "
            f"{args.process_index} of a Trainer with {ranks} data-parallel rank(s). Leave out rank "
            "and world_size or, with model parallelism, use Loader.from_mesh."
        )


def check_batches(outlook: Outlook, args: Any, ranks: int) -> None:
    """Refuse a Trainer that expects other batches than the job's."""
    if args.use_cache and "position_ids" in outlook.fields:
        raise InvalidError("With use_cache, packed documents attend to each other. Remove it.")
    parts, (rows, *buckets) = args.gradient_accumulation_steps, outlook.batch_sizes
    if buckets:
        outlook.check_divides(ranks, parts)
    elif (expected := args.train_batch_size * parts * ranks) != rows:
        own = rows // ranks
        fitting = ", ".join(f"{own // n} x {n}" for n in range(1, own + 1) if own % n == 0)
        raise InvalidError(
            f"The job has {rows} rows a step, but the Trainer expects {expected}: "
            f"{args.train_batch_size} a batch x {parts} accumulated x {ranks} rank(s). Set "
            f"per_device_train_batch_size x gradient_accumulation_steps to one of {fitting}."
        )


def limit_shapes(loader: Loader, outlook: Outlook, args: Any) -> None:
    """Have the server refuse a batch size or a `seq_len` that the Trainer could not follow."""
    if len(outlook.batch_sizes) > 1:
        return  # A job with buckets has one shape for life.
    cuts = getattr(args, "max_length", None) not in (None, getattr(type(args), "max_length", None))
    loader.limit_shapes(
        batch_size=outlook.batch_sizes[0],
        seq_len=outlook.seq_len if args.max_steps <= 0 or cuts else None,
        reason=(
            "Hugging Face's Trainer keeps one batch size, and follows seq_len only with max_steps "
            "set and max_length unset. Stop it at a checkpoint, make the change then, and resume "
            "with settings that fit."
        ),
    )


def saved_state(checkpoint: str) -> dict[str, Any]:
    """Return Feedline's part of a checkpoint."""
    path = Path(checkpoint, "trainer_state.json")
    state = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
    saved: dict[str, Any] | None = (state.get("stateful_callbacks") or {}).get(STATE_KEY)
    if saved is None:
        raise InvalidError(
            f"{checkpoint} holds no loader state: it is unfinished, or not a FeedlineTrainer's. "
            "Resume from another checkpoint, or load its model with from_pretrained and call "
            "train() without resume_from_checkpoint."
        )
    return saved
