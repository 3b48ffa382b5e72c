"""Sending one reader its frames, as far as its run's lease and its own credit allow."""

import asyncio
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from feedline._gather import NotInMemory, Slices
from feedline._malloc import raise_mmap_threshold
from feedline_server.data import BatchSchema
from feedline_server.errors import Damaged, DataError, ServerError, Stale, Unavailable
from feedline_server.jobs.batches.frames import Frame, FrameBuilder
from feedline_server.jobs.batches.splits import Split
from feedline_server.jobs.batches.step_stats import GlobalStepStats
from feedline_server.jobs.batches.streamed import ShardNotReady
from feedline_server.jobs.serving.handshake import Opened, OpenRequest
from feedline_server.jobs.serving.leases import LeaseKeeper, ReaderConnection
from feedline_server.jobs.state.job import JobSnapshot
from feedline_server.jobs.state.plan import Plan
from feedline_server.jobs.state.run import HEARTBEAT
from feedline_server.jobs.state.run_state import Failure
from feedline_server.jobs.state.shape_limits import check_reader
from feedline_server.util.aio import call_on, wait

_PREFETCH_BYTES = 16 << 20
_MOST_PREFETCH_BYTES = 256 << 20
_FRAME_BYTES, _DIRECT_FRAME_BYTES = 4 << 20, 8 << 20
"""The most that a frame aims at: as it is sent, and once a direct reader has gathered it."""
_REPAIR_POLL = 0.25
_SLOW_FRAME = 0.02
"""Seconds. A frame that takes longer is huge."""


@dataclass(frozen=True)
class Waiting:
    """See `Waiting` in the proto."""

    reason: str


@dataclass(frozen=True)
class Warnings:
    """See `Warnings` in the proto."""

    sentences: tuple[str, ...]


@dataclass(frozen=True)
class End:
    """See `End` in the proto."""

    step: int


class Padding(NamedTuple):
    """What a reader needs to give all steps one shape. See `Grid` in the proto."""

    capacity: int
    pad_id: int

    @classmethod
    def of(cls, frame: Frame, schema: BatchSchema, world_size: int) -> "Padding":
        """Return that of a frame, whose steps have one batch size and one `seq_len`."""
        if schema.mode.has_buckets:
            tokens = max(limit * rows for limit, rows in schema.buckets)
            return cls(tokens // world_size, schema.pad_id)
        width = schema.shaping.width
        if frame.grid and not schema.mode.is_ragged:
            width = int(frame.grid.widths[0])
        return cls(int(frame.rows[0]) * width, schema.pad_id)


Gather = Callable[[Slices, bytes, bytes], bytes]
Encoder = Callable[[Frame, Padding, Gather], tuple[bytes, int]]
"""Gives a reply, and the size that it has once the reader has gathered it."""


class FrameExecutor:
    """The threads on which a replica builds the frames that are too slow for the event loop."""

    def __init__(self, on_frame: Callable[[int, float], None]) -> None:
        self.on_frame = on_frame
        """Told each frame's bytes and the seconds that it took, on any thread."""
        raise_mmap_threshold()
        pa.array([0])  # Its first use imports pandas, if that is installed. No reader should wait.
        # Apart from the threads that wait for the store, so that leased steps drain without it.
        self.threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1), "frames")
        self.turn = asyncio.Lock()
        """Held for one frame on the event loop, so that all else gets its turn between two."""


class FrameSender:
    """Sends one reader the steps below its run's lease.

    The lease and the plan come from one snapshot of the job, so no step is sent under a log that
    has since changed there. A finished write says nothing of what the reader has consumed, so the
    bytes in flight are bounded by credit, which its progress returns. It runs on the event loop.
    """

    def __init__(
        self,
        keeper: LeaseKeeper,
        connection: ReaderConnection,
        request: OpenRequest,
        opened: Opened,
        encode: Encoder,
    ) -> None:
        self._keeper, self._connection, self._encode = keeper, connection, encode
        join_request = request.join_request
        self._evaluation, self._world_size = opened.evaluation, join_request.world_size
        step_stats = (
            GlobalStepStats(keeper.step_stats.shard_resolver)
            if opened.evaluation
            else keeper.step_stats
        )
        self._builder = FrameBuilder(
            join_request.rank, join_request.world_size, opened.fields, step_stats
        )
        self._credit = min(request.prefetch_bytes or _PREFETCH_BYTES, _MOST_PREFETCH_BYTES)
        # A client that lists no features may have kept gRPC's limit of 4 MiB for a message.
        self._frame_bytes = _FRAME_BYTES if request.features else _FRAME_BYTES // 2
        self._unread: deque[tuple[int, int]] = deque()
        """The last step and the size of each frame that is not wholly handed out."""
        self._most_steps = self._fitting_steps = 0
        """The most steps that a frame has had, and how many like the last would fill one."""
        self._split: Split | None = None
        self._first_shape = opened.shapes[0]
        self._ended = self._slow = False
        self._told = 0.0
        self._not_ready: ShardNotReady | None = None
        self._damaged_since: float | None = None
        """When it began to wait for a damaged entry to be built again."""
        self.step, self._history = opened.position.step, opened.position.history

    async def replies(
        self, executor: FrameExecutor
    ) -> AsyncIterator[bytes | Waiting | Warnings | End]:
        """Yield encoded frames for as long as the reader stays."""
        loop, keeper, connection = asyncio.get_running_loop(), self._keeper, self._connection
        warned: tuple[str, ...] = ()
        while True:
            connection.wake.clear()
            connection.awaits_progress = True
            snapshot, last_error = keeper.job.snapshot, keeper.last_error
            limit, split = self._limit(snapshot), self._evaluation or snapshot.plan
            if last_error and not (isinstance(last_error, Unavailable) and self._has_steps(limit)):
                # Another replica may reach the store. If the fault is the job's, a new stream meets
                # it afresh, or perhaps a job that has been restored.
                raise Unavailable(str(last_error))
            if split is not self._split:
                await loop.run_in_executor(executor.threads, self._adopt, split)
            if (warnings := keeper.warnings) != warned:
                yield Warnings(warned := warnings)
            if self.step < limit and not self._ended and self._has_credit():
                try:
                    yield await self._reply_or_wait(executor, snapshot, range(self.step, limit))
                    self._not_ready = None
                    continue
                except ShardNotReady as not_ready:
                    self._await(not_ready.with_traceback(None))
                except DataError as error:
                    await self._note_failure(error)
                    raise
            if not self._not_ready:
                # Otherwise only the lease holds it back, and the keeper wakes it when that rises.
                connection.awaits_progress = self.step < limit or not connection.reader.generation
                await connection.wake.wait()
            elif waiting := await self._wait_for_shard():
                yield waiting

    def _has_steps(self, limit: int) -> bool:
        """Tell whether there is anything to send without the store, now or with more credit."""
        return self.step < limit or self._ended or not self._connection.reader.generation

    async def _note_failure(self, error: DataError) -> None:
        """Have the job's status say that its run cannot go on."""

        def store(snapshot: JobSnapshot) -> None:
            state = snapshot.run_state
            state.failure = state.failure or Failure(step=self.step, error=str(error))

        # Of a damaged entry, the status tells for just as long as it is so.
        if self._connection.reader.generation and not self._damaged_since:
            with suppress(ServerError):
                await self._keeper.submit(store).done

    async def _reply_or_wait(
        self, executor: FrameExecutor, snapshot: JobSnapshot, leased: range
    ) -> bytes | End | Waiting:
        try:
            reply = await self._next_reply(executor, self._evaluation or snapshot.plan, leased)
        except Damaged as damage:
            self._builder.start_afresh()
            self._damaged_since = self._damaged_since or time.monotonic()
            reason = snapshot.plan.repair.reason_to_wait(damage, self._damaged_since)
        else:
            self._damaged_since = None
            return reply
        await asyncio.sleep(_REPAIR_POLL)
        return Waiting(reason)

    def _await(self, not_ready: ShardNotReady) -> None:
        """Be woken when a fetch ends. If it has, the plan is about to have its counts."""
        loop, wake = asyncio.get_running_loop(), self._connection.wake
        if not (self._not_ready and self._not_ready.awaited is not_ready.awaited):
            not_ready.awaited.opened.add_done_callback(lambda _: call_on(loop, wake.set))
        self._not_ready = not_ready

    async def _wait_for_shard(self) -> Waiting | None:
        """Wait a while or, once in each heartbeat, return the reason for waiting."""
        if time.monotonic() - self._told > HEARTBEAT:
            self._told = time.monotonic()
            return Waiting(str(self._not_ready))
        await wait(self._connection.wake, HEARTBEAT)
        return None

    def _limit(self, snapshot: JobSnapshot) -> int:
        reader, run = self._connection.reader, snapshot.run_state.run
        if not reader.generation:
            return reader.progress.handed + self._connection.lease_steps
        if run is None or run.generation != reader.generation:
            raise Unavailable("Another run has opened on the job.")  # This one may yet come back.
        return run.lease

    def _adopt(self, split: Split) -> None:
        """Go on under a new plan, provided that it agrees with all that was sent."""
        end = split.end_by(self.step)
        agrees = end == self.step if self._ended else end in (None, self.step)
        if not agrees or split.history(self.step) != self._history:
            raise Stale("The job has changed below the steps that were sent.")
        if isinstance(split, Plan):
            # No change is checked against an observer, or against a run that seemed to be gone.
            limits, shapes = self._connection.reader.limits, split.shapes_from(self.step)
            check_reader(limits, self._world_size, self._first_shape, shapes)
        self._split = split

    def _has_credit(self) -> bool:
        progress = self._connection.reader.progress
        while self._unread and self._unread[0][0] < progress.handed:
            self._credit += self._unread.popleft()[1]
        is_awaited = self.step < progress.handed + progress.steps_ahead
        return self._credit > (-_MOST_PREFETCH_BYTES if is_awaited else 0)

    async def _next_reply(
        self, executor: FrameExecutor, split: Split, leased: range
    ) -> bytes | End:
        """A quick frame is made on the event loop: the way to a thread and back costs as much."""
        # Rows may vary in size, so frames grow by steps rather than on the word of a small one.
        wanted = leased[: max(1, min(self._fitting_steps, 4 * self._most_steps))]
        builder = self._builder
        builder.skip_labelled = self._connection.reader.progress.skip_labelled
        if not (self._slow or builder.was_cold) and builder.is_planned(split, wanted):
            async with executor.turn:
                await asyncio.sleep(0)
                builder.may_wait = False
                with suppress(NotInMemory):
                    return self._make_reply(executor, split, wanted)
        builder.may_wait = True
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(
            executor.threads, self._make_reply, executor, split, wanted
        )

    def _make_reply(self, executor: FrameExecutor, split: Split, wanted: range) -> bytes | End:
        started = time.monotonic()
        try:
            if (frame := self._builder.frame(split, wanted)) is None:
                self._ended = True
                return End(self.step)
            padding = Padding.of(frame, split.batch_schema, self._world_size)
            encoded, size = self._encode(frame, padding, self._builder.gather)
        except OSError as error:  # The next look at that file tells what has become of it.
            raise Unavailable(f"A file cannot be read: {error}") from error
        self._builder.sent()
        seconds = time.monotonic() - started
        executor.on_frame(size, seconds)
        self._slow = seconds > _SLOW_FRAME
        self._builder.row_bytes = size // len(frame.sources)
        self.step, self._history = frame.steps.stop, frame.history
        room = min(self._frame_bytes / len(encoded), _DIRECT_FRAME_BYTES / size)
        self._fitting_steps = int(len(frame.steps) * room)
        self._most_steps = max(self._most_steps, len(frame.steps))
        self._credit -= size
        self._unread.append((frame.steps[-1], size))
        return encoded
