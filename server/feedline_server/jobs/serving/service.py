"""What one server does for readers. Whatever blocks runs on a thread."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from feedline_server.data.progress import describe_progress
from feedline_server.errors import Damaged, Invalid, TooLarge, Unavailable
from feedline_server.jobs.batches.shard_prefetch import ShardPrefetcher
from feedline_server.jobs.changes.background import PreparationLoop
from feedline_server.jobs.serving import handshake
from feedline_server.jobs.serving.changes import TrainerChanges
from feedline_server.jobs.serving.handshake import LeaveRequest, Opened, OpenRequest
from feedline_server.jobs.serving.leases import LeaseKeeper, ReaderConnection, Request
from feedline_server.jobs.serving.sender import (
    Encoder,
    End,
    FrameExecutor,
    FrameSender,
    Waiting,
    Warnings,
)
from feedline_server.jobs.state.job import Job
from feedline_server.jobs.state.rank_stats import rank_stats, short_id
from feedline_server.jobs.state.registry import Registry
from feedline_server.jobs.state.run import HEARTBEAT, READER_TIMEOUT, Reader, ReaderProgress
from feedline_server.jobs.state.warnings import absent_ranks_warning
from feedline_server.util.aio import SharedCalls

_log = logging.getLogger(__name__)
_POLL = 0.1
BUSY_TIMEOUT = READER_TIMEOUT + 2 * HEARTBEAT
"""Seconds that a newcomer waits for a run that is making steps."""
STALLED_TIMEOUT = 20.0
"""The same for one that is not. If its machine has hung, keep-alives take 15 s to show that."""


class ReaderService:
    """What a replica does for readers: describe, read, change and leave.

    It keeps nothing that the store lacks, so any replica serves any reader of any job. The gRPC
    handlers call it on the event loop.
    """

    def __init__(
        self,
        registry: Registry,
        preparations: PreparationLoop,
        prefetcher: ShardPrefetcher,
        max_readers: int,
        on_frame: Callable[[int, float], None],
    ) -> None:
        self.readers, self._max_readers = 0, max_readers
        self._prefetcher = prefetcher
        self.cache = registry.cache
        self._get = SharedCalls(registry.get_for_reader)
        self.change = TrainerChanges(self._get, registry.resolver, preparations)
        self._read_notes = SharedCalls(lambda name: rank_stats(registry.get(name)))
        self._keepers: WeakValueDictionary[str, LeaseKeeper] = WeakValueDictionary()
        """One lives as long as it has readers, so that a deleted job lets go of its files."""
        self._executor = FrameExecutor(on_frame)

    async def describe(self, request: OpenRequest) -> AsyncIterator[Waiting | Opened]:
        """Describe a position, once the job is ready."""
        job = await self._get(request.job)
        async for waiting in self._until_prepared(job):
            yield waiting
        since = time.monotonic()
        while True:
            try:
                yield await asyncio.to_thread(handshake.describe_fully, job.snapshot, request)
                return
            except Damaged as damage:
                yield Waiting(job.snapshot.plan.repair.reason_to_wait(damage, since))
            await asyncio.sleep(HEARTBEAT / 4)

    async def check_could_serve(self, request: OpenRequest) -> None:
        """Raise unless this replica reaches the store, and has the job that a reader is reading."""
        job = await self._get(request.job)
        await asyncio.to_thread(handshake.describe, job.snapshot, request)

    @property
    def is_full(self) -> bool:
        """Whether it has as many streams as it may."""
        return self.readers >= self._max_readers

    @contextmanager
    def admit(self, request: OpenRequest) -> Iterator[None]:
        """Count a stream. One from a failed replica is always let in, or its run would end."""
        if self.is_full and not request.join_request.generation:
            raise TooLarge(
                f"This server has reached its limit of {self._max_readers:,} readers. "
                "Add a replica, or raise --max-readers."
            )
        self.readers += 1
        try:
            yield
        finally:
            self.readers -= 1

    async def read(
        self,
        request: OpenRequest,
        progress: AsyncIterator[ReaderProgress],
        encode: Encoder,
    ) -> AsyncGenerator[Waiting | Warnings | Opened | bytes | End, None]:
        """Add a reader to a run, then send it frames until it goes."""
        job = await self._get(request.job)
        async for waiting in self._until_prepared(job):
            yield waiting
        keeper, arrived, joining = self._keeper(job), time.monotonic(), request.join_request
        name, at_start = keeper.name_connection(), ReaderProgress(0, 0)
        reader = Reader(joining.reader, joining.rank, name, at_start, limits=request.limits)
        connection = ReaderConnection(reader, joining.world_size)

        def attach(opened: Opened) -> None:
            step, connection.reader.generation = opened.position.step, opened.generation
            connection.note(request.progress or ReaderProgress(step, step))
            keeper.attach(connection)
            if join.done.cancelled():
                keeper.detach(connection)

        join = keeper.submit(
            lambda snapshot: handshake.join(snapshot, request, name, time.monotonic() - arrived),
            then=attach,
        )
        with ExitStack() as stack:
            stack.callback(keeper.detach, connection)
            stack.callback(join.done.cancel)
            async for waiting in _until_joined(job, join, joining.left_generation):
                yield waiting
            opened = join.done.result()
            sender = FrameSender(keeper, connection, request, opened, encode)
            listening = asyncio.create_task(_listen(progress, keeper, connection, sender))
            stack.callback(listening.cancel)
            yield opened
            async for reply in sender.replies(self._executor):
                yield reply
                del reply  # Or an idle stream would keep its last frame.

    async def leave(self, request: LeaveRequest) -> list[str]:
        """Take a reader out of its run, and return any warning about that run."""
        keeper = self._keeper(job := await self._get(request.job))
        if reader := keeper.forget(request.reader, request.progress):
            request = replace(request, rank=reader.rank)
        elif request.rank is None and (run := job.snapshot.run_state.run) and run.grouped:
            stats = (await self._read_notes(request.job)).get(short_id(request.reader))
            request = replace(request, rank=stats.rank if stats else None)
        if stale := await keeper.submit(partial(handshake.leave, request=request)).done:
            raise stale
        run = job.snapshot.run_state.run
        return [absent_ranks_warning(run)] if run and run.reads_without_peers else []

    async def store_progress(self) -> None:
        """Store the readers' last progress."""
        await asyncio.gather(*(keeper.close() for keeper in self._keepers.values()))

    def close(self) -> None:
        """Stop framing. A stream that is still open would fail with an error that is final."""
        self._executor.threads.shutdown(wait=False)

    def _keeper(self, job: Job) -> LeaseKeeper:
        keeper = self._keepers.get(job.name)
        if keeper is None or keeper.job is not job:
            keeper = self._keepers[job.name] = LeaseKeeper(job, self._prefetcher)
        return keeper

    async def _until_prepared(self, job: Job) -> AsyncIterator[Waiting]:
        while job.snapshot.journal.prepared is None and job.snapshot.journal.error is None:
            claim = job.snapshot.run_state.claim
            yield Waiting(describe_progress(claim.progress if claim else {}))
            await asyncio.sleep(max(_POLL, self.readers / 1000))
            if await self._get(job.name) is not job:
                raise Unavailable(f"The job {job.name!r} has been replaced.")


async def _until_joined(job: Job, join: Request, left_generation: int) -> AsyncIterator[Waiting]:
    """Wait for a reader's place in a run, and give up if another run goes on holding the job."""
    arrived, cursor = time.monotonic(), None
    while not (await asyncio.wait([join.done], timeout=HEARTBEAT / 2))[0]:
        if join.busy is None:
            continue
        state, waited = job.snapshot.run_state, time.monotonic() - arrived
        # The first seconds may only bring the last reports of a run that has hung.
        cursor = state.cursor if cursor is None or waited < BUSY_TIMEOUT / 2 else cursor
        timeout = STALLED_TIMEOUT if state.cursor == cursor else BUSY_TIMEOUT
        # A reader that has left this very run waits for its peers to leave it too.
        if waited > timeout and not (state.run and state.run.generation == left_generation):
            raise join.busy
        yield Waiting("waiting for the readers of another run to leave")


async def _listen(
    updates: AsyncIterator[ReaderProgress],
    keeper: LeaseKeeper,
    connection: ReaderConnection,
    sender: FrameSender,
) -> None:
    try:
        async for progress in updates:
            if connection.reader.progress.handed <= progress.handed <= sender.step:
                keeper.note(connection, progress)
    except Invalid:
        pass  # A reader that talks nonsense earns no more credit.
    except Exception:
        _log.exception("Reading the progress of rank %d failed", connection.reader.rank)
