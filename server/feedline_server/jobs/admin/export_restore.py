"""Moving a job between stores: export and restore."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from feedline_server.data import SourceManifest, open_dataset
from feedline_server.errors import Conflict, DataError, Invalid, NotFound
from feedline_server.jobs.state.job import Job, JobSnapshot
from feedline_server.jobs.state.journal import (
    ChangeEvent,
    Counted,
    Created,
    Event,
    Journal,
    decode_events,
)
from feedline_server.jobs.state.mirror import Mirror
from feedline_server.jobs.state.plan import Plan
from feedline_server.jobs.state.registry import Registry
from feedline_server.jobs.state.run_state import RunState
from feedline_server.jobs.status import reports
from feedline_server.spec.base import FailFastModel, StrictModel, parse
from feedline_server.spec.job import MAX_DRAWS, JobName
from feedline_server.store import StoredJob
from feedline_server.util.hashing import json_hash

EXPORT_FORMAT = 1


class Export(FailFastModel):
    """A job's journal and run state. Its data is not in it, but in the cache."""

    format: int
    name: str
    journal: list[dict[str, Any]]
    state: dict[str, Any]
    checksum: str | None = None
    """Of all but the name, which users may change. Release 0.1.0 wrote none."""

    def true_checksum(self) -> str:
        """Tools such as jq write 1.0 as 1, so whole numbers count as one kind."""
        text = json.dumps([self.format, self.journal, self.state])
        return json_hash(json.loads(text, parse_float=_number))


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


class _Named(StrictModel):
    name: JobName


def export(registry: Registry, name: str) -> Export:
    """Return a job as the store has it."""
    return of_stored(name, registry.stored(name))


def of_stored(name: str, stored: StoredJob) -> Export:
    """Return what was read from a store as an export."""
    try:
        return _export(stored.entries, stored.state)
    except (ValueError, LookupError, TypeError):
        raise Conflict(
            f"The store's record of the job {name!r} is damaged. Restore it from a backup."
        ) from None


def read_export(path: Path) -> Export:
    """Read an export's file, or a mirror's folder."""
    try:
        if path.is_dir():
            return _export(*Mirror(path).read())
        return Export.model_validate_json(path.read_bytes())
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError):
        raise Invalid(
            f"{path} is no job's record. Give a file from `feedline export`, or a job's folder "
            "under jobs/ in the cache."
        ) from None


def decoded(saved: Export) -> tuple[list[Event], RunState]:
    """Return the events and the run state of an export that is whole."""
    if saved.format != EXPORT_FORMAT:
        raise Invalid(f"This export has format {saved.format}. Upgrade the server to restore it.")
    if saved.checksum not in (None, saved.true_checksum()):
        raise Invalid(
            "The export is damaged or was edited: it does not match its checksum. Restore another "
            "copy, or the job's folder under jobs/ in the cache. If the edit is meant, remove the "
            "key `checksum`."
        )
    with _reporting_damage():
        events = decode_events(map(json.dumps, saved.journal))
        run_state = RunState.model_validate_json(json.dumps(saved.state | {"claim": None}))
        if run_state.version > Journal.of(events).version:
            raise ValueError("the journal is cut short")
    return events, run_state


def is_unused(events: Sequence[Event], run_state: RunState) -> bool:
    """Tell whether a job is as its spec made it: never trained on, changed or moved."""
    changes = (event for event in events if isinstance(event, ChangeEvent))
    is_changed = any(e.origin != "schedule" or e.state != "scheduled" for e in changes)
    return not (is_changed or run_state.generation or run_state.cursor)


def comparable(events: Sequence[Event]) -> list[dict[str, Any]]:
    """Return events without what differs when the same job is made again, or follows from data."""
    kept = (event for event in events if not isinstance(event, Counted))
    return [event.model_dump(exclude={"event", "time", "base"}) for event in kept]


def restore(
    registry: Registry, name: str, saved: Export, *, replace: bool, trusted: bool = False
) -> Job:
    """Put an export into the store. Unless asked to replace, it overwrites nothing newer.

    Only a trusted export, which did not come over the network, may read outside the data roots.
    """
    events, run_state = decoded(saved)
    parse(_Named, {"name": name})
    if not replace and name not in registry.store.names():
        events, run_state = decoded(_caught_up(saved, registry.mirror(name)))
    present = _present(registry, name) if replace else None
    first = events[0]
    assert isinstance(first, Created)
    base = first.base if trusted else _base_for(events, present[0] if present else ())
    events[0] = renamed(first, name).model_copy(update={"base": base})
    with _reporting_damage():
        as_stored = RunState.model_validate_json(run_state.model_dump_json())
        _try_out(JobSnapshot(Journal.of(events), as_stored, 0, registry.cache))
    if replace:
        return registry.replace(
            name, events, run_state, unused=bool(present and is_unused(*present))
        )
    return registry.insert(name, events, run_state, restoring=True)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except (Conflict, ValueError, LookupError, ArithmeticError, AttributeError, TypeError):
        raise Invalid(
            "The export is damaged, or a newer Feedline wrote it. Restore another copy, or the "
            "job's folder under jobs/ in the cache."
        ) from None


def _present(registry: Registry, name: str) -> tuple[list[Event], RunState] | None:
    with suppress(NotFound, Conflict, Invalid):
        return decoded(export(registry, name))
    return None


def _base_for(events: Sequence[Event], present: Sequence[Event]) -> str | None:
    """An untrusted export keeps the folder of the job that it replaces, if it reads no more."""
    if not (present and isinstance(present[0], Created)):
        return None
    given, own = (
        [event for event in comparable(each) if event.get("origin", "schedule") == "schedule"]
        for each in (events, present)
    )
    return present[0].base if given == own else None


def _caught_up(saved: Export, mirror: Mirror) -> Export:
    """Refuse an export that lacks changes of a lost job. One with all gets the last cursor."""
    if saved.journal and mirror.holds(len(saved.journal)):
        raise Conflict(
            f"This export lacks changes that the job had later. Restore {mirror.folder} instead, "
            "or pass --replace to give them up."
        )
    with suppress(Invalid):  # With no mirror that can be read, the export is all there is.
        mirrored = read_export(mirror.folder)
        if mirrored.state and mirrored.journal[1:] == saved.journal[1:]:
            return saved.model_copy(update={"state": mirrored.state, "checksum": None})
    return saved


def _try_out(snapshot: JobSnapshot) -> None:
    """Use an export as a server would, so that damage shows before it is stored."""
    snapshot.run_state.settle(snapshot.now)
    if not all(
        0 <= step <= MAX_DRAWS for step in (snapshot.run_state.cursor, snapshot.run_state.horizon)
    ):
        raise ValueError("a step is out of range")
    reports.status(snapshot)
    reports.change_log(snapshot)
    if prepared := snapshot.journal.prepared:
        later = (change.members | change.appended for change in snapshot.journal.log)
        for members in (prepared.members, *later):
            for member in members.values():
                _try_manifest(snapshot.plan, member.pin)


def _try_manifest(plan: Plan, manifest: SourceManifest) -> None:
    if sum(manifest.sizes) != manifest.samples or min(manifest.sizes) < 0:
        raise ValueError("the sizes do not add up")
    if manifest.samples:
        with suppress(DataError):  # The cache may be filled after the job is restored.
            samples = open_dataset(plan.cache, plan.batch_schema, manifest)
            last = 0 if plan.batch_schema.shaping.piece_limit else manifest.samples - 1
            samples.records(last)
            samples.preview(last)


def _export(entries: list[str], state: str) -> Export:
    events = [json.loads(line) for line in entries]
    name = events[0]["spec"]["name"]
    saved = Export(format=EXPORT_FORMAT, name=name, journal=events, state=json.loads(state))
    saved.checksum = saved.true_checksum()
    return saved


def renamed(created: Created, name: str) -> Created:
    """Return a job's first event under another name."""
    return created.model_copy(update={"spec": created.spec | {"name": name}})
