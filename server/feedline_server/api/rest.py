"""The REST routes. They block, so FastAPI runs them on threads."""

from dataclasses import asdict, dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Path, Query

from feedline_server.api import openapi
from feedline_server.api.gate import ThreadedRoute
from feedline_server.jobs.admin import export_restore, present
from feedline_server.jobs.admin.export_restore import Export
from feedline_server.jobs.admin.operations import Operations
from feedline_server.jobs.admin.undo import Undo, undo
from feedline_server.jobs.changes import schedule
from feedline_server.jobs.status import reports
from feedline_server.jobs.status.find import FindReport
from feedline_server.jobs.status.inspect_step import StepReport
from feedline_server.jobs.status.reports import ChangeReport, ChangeSummary, JobStatus
from feedline_server.spec.base import StrictModel, parse
from feedline_server.spec.job import ChangeSpec, JobName, JobSpec, Step, Weights
from feedline_server.spec.source import SourceSpec

Job = Annotated[str, Path(description="The job's name.", examples=["pretrain"])]
Source = Annotated[str, Path(description="The source's name. It may hold `/`.", examples=["web"])]
ChangeId = Annotated[int, Path(description="The change's `id`.", examples=[1])]
From = Annotated[int | None, Query(description="The first step. Default: the horizon.")]
Replace = Annotated[bool, Query(description="Overwrite a job of this name.")]
At = Annotated[int | None, Query(ge=0, description="The step to show. Default: the horizon.")]
Partial = Annotated[bool, Query(description="Sources that `weights` leaves out keep theirs.")]
Basis = Annotated[
    str | None,
    Query(
        description="From the answer that the change starts from. It is then refused if "
        "another has set the same weight, data or size since."
    ),
]


@dataclass
class _Sending:
    """How a change is sent, on whichever route."""

    key: Annotated[
        str | None,
        Header(
            alias="Idempotency-Key",
            max_length=256,
            description="A repeat under the same key gets the first change, and makes no second.",
        ),
    ] = None
    basis: Basis = None


Sending = Annotated[_Sending, Depends()]


class Mixture(StrictModel):
    """Relative weights, from a step on or else from the horizon."""

    weights: Weights
    step: Step | None = None
    ramp_steps: Step = 0
    note: str | None = None


class Rewind(StrictModel):
    """Where to go back to, and whether the changes from there on are dropped or replay."""

    step: Step
    drop_changes: bool = False


class Fork(StrictModel):
    """The new job's name, and the step at which it parts: by default, the cursor."""

    name: JobName
    step: Step | None = None
    keep_later: bool = False


def job_routes(operations: Operations) -> APIRouter:
    """Return the routes that make, show and delete jobs."""
    router = APIRouter(prefix="/v1/jobs", tags=["jobs"], route_class=ThreadedRoute)
    registry = operations.registry

    @router.post("", status_code=202)
    def create_job(spec: Annotated[JobSpec, openapi.JOB]) -> JobStatus:
        """Create a job and prepare it in the background. The same spec again is harmless."""
        return reports.job_status(operations.create(spec))

    @router.get("")
    def list_jobs() -> list[JobStatus]:
        """List the jobs."""
        return operations.statuses()

    @router.get("/{job}")
    def get_job(job: Job) -> JobStatus:
        """Show a job as of its cursor."""
        return reports.job_status(registry.get(job))

    @router.delete("/{job}", status_code=204)
    def delete_job(job: Job) -> None:
        """Delete a job. Its data stays in the cache."""
        operations.delete(job)

    @router.get("/{job}/steps/{step}", response_model_exclude_none=True)
    def inspect_step(
        job: Job,
        step: Annotated[int, Path(ge=0)],
        *,
        full: Annotated[bool, Query(description="Give each record's whole text.")] = False,
        offset: Annotated[int, Query(ge=0, description="The first row to show.")] = 0,
        limit: Annotated[int | None, Query(ge=1, description="The most rows to show.")] = None,
    ) -> StepReport:
        """Show what is in a step, down to file and record. This moves nothing."""
        return operations.inspect(job, step, full=full, offset=offset, limit=limit)

    @router.get("/{job}/find")
    def find_record(
        job: Job, source: str, file: str, row: Annotated[int, Query(ge=0, lt=1 << 62)]
    ) -> FindReport:
        """Show where a record has been served, and where it comes next."""
        return operations.find(job, source, file, row)

    return router


def change_routes(operations: Operations) -> APIRouter:
    """Return the routes that change a job while it is trained on."""
    router = APIRouter(prefix="/v1/jobs/{job}", tags=["changes"], route_class=ThreadedRoute)
    registry = operations.registry

    @router.post("/changes")
    def make_change(
        job: Job,
        spec: Annotated[ChangeSpec, openapi.CHANGE],
        sending: Sending,
        partial: Partial = False,
    ) -> ChangeReport:
        """Change weights, sources and times together, at one step on every rank."""
        return operations.change(job, spec, partial=partial, **asdict(sending))

    @router.put("/mixture")
    def set_mixture(
        job: Job, mixture: Annotated[Mixture, openapi.MIXTURE], sending: Sending
    ) -> ChangeReport:
        """Set the weight of every source."""
        return operations.change(job, parse(ChangeSpec, dict(mixture)), **asdict(sending))

    @router.patch("/mixture")
    def adjust_mixture(
        job: Job, mixture: Annotated[Mixture, openapi.MIXTURE], sending: Sending
    ) -> ChangeReport:
        """Set some weights, and keep the others."""
        return operations.change(
            job, parse(ChangeSpec, dict(mixture)), **asdict(sending), partial=True
        )

    @router.put("/sources/{name:path}")
    def set_source(
        job: Job,
        name: Source,
        spec: Annotated[SourceSpec, openapi.SOURCE],
        sending: Sending,
        step: From = None,
    ) -> ChangeReport:
        """Add a source, which needs a weight, or swap its data."""
        change = parse(ChangeSpec, {"sources": {name: spec}, "step": step})
        return operations.change(job, change, **asdict(sending))

    @router.delete("/sources/{name:path}")
    def remove_source(job: Job, name: Source, sending: Sending, step: From = None) -> ChangeReport:
        """Remove a source."""
        change = parse(ChangeSpec, {"sources": {name: None}, "step": step})
        return operations.change(job, change, **asdict(sending))

    @router.get("/changes")
    def list_changes(job: Job) -> list[ChangeSummary]:
        """List the changes by step, then those that are being prepared or have failed."""
        return reports.change_log(registry.get(job).snapshot)

    @router.get("/changes/{id}")
    def get_change(job: Job, id: ChangeId) -> ChangeReport:
        """Show one change."""
        snapshot = registry.get(job).snapshot
        return reports.change_report(snapshot, schedule.find(snapshot, id))

    @router.delete("/changes/{id}")
    def cancel_change(job: Job, id: ChangeId) -> ChangeReport:
        """Cancel a change that is at or past the horizon, or still being prepared."""
        return operations.cancel(job, id)

    return router


def planning_routes(operations: Operations) -> APIRouter:
    """Return the routes that help to work out a change. They change nothing."""
    router = APIRouter(prefix="/v1/jobs/{job}", tags=["changes"], route_class=ThreadedRoute)
    registry = operations.registry

    @router.get("/mixture")
    def get_mixture(job: Job, step: At = None) -> present.MixtureAtStep:
        """Show the weights and the shape that a change would find at its step."""
        return present.mixture_at(registry.get(job), step)

    @router.get("/source")
    def get_source(job: Job, name: str, step: At = None) -> present.SourceAtStep:
        """Show the keys that a source has at a step, for a swap to start from."""
        return present.source_at(registry.get(job), name, step)

    @router.get("/changes/{id}/undo")
    def get_undo(job: Job, id: ChangeId) -> Undo:
        """Work out a new change that sets back what this one has set. This changes nothing."""
        return undo(registry.get(job), id)

    # Not a flag of the other routes, which an older replica would ignore and make the change.
    @router.post("/dry-run")
    def try_change(
        job: Job,
        spec: Annotated[ChangeSpec, openapi.CHANGE],
        basis: Basis = None,
        partial: Partial = False,
    ) -> ChangeReport:
        """Give a change's errors and warnings. Repeat this while its `state` is `preparing`."""
        return operations.dry_run(job, spec, partial=partial, basis=basis)

    return router


def archive_routes(operations: Operations) -> APIRouter:
    """Return the routes that move a job in time, or between stores."""
    router = APIRouter(prefix="/v1/jobs/{job}", tags=["archive"], route_class=ThreadedRoute)
    registry = operations.registry

    @router.post("/rewind")
    def rewind_job(job: Job, to: Annotated[Rewind, openapi.REWIND]) -> JobStatus:
        """Move the cursor and the horizon, while nothing trains on the job."""
        return reports.job_status(operations.rewind(job, to.step, drop_changes=to.drop_changes))

    @router.post("/fork", status_code=201)
    def fork_job(job: Job, at: Annotated[Fork, openapi.FORK]) -> JobStatus:
        """Make a job that is equal below a step, and has its cursor there."""
        return reports.job_status(operations.fork(job, at.name, at.step, keep_later=at.keep_later))

    @router.get("/export")
    def export_job(job: Job) -> Export:
        """Return the job's whole record."""
        return export_restore.export(registry, job)

    @router.post("/restore", status_code=201)
    def restore_job(
        job: Job, saved: Annotated[Export, openapi.EXPORT], replace: Replace = False
    ) -> JobStatus:
        """Put an exported record into the store, under this name."""
        return reports.job_status(operations.restore(job, saved, replace=replace))

    return router
