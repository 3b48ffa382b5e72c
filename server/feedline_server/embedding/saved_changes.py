"""Carrying a job's changes in a checkpoint, for a job whose store ends with its process."""

import json

from feedline_server.errors import Conflict
from feedline_server.jobs.state.checkpoints import Position
from feedline_server.jobs.state.job import JobSnapshot
from feedline_server.jobs.state.journal import ChangeEvent, Journal, decode_events, encode_event

FORMAT = 1


def save(journal: Journal) -> str:
    """Return what the job's spec does not give: its other changes, and what they have cancelled."""
    kept = (
        change
        for change in journal.changes.values()
        if change.state == ("cancelled" if change.origin == "schedule" else "scheduled")
    )
    return json.dumps({"format": FORMAT, "events": [*map(encode_event, kept)]})


def restore(snapshot: JobSnapshot, saved: str, position: Position) -> None:
    """Log the saved changes that the job has never had, in a transaction.

    Every rank does this, and all but the first find nothing to do. It raises, so that nothing is
    stored, unless the checkpoint then fits.
    """
    snapshot.plan.identity.check(position.identity)
    present = {_key(change): change for change in snapshot.journal.changes.values()}
    for change in _read(saved):
        own = present.get(_key(change))
        if change.origin != "schedule" and own is None:
            snapshot.append(change.revised(id=len(snapshot.journal.changes) + 1))
        elif change.origin == "schedule" and own and own.state == "scheduled":
            snapshot.append(own.withdrawn("cancelled"))
    snapshot.plan.check(position)


def _key(change: ChangeEvent) -> object:
    """A request may name temporary files, so a change is known by what it does."""
    return change.origin, change.step, change.call, change.digest, change.rescheduling


def _read(saved: str) -> list[ChangeEvent]:
    try:
        record = json.loads(saved)
        events = decode_events(record["events"]) if record["format"] == FORMAT else None
    except (Conflict, ValueError, LookupError, TypeError):
        events = None
    if events is None:
        raise Conflict(
            "The checkpoint's `changes` is damaged, or a newer Feedline wrote it. "
            "Pass what state_dict() returned, unchanged."
        )
    return [event for event in events if isinstance(event, ChangeEvent)]
