"""Renewing a run's lease in the store, and reporting its readers' progress there."""

import asyncio
import itertools
import logging
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from feedline_server.errors import Busy, RequestError, ServerError, Unavailable, as_request_error
from feedline_server.jobs.batches.shard_prefetch import ShardPrefetcher
from feedline_server.jobs.batches.step_stats import GlobalStepStats
from feedline_server.jobs.batches.streamed import ShardResolver
from feedline_server.jobs.serving.pace import PaceMeter
from feedline_server.jobs.state.event_logging import transact_and_log
from feedline_server.jobs.state.job import Job, JobSnapshot
from feedline_server.jobs.state.rank_stats import note_interval, write_note
from feedline_server.jobs.state.run import HEARTBEAT, READER_TIMEOUT, Reader, ReaderProgress
from feedline_server.jobs.state.warnings import absent_ranks_warning
from feedline_server.util.aio import call_on, wait

_T = TypeVar("_T")
_log = logging.getLogger(__name__)
_LEASE_SECONDS = 2.0
_LEAST_LEASE = 4
_RANKS_PER_SECOND, _RANKS_PER_STEP = 256, 512
"""Each renewal costs a frame for every rank, so a run of thousands leases further ahead."""
_RETRY = 0.1
_PAUSE_PER_READER = 5e-5
"""Seconds between two transactions, for each reader that one has to report on."""


class ReaderConnection:
    """One reader's open stream, and the progress that it has reported."""

    def __init__(self, reader: Reader, world_size: int) -> None:
        self.reader = reader
        self._seconds = max(_LEASE_SECONDS, world_size / _RANKS_PER_SECOND)
        self._least = max(_LEAST_LEASE, world_size // _RANKS_PER_STEP)
        self.wake = asyncio.Event()
        self.awaits_progress = False
        """Whether its sender can go on only when the reader has."""
        self.lease_steps = self._least
        """How far it may be sent ahead: what it took in the last seconds, or twice its look-ahead.

        So a slow trainer sees a change soon, and a fast one does not cost a lease for each batch.
        """
        self._recent: deque[tuple[float, int]] = deque()
        self._meter = PaceMeter(world_size)

    def note(self, progress: ReaderProgress) -> None:
        """Take in the reader's progress."""
        now, recent = time.monotonic(), self._recent
        recent.append((now, progress.handed))
        while recent[0][0] < now - self._seconds:
            recent.popleft()
        self.reader.progress, self.reader.pace = progress, self._meter.measure(progress, now)
        taken = progress.handed - recent[0][1]
        self.lease_steps = max(self._least, 2 * progress.steps_ahead, taken)
        if self.awaits_progress:
            self.wake.set()

    def is_running_low(self, lease: int) -> bool:
        """Tell whether it has used half of its lease. Renewing only then makes for fewer frames."""
        return lease - self.reader.progress.handed <= self.lease_steps // 2


@dataclass
class Request:
    """Something to do in the next transaction. It is tried again for as long as it raises Busy."""

    action: Callable[[JobSnapshot], Any]
    done: asyncio.Future[Any]
    then: Callable[[Any], None]
    """Given the result on the event loop, before any other transaction."""
    busy: Busy | None = None


class LeaseKeeper:
    """Renews the lease of one job's run, for all its readers on this replica.

    Readers prefetch, so a change cannot simply apply "now". A run is sent only the steps below its
    lease, and a change lands at or above it. One transaction stores all the readers' progress,
    raises the lease and takes in whoever wants to join or leave, at each heartbeat and whenever
    leased steps run low. So thousands of readers cost the store no more than one. It lives on the
    event loop, and runs its transactions on a thread that nothing else can use up.
    """

    def __init__(self, job: Job, prefetcher: ShardPrefetcher) -> None:
        self.job, self.step_stats = job, GlobalStepStats(ShardResolver(prefetcher, job))
        self.last_error: RequestError | None = None
        """Why the last transaction failed."""
        self.warnings: tuple[str, ...] = ()
        self._replica, self._numbers = uuid.uuid4().hex[:8], itertools.count()
        self._connections: set[ReaderConnection] = set()
        self._broken: list[Reader] = []
        """Those whose streams have ended since the last transaction."""
        self._known: dict[str, ReaderConnection] = {}
        """By id, all the current run's readers that this replica has served."""
        self._requests: list[Request] = []
        self._news: object = None
        """All that senders wait for, as it was when they were last woken."""
        self._noted = self._peers_seen = 0.0
        self._due = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "leases")

    @property
    def is_idle(self) -> bool:
        """Whether it has no readers."""
        return self._task is None or self._task.done()

    def name_connection(self) -> str:
        """Return a name for a new stream."""
        return f"{self._replica}-{next(self._numbers)}"

    def submit(
        self, action: Callable[[JobSnapshot], _T], then: Callable[[_T], None] = lambda _: None
    ) -> Request:
        """Add an action to the next transaction. Cancelling `done` takes it back."""
        self._requests.append(request := Request(action, self._loop.create_future(), then))
        if self.is_idle:
            self.last_error, self.job.on_snapshot = None, self._wake_from_any_thread
            self._task = asyncio.create_task(self._renew_leases())
        self._due.set()
        return request

    def attach(self, connection: ReaderConnection) -> None:
        """Begin to renew the lease for a reader."""
        self._connections.add(connection)
        if generation := connection.reader.generation:
            if self._known and next(iter(self._known.values())).reader.generation != generation:
                self._known = {}
            self._known[connection.reader.id] = connection
            self._due.set()

    def detach(self, connection: ReaderConnection) -> None:
        """Note that a stream has ended."""
        if connection in self._connections:
            self._connections.remove(connection)
            if connection.reader.generation:
                self._broken.append(connection.reader)
                self._due.set()

    def forget(self, reader_id: str, progress: ReaderProgress) -> Reader | None:
        """Stop reporting on a reader that is leaving, and return it if this replica served it."""
        if (connection := self._known.get(reader_id)) is None:
            return None
        self._connections.discard(connection)
        connection.reader.progress = progress
        return connection.reader

    def note(self, connection: ReaderConnection, progress: ReaderProgress) -> None:
        """Take in a reader's progress, and lease more if half of its lease is used up."""
        connection.note(progress)
        run = self.job.snapshot.run_state.run
        if connection.reader.generation and run and connection.is_running_low(run.lease):
            self._due.set()

    async def close(self) -> None:
        """Store the readers' last progress. They stay in their run, to go on at another replica."""
        self.job.on_snapshot = lambda: None
        if self._task:
            self._task.cancel()
        if readers := [*self._broken, *(each.reader for each in self._connections)]:
            self._connections, self._broken = set(), []
            report = partial(self._report, readers, [])
            with suppress(ServerError):
                await self._loop.run_in_executor(self._thread, self.job.transact, report)
        self._thread.shutdown(wait=False)

    async def _renew_leases(self) -> None:
        while self._connections or self._broken or self._requests:
            self._due.clear()
            connections, broken = list(self._connections), self._broken.copy()
            requests, self._requests = [each for each in self._requests if not each.done.done()], []
            try:
                work = partial(self._transact, connections, broken, requests)
                outcomes = await self._loop.run_in_executor(self._thread, work)
                self.last_error = None
            except Exception as error:
                self._note_failure(error)
                outcomes = [self.last_error] * len(requests)
            self._answer(requests, outcomes)
            if isinstance(self.last_error, Unavailable):
                await asyncio.sleep(_RETRY)
                continue
            del self._broken[: len(broken)]
            await asyncio.sleep(_PAUSE_PER_READER * len(connections))
            if self._connections or self._requests:
                await wait(self._due, _RETRY if self._requests else HEARTBEAT)
        self.job.on_snapshot = lambda: None

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, ServerError):
            self.last_error = as_request_error(error)
        else:
            if self.last_error is None:
                _log.error("Renewing the lease of the job %r failed", self.job.name, exc_info=error)
            self.last_error = Unavailable(f"The server cannot renew the job's lease: {error!r}")
        self._wake_all()

    def _answer(self, requests: Sequence[Request], outcomes: Sequence[Any]) -> None:
        for request, outcome in zip(requests, outcomes, strict=True):
            if isinstance(outcome, Busy):
                request.busy = outcome
                self._requests.append(request)
            elif not isinstance(outcome, Exception):
                request.then(outcome)
                if not request.done.done():
                    request.done.set_result(outcome)
            elif not request.done.done():
                request.done.set_exception(outcome)

    def _transact(
        self, connections: list[ReaderConnection], broken: list[Reader], requests: list[Request]
    ) -> list[Any]:
        """Run on the keeper's thread. Return each request's result or error."""

        def action(snapshot: JobSnapshot) -> list[Any]:
            self._report([each.reader for each in connections], broken, snapshot)
            _raise_lease(connections, snapshot)
            snapshot.run_state.settle(snapshot.now)
            return [_outcome(request, snapshot) for request in requests]

        outcomes = transact_and_log(self.job, action)
        self._write_note(connections)
        return outcomes

    def _report(self, connected: list[Reader], broken: list[Reader], snapshot: JobSnapshot) -> None:
        if run := snapshot.run_state.run:
            connected = [reader for reader in connected if reader.generation == run.generation]
            broken = [reader for reader in broken if reader.generation == run.generation]
            run.report(self._replica, connected, broken, snapshot.now)

    def _write_note(self, connections: list[ReaderConnection]) -> None:
        run, now = self.job.snapshot.run_state.run, time.monotonic()
        if run and run.grouped and (now - self._noted > note_interval(run) or not connections):
            self._noted, connected = now, (each.reader for each in connections)
            note = write_note(
                run.generation, connected, (each.reader for each in list(self._known.values()))
            )
            with suppress(ServerError):
                self.job.store.put_note(self.job.name, self.job.uid, self._replica, note)

    def _wake_from_any_thread(self) -> None:
        snapshot, run = self.job.snapshot, self.job.snapshot.run_state.run
        warnings = (*snapshot.run_state.changed_files, *snapshot.plan.warnings)
        if run and run.warning:
            warnings += (run.warning,)
        if not (run and run.reads_without_peers):
            self._peers_seen = time.monotonic()
        elif time.monotonic() - self._peers_seen > READER_TIMEOUT:
            warnings += (absent_ranks_warning(run),)
        news = snapshot.journal.version, run and (run.generation, run.lease), warnings
        if news != self._news:
            self._news, self.warnings = news, warnings
            call_on(self._loop, self._wake_all)

    def _wake_all(self) -> None:
        for connection in self._connections:
            connection.wake.set()


def _outcome(request: Request, snapshot: JobSnapshot) -> Any:
    """An action refuses before it alters anything, so the others can be stored all the same."""
    try:
        return request.action(snapshot)
    except ServerError as error:
        return error.with_traceback(None)


def _raise_lease(connections: Sequence[ReaderConnection], snapshot: JobSnapshot) -> None:
    """Lease what the fastest reader that is running low will need.

    The job's end is leased like a step, so that all ranks stop at the same one. That happens only
    once a reader has finished every step, so until then an operator can move the end.
    """
    if (run := snapshot.run_state.run) is None:
        return
    low = [
        each
        for each in connections
        if each.reader.generation == run.generation and each.is_running_low(run.lease)
        if run.grouped or not run.has_closed(each.reader.id, None)
    ]
    if low:
        wanted = max(each.reader.progress.handed + each.lease_steps for each in low)
        if (end := snapshot.plan.end_by(wanted)) is not None:
            wanted = end + any(each.reader.progress.finished >= end for each in low)
        run.lease = max(run.lease, wanted)
