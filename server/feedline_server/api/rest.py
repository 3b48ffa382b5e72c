"""The REST routes. They block, so FastAPI runs them on threads."""

from typing import Annotated

from fastapi import APIRouter, Header, Path

from feedline_server.data import SourceSpec, Strict
from feedline_server.jobs import archive, changes, reports
from feedline_server.jobs.archive import Export
from feedline_server.jobs.inspection import StepReport
from feedline_server.jobs.operations import Operations
from feedline_server.jobs.reports import ChangeReport, ChangeSummary, JobStatus
from feedline_server.jobs.spec import ChangeSpec, JobName, JobSpec, Step, Weights, parse

Key = Annotated[str | None, Header(alias="Idempotency-Key", max_length=256)]


class Mixture(Strict):
    """Relative weights, from a step on or else from the horizon."""

    weights: Weights
    step: Step | None = None
    ramp_steps: Step = 0
    note: str | None = None


class Rewind(Strict):
    """Where to go back to, and whether the changes from there on are dropped or replay."""

    step: Step
    drop_changes: bool = False


class Fork(Strict):
    """The new job's name, and the step at which it parts: by default, the cursor."""

    name: JobName
    step: Step | None = None


def job_routes(operations: Operations) -> APIRouter:
    """Return the routes that make, show and delete jobs."""
    router, registry = APIRouter(prefix="/v1/jobs", tags=["jobs"]), operations.registry

    @router.post("", status_code=202)
    def create_job(spec: JobSpec) -> JobStatus:
        """Create a job and prepare it in the background. The same spec again is harmless."""
        return reports.status(operations.create(spec).view)

    @router.get("")
    def list_jobs() -> list[JobStatus]:
        """List the jobs."""
        return operations.statuses()

    @router.get("/{job}")
    def get_job(job: str) -> JobStatus:
        """Show a job as of its cursor."""
        return reports.status(registry.get(job).view)

    @router.delete("/{job}", status_code=204)
    def delete_job(job: str) -> None:
        """Delete a job. Its data stays in the cache."""
        registry.delete(job)

    @router.get("/{job}/steps/{step}")
    def get_step(job: str, step: Annotated[int, Path(ge=0)]) -> StepReport:
        """Show what is in a step, down to file and record. This moves nothing."""
        return operations.inspect(job, step)

    return router


def change_routes(operations: Operations) -> APIRouter:
    """Return the routes that change a job while it is trained on."""
    router, registry = APIRouter(prefix="/v1/jobs/{job}", tags=["changes"]), operations.registry

    @router.post("/changes")
    def post_change(job: str, spec: ChangeSpec, key: Key = None) -> ChangeReport:
        """Change weights, sources and times together, at one step on every rank."""
        return operations.change(job, spec, key=key)

    @router.put("/mixture")
    def put_mixture(job: str, mixture: Mixture, key: Key = None) -> ChangeReport:
        """Set the weight of every source."""
        return operations.change(job, parse(ChangeSpec, dict(mixture)), key=key)

    @router.patch("/mixture")
    def patch_mixture(job: str, mixture: Mixture, key: Key = None) -> ChangeReport:
        """Set some weights, and keep the others."""
        return operations.change(job, parse(ChangeSpec, dict(mixture)), key=key, partial=True)

    @router.put("/sources/{name:path}")
    def put_source(
        job: str, name: str, spec: SourceSpec, step: int | None = None, key: Key = None
    ) -> ChangeReport:
        """Add a source, which needs a weight, or swap its data."""
        change = parse(ChangeSpec, {"sources": {name: spec}, "step": step})
        return operations.change(job, change, key=key)

    @router.delete("/sources/{name:path}")
    def delete_source(
        job: str, name: str, step: int | None = None, key: Key = None
    ) -> ChangeReport:
        """Remove a source."""
        change = parse(ChangeSpec, {"sources": {name: None}, "step": step})
        return operations.change(job, change, key=key)

    @router.get("/changes")
    def list_changes(job: str) -> list[ChangeSummary]:
        """List the changes by step, then those that are being prepared or have failed."""
        return reports.change_log(registry.get(job).view)

    @router.get("/changes/{id}")
    def get_change(job: str, id: int) -> ChangeReport:
        """Show one change."""
        view = registry.get(job).view
        return reports.change_report(view, changes.find(view, id))

    @router.delete("/changes/{id}")
    def cancel_change(job: str, id: int) -> ChangeReport:
        """Cancel a change that is at or past the horizon, or still being prepared."""
        return operations.cancel(job, id)

    return router


def archive_routes(operations: Operations) -> APIRouter:
    """Return the routes that move a job in time, or between stores."""
    router, registry = APIRouter(prefix="/v1/jobs/{job}", tags=["archive"]), operations.registry

    @router.post("/rewind")
    def rewind_job(job: str, to: Rewind) -> JobStatus:
        """Move the cursor and the horizon, while nothing trains on the job."""
        found = registry.get(job)
        found.transact(lambda view: archive.rewind(view, to.step, drop_changes=to.drop_changes))
        return reports.status(found.view)

    @router.post("/fork", status_code=201)
    def fork_job(job: str, at: Fork) -> JobStatus:
        """Make a job that is equal below a step, and has its cursor there."""
        return reports.status(archive.fork(registry, registry.get(job), at.name, at.step).view)

    @router.get("/export")
    def export_job(job: str) -> Export:
        """Return the job's whole record."""
        return archive.export(registry, job)

    @router.post("/restore", status_code=201)
    def restore_job(job: str, saved: Export, replace: bool = False) -> JobStatus:
        """Put an exported record into the store, under this name."""
        return reports.status(archive.restore(registry, job, saved, replace=replace).view)

    return router
