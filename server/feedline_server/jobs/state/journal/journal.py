"""What a job's events add up to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from feedline_server.data import FileStats, SourceManifest
from feedline_server.errors import Conflict
from feedline_server.jobs.state.journal.events import (
    RECORD_FORMAT,
    ChangeEvent,
    Counted,
    Created,
    Event,
    Failed,
    Prepared,
)
from feedline_server.order import (
    ORDER_VERSION,
)
from feedline_server.spec.job import JobSpec
from feedline_server.spec.source import SourceSpec


@dataclass(frozen=True)
class Journal:
    """What a job's events add up to: its spec, its prepared sources and its changes.

    Events are only appended, so replicas agree by reading the same ones. It is immutable, and
    threads share it: `extended` returns a new one.
    """

    created: Created
    spec: JobSpec
    version: int = 1
    prepared: Prepared | None = None
    error: str | None = None
    changes: dict[int, ChangeEvent] = field(default_factory=dict)
    """By id, in the order of their latest events."""
    counts: dict[str, dict[int, FileStats]] = field(default_factory=dict)
    """By a streamed source's fingerprint, then by the number of the file."""
    stored_at: dict[int, int] = field(default_factory=dict)
    """By a change's id, the version that its latest event brought."""

    @classmethod
    def of(cls, events: Sequence[Event]) -> "Journal":
        """Add up a whole journal."""
        first = events[0] if events else None
        if not isinstance(first, Created):
            raise Conflict("The job's record lacks its beginning. Restore it from an export.")
        if first.format > RECORD_FORMAT or first.order > ORDER_VERSION:
            raise Conflict("A newer Feedline made this job. Upgrade this server to open it.")
        return cls(first, JobSpec.model_validate(first.spec)).extended(events[1:])

    def extended(self, events: Sequence[Event]) -> "Journal":
        """Return the journal after more events."""
        if not events:
            return self
        prepared, error, changes = self.prepared, self.error, dict(self.changes)
        recounted = {event.fingerprint for event in events if isinstance(event, Counted)}
        counts = self.counts | {key: dict(self.counts.get(key, {})) for key in recounted}
        stored_at = dict(self.stored_at)
        for version, event in enumerate(events, self.version + 1):
            if isinstance(event, ChangeEvent):
                stored_at[event.id] = version
                earlier = changes.pop(event.id, None)
                changes[event.id] = event.following(earlier) if earlier else event
            elif isinstance(event, Counted):
                counts[event.fingerprint] |= event.files
            elif isinstance(event, Prepared):
                prepared = event
            elif isinstance(event, Failed):
                error = event.error
        version = self.version + len(events)
        return Journal(
            self.created, self.spec, version, prepared, error, changes, counts, stored_at
        )

    @cached_property
    def log(self) -> list[ChangeEvent]:
        """The changes in force, by step and then by arrival."""
        scheduled = [change for change in self.changes.values() if change.state == "scheduled"]
        return sorted(scheduled, key=lambda change: change.step or 0)

    @cached_property
    def queue(self) -> list[ChangeEvent]:
        """The changes that wait for their data, by arrival."""
        return [change for change in self.changes.values() if change.state == "preparing"]

    @cached_property
    def ended_ramps(self) -> dict[int, ChangeEvent]:
        """By the id of each change whose ramp stops short, the change that stops it."""
        ended, ramp, end = {}, 0, 0
        for change in (change for change in self.log if change.ends_ramp):
            if (step := change.step or 0) < end:
                ended[ramp] = change
            ramp, end = change.id, step + change.request.get("ramp_steps", 0)
        return ended

    def source_spec(self, name: str, step: int) -> tuple[SourceSpec, bool]:
        """Return the keys that a source has at a step, and whether the job's own spec gave them."""
        for change in reversed(self.log):
            if (change.step or 0) <= step and (keys := change.request.get("sources", {}).get(name)):
                return SourceSpec.model_validate(keys), change.origin == "schedule"
        return self.spec.sources[name], True

    def advice_on_lost_exclusions(self, step: int) -> str:
        """Return what to add to an error about lost data, if a swap at a step cannot cure it."""
        first = next((change.step or 0 for change in self.log if change.excluded), None)
        if first is None or first > step:
            return ""
        rewind = f"run `feedline rewind {self.spec.name} {first - 1} --drop-changes` first, or "
        return (
            f" Records are excluded from step {first} on, and the order from there follows from "
            "their files, so a swap alone cannot replace those. If they are gone for good, "
            f"{rewind if first else ''}make a new job."
        )

    def is_from_spec(self, manifest: SourceManifest) -> bool:
        """Tell whether the job's own spec names this data, rather than a later request."""
        own = [change for change in self.log if change.origin == "schedule"]
        groups = [group for change in own for group in (change.members, change.appended)]
        groups += [self.prepared.members] if self.prepared else []
        return any(member.pin is manifest for group in groups for member in group.values())

    @cached_property
    def unplaced(self) -> list[ChangeEvent]:
        """The changes that wait for their data or have failed, by arrival."""
        return [
            change for change in self.changes.values() if change.state in ("preparing", "failed")
        ]

    @property
    def needs_preparing(self) -> bool:
        """Whether the job or one of its changes waits for data."""
        return self.error is None and (self.prepared is None or bool(self.queue))
