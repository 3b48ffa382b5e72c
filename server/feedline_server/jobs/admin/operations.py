"""What operators do to jobs. These methods block."""

from contextlib import suppress
from pathlib import Path

from feedline_server.errors import Conflict, NotFound
from feedline_server.jobs.admin import export_restore, fork_rewind
from feedline_server.jobs.admin.dry_run import DryRuns
from feedline_server.jobs.batches.shard_prefetch import ShardPrefetcher
from feedline_server.jobs.batches.streamed import ShardResolver
from feedline_server.jobs.changes import schedule
from feedline_server.jobs.changes.background import PreparationLoop
from feedline_server.jobs.changes.basis import check_basis
from feedline_server.jobs.state import validation
from feedline_server.jobs.state.event_logging import log_event, transact_and_log
from feedline_server.jobs.state.job import Job, JobSnapshot
from feedline_server.jobs.state.journal import ChangeEvent
from feedline_server.jobs.state.registry import Registry
from feedline_server.jobs.status import reports
from feedline_server.jobs.status.find import FindReport, find
from feedline_server.jobs.status.inspect_step import StepReport, step_report
from feedline_server.jobs.status.reports import ChangeReport, JobStatus
from feedline_server.spec.job import ChangeSpec, JobSpec


class Operations:
    """What operators do to jobs, behind the REST routes.

    Each request is stored first, and any preparation follows in the background. Its methods block,
    and run on the requests' threads.
    """

    def __init__(
        self, registry: Registry, preparations: PreparationLoop, prefetcher: ShardPrefetcher
    ) -> None:
        self.registry, self._preparations, self._prefetcher = registry, preparations, prefetcher
        self._dry_runs = DryRuns(registry, preparations.preparer)

    def create(self, spec: JobSpec, base: Path | None = None) -> Job:
        """Make a job, or find it made, and have it prepared."""
        known = None
        with suppress(NotFound):
            known = self.registry.get(spec.name)
        job = self.registry.create(spec, base)
        if job is not known:
            log_event("job_created", job.name, "was created.")
        self._preparations.look_at(job)
        return job

    def delete(self, name: str) -> None:
        """Delete a job."""
        self.registry.delete(name)
        log_event("job_deleted", name, "was deleted.")

    def rewind(self, name: str, step: int, *, drop_changes: bool) -> Job:
        """Move a job's cursor and horizon."""
        job = self.registry.get(name)
        transact_and_log(
            job, lambda snapshot: fork_rewind.rewind(snapshot, step, drop_changes=drop_changes)
        )
        log_event("job_rewound", name, f"was rewound to step {step}.", step=step)
        return job

    def fork(self, parent: str, name: str, step: int | None, *, keep_later: bool = False) -> Job:
        """Make a job that equals another below a step."""
        job = fork_rewind.fork(
            self.registry, self.registry.get(parent), name, step, keep_later=keep_later
        )
        step = job.snapshot.run_state.cursor
        log_event("job_forked", name, f"was forked from {parent!r} at step {step}.", step=step)
        return job

    def restore(self, name: str, saved: export_restore.Export, *, replace: bool) -> Job:
        """Put an export that came over the network into the store."""
        job = export_restore.restore(self.registry, name, saved, replace=replace)
        step = job.snapshot.run_state.cursor
        log_event("job_restored", name, f"was restored at step {step}.", step=step)
        return job

    def statuses(self) -> list[JobStatus]:
        """Describe every job. One that cannot be opened has `failed`, and hides no other."""
        found = []
        for name in self.registry.store.names():
            try:
                found.append(reports.job_status(self.registry.get(name)))
            except NotFound:
                continue
            except (Conflict, ValueError) as error:
                text = str(error) if isinstance(error, Conflict) else "Its record is damaged."
                found.append(JobStatus(name=name, state="failed", error=text, cursor=0, horizon=0))
        return found

    def inspect(
        self, name: str, step: int, *, full: bool = False, offset: int = 0, limit: int | None = None
    ) -> StepReport:
        """Trace each row of a step to its records."""
        shard_resolver = ShardResolver(self._prefetcher, self.registry.get(name))
        return step_report(shard_resolver, step, full=full, offset=offset, limit=limit)

    def find(self, name: str, source: str, file: str, row: int) -> FindReport:
        """Trace a record to its steps."""
        return find(ShardResolver(self._prefetcher, self.registry.get(name)), source, file, row)

    def change(
        self,
        name: str,
        spec: ChangeSpec,
        *,
        key: str | None = None,
        partial: bool = False,
        basis: str | None = None,
    ) -> ChangeReport:
        """Log a change, and have its data prepared. See `check_basis`."""

        def submit(snapshot: JobSnapshot) -> ChangeEvent:
            if basis is not None and not schedule.find_repeat(snapshot, spec, key, partial=partial):
                check_basis(basis, job.uid, snapshot, spec)
            return schedule.submit(snapshot, spec, partial=partial, key=key)

        job = self.registry.get(name)
        if not schedule.find_repeat(job.snapshot, spec, key, partial=partial):
            self._validate(job.snapshot, spec)
        change = transact_and_log(job, submit)
        if change.state == "preparing":
            self._preparations.look_at(job)
        return reports.change_report(job.snapshot, change)

    def dry_run(
        self, name: str, spec: ChangeSpec, *, partial: bool = False, basis: str | None = None
    ) -> ChangeReport:
        """Answer as `change` would, and store nothing."""
        job = self.registry.get(name)
        self._validate(job.snapshot, spec)
        if basis is not None:
            check_basis(basis, job.uid, job.snapshot, spec)
        return self._dry_runs.report(job, spec, partial=partial)

    def _validate(self, snapshot: JobSnapshot, spec: ChangeSpec) -> None:
        step = spec.step or snapshot.run_state.horizon
        validation.check_change(snapshot.journal, spec, self.registry.resolver, step)

    def cancel(self, name: str, change_id: int) -> ChangeReport:
        """Take a change back."""
        job = self.registry.get(name)
        change = transact_and_log(job, lambda snapshot: schedule.cancel(snapshot, change_id))
        return reports.change_report(job.snapshot, change)
