"""The events of a job's journal, and how they are stored."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from feedline_server.data import BatchSchema, FileStats, SourceManifest
from feedline_server.errors import Conflict
from feedline_server.order import (
    ORDER_VERSION,
    STREAMED,
    Change,
    MixtureSpec,
    Rescheduling,
    Revision,
    Source,
)
from feedline_server.spec.first_release import knows_change, knows_job, knows_sources
from feedline_server.spec.job import JobSpec
from feedline_server.spec.source import SourceSpec

RECORD_FORMAT = 2
"""A job whose keys release 0.1.0 knows is still written as 1, so that it can serve that too."""


class MixtureSource(BaseModel):
    """A prepared source in a mixture."""

    pin: SourceManifest
    max_epochs: float | None = None
    first_name: str | None = None
    """The name under which this data came, if `expand` has given it another."""

    def as_source(self, name: str) -> Source:
        """Return what order needs to know of it."""
        sizes = (STREAMED,) if self.pin.stream else self.pin.sizes
        pin, limit = self.pin, self.max_epochs
        source = Source(
            name, pin.fingerprint, sizes, limit, pin.tokens, pin.parent, self.first_name
        )
        window = pin.stream and pin.stream.spec.get("window")
        return replace(source, revisions=(Revision(window=window),)) if window else source


class ExcludedRows(BaseModel):
    """Records that are never served again, in any file of this content."""

    shard: str
    hash: str | None = None
    """Files that the first release prepared have none, and are known by their shard."""
    rows: tuple[int, ...] = ()
    asked_as: tuple[tuple[str, str], ...] = ()
    """Each source and file under which the change's request lists these rows.

    A change that was queued is stored with this in place of `rows`, which its earlier event holds.
    """

    def filled(self, asked: Mapping[str, Mapping[str, Sequence[int]]]) -> "ExcludedRows":
        """Return it with the rows that it refers to."""
        rows = {row for name, file in self.asked_as for row in asked[name][file]}
        return ExcludedRows(shard=self.shard, hash=self.hash, rows=(*sorted(rows),))


def mixture_sources(
    manifests: Mapping[str, SourceManifest], specs: Mapping[str, SourceSpec], job: JobSpec
) -> dict[str, MixtureSource]:
    """Join prepared sources to the specs that they came from."""
    return {
        name: MixtureSource(pin=manifest, max_epochs=job.max_epochs(specs[manifest.parent or name]))
        for name, manifest in manifests.items()
    }


class Created(BaseModel):
    """The first event."""

    event: Literal["created"]
    format: int
    order: int
    spec: dict[str, Any]
    base: str | None = None
    """The job file's folder. None if the job came over the network, so that data roots apply."""


class Prepared(BaseModel):
    """The data is in the cache, and all that the spec left open is resolved."""

    event: Literal["prepared"]
    contract: BatchSchema
    members: dict[str, MixtureSource]
    weights: dict[str, float]
    rows: tuple[int, ...]
    steps_per_epoch: int | None
    """None if it would follow from the size of a streamed source."""
    warnings: tuple[str, ...] = ()

    def mixture(self) -> MixtureSpec:
        """Return the initial sources and weights."""
        sources = {name: member.as_source(name) for name, member in sorted(self.members.items())}
        return MixtureSpec(sources, self.weights)


class Failed(BaseModel):
    """The job's own sources could not be prepared."""

    event: Literal["failed"]
    error: str


class Counted(BaseModel):
    """Some files of a streamed source have been read for the first time."""

    event: Literal["counted"]
    fingerprint: str
    files: dict[int, FileStats]


class ChangeEvent(BaseModel):
    """A change. A later event with the same id takes its place."""

    event: Literal["change", "change.2"]
    """The second is only as stored. Release 0.1.0 refuses it, where it would misread the first."""
    id: int
    origin: Literal["schedule", "operator", "trainer"]
    state: Literal["preparing", "scheduled", "failed", "cancelled"]
    time: float
    request: dict[str, Any]
    """As it was written; once scheduled, as `brief` has it and without `weights`."""
    content: str
    """A hash of the request, to tell a repeat by."""
    partial: bool = False
    """Whether its weights may leave sources out."""
    key: str | None = None
    """The operator's idempotency key."""
    call: int | None = None
    """Which of the trainer's changes at this step it is."""
    asked: tuple[int, int] | None = None
    """The run and the step of a trainer's change that has not been scheduled."""
    queued: bool = False
    """Only as stored: such a change is `preparing`, although its state says `cancelled`.

    Release 0.1.0 would land a `preparing` one at the horizon. This way it passes over the change,
    and goes on serving the job.
    """
    error: str | None = None
    warnings: tuple[str, ...] = ()

    step: int | None = None
    weights: dict[str, float] = Field(default_factory=dict)
    members: dict[str, MixtureSource] = Field(default_factory=dict)
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    keeps_ramp: bool = False
    appended: dict[str, MixtureSource] = Field(default_factory=dict)
    """By source, the files that join it."""
    read_with: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """By family, the spec by which its appended files were prepared, and can be again."""
    excluded: dict[str, tuple[ExcludedRows, ...]] = Field(default_factory=dict)
    """By family: a source's name as it was written, before any `expand`."""
    pass_size: int | None = None
    forgotten: int | None = None
    """For these two, see `Rescheduling`."""
    digest: str | None = None
    """A hash of what it does to the batches; None if it leaves them alone."""

    @cached_property
    def order_change(self) -> Change:
        """What a scheduled change does to the order."""
        sources = [member.as_source(name) for name, member in self.members.items()]
        return Change(
            self.step or 0,
            self.digest or "",
            self.weights,
            added=tuple(source for source in sources if source.name in self.added),
            swapped=tuple(source for source in sources if source.name not in self.added),
            removed=self.removed,
            ramp_steps=self.request.get("ramp_steps", 0),
            skip_steps=self.request.get("skip_steps", 0),
            keeps_ramp=self.keeps_ramp,
            appended={n: more.as_source(n).partitions[0] for n, more in self.appended.items()},
            excluded=tuple(self.excluded),
            batch_size=self.request.get("batch_size"),
            seq_len=self.request.get("seq_len"),
        )

    @cached_property
    def rescheduling(self) -> Rescheduling | None:
        """What a scheduled change does to the job's epochs and end."""
        keys = "steps", "steps_per_epoch", "batch_size", "seq_len"
        asked = {key: self.request[key] for key in keys if key in self.request}
        sizes = {"pass_size": self.pass_size, "forgotten": self.forgotten}
        return Rescheduling(self.step or 0, **sizes, **asked) if asked else None

    @property
    def ends_ramp(self) -> bool:
        """Whether a ramp that is running at a scheduled change's step stops there."""
        return bool(self.weights or self.members or self.removed) and not self.keeps_ramp

    @property
    def needs_second_tag(self) -> bool:
        """Whether release 0.1.0 would misread it."""
        members = self.members.values()
        renames = any(member.first_name for member in members)
        windows = any(m.pin.stream and "window" in m.pin.stream.spec for m in members)
        return self.keeps_ramp or renames or windows or not knows_change(self.request)

    def stops_first_release(self, job: JobSpec) -> bool:
        """Tell whether a replica of release 0.1.0 could not serve a running job past this."""
        if self.origin == "schedule" or self.state not in ("preparing", "scheduled"):
            return False
        # Tokens are prepared as cache entries of version 2.
        adds_tokens = job.traits.has_tokens and any(self.request.get("sources", {}).values())
        return self.needs_second_tag or adds_tokens or not knows_sources(self.request)

    @property
    def brief(self) -> dict[str, Any]:
        """Its request, with a count in place of each list of records to exclude."""
        if "exclude" not in self.request:
            return self.request
        asked = self.request["exclude"].items()
        counts = {n: it if isinstance(it, int) else sum(map(len, it.values())) for n, it in asked}
        return self.request | {"exclude": counts}

    def as_stored(self, *, was_queued: bool) -> "ChangeEvent":
        """Return a resolved change with its excluded rows or, if they are stored, where."""
        unwanted = {"rows" if was_queued else "asked_as": ()}
        excluded = {
            family: [each.model_copy(update=unwanted) for each in files]
            for family, files in self.excluded.items()
        }
        return self.revised(excluded=excluded)

    def following(self, earlier: "ChangeEvent") -> "ChangeEvent":
        """Return it with the excluded rows that it has left to its earlier event."""
        if all(each.rows for files in self.excluded.values() for each in files):
            return self
        asked = earlier.request["exclude"]
        excluded = {name: [f.filled(asked) for f in files] for name, files in self.excluded.items()}
        return self.revised(excluded=excluded)

    def withdrawn(self, state: str, error: str | None = None) -> "ChangeEvent":
        """Return it as cancelled or failed, without the bulk that an earlier event holds."""
        bulk = "members", "weights", "appended", "read_with", "excluded"
        emptied: dict[str, Any] = {name: {} for name in bulk}
        return self.revised(state=state, error=error, request=self.brief, warnings=(), **emptied)

    def revised(self, **fields: Any) -> "ChangeEvent":
        """Return a copy with some fields replaced."""
        return ChangeEvent(
            **{name: getattr(self, name) for name in ChangeEvent.model_fields} | fields
        )


Event = Created | Prepared | Failed | Counted | ChangeEvent
_events: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


def creation(spec: dict[str, Any], base: str | None) -> Created:
    """Return the first event of a new job."""
    format_ = 1 if knows_job(spec) else RECORD_FORMAT
    return Created(event="created", format=format_, order=ORDER_VERSION, spec=spec, base=base)


def encode_event(event: Event) -> str:
    """Return an event as it is stored."""
    if isinstance(event, ChangeEvent):
        if event.needs_second_tag:
            event = event.revised(event="change.2")
        if event.asked and event.state == "preparing":
            event = event.revised(state="cancelled", queued=True)
    return event.model_dump_json(exclude_defaults=True)


def _decode_event(line: str) -> Event:
    event = _events.validate_json(line)
    if isinstance(event, ChangeEvent) and event.queued:
        return event.revised(state="preparing", queued=False)
    return event


def decode_events(lines: Iterable[str]) -> list[Event]:
    """Read stored events."""
    try:
        return [_decode_event(line) for line in lines]
    except ValidationError:
        raise Conflict(
            "The job's record cannot be read: it is damaged, or a newer Feedline wrote it. "
            "Upgrade this server, or restore the job from an export."
        ) from None
