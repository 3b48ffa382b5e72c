"""The keys of a job file, and of a change."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    Strict,
    TypeAdapter,
    model_validator,
)

from feedline_server.errors import Invalid
from feedline_server.limits import MAX_SOURCES, MAX_STEP_TOKENS
from feedline_server.spec.base import StrictModel, as_written
from feedline_server.spec.samples import Length, SampleSpec
from feedline_server.spec.source import SourceSpec, Weight, check_paths
from feedline_server.util.text import quote_names

MAX_STEP = 10**15
MAX_DRAWS = 1 << 61
MAX_BATCH_SIZE = 1 << 20
JOB_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_TOKEN_COUNT = re.compile(
    r"(\d{1,20}(?:\.\d{1,20})?(?:e\+?\d\d?)?) ?([KMBT]?)", re.ASCII | re.IGNORECASE
)


def _job_name(name: str) -> str:
    if not JOB_NAME.fullmatch(name):
        raise ValueError(
            f"{name[:200]!r} cannot name a job. Use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit."
        )
    return name


def _source_name(name: str) -> str:
    if not (0 < len(name) <= 256 and name.isprintable()):
        raise ValueError("a source's name needs 1 to 256 printable characters.")
    return name


def _few_enough(given: Any) -> Any:
    if isinstance(given, Mapping) and len(given) > MAX_SOURCES:
        raise ValueError(f"{len(given):,} sources are over the limit of {MAX_SOURCES:,} for a job.")
    return given


def _token_count(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    if written := _TOKEN_COUNT.fullmatch(given):
        count = Decimal(written[1]) * 1000 ** ["", "K", "M", "B", "T"].index(written[2].upper())
        if count == int(count):
            return int(count)
    raise ValueError("expected a whole number of tokens, such as 300M, 50B or 1.5T")


_Few = BeforeValidator(_few_enough)
JobName = Annotated[str, AfterValidator(_job_name)]
SourceName = Annotated[str, AfterValidator(_source_name)]
Step = Annotated[int, Field(ge=0, le=MAX_STEP)]
PositiveInt = Annotated[int, Field(ge=1, le=MAX_STEP)]
Weights = Annotated[dict[SourceName, Weight], _Few]


_Row = Annotated[int, Field(ge=0, lt=1 << 62)]


class ExcludedRecord(StrictModel):
    """A record of a file, counted from 0."""

    file: str
    row: _Row


_Paths = Annotated[str | tuple[str, ...], BeforeValidator(check_paths)]
_Records = Annotated[tuple[ExcludedRecord, ...], Field(min_length=1)]
_records = TypeAdapter[tuple[ExcludedRecord, ...]](_Records)


def _by_file(given: Any) -> Any:
    """Group a list of records. A long one is then quick to hash, store and read again."""
    if isinstance(given, dict) and all(isinstance(each, list) for each in given.values()):
        return given
    rows: dict[str, list[int]] = {}
    for record in _records.validate_python(given):
        rows.setdefault(record.file, []).append(record.row)
    return rows


_Rows = Annotated[tuple[Annotated[_Row, Strict()], ...], Field(min_length=1)]
_ByFile = Annotated[dict[str, _Rows], Field(min_length=1)]
_Excluded = Annotated[_ByFile, BeforeValidator(_by_file, json_schema_input_type=_Records | _ByFile)]


class ChangeSpec(StrictModel):
    """A change as it is asked for. All its parts apply together."""

    weights: Weights | None = None
    sources: Annotated[dict[SourceName, SourceSpec | None], _Few] = Field(default_factory=dict)
    steps: Step | None = None
    steps_per_epoch: PositiveInt | Literal["auto"] | None = None
    skip_steps: Step = 0
    ramp_steps: Step = 0
    batch_size: Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE)] | None = None
    seq_len: Length | None = None
    append: Annotated[dict[SourceName, _Paths], _Few] = Field(default_factory=dict)
    exclude: Annotated[dict[SourceName, _Excluded], _Few] = Field(default_factory=dict)
    step: Step | None = None
    drop_later: bool = False
    note: Annotated[str, Field(max_length=2000)] | None = None

    @property
    def new_data(self) -> dict[str, SourceSpec]:
        """The sources that have to be prepared."""
        return {name: spec for name, spec in self.sources.items() if spec is not None}

    @property
    def needs_data(self) -> bool:
        """Whether it has anything to prepare."""
        return bool(self.new_data or self.append)

    @model_validator(mode="after")
    def _check(self) -> "ChangeSpec":
        if self.ramp_steps and not (self.weights or self.new_data):
            raise ValueError("`ramp_steps` needs `weights` to ramp to.")
        for name in self.append:
            if any(f"{name}/".startswith(f"{other}/") for other in self.sources):
                raise ValueError(
                    f"{name!r} is in both `sources` and `append`. Name all its files in `path`."
                )
        if not (self.exclude or as_written(self).keys() - {"step"}):
            raise ValueError(
                "this changes nothing. Give weights, sources, append, exclude, batch_size, "
                "seq_len, steps, steps_per_epoch or skip_steps."
            )
        return self


class JobSpec(SampleSpec):
    """A job file."""

    name: JobName
    sources: Annotated[dict[SourceName, SourceSpec], Field(min_length=1), _Few]
    batch_size: Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE)] | None = None
    seed: int = 0
    shuffle: bool = True
    balance: bool = False
    temperature: Annotated[float, Field(gt=0)] = 1.0
    unimax: Annotated[float, Field(gt=0)] | None = None
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    tokens: Annotated[PositiveInt, BeforeValidator(_token_count)] | None = None
    steps_per_epoch: PositiveInt | None = None
    on_exhausted: Literal["drop", "stop"] = "drop"
    schedule: tuple[ChangeSpec, ...] = ()

    @property
    def sample_spec(self) -> SampleSpec:
        """The keys that shape samples."""
        return SampleSpec.model_validate(
            {key: getattr(self, key) for key in SampleSpec.model_fields}
        )

    def max_epochs(self, source: SourceSpec) -> float | None:
        """Return the most passes through a source, by its own key and by `unimax`."""
        return min(filter(None, (source.max_epochs, self.unimax)), default=None)

    def check_reshaping(self, change: ChangeSpec) -> None:
        """Refuse a new `batch_size` or `seq_len` that the job's mode cannot take."""
        if change.batch_size and self.traits.has_buckets:
            raise Invalid(
                "batch_size: in mode bucket, `buckets` gives the rows in each step, and cannot "
                "change. Make a new job."
            )
        if change.seq_len and not self.traits.has_tokens:
            raise Invalid("seq_len: mode rows serves records as they are, so it has no `seq_len`.")
        if change.seq_len and self.piece_limit is None:
            raise Invalid(
                "seq_len: only a job in mode pack with `repack: true` can change it, since that "
                f"cuts its rows as it goes. This job's were cut to {self.width} tokens when its "
                "data was prepared, so no source could go on where it was. Make a new job."
            )

    def check_streaming(self, sources: Mapping[str, SourceSpec]) -> None:
        """Refuse streamed sources if the job needs to see all of a source's data at once."""
        streamed = [name for name, source in sources.items() if source.streaming]
        if streamed and self.traits.has_buckets:
            raise Invalid(
                f"Mode bucket needs the lengths of all documents, so {quote_names(streamed)} "
                "cannot be streamed. Use another mode, or remove `streaming`."
            )
        if streamed and self.unimax:
            raise Invalid(
                f"`unimax` needs the size of every source, so {quote_names(streamed)} cannot be "
                "streamed. Give the sources weights in its place, or remove `streaming`."
            )
        if streamed and self.eval_fraction:
            raise Invalid(
                f"`eval_fraction` needs all the data at once, so {quote_names(streamed)} cannot be "
                "streamed. Give the sources an `eval_path` in its place, or remove `streaming`."
            )

    def _expands(self) -> bool:
        later = (source for change in self.schedule for source in change.new_data.values())
        return any(source.expand for source in (*self.sources.values(), *later))

    @model_validator(mode="after")
    def _check_sizes_are_known(self) -> "JobSpec":
        if streamed := [name for name, source in self.sources.items() if source.streaming]:
            unknown = f"the size of {quote_names(streamed)} is unknown while it is streamed"
            by_size = self.sources[streamed[0]].weight is None and not self.unimax
            if len(self.sources) > 1 and by_size:
                raise ValueError(
                    f"{unknown}, so it cannot be weighed by size. Give each source a `weight`."
                )
            if self.epochs and not self.steps_per_epoch:
                raise ValueError(
                    f"{unknown}, so `epochs` needs `steps_per_epoch`. For whole passes over the "
                    "data, give the sources `max_epochs` instead."
                )
        return self

    @model_validator(mode="after")
    def _check_rows(self) -> "JobSpec":
        if self.buckets is None and self.batch_size is None:
            raise ValueError("batch_size: this key is required. Give the rows in one step.")
        if self.buckets is not None and self.batch_size is not None:
            raise ValueError("`buckets` gives the rows in each step. Remove `batch_size`.")
        if max((self.buckets or {}).values(), default=0) > MAX_BATCH_SIZE:
            raise ValueError(f"buckets: a step has at most {MAX_BATCH_SIZE} rows.")
        shapes = self.buckets or {self.width: self.batch_size or 0}
        if (tokens := max(width * rows for width, rows in shapes.items())) > MAX_STEP_TOKENS:
            raise ValueError(
                f"a step would have {tokens:,} tokens, and the limit is {MAX_STEP_TOKENS:,}. "
                "Use fewer or shorter rows."
            )
        return self

    @model_validator(mode="after")
    def _check_balance(self) -> "JobSpec":
        if self.balance and not self.traits.has_tokens:
            raise ValueError(
                "`balance` goes by the lengths of documents in tokens, so it has no effect in mode "
                "'rows'. Set `mode` to pack, pad, binpack or bucket, or remove `balance`."
            )
        return self

    @model_validator(mode="after")
    def _check_weights(self) -> "JobSpec":
        bare = [name for name, source in self.sources.items() if source.weight is None]
        if 0 < len(bare) < len(self.sources):
            raise ValueError(
                f"no weight for {quote_names(bare)}. Give one to all sources or to none."
            )
        if not bare and not any(source.weight for source in self.sources.values()):
            raise ValueError("all weights are zero. Give at least one source a positive weight.")
        if not bare and self.temperature != 1 and not self._expands():
            raise ValueError(
                "`temperature` has no effect when sources have weights. Remove it, or them."
            )
        return self

    @model_validator(mode="after")
    def _check_unimax(self) -> "JobSpec":
        if self.unimax is None:
            return self
        if self.temperature != 1 or any(s.weight is not None for s in self.sources.values()):
            raise ValueError("`unimax` sets the shares. Remove it, or `temperature` and weights.")
        if self.steps is None and self.tokens is None:
            raise ValueError("`unimax` divides the rows up to the end. Give `steps` or `tokens`.")
        if self.traits.has_buckets:
            raise ValueError(
                "`unimax` divides the rows up to the end, and in mode bucket their number follows "
                "from the shares. Give the sources weights and `max_epochs` in its place."
            )
        if self.on_exhausted == "stop":
            raise ValueError(
                "`unimax` lets small sources run out just before the end, so `on_exhausted: stop` "
                "would cut the job short. Remove one of them."
            )
        return self

    @model_validator(mode="after")
    def _check_times(self) -> "JobSpec":
        if len(ends := [f"`{k}`" for k in ("steps", "epochs", "tokens") if getattr(self, k)]) > 1:
            raise ValueError(
                f"{ends[0]} and {ends[1]} both say where the job ends. Keep one of them."
            )
        if self.tokens and not self.traits.has_tokens:
            raise ValueError("mode rows has no tokens to count. Give `steps` in place of `tokens`.")
        for index, change in enumerate(self.schedule):
            if change.step is None or change.drop_later:
                raise ValueError(f"schedule.{index} needs a `step`, and cannot have `drop_later`.")
            if change.steps is not None and change.steps < change.step:
                raise ValueError(f"schedule.{index} ends the job before its own `step`.")
        return self
