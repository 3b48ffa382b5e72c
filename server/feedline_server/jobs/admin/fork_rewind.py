"""Moving a job in time: rewinding it, or forking it at a step."""

from feedline_server.errors import Conflict
from feedline_server.jobs.admin.export_restore import renamed
from feedline_server.jobs.changes import schedule
from feedline_server.jobs.state.job import Job, JobSnapshot
from feedline_server.jobs.state.journal import ChangeEvent, Counted, Event
from feedline_server.jobs.state.registry import Registry
from feedline_server.jobs.state.run_state import RunState

_MOST_NAMED = 20


def rewind(snapshot: JobSnapshot, step: int, *, drop_changes: bool) -> None:
    """Move the cursor and the horizon, in a transaction."""
    _check_reached(snapshot, step)
    snapshot.run_state.rewind(step, snapshot.now)
    if drop_changes:
        schedule.drop_from(snapshot, step)


def fork(registry: Registry, parent: Job, name: str, step: int | None, *, keep_later: bool) -> Job:
    """Make a job that equals its parent below a step, and has its cursor there."""
    now = parent.snapshot
    step = now.run_state.cursor if step is None else step
    _check_reached(now, step)
    snapshot = JobSnapshot(
        now.journal, RunState(cursor=step, horizon=step), now.now, now.cache, now.plan
    )
    if not keep_later:
        schedule.drop_from(snapshot, step)
    entries = [change.revised(id=n, key=None) for n, change in enumerate(snapshot.journal.log, 1)]
    prepared, kept = now.plan.prepared, {change.id for change in snapshot.journal.log}
    if dropped := [e for e in (*now.journal.log, *now.journal.queue) if e.id not in kept]:
        warnings = *prepared.warnings, _dropped_warning(parent.name, dropped)
        prepared = prepared.model_copy(update={"warnings": warnings})
    events: list[Event] = [renamed(now.journal.created, name), prepared, *entries]
    events += [
        Counted(event="counted", fingerprint=key, files=files)
        for key, files in now.journal.counts.items()
    ]
    return registry.insert(name, events, snapshot.run_state)


def _dropped_warning(parent: str, dropped: list[ChangeEvent]) -> str:
    named = ", ".join(
        f"{change.id} ({'being prepared' if change.step is None else f'step {change.step}'})"
        for change in dropped[:_MOST_NAMED]
    )
    more = f" and {len(dropped) - _MOST_NAMED:,} more" if dropped[_MOST_NAMED:] else ""
    return (
        f"This fork lacks the later changes of {parent!r}: {named}{more}. Send them again, or "
        "fork with `keep_later`, which keeps those that have a step."
    )


def _check_reached(snapshot: JobSnapshot, step: int) -> None:
    end = snapshot.plan.end_by(min(step, snapshot.plan.last_step))
    last = snapshot.plan.last_step if end is None else end
    if step > last:
        raise Conflict(f"The job ends at step {last}. Name that step or an earlier one.")
