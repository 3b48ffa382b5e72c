"""The keys of a job file, and of a change."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_validator,
)

from feedline_server.errors import Invalid
from feedline_server.limits import MAX_SOURCES, MAX_STEP_TOKENS
from feedline_server.spec.base import StrictModel, as_written
from feedline_server.spec.samples import Length, SampleSpec
from feedline_server.spec.source import SourceSpec, Weight
from feedline_server.util.text import quote_names

MAX_STEP = 10**15
MAX_DRAWS = 1 << 61
MAX_BATCH_SIZE = 1 << 20
JOB_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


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


_Few = BeforeValidator(_few_enough)
JobName = Annotated[str, AfterValidator(_job_name)]
SourceName = Annotated[str, AfterValidator(_source_name)]
Step = Annotated[int, Field(ge=0, le=MAX_STEP)]
PositiveInt = Annotated[int, Field(ge=1, le=MAX_STEP)]
Weights = Annotated[dict[SourceName, Weight], _Few]


class RecordPlace(StrictModel):
    """A record of a file, counted from 0."""

    file: str
    row: Annotated[int, Field(ge=0, lt=1 << 62)]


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
    append: Annotated[dict[SourceName, str | tuple[str, ...]], _Few] = Field(default_factory=dict)
    exclude: Annotated[dict[SourceName, tuple[RecordPlace, ...]], _Few] = Field(
        default_factory=dict
    )
    step: Step | None = None
    drop_later: bool = False
    note: Annotated[str, Field(max_length=2000)] | None = None

    @property
    def new_data(self) -> dict[str, SourceSpec]:
        """The sources that have to be prepared."""
        return {name: spec for name, spec in self.sources.items() if spec is not None}

    @model_validator(mode="after")
    def _check(self) -> "ChangeSpec":
        if self.ramp_steps and not (self.weights or self.new_data):
            raise ValueError("`ramp_steps` needs `weights` to ramp to.")
        if not as_written(self).keys() - {"step"}:
            raise ValueError(
                "this changes nothing. Give weights, sources, steps, steps_per_epoch or skip_steps."
            )
        return self


class JobSpec(SampleSpec):
    """A job file."""

    name: JobName
    sources: Annotated[dict[SourceName, SourceSpec], Field(min_length=1), _Few]
    batch_size: Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE)] | None = None
    seed: int = 0
    shuffle: bool = True
    temperature: Annotated[float, Field(gt=0)] = 1.0
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    tokens: PositiveInt | None = None
    steps_per_epoch: PositiveInt | None = None
    on_exhausted: Literal["drop", "stop"] = "drop"
    schedule: tuple[ChangeSpec, ...] = ()

    @property
    def sample_spec(self) -> SampleSpec:
        """The keys that shape samples."""
        return SampleSpec.model_validate(
            {key: getattr(self, key) for key in SampleSpec.model_fields}
        )

    def check_streaming(self, sources: Mapping[str, SourceSpec]) -> None:
        """Refuse streamed sources if the job needs to see all of a source's data at once."""
        streamed = [name for name, source in sources.items() if source.streaming]
        if streamed and self.traits.has_buckets:
            raise Invalid(
                f"Mode bucket needs the lengths of all documents, so {quote_names(streamed)} "
                "cannot be streamed. Use another mode, or remove `streaming`."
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
            if len(self.sources) > 1 and self.sources[streamed[0]].weight is None:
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
    def _check_times(self) -> "JobSpec":
        if self.steps is not None and self.epochs is not None:
            raise ValueError("`steps` and `epochs` both say where the job ends. Keep one of them.")
        for index, change in enumerate(self.schedule):
            if change.step is None or change.drop_later:
                raise ValueError(f"schedule.{index} needs a `step`, and cannot have `drop_later`.")
            if change.steps is not None and change.steps < change.step:
                raise ValueError(f"schedule.{index} ends the job before its own `step`.")
        return self
