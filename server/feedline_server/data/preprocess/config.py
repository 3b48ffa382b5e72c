"""The settings that shape a file's shard. With the file's content, they are its cache key."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from feedline_server.data.cache.manifest import BatchSchema
from feedline_server.data.formats import InputFile, ReadOptions, npy
from feedline_server.data.formats.token_files import IN_PLACE
from feedline_server.data.preprocess.columns import folder_columns
from feedline_server.data.preprocess.transform import Transform
from feedline_server.data.tokenization.base import Encoder
from feedline_server.data.tokenization.chat import ChatEncoder
from feedline_server.data.tokenization.completion import CompletionEncoder
from feedline_server.data.tokenization.ids import IdsEncoder
from feedline_server.data.tokenization.supervised import SupervisedEncoder
from feedline_server.data.tokenization.text import TextEncoder
from feedline_server.errors import DataError
from feedline_server.spec.conditions import Condition, Not, NotInFile, Range
from feedline_server.spec.modes import Mode
from feedline_server.spec.source import SourceSpec

_SUPERVISED = "target", "label", "text_pair"
_ONLY_IDS = "npy", *IN_PLACE
_NOT_FOR_IDS = (
    *("text", "messages", "prompt", *_SUPERVISED),
    *("labels", "loss_mask", "columns", "where", "transform"),
)


@dataclass(frozen=True)
class ShardConfig:
    """How one input file becomes a shard. Its field names are hashed, so they stay."""

    format: str
    options: ReadOptions = field(default_factory=ReadOptions)
    where: dict[str, Condition] = field(default_factory=dict)
    transform: Transform | None = None
    casts: dict[str, str | None] = field(default_factory=dict)
    group: str | None = None
    encoder: Encoder = field(default_factory=Encoder)
    folders: dict[str, str | None] = field(default_factory=dict)
    """The values that the file's folders, such as lang=de, give to columns that the spec names."""
    fast_tokenizer: bool = False
    """Whether the fast engine may be used. It changes no id, so it alone is not hashed."""

    @property
    def without_folders(self) -> "ShardConfig":
        """What keys the shard of a file that has those columns itself, wherever it lies."""
        return replace(self, folders={})

    @property
    def read_options(self) -> ReadOptions:
        """The options, with the columns that are used only where a file has them."""
        if self.options.columns is None:
            return self.options
        columns = dict.fromkeys(self.options.columns + self.encoder.optional_columns)
        return replace(self.options, columns=tuple(columns))

    def describe(self) -> dict[str, Any]:
        """As JSON. Settings left unset are left out, so that a new one changes no existing key."""
        unset = asdict(ReadOptions())
        settings = (
            vars(self)
            | self.encoder.settings()
            | {
                "encoder": None,
                "fast_tokenizer": None,
                "options": {k: v for k, v in asdict(self.options).items() if v != unset[k]},
                "where": {name: _described(each) for name, each in self.where.items()},
                "transform": self.transform and (self.transform.name, self.transform.source_hash),
                "casts": list(self.casts.items()),
            }
        )
        return {key: value for key, value in settings.items() if value not in (None, {}, [])}


def _described(condition: Condition) -> Any:
    if isinstance(condition, NotInFile):
        assert condition.hash, "the spec has not been through PathResolver.pin_lists"
        return {"not_in_file": condition.hash}
    return condition.model_dump() if isinstance(condition, Range | Not) else condition


def shard_config(
    batch_schema: BatchSchema, spec: SourceSpec, file: InputFile, fast_tokenizer: bool = False
) -> ShardConfig:
    _check(batch_schema.mode, spec, file)
    encoder = _encoder(batch_schema, spec, file)
    used = encoder.columns + tuple(spec.casts)
    named = (*used, *(spec.where or ()), *filter(None, [spec.group_column]))
    is_table = file.format in ("csv", "tsv")
    options = ReadOptions(
        columns=tuple(dict.fromkeys(named)) if used and spec.transform is None else None,
        text_unit=spec.text_unit if file.format == "text" else "line",
        delimiter=spec.delimiter if is_table else None,
        encoding=spec.encoding,
        header=spec.header if is_table else None,
        quoting=spec.quoting if is_table else None,
        skip_lines=spec.skip_lines,
        skip_bad=spec.on_bad_record == "skip",
        dtype=spec.dtype,
        header_bytes=spec.header_bytes,
        split_on=spec.split_on if file.format in ("bin", "npy") else None,
        in_place=spec.in_place and file.format in IN_PLACE and not file.is_remote,
    )
    transform = Transform.find(spec.transform) if spec.transform else None
    where, folders = spec.where or {}, folder_columns(file.name, named)
    return ShardConfig(
        file.format,
        options,
        where,
        transform,
        spec.casts,
        spec.group_column,
        encoder,
        folders,
        fast_tokenizer,
    )


def _check(mode: Mode, spec: SourceSpec, file: InputFile) -> None:
    if spec.columns and mode.shares_rows:
        raise DataError(
            f"a row of mode {mode.name!r} holds several records, so it cannot carry `columns`. "
            "Use mode pad or bucket, or remove `columns`."
        )
    if not mode.has_tokens and spec.text not in (None, "text") and "text" in spec.casts:
        raise DataError("`text` is served as the column 'text', which `columns` names too.")
    if not mode.has_tokens and (key := _first_given(spec, "messages", "prompt", *_SUPERVISED)):
        raise DataError(f"`{key}` needs a token mode. Set `mode: pad`, or use `columns`.")
    if mode.shares_rows and (key := _first_given(spec, *_SUPERVISED)):
        raise DataError(f"`{key}` needs a row for each record. Set `mode` to pad or bucket.")
    if not mode.has_tokens and (spec.tokens or file.format in _ONLY_IDS):
        raise DataError(f"token ids ({file.name}) need a token mode. Set `mode: pack`.")
    if file.format in _ONLY_IDS and (key := _first_given(spec, *_NOT_FOR_IDS)):
        raise DataError(f"{file.name} holds token ids, not text or columns. Remove `{key}`.")
    has_no_records = file.format in IN_PLACE or (file.format == "npy" and spec.split_on is not None)
    if has_no_records and (key := _first_given(spec, "tokens", "group_column")):
        key = "expand" if key == "group_column" else key
        raise DataError(f"{file.name} holds token ids, and no columns. Remove `{key}`.")


def _first_given(spec: SourceSpec, *keys: str) -> str | None:
    return next((key for key in keys if getattr(spec, key)), None)


def _encoder(batch_schema: BatchSchema, spec: SourceSpec, file: InputFile) -> Encoder:
    if tokens := npy.COLUMN if file.format in _ONLY_IDS else spec.tokens:
        return IdsEncoder(tokens, spec.labels, spec.loss_mask)
    if not batch_schema.mode.has_tokens:
        return TextEncoder(spec.text) if spec.text else Encoder()
    tokenizer, eos_id = batch_schema.tokenizer_key, batch_schema.eos_id
    if tokenizer is None:
        raise DataError(
            f"{file.name} is read as text, and the job has no `tokenizer`. Set one (`bytes` is "
            "built in), or name a column of ids with `tokens`."
        )
    if spec.messages:
        return ChatEncoder(spec.messages, tokenizer, spec.tools, spec.system, spec.train_on)
    if spec.prompt and spec.completion:
        return CompletionEncoder(
            spec.prompt, spec.completion, tokenizer, eos_id, spec.tools, spec.system
        )
    if _first_given(spec, *_SUPERVISED):
        return SupervisedEncoder.of(batch_schema, spec, tokenizer)
    if eos_id is None:
        raise DataError("the tokenizer names no end-of-document token. Set the job's `eos_id`.")
    return TextEncoder(spec.text or "text", tokenizer, eos_id)
