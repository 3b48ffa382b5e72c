"""Starting a server's own jobs: all of them or none, or each that can be started."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from feedline_server.errors import Conflict, Invalid, ServerError, StoreUnavailable, Unavailable
from feedline_server.jobs.admin.changed_files import changed_file_warnings
from feedline_server.jobs.admin.operations import Operations
from feedline_server.jobs.state.event_logging import log_warnings
from feedline_server.jobs.state.job import Job, JobSnapshot
from feedline_server.jobs.state.registry import Registry
from feedline_server.jobs.status import reports
from feedline_server.jobs.status.reports import JobStatus
from feedline_server.spec.job import JobSpec

_log = logging.getLogger(__name__)
_POLL = 0.02

Watcher = Callable[[Mapping[str, tuple[str, int, int]]], None]


async def launch(
    operations: Operations, specs: Sequence[tuple[JobSpec, Path]], watch: Watcher = lambda _: None
) -> list[JobStatus]:
    """Create or continue jobs, each with the folder of its file, and wait until all are ready."""
    registry = operations.registry
    known, made = await asyncio.to_thread(registry.store.names), []
    try:
        for spec, base in specs:
            job = await asyncio.to_thread(operations.create, spec, base)
            if spec.name in known:
                await asyncio.to_thread(_note_changed_files, registry, job)
            else:
                made.append(spec.name)
        registry.expected.clear()
        return [await _until_ready(registry, spec.name, watch) for spec, _ in specs]
    except ServerError:
        await asyncio.to_thread(_take_back, registry, made)
        raise


async def launch_each(
    operations: Operations,
    specs: Sequence[tuple[JobSpec, Path]],
    unread: Sequence[ServerError],
    watch: Watcher,
) -> list[JobStatus]:
    """Like `launch`, but a file's fault is only a warning, unless it leaves no job to serve.

    `unread` are the faults of further files, which could not be read.
    """
    registry, faults = operations.registry, list(unread)
    known, names, statuses = await asyncio.to_thread(registry.store.names), [], []

    def warn(fault: ServerError) -> None:
        _log.warning("A job of FEEDLINE_JOBS is not started. %s", fault)

    @contextmanager
    def surviving() -> Iterator[None]:
        try:
            yield
        except (Unavailable, StoreUnavailable):
            raise
        except ServerError as fault:
            faults.append(fault)
            warn(fault)

    for fault in unread:
        warn(fault)
    for spec, base in specs:
        with surviving():
            start = _continue if spec.name in known else Operations.create
            await asyncio.to_thread(start, operations, spec, base)
            names.append(spec.name)
    registry.expected.clear()
    for name in dict.fromkeys(names):
        with surviving():
            statuses.append(await _until_ready(registry, name, watch))
    if faults and not await asyncio.to_thread(registry.store.names):
        raise faults[0]
    return statuses


def _continue(operations: Operations, spec: JobSpec, base: Path) -> Job:
    """Go on with a stored job, whatever its file says now."""
    try:
        job, warnings = operations.create(spec, base), []
    except Conflict as difference:
        job = operations.registry.get(spec.name)
        warnings = [f"The job is served as it is stored, not as its file now is. {difference}"]
    _note_changed_files(operations.registry, job, *warnings)
    return job


def _note_changed_files(registry: Registry, job: Job, *others: str) -> None:
    def store(snapshot: JobSnapshot) -> None:
        snapshot.run_state.changed_files = warnings

    resolver = registry.resolver_for(job.snapshot)
    warnings = [*others, *changed_file_warnings(job.snapshot.journal, resolver)]
    log_warnings(job.name, warnings)
    job.transact(store)


def _take_back(registry: Registry, names: Sequence[str]) -> None:
    """Forget new jobs that nobody has used, so that their files can still be corrected."""
    for name in names:
        with suppress(ServerError):
            snapshot = registry.get(name).snapshot
            changed = any(
                change.origin != "schedule" for change in snapshot.journal.changes.values()
            )
            if not (snapshot.run_state.generation or changed):
                registry.forget(name)


async def _until_ready(registry: Registry, name: str, watch: Watcher) -> JobStatus:
    while True:
        with suppress(Unavailable, StoreUnavailable):
            snapshot = (await asyncio.to_thread(registry.get, name)).snapshot
            watch(snapshot.run_state.claim.progress if snapshot.run_state.claim else {})
            if snapshot.journal.prepared:
                return await asyncio.to_thread(reports.status, snapshot)
            if snapshot.journal.error:
                await asyncio.to_thread(registry.forget, name)
                raise Invalid(f"The job {name!r} cannot be prepared: {snapshot.journal.error}")
        await asyncio.sleep(_POLL)
