"""What a job tells of itself: its status and its changes."""

from bisect import bisect_right
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any, Literal

from pydantic import BaseModel

from feedline_server.errors import DataError
from feedline_server.jobs.state.job import Job, JobSnapshot
from feedline_server.jobs.state.journal import ChangeEvent, Journal
from feedline_server.jobs.state.plan import Plan
from feedline_server.jobs.state.rank_stats import RankStats, rank_stats
from feedline_server.jobs.state.warnings import absent_ranks_warning
from feedline_server.jobs.status.ranks import RunStatus, run_status
from feedline_server.jobs.status.sources import SourceStatus, sources_at

_MOST_LATER = 100


class Preparing(BaseModel):
    """How far a source's current stage of preparation has come, in bytes."""

    stage: str
    done: int
    total: int


class JobStatus(BaseModel):
    """A job as of its cursor."""

    name: str
    state: Literal["preparing", "ready", "failed", "finished"]
    error: str | None
    cursor: int
    horizon: int
    batch_size: int | None = None
    """None in mode `bucket`, whose steps differ."""
    seq_len: int | None = None
    steps_per_epoch: int | None = None
    steps: int | None = None
    sources: dict[str, SourceStatus] = {}
    classes: list[str] = []
    """The labels of the media files that it was made with, sorted. No change alters them."""
    run: RunStatus | None = None
    preparing: dict[str, Preparing] = {}
    warnings: list[str] = []


class ChangeSummary(BaseModel):
    """A change, and what was asked of it."""

    id: int
    state: Literal["preparing", "scheduled", "failed", "cancelled"]
    step: int | None
    error: str | None
    origin: Literal["schedule", "operator", "trainer"]
    time: datetime
    weights: dict[str, float] | None
    sources: dict[str, dict[str, Any] | None] = {}
    append: dict[str, str | list[str]] = {}
    appended: dict[str, int] = {}
    """By source, how many of the files in `append` were new to it."""
    exclude: dict[str, int] = {}
    """By source, how many records it names."""
    batch_size: int | None = None
    seq_len: int | None = None
    steps: int | None = None
    steps_per_epoch: int | Literal["auto"] | None = None
    skip_steps: int = 0
    ramp_steps: int = 0
    ramp_stopped_at: int | None = None
    """The step of a later change that ends its ramp early."""
    note: str | None = None
    warnings: list[str] = []


class ChangeReport(ChangeSummary):
    """A change with the shares that it leads to, and the first of the changes that follow it."""

    shares: dict[str, float] | None
    later: list[ChangeSummary]
    dry_run: bool = False
    """Whether it was only tried, so that the job is as it was."""


def job_status(job: Job) -> JobStatus:
    """Describe a job as it was last read, with its readers."""
    return status(job.snapshot, rank_stats(job).values())


def status(snapshot: JobSnapshot, readers: Collection[RankStats] = ()) -> JobStatus:
    """Describe a job."""
    journal, run_state = snapshot.journal, snapshot.run_state
    progress = run_state.claim.progress if run_state.claim and journal.needs_preparing else {}
    report = JobStatus(
        name=journal.spec.name,
        state="failed" if journal.error else "preparing",
        error=journal.error,
        cursor=run_state.cursor,
        horizon=run_state.horizon,
        run=run_status(run_state.run, readers, snapshot.now) if run_state.run else None,
        preparing={n: Preparing(stage=s, done=d, total=t) for n, (s, d, t) in progress.items()},
    )
    if journal.prepared is None:
        return report
    plan = snapshot.plan
    report.classes = sorted({c for m in journal.prepared.members.values() for c in m.pin.classes})
    advice = ""
    try:
        _add_position(report, plan)
    except DataError as error:  # Excluded records are looked up in the cache.
        report.state, report.error = "failed", str(error)
        advice = journal.advice_on_lost_exclusions(report.cursor)
    if run_state.failure:
        report.state, report.error = "failed", run_state.failure.error
    if (stages := plan.repair.stages) is not None:
        report.state, report.error = "preparing", None
        for name, (stage, done, total) in stages.items():
            report.preparing[name] = Preparing(stage=stage, done=done, total=total)
    elif plan.repair.error:
        report.state, report.error = "failed", plan.repair.error + advice
    report.warnings = [*run_state.changed_files, *plan.warnings, *plan.repair.warnings]
    if (run := run_state.run) and run.warning and run.live(snapshot.now):
        report.warnings.append(run.warning)
    if run and run.reads_without_peers:
        report.warnings.append(absent_ranks_warning(run))
    return report


def _add_position(report: JobStatus, plan: Plan) -> None:
    end = plan.end_by(report.cursor)
    step = report.cursor if end is None else end
    shape = plan.shapes_from(step)[0]
    report.state = "ready" if end is None else "finished"
    if not plan.journal.spec.traits.has_buckets:
        report.batch_size, report.seq_len = shape.rows[0], shape.seq_len
    report.steps_per_epoch = plan.epoch_schedule.epoch_at(step).known_length
    report.steps = plan.epoch_schedule.end if end is None else end
    report.sources = sources_at(plan, step)


def change_log(snapshot: JobSnapshot) -> list[ChangeSummary]:
    """List the changes in force by step, then those that are being prepared or have failed."""
    journal = snapshot.journal
    return [summary(journal, change) for change in [*journal.log, *journal.unplaced]]


def change_report(snapshot: JobSnapshot, change: ChangeEvent) -> ChangeReport:
    """Describe one change."""
    journal = snapshot.journal
    report = ChangeReport(**dict(summary(journal, change)), shares=None, later=[])
    if change.state == "scheduled":
        log, step = journal.log, change.order_change.step
        first = bisect_right(log, step, key=lambda other: other.order_change.step)
        report.later = [summary(journal, other) for other in log[first : first + _MOST_LATER]]
        with suppress(DataError):  # The job's status tells of a damaged cache.
            phase = snapshot.plan.timeline.phase_at(step)
            report.shares = phase.target_shares if change.order_change.ramp_steps else phase.shares
    return report


def summary(journal: Journal, change: ChangeEvent) -> ChangeSummary:
    """Describe a change by itself."""
    ending = journal.ended_ramps.get(change.id)
    facts = change.brief | {
        "appended": _new_files(change),
        "ramp_stopped_at": ending and ending.step,
        "id": change.id,
        "state": change.state,
        "step": change.step,
        "error": change.error,
        "warnings": change.warnings,
        "origin": change.origin,
        "time": datetime.fromtimestamp(change.time, timezone.utc),
        "weights": change.weights or change.request.get("weights"),
    }
    return ChangeSummary.model_validate(facts)


def _new_files(change: ChangeEvent) -> dict[str, int]:
    names = change.request.get("append", ()) if change.state == "scheduled" else ()
    files: dict[str, set[str]] = {name: set() for name in names}
    for name, member in (change.members | change.appended).items() if files else ():
        pin, listed = member.pin, member.pin.stream.files if member.pin.stream else ()
        paths = [*(file.path for file in pin.files), *(file.name for file in listed)]
        files.get(pin.parent or name, set()).update(paths)
    return {name: len(paths) for name, paths in files.items()}
