"""Preparing data in the background, for whichever job needs it.

What needs preparing is in the store, not in a replica's memory. One replica at a time claims a job
and keeps the claim fresh; if it dies, the next to look takes over, and the cache keeps its work.
"""

import logging
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from feedline_server.data import Preparer, Progress
from feedline_server.data.progress import ProgressBySource
from feedline_server.errors import DataError, ServerError, Unavailable, as_request_error
from feedline_server.jobs.changes import claims, initialize, new_data, schedule, trainer
from feedline_server.jobs.changes.at_step import JobAtStep
from feedline_server.jobs.state.event_logging import transact_and_log
from feedline_server.jobs.state.job import Job, JobSnapshot
from feedline_server.jobs.state.registry import Registry
from feedline_server.jobs.state.run import HEARTBEAT
from feedline_server.spec.job import ChangeSpec

_log = logging.getLogger(__name__)
_WHILE_WORKING = 0.25

_Landing = Callable[[JobSnapshot], object]
"""Stores the result of a preparation, inside a transaction."""


class PreparationLoop:
    """Prepares new jobs, and the data of their changes, while training goes on.

    Its own thread looks over the store's jobs at each heartbeat. A job that needs data gets one
    thread that keeps its claim, and one for each preparation, so that none waits for another job.
    """

    def __init__(self, registry: Registry, preparer: Preparer) -> None:
        self._registry, self.preparer = registry, preparer
        self._replica = uuid.uuid4().hex
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._keepers: dict[Job, tuple[threading.Thread, threading.Event]] = {}
        """The thread that keeps each job's claim, and what wakes it."""
        self._faults: dict[str, str] = {}
        self._thread = threading.Thread(target=self._watch, name="preparations", daemon=True)

    def start(self) -> None:
        """Begin to look."""
        self._thread.start()

    def look_at(self, job: Job) -> None:
        """Take up whatever a job needs, without waiting for the heartbeat. It does not fail."""
        with self._lock, self._surviving(f"Starting to prepare the job {job.name!r}"):
            if job in self._keepers:
                self._keepers[job][1].set()
            elif job.snapshot.journal.needs_preparing and not self._closing.is_set():
                wake = threading.Event()
                thread = threading.Thread(target=self._keep_claim, args=(job, wake), daemon=True)
                thread.start()
                self._keepers[job] = thread, wake

    def close(self) -> None:
        """Abandon the work under way, for another replica or a restart to take up."""
        with self._lock:
            self._closing.set()
            keepers = list(self._keepers.values())
        self.preparer.close()
        for thread, wake in keepers:
            wake.set()
            thread.join()
        if self._thread.is_alive():
            self._thread.join()

    @contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
        """Let a loop go on after any error. One that is a bug is logged, once while it lasts."""
        try:
            with suppress(ServerError):
                yield
        except Exception as error:
            if self._faults.get(what) != repr(error):
                _log.exception("%s failed", what)
            self._faults[what] = repr(error)
        else:
            self._faults.pop(what, None)

    def _watch(self) -> None:
        while not self._closing.is_set():
            with self._surviving("Listing the jobs"):
                for name in self._registry.store.names():
                    with self._surviving(f"Looking at the job {name!r}"):
                        self.look_at(self._registry.get(name))
            self._closing.wait(HEARTBEAT)

    def _keep_claim(self, job: Job, wake: threading.Event) -> None:
        """Start each preparation that is due, for as long as this replica has any under way."""
        working: dict[int, ProgressBySource] = {}
        while not self._closing.is_set():
            wake.clear()
            with self._surviving(f"Claiming the job {job.name!r}"):
                self._start_due(job, working, wake)
            with self._lock:
                if not (working or wake.is_set() or self._closing.is_set()):
                    del self._keepers[job]
                    return
            wake.wait(_WHILE_WORKING)
        with self._surviving(f"Releasing the job {job.name!r}"):
            job.transact(partial(claims.release, replica=self._replica))

    def _start_due(
        self, job: Job, working: dict[int, ProgressBySource], wake: threading.Event
    ) -> None:
        def work(change_id: int, progress: ProgressBySource) -> None:
            with self._surviving(f"Storing a preparation of the job {job.name!r}"):
                self._work(job, change_id, progress)
                wake.set()
            del working[change_id]

        started = working.copy()
        stages = {n: stage for each in started.values() for n, stage in each.sources.copy().items()}
        renew = partial(claims.renew, replica=self._replica, progress=stages)
        for change_id in set(transact_and_log(job, renew)) - started.keys():
            progress = working[change_id] = ProgressBySource()
            try:
                threading.Thread(target=work, args=(change_id, progress), daemon=True).start()
            except RuntimeError:
                del working[change_id]
                raise

    def _work(self, job: Job, change_id: int, progress: ProgressBySource) -> None:
        """Prepare the job or one change, and store the result. Raises to be tried again."""

        def note(advance: Progress) -> None:
            if change_id not in claims.due(job.snapshot.journal):
                raise DataError("The data is no longer needed.")
            progress(advance)

        def store(landing: _Landing, snapshot: JobSnapshot) -> None:
            if change_id in claims.due(snapshot.journal):
                landing(snapshot)
            if not snapshot.journal.needs_preparing:
                snapshot.run_state.claim = None

        try:
            if change_id == claims.JOB_ITSELF:
                landing = self._prepare_job(job.snapshot, note)
            else:
                landing = self._prepare_change(job.snapshot, change_id, note)
            transact_and_log(job, partial(store, landing))
        except Exception as error:
            if not isinstance(error, ServerError):
                _log.exception("Preparing data for the job %r failed", job.name)
            elif self._closing.is_set() or isinstance(as_request_error(error), Unavailable):
                raise
            failure = partial(claims.fail, change_id=change_id, reason=str(error) or repr(error))
            transact_and_log(job, partial(store, failure))

    def _prepare_job(self, before: JobSnapshot, progress: Callable[[Progress], None]) -> _Landing:
        resolver = self._registry.resolver_for(before)
        events = initialize.prepare(before, self.preparer, resolver, progress)
        # Walking a long schedule once leaves the snapshots from which every later seek starts.
        trial = JobSnapshot(before.journal.extended(events), before.run_state, 0, before.cache)
        if trial.journal.log:
            trial.plan.end_by(trial.journal.log[-1].order_change.step)
        return lambda snapshot: snapshot.append(*events)

    def _prepare_change(
        self, before: JobSnapshot, change_id: int, progress: Callable[[Progress], None]
    ) -> _Landing:
        change = before.journal.changes[change_id]
        spec, registry = ChangeSpec.model_validate(change.request), self._registry

        def job_at(snapshot: JobSnapshot) -> JobAtStep:
            if change.asked:
                return trainer.job_at(snapshot, change)
            return JobAtStep.of(snapshot, schedule.operator_step(snapshot, spec))

        def land(snapshot: JobSnapshot) -> None:
            # If another change has altered a source meanwhile, this one stays due and is redone.
            if not data.appends or data.fits(job_at(snapshot)):
                landing = trainer.land if change.asked else schedule.schedule_at_horizon
                landing(snapshot, change.revised(warnings=warnings), spec, data)

        at, resolvers = job_at(before), (registry.resolver, registry.resolver_for(before))
        data = new_data.prepare(at, spec, self.preparer, *resolvers, progress)
        warnings = new_data.check_vocabulary(at, data)
        return land
