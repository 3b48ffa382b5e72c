"""Giving a change its step in a job's change log, and taking changes out again.

An operator's change lands at the horizon, the first step that no reader can have been sent. Each
function runs inside `Job.transact`, and may run again if another replica wrote meanwhile.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from feedline_server.data import SourceManifest
from feedline_server.errors import Conflict, Invalid, NotFound
from feedline_server.jobs.changes.epochs import follow_data
from feedline_server.jobs.state.job import JobSnapshot
from feedline_server.jobs.state.journal import ChangeEvent, mixture_sources
from feedline_server.jobs.state.warnings import data_warnings
from feedline_server.jobs.state.weights import WeightResolver, expand_name, parts_of
from feedline_server.limits import check_source_count
from feedline_server.order import MixtureSpec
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
    change = draft(snapshot, spec, "operator", partial=partial, key=key)
    if earlier := find_repeat(snapshot, spec, key, partial=partial):
        return earlier
    step = _operator_step(snapshot, spec)
    ahead = [
        queued
        for queued in snapshot.journal.queue
        if not queued.asked and queued.request.get("step", 0) <= step
    ]
    if not (spec.new_data or (ahead and _names_new_source(snapshot, spec, step, ahead))):
        return schedule_at_horizon(snapshot, change, spec, {})
    check_before_preparing(snapshot, spec, step, partial=partial, ahead=ahead)
    snapshot.append(change)
    return change


def check_before_preparing(
    snapshot: JobSnapshot,
    spec: ChangeSpec,
    step: int,
    *,
    partial: bool,
    ahead: Iterable[ChangeEvent] = (),
) -> None:
    """Refuse what can be seen to be wrong with a change that will land after some queued ones."""
    _check_step(snapshot, spec, step)
    weights: WeightResolver | None = _weights_at(snapshot, step)
    for queued in ahead:
        with suppress(Invalid, NotFound):  # Then that one will fail, and change nothing.
            asked = ChangeSpec.model_validate(queued.request)
            weights = weights and weights.check_before_preparing(asked, partial=queued.partial)
    if weights:
        weights.check_before_preparing(spec, partial=partial)


def _names_new_source(
    snapshot: JobSnapshot, spec: ChangeSpec, step: int, ahead: Iterable[ChangeEvent]
) -> bool:
    """Tell whether a change names a source, or a part of one, that only a queued change brings."""
    coming = {
        name
        for queued in ahead
        for name, source in queued.request.get("sources", {}).items()
        if source
    }
    present = _mixture_at(snapshot, step).sources
    return any(
        not expand_name(name, present)
        and any(name == new or name.startswith(f"{new}/") for new in coming)
        for name in (*(spec.weights or ()), *spec.sources)
    )


def find_repeat(
    snapshot: JobSnapshot, spec: ChangeSpec, key: str | None, *, partial: bool
) -> ChangeEvent | None:
    """Return the change that was made under an idempotency key."""
    change = key and next((e for e in snapshot.journal.changes.values() if e.key == key), None)
    if change and (change.content, change.partial) != (json_hash(as_written(spec)), partial):
        raise Conflict(f"The Idempotency-Key {key!r} was used for another change. Use a new one.")
    return change or None


def schedule_at_horizon(
    snapshot: JobSnapshot,
    change: ChangeEvent,
    spec: ChangeSpec,
    manifests: Mapping[str, SourceManifest],
) -> ChangeEvent:
    """Give an operator's change its step: the one it names, or else the horizon."""
    step, furthest = _operator_step(snapshot, spec), snapshot.run_state.furthest
    if step < furthest:
        warning = (
            f"Change {change.id} lands at step {step}, but the job has been trained up to step "
            f"{furthest}, and checkpoints past step {step} no longer fit it. If the latest run was "
            f"only a look at earlier steps, `cancel` the change and send it with "
            f"`step: {furthest}`."
        )
        change = change.revised(warnings=(warning,))
    return schedule_at(snapshot, change, spec, manifests, step)


def schedule_at(
    snapshot: JobSnapshot,
    change: ChangeEvent,
    spec: ChangeSpec,
    manifests: Mapping[str, SourceManifest],
    step: int,
) -> ChangeEvent:
    """Schedule a change at a step, after those that are there already."""
    if spec.drop_later:
        cancel_all(snapshot, (later for later in snapshot.journal.log if (later.step or 0) > step))
    _check_step(snapshot, spec, step)
    change = resolve(change, spec, manifests, _weights_at(snapshot, step), step)
    plan, mixture = snapshot.plan, _mixture_at(snapshot, step)
    length = plan.epoch_at(step).known_length
    change = follow_data(change, snapshot.journal.spec, mixture, plan.rows, length)
    snapshot.append(change)
    snapshot.run_state.failure = None  # The change may be the cure.
    _check_mixtures(snapshot, step)
    return change


def resolve(
    change: ChangeEvent,
    spec: ChangeSpec,
    manifests: Mapping[str, SourceManifest],
    weight_resolver: WeightResolver,
    step: int,
) -> ChangeEvent:
    """Return a change as it is stored at a step, with its weights and sources worked out."""
    weights, removed = weight_resolver.resolve(spec, parts_of(manifests), partial=change.partial)
    change = change.revised(
        state="scheduled",
        step=step,
        request={key: value for key, value in change.request.items() if key != "weights"},
        weights=weights,
        members=mixture_sources(manifests, spec.new_data),
        added=sorted(manifests.keys() - weight_resolver.samples.keys()),
        removed=sorted(removed),
        warnings=(*change.warnings, *data_warnings(manifests)),
    )
    return change.revised(digest=_digest(change))


def _digest(change: ChangeEvent) -> str | None:
    """Hash what a change does to the batches. What the first release lacked enters only if set."""
    order = change.order_change
    newer = {
        "keeps_ramp": order.keeps_ramp,
        "batch_size": order.batch_size,
        "seq_len": order.seq_len,
        "appended": {name: more.fingerprint for name, more in order.appended.items()},
        "excluded": {
            family: sorted((each.hash or each.shard, each.rows) for each in files)
            for family, files in change.excluded.items()
        },
    }
    newer = {key: value for key, value in newer.items() if value}
    if not (change.weights or change.members or change.removed or order.skip_steps or newer):
        return None
    sources = {name: member.as_source(name).describe() for name, member in change.members.items()}
    effect = order.step, change.weights, sources, change.added, change.removed
    return json_hash([*effect, order.ramp_steps, order.skip_steps, *([newer] if newer else [])])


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
    cancel_all(snapshot, [change])
    if change.step is not None:
        _check_mixtures(snapshot, change.step)
    return snapshot.journal.changes[change_id]


def cancel_all(snapshot: JobSnapshot, changes: Iterable[ChangeEvent]) -> None:
    """Take changes out of the log."""
    snapshot.append(
        *(
            change.revised(state="cancelled", members={}, weights={}, warnings=())
            for change in changes
        )
    )


def drop_from(snapshot: JobSnapshot, step: int) -> None:
    """Take out all that was asked for from a step on. The job file's own schedule stays."""
    later = [e for e in snapshot.journal.log if (e.step or 0) >= step and e.origin != "schedule"]
    cancel_all(snapshot, [*later, *snapshot.journal.queue])
    _check_mixtures(snapshot, step)


def _operator_step(snapshot: JobSnapshot, spec: ChangeSpec) -> int:
    horizon = snapshot.run_state.horizon
    if spec.step is not None and spec.step < horizon:
        raise Conflict(
            f"Readers may have been sent step {spec.step} already. "
            f"Name step {horizon} or later, or leave the step out.",
            earliest_step=horizon,
        )
    return horizon if spec.step is None else spec.step


def _check_step(snapshot: JobSnapshot, spec: ChangeSpec, step: int) -> None:
    plan = snapshot.plan
    if max(step, spec.skip_steps) > plan.last_step:
        raise Invalid(f"With this batch size, steps go up to {plan.last_step}.")
    if (end := plan.end_by(step)) is not None and end < step:
        fix = "Name an earlier step." if spec.step else "Send it again once the run has closed."
        raise Conflict(f"The job ends at step {end}, before this change at step {step}. {fix}")
    if spec.steps is not None and spec.steps < step:
        raise Conflict(
            f"The job cannot end at step {spec.steps}, before this change at step {step}. "
            f"Give `steps` of {step} or more.",
            earliest_step=step,
        )


def _mixture_at(snapshot: JobSnapshot, step: int) -> MixtureSpec:
    return snapshot.plan.timeline.phase_at(step).state.roster


def _weights_at(snapshot: JobSnapshot, step: int) -> WeightResolver:
    return WeightResolver.of(_mixture_at(snapshot, step), step, snapshot.journal.spec.temperature)


def check_mixture(mixture: MixtureSpec, step: int) -> None:
    """Refuse a mixture that has nothing to draw from, or too many sources."""
    check_source_count(len(mixture.sources))
    if not any(mixture.weights.values()):
        raise Invalid(
            f"From step {step} on, all weights would be zero, or no source is left. Give a source "
            "a positive weight, or cancel the changes further on with `drop_later`."
        )


def _check_mixtures(snapshot: JobSnapshot, step: int) -> None:
    """Refuse a log that, at a step or by its later changes, leaves nothing to draw from."""
    timeline = snapshot.plan.timeline
    mixture = _mixture_at(snapshot, step)
    check_mixture(mixture, step)
    for change in timeline.changes_after(step):
        mixture = mixture.apply(change)
        check_mixture(mixture, change.step)
