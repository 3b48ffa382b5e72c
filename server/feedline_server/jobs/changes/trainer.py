"""Changes made from inside a run.

Every process of a run makes the same call, and a run resumed from a checkpoint makes it again. So
a change is known by its step and by its number within that step, and only the first call counts.
One with new data is queued like an operator's, and lands at its step while the run waits there.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from feedline_server.errors import Conflict, Invalid
from feedline_server.jobs.changes import schedule
from feedline_server.jobs.changes.at_step import JobAtStep
from feedline_server.jobs.changes.new_data import NO_DATA, NewData
from feedline_server.jobs.state.checkpoints import Position
from feedline_server.jobs.state.job import JobSnapshot
from feedline_server.jobs.state.journal import ChangeEvent
from feedline_server.jobs.state.run import Run
from feedline_server.spec.base import as_written
from feedline_server.spec.job import ChangeSpec
from feedline_server.util.hashing import json_hash

_Place = tuple[int, int]
"""A step, and the number of a call within it."""


@dataclass(frozen=True)
class Call:
    """One process's call of `change()`."""

    reader: str
    generation: int
    position: Position
    number: int
    spec: ChangeSpec
    partial: bool = False
    """Whether sources that its weights do not name keep theirs."""

    @cached_property
    def content(self) -> str:
        """A hash of what it asks for."""
        return json_hash(as_written(self.spec) | ({"partial": True} if self.partial else {}))


def check_caller(snapshot: JobSnapshot, call: Call) -> Run:
    """Return the run that a call comes from."""
    if call.spec.step is not None:
        raise Invalid("A trainer's change applies to the next step. Leave `step` out.")
    run = snapshot.run_state.current(call.generation)
    if not run.knows(call.reader) or call.position.step > run.lease:
        raise Conflict("A trainer's change must come from a reader of the run, at its own step.")
    return run


def find(snapshot: JobSnapshot, call: Call, told: int) -> ChangeEvent | None:
    """Return the change that answers a call: scheduled, being prepared, or given up.

    `told` is the id of the last change whose failure the caller has heard of. A rank that comes
    late to a failure hears of it too, and only one that knows it starts another attempt.
    """
    run, place = check_caller(snapshot, call), (call.position.step, call.number)
    snapshot.plan.check(call.position)
    attempts = [
        change
        for change in snapshot.journal.changes.values()
        if (change.asked, change.call) == ((call.generation, call.position.step), call.number)
    ]
    waiting = next((change for change in attempts if change.state == "preparing"), None)
    failed = [c for c in attempts if c.state == "cancelled" and c.id > told]
    earlier = _at(snapshot, place)
    for change in (waiting or earlier, *reversed(failed)):
        if change and change.content == call.content:
            return change
    if waiting or (earlier and _has_called(run, place)):
        raise _disagreement(place)
    return None


def make(snapshot: JobSnapshot, call: Call, told: int) -> ChangeEvent:
    """Log a trainer's change unless `find` has it: at once, or queued if it has data to prepare."""
    step = call.position.step
    if (change := find(snapshot, call, told)) is None:
        marks = {"call": call.number, "partial": call.partial, "content": call.content}
        change = schedule.draft(snapshot, call.spec, "trainer", **marks)
        if call.spec.needs_data:
            schedule.check_before_preparing(snapshot, change, call.spec, step)
            snapshot.append(change := change.revised(asked=(call.generation, step)))
        else:
            change = _schedule(snapshot, change, call.spec, NO_DATA, (step, call.number))
    if change.state == "scheduled":
        _note_call(snapshot.run_state.current(call.generation), (step, call.number))
    return change


def check_awaited(snapshot: JobSnapshot, change: ChangeEvent) -> None:
    """Refuse a queued change unless some reader of the run that asked is still at its step."""
    (generation, step), run = change.asked or (0, 0), snapshot.run_state.run
    readers = run.readers.values() if run and run.generation == generation else ()
    if all(group.closed or group.finished > step for group in readers):
        raise Conflict("The run that asked for this change has ended, or has trained past it.")


def land(snapshot: JobSnapshot, change: ChangeEvent, spec: ChangeSpec, data: NewData) -> None:
    """Schedule a queued change, whose data is ready, at the trainer's own step."""
    assert change.asked is not None
    check_awaited(snapshot, change)
    run, place = snapshot.run_state.current(change.asked[0]), (change.asked[1], change.call or 0)
    earlier = _at(snapshot, place)
    if earlier and earlier.content == change.content:  # A replica of release 0.1.0 was quicker.
        schedule.cancel_all(snapshot, [change])
    elif earlier and _has_called(run, place):
        raise _disagreement(place)
    else:
        _schedule(snapshot, change.revised(asked=None), spec, data, place)
        _note_call(run, place)


def _schedule(
    snapshot: JobSnapshot, change: ChangeEvent, spec: ChangeSpec, data: NewData, place: _Place
) -> ChangeEvent:
    return schedule.schedule_at(snapshot, change, spec, data, place[0], _replaced(snapshot, place))


def job_at(snapshot: JobSnapshot, change: ChangeEvent) -> JobAtStep:
    """Return the job as a queued change would find it, without the changes that it replaces."""
    assert change.asked is not None
    trial, step = replace(snapshot, appended=[]), change.asked[1]
    schedule.cancel_all(trial, _replaced(snapshot, (step, change.call or 0)))
    return JobAtStep.of(trial, step)


def _replaced(snapshot: JobSnapshot, place: _Place) -> list[ChangeEvent]:
    """A run that does something else than the last did here gives up that one's later changes."""
    log = snapshot.journal.log if _at(snapshot, place) else []
    return [e for e in log if e.call is not None and (e.step, e.call) >= place]


def _at(snapshot: JobSnapshot, place: _Place) -> ChangeEvent | None:
    return next((e for e in snapshot.journal.log if (e.step, e.call) == place), None)


def _has_called(run: Run, place: _Place) -> bool:
    return run.last_call is not None and run.last_call >= place


def _note_call(run: Run, place: _Place) -> None:
    run.last_call = max(place, run.last_call or place)


def _disagreement(place: _Place) -> Conflict:
    return Conflict(
        f"Another process of this run made a different change at step {place[0]}. "
        "Every process must call change() with the same arguments."
    )
