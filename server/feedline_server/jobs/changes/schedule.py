"""Giving a change its step in a job's change log, and taking changes out again.

An operator's change lands at the horizon, the first step that no reader can have been sent. Each
function runs inside `Job.transact`, and may run again if another replica wrote meanwhile.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from feedline_server.errors import Conflict, Invalid, NotFound
from feedline_server.jobs.changes import checks
from feedline_server.jobs.changes.at_step import JobAtStep
from feedline_server.jobs.changes.new_data import NO_DATA, NewData
from feedline_server.jobs.changes.resolve import resolve
from feedline_server.jobs.state.job import JobSnapshot
from feedline_server.jobs.state.journal import ChangeEvent, Journal
from feedline_server.jobs.state.weights import WeightResolver, expand_name
from feedline_server.spec.base import as_written
from feedline_server.spec.job import ChangeSpec
from feedline_server.util.hashing import json_hash


def draft(snapshot: JobSnapshot, spec: ChangeSpec, origin: str, **marks: Any) -> ChangeEvent:
    """Return the job's next change, which has no step yet. `marks` are more of its fields."""
    request = as_written(spec)
    return ChangeEvent.model_validate(
        {
            "event": "change",
            "id": len(snapshot.journal.changes) + 1,
            "origin": origin,
            "state": "preparing",
            "time": snapshot.now,
            "request": request,
            "content": json_hash(request),
            **marks,
        }
    )


def submit(
    snapshot: JobSnapshot, spec: ChangeSpec, *, partial: bool = False, key: str | None = None
) -> ChangeEvent:
    """Log an operator's change: at once, or queued if it needs data that is not ready."""
    if earlier := find_repeat(snapshot, spec, key, partial=partial):
        return earlier
    change = draft(snapshot, spec, "operator", partial=partial, key=key)
    step = operator_step(snapshot, spec)
    if not (spec.needs_data or awaits_queue(snapshot, spec)):
        return schedule_at_horizon(snapshot, change, spec, NO_DATA)
    check_before_preparing(snapshot, change, spec, step, _queued_by(snapshot, step))
    snapshot.append(change)
    return change


def check_before_preparing(
    snapshot: JobSnapshot,
    change: ChangeEvent,
    spec: ChangeSpec,
    step: int,
    ahead: Iterable[ChangeEvent] = (),
) -> None:
    """Refuse what can be seen to be wrong with a change that will land after some queued ones."""
    checks.check_step(snapshot.plan, spec, step)
    at, for_trainer = JobAtStep.of(snapshot, step), change.origin == "trainer"
    weights: WeightResolver | None = at.weight_resolver(for_trainer=for_trainer)
    for queued in ahead:
        with suppress(Invalid, NotFound):  # Then that one will fail, and change nothing.
            asked = ChangeSpec.model_validate(queued.request)
            weights = weights and weights.check_before_preparing(asked, partial=queued.partial)
    if weights:
        weights.check_before_preparing(spec, partial=change.partial)


def awaits_queue(snapshot: JobSnapshot, spec: ChangeSpec) -> bool:
    """Tell whether a change names a source, or a part of one, that only a queued change brings."""
    step = operator_step(snapshot, spec)
    coming = {
        name
        for queued in _queued_by(snapshot, step)
        for name, source in queued.request.get("sources", {}).items()
        if source
    }
    if not coming:
        return False
    present = JobAtStep.of(snapshot, step).mixture.sources
    return any(
        not expand_name(name, present)
        and any(name == new or name.startswith(f"{new}/") for new in coming)
        for name in (*(spec.weights or ()), *spec.sources, *spec.exclude, *spec.append)
    )


def _queued_by(snapshot: JobSnapshot, step: int) -> list[ChangeEvent]:
    """Return the operators' changes that wait for their data, and may land up to a step."""
    queue = snapshot.journal.queue
    return [each for each in queue if not each.asked and each.request.get("step", 0) <= step]


def find_repeat(
    snapshot: JobSnapshot, spec: ChangeSpec, key: str | None, *, partial: bool
) -> ChangeEvent | None:
    """Return the change that was made under an idempotency key."""
    change = key and next((e for e in snapshot.journal.changes.values() if e.key == key), None)
    if change and (change.content, change.partial) != (json_hash(as_written(spec)), partial):
        raise Conflict(f"The Idempotency-Key {key!r} was used for another change. Use a new one.")
    return change or None


def schedule_at_horizon(
    snapshot: JobSnapshot, change: ChangeEvent, spec: ChangeSpec, data: NewData
) -> ChangeEvent:
    """Give an operator's change its step: the one it names, or else the horizon."""
    step, furthest = operator_step(snapshot, spec), snapshot.run_state.furthest
    if step < furthest:
        warning = (
            f"Change {change.id} lands at step {step}, but the job has been trained up to step "
            f"{furthest}, and checkpoints past step {step} no longer fit it. If the latest run was "
            f"only a look at earlier steps, the change belongs at step {furthest}: name that "
            "step, and `cancel` this one if it has been made."
        )
        change = change.revised(warnings=(*change.warnings, warning))
    return schedule_at(snapshot, change, spec, data, step)


def schedule_at(
    snapshot: JobSnapshot,
    change: ChangeEvent,
    spec: ChangeSpec,
    data: NewData,
    step: int,
    replaced: Iterable[ChangeEvent] = (),
) -> ChangeEvent:
    """Schedule a change at a step, after those that are there already and are not `replaced`."""
    before = snapshot.plan
    cancel_all(snapshot, replaced)
    if spec.drop_later:
        cancel_all(snapshot, (later for later in snapshot.journal.log if (later.step or 0) > step))
    checks.check_step(snapshot.plan, spec, step)
    at = JobAtStep.of(snapshot, step)
    change = resolve(change, spec, data, at)
    if cut_short := tuple(_ramp_warnings(change, snapshot.journal)):
        change = change.revised(warnings=change.warnings + cut_short)
    was_queued = any(queued.id == change.id for queued in snapshot.journal.queue)
    snapshot.append(change.as_stored(was_queued=was_queued))
    change = snapshot.journal.changes[change.id]
    snapshot.run_state.failure = None  # The change may be the cure.
    checks.check_log(snapshot, before, step)
    if (change.weights or change.removed or change.excluded) and not spec.skip_steps:
        checks.check_data_is_left(at.plan.sampler_at(step), snapshot.plan.sampler_at(step), step)
    return change


def _ramp_warnings(change: ChangeEvent, journal: Journal) -> Iterator[str]:
    """Tell of a change further on that ends this one's ramp."""
    if not change.order_change.ramp_steps:
        return
    if ending := journal.extended([change]).ended_ramps.get(change.id):
        yield (
            f"The ramp of change {change.id} stops short at step {ending.step}, where change "
            f"{ending.id} ends it. To let it finish, cancel that change and send it again."
        )


def find(snapshot: JobSnapshot, change_id: int) -> ChangeEvent:
    """Return a change by its id."""
    change = snapshot.journal.changes.get(change_id)
    if change is None or change.state == "cancelled":
        raise NotFound(f"The job has no change {change_id}.")
    return change


def cancel(snapshot: JobSnapshot, change_id: int) -> ChangeEvent:
    """Take back a change that no reader can have met."""
    change, horizon = find(snapshot, change_id), snapshot.run_state.horizon
    if change.step is not None and change.step < horizon:
        raise Conflict(
            f"Change {change_id} is at step {change.step}, and readers may have been sent all "
            f"steps below {horizon}. Make a new change, or stop the trainer and rewind.",
            earliest_step=horizon,
        )
    before = snapshot.plan
    cancel_all(snapshot, [change])
    if change.step is not None:
        checks.check_log(snapshot, before, change.step)
    warnings = tuple(
        f"Change {later.id} passed over any file that change {change_id} had appended to {name!r}, "
        "so those are not served now. If they are wanted, append them again."
        for later in snapshot.journal.log
        for name in later.read_with.keys() & change.read_with.keys()
        if later.id > change_id
    )
    return snapshot.journal.changes[change_id].revised(warnings=warnings)


def cancel_all(snapshot: JobSnapshot, changes: Iterable[ChangeEvent]) -> None:
    """Take changes out of the log."""
    snapshot.append(*(change.withdrawn("cancelled") for change in changes))


def drop_from(snapshot: JobSnapshot, step: int) -> None:
    """Take out all that was asked for from a step on. The job file's own schedule stays."""
    later = [e for e in snapshot.journal.log if (e.step or 0) >= step and e.origin != "schedule"]
    before = snapshot.plan
    cancel_all(snapshot, [*later, *snapshot.journal.queue])
    checks.check_log(snapshot, before, step)


def operator_step(snapshot: JobSnapshot, spec: ChangeSpec) -> int:
    """Return the step at which an operator's change would land now."""
    horizon = snapshot.run_state.horizon
    if spec.step is not None and spec.step < horizon:
        raise Conflict(
            f"Readers may have been sent step {spec.step} already. "
            f"Name step {horizon} or later, or leave the step out.",
            earliest_step=horizon,
        )
    return horizon if spec.step is None else spec.step
