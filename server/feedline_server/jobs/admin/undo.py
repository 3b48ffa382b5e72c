"""Working out a new change that sets back what an earlier one has set."""

from typing import Any

from pydantic import BaseModel

from feedline_server.errors import Conflict
from feedline_server.jobs.admin.present import keys_of
from feedline_server.jobs.changes import schedule
from feedline_server.jobs.changes.at_step import JobAtStep
from feedline_server.jobs.changes.basis import Touched, basis_of
from feedline_server.jobs.state.job import Job, JobSnapshot
from feedline_server.jobs.state.journal import ChangeEvent

_FOR_GOOD = {
    "append": "Files that were appended stay in their source. Exclude their records instead.",
    "exclude": "Excluded records stay out. To serve them again, put them into a new file.",
    "skip_steps": "Skipped data comes again only in its next epoch.",
    "drop_later": "The changes that it cancelled have to be sent again.",
    "steps_per_epoch": "Set the length of the epochs by a new change.",
}


class Undo(BaseModel):
    """A change that undoes another. Nothing has been changed yet."""

    change: dict[str, Any]
    """The body for `POST .../changes?partial=true`."""
    basis: str
    warnings: list[str]


def undo(job: Job, change_id: int) -> Undo:
    """Return the change that goes back to the values from just before an earlier one."""
    snapshot = job.snapshot
    change, horizon = schedule.find(snapshot, change_id), snapshot.run_state.horizon
    _check_can_be_undone(change, horizon)
    log = snapshot.journal.log
    place = next(n for n, each in enumerate(log) if each.id == change_id)
    trial = snapshot.trial()
    schedule.cancel_all(trial, log[place:])
    step = change.order_change.step
    before, now = JobAtStep.of(trial, step), JobAtStep.of(snapshot, horizon)
    body = _sources_and_weights(change, before, now) | _settings(change, trial, step)
    if not body:
        raise Conflict(f"Nothing that change {change_id} set is still in the job to be undone.")
    touched = Touched.by(body)
    warnings = [
        f"Change {later.id} has since set {shared}, at step {later.step}. This overrides that too."
        for later in now.earlier[place + 1 :]
        if (shared := touched.also_by(later))
    ]
    warnings += [
        f"The ramp of change {later.id} has since moved all weights, so the earlier ones may give "
        "other shares now. Check the shares."
        for later in now.earlier[place + 1 :]
        if "weights" in body and _is_partway(later, now)
    ]
    return Undo(
        change=body | {"note": f"Undo change {change_id}"},
        basis=basis_of(job.uid, snapshot, horizon),
        warnings=warnings[-5:],
    )


def _check_can_be_undone(change: ChangeEvent, horizon: int) -> None:
    if change.state == "failed":
        raise Conflict(f"Change {change.id} failed, so there is nothing to undo.")
    if change.step is None or change.step > horizon:
        raise Conflict(f"Change {change.id} is still to come. Cancel it instead.")
    if keys := [key for key in _FOR_GOOD if change.request.get(key)]:
        raise Conflict(f"Change {change.id} cannot be undone. {_FOR_GOOD[keys[0]]}")


def _sources_and_weights(change: ChangeEvent, before: JobAtStep, now: JobAtStep) -> dict[str, Any]:
    sources: dict[str, Any] = {}
    names = {name for name in change.weights if name in now.mixture.sources}
    if _is_partway(change, now):
        names = set(now.mixture.sources)
    for name in change.request.get("sources", ()):
        if not (old := before.sources(name)):
            sources |= {name: None} if now.sources(name) else {}
            continue
        if all(source.family != name for source in old):
            raise Conflict(
                f"Change {change.id} cannot be undone, since {name!r} was a part of "
                f"{old[0].family!r}. To bring it back, swap that source for its own keys."
            )
        sources[name] = keys_of(before, name)
        if {source.name for source in old} != {source.name for source in now.sources(name)}:
            names |= {source.name for source in old}
    earlier = before.mixture.weights_at(before.step)
    weights = {name: earlier[name] for name in sorted(names) if name in earlier}
    return {key: value for key, value in (("sources", sources), ("weights", weights)) if value}


def _is_partway(change: ChangeEvent, now: JobAtStep) -> bool:
    """Tell of a ramp that has not reached its end. It moves even the weights that it leaves out."""
    ending = now.plan.journal.ended_ramps.get(change.id)
    reached = min(now.step, ending.order_change.step) if ending else now.step
    return reached < change.order_change.step + change.order_change.ramp_steps


def _settings(change: ChangeEvent, before: JobSnapshot, step: int) -> dict[str, int]:
    shape, end = before.plan.shapes_from(step)[0], before.plan.epoch_schedule.end
    if "steps" in change.request and end is None:
        raise Conflict(f"Change {change.id} cannot be undone: a job's end can only be moved.")
    earlier = {"batch_size": shape.rows[0], "seq_len": shape.seq_len, "steps": end}
    return {key: value for key, value in earlier.items() if key in change.request and value}
