"""A job at a glance, in an answer that does not grow with its log."""

from bisect import bisect_right
from collections.abc import Collection, Iterator
from datetime import datetime, timezone
from heapq import nlargest
from itertools import islice

from pydantic import BaseModel

from feedline_server.jobs.state.job import Job
from feedline_server.jobs.state.journal import ChangeEvent, Journal
from feedline_server.jobs.status import reports
from feedline_server.jobs.status.reports import ChangeSummary, JobStatus

_MOST_PAST, _MOST_TO_COME, _MOST_UNPLACED = 30, 10, 10
_MOST_FAR_OFF, _MOST_NAMED = 5, 6


class ChangeLine(BaseModel):
    """A change, with what it does put in a few words."""

    id: int
    state: str
    step: int | None
    origin: str
    time: datetime
    does: list[str]
    note: str | None
    error: str | None


class Overview(BaseModel):
    """A job's status, the changes nearest to its cursor, and the names of all jobs."""

    status: JobStatus
    changes: list[ChangeLine]
    changes_left_out: int
    jobs: list[str]
    read_only: bool = False
    """Whether the request's token may only look."""


def overview(job: Job, jobs: Collection[str], read_only: bool = False) -> Overview:
    """Describe a job. Its changes come by step, and last those that are being prepared."""
    snapshot = job.snapshot
    log, unplaced = snapshot.journal.log, snapshot.journal.unplaced
    shown = _nearest(snapshot.journal, snapshot.run_state.horizon)
    return Overview(
        status=reports.job_status(job),
        changes=[_line(snapshot.journal, change) for change in shown],
        changes_left_out=len(log) + len(unplaced) - len(shown),
        jobs=sorted(jobs),
        read_only=read_only,
    )


def _nearest(journal: Journal, horizon: int) -> list[ChangeEvent]:
    """Choose the changes to show. A failed one comes before all that were made after it."""
    log = journal.log
    past = bisect_right(log, horizon, key=lambda change: change.step or 0)
    shown = log[max(0, past - _MOST_PAST) : past] + _to_come(log[past:])
    unplaced = sorted(journal.unplaced, key=lambda change: (change.state != "failed", change.id))
    for change in unplaced[-_MOST_UNPLACED:]:
        newer = (n for n, other in enumerate(shown) if other.id > change.id)
        shown.insert(next(newer, len(shown)) if change.state == "failed" else len(shown), change)
    return shown


def _to_come(changes: list[ChangeEvent]) -> list[ChangeEvent]:
    """Return the next ones, and the latest of operators' however far off, which they may cancel."""
    latest = nlargest(_MOST_FAR_OFF, (each.id for each in changes if each.origin == "operator"))
    others = islice((c.id for c in changes if c.id not in latest), _MOST_TO_COME - len(latest))
    chosen = {*latest, *others}
    return [change for change in changes if change.id in chosen]


def _line(journal: Journal, change: ChangeEvent) -> ChangeLine:
    return ChangeLine(
        id=change.id,
        state=change.state,
        step=change.step,
        origin=change.origin,
        time=datetime.fromtimestamp(change.time, timezone.utc),
        does=list(_effects(change, reports.summary(journal, change))),
        note=change.request.get("note"),
        error=change.error,
    )


def _effects(change: ChangeEvent, summary: ChangeSummary) -> Iterator[str]:
    request = change.request
    if sources := request.get("sources"):
        verbs = (f"{_verb(change, name, spec)} {name}" for name, spec in sources.items())
        yield _first_few(verbs, len(sources))
    if summary.append:
        files = (
            f"{summary.appended[name]:,} file(s) to {name}" if summary.appended else f"to {name}"
            for name in summary.append
        )
        yield f"Append {_first_few(files, len(summary.append))}"
    if summary.exclude:
        records = (f"{count:,} record(s) of {name}" for name, count in summary.exclude.items())
        yield f"Exclude {_first_few(records, len(summary.exclude))}"
    if weights := change.weights or request.get("weights"):
        pairs = (f"{name} {weight:.4g}" for name, weight in weights.items())
        yield f"Weights: {_first_few(pairs, len(weights))}"
    for key, words in (
        ("ramp_steps", "Ramp over {:,} steps"),
        ("batch_size", "Batches of {:,} rows"),
        ("seq_len", "Rows of {:,} tokens"),
        ("skip_steps", "Skip {:,} steps of data"),
        ("steps_per_epoch", "Epochs of {:,} steps"),
        ("drop_later", "Drop later changes"),
    ):
        if request.get(key):
            yield "Epochs follow the data" if request[key] == "auto" else words.format(request[key])
    if summary.ramp_stopped_at is not None:
        yield f"Ramp stopped at step {summary.ramp_stopped_at:,}"
    if request.get("steps") is not None:
        yield f"End at step {request['steps']:,}"


def _verb(change: ChangeEvent, name: str, spec: object) -> str:
    if spec is None:
        return "Remove"
    if change.state != "scheduled":
        return "New data for"
    is_new = any(added == name or added.startswith(f"{name}/") for added in change.added)
    return "Add" if is_new else "Swap"


def _first_few(items: Iterator[str], count: int) -> str:
    more = f" and {count - _MOST_NAMED:,} more" if count > _MOST_NAMED else ""
    return ", ".join(islice(items, _MOST_NAMED)) + more
