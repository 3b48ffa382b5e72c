"""Receiving frames ahead of the training loop, across broken connections."""

import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from feedline._batches.frame import Frame
from feedline._malloc import raise_mmap_threshold
from feedline._rpc import rebalancing
from feedline._rpc.busy_clock import BusyClock
from feedline._rpc.channel import Calls, FailoverChannel, ProgressTimeout
from feedline._rpc.direct import DirectReader
from feedline._wire import split_reply
from feedline.errors import FeedlineError, StaleError
from feedline.v1 import feedline_pb2 as pb

_STEPS_BEFORE_SKIPPING_TOTALS = 100
_REPORT_EVERY = 0.5
_REPORT_EVERY_PER_RANK = 1 / 1000
_REPORT_AT_MOST_EVERY = 0.005
_INTERVALS_AT_ONE_STEP = 4
"""A rank that stays at a step reports this much less often, as only its times have moved."""
_FIRST_REPLY, _FIRST_REPLY_PER_RANK = 5.0, 1 / 32
"""Seconds that a stream may stay silent at its start. A large launch keeps a server busy."""


def report_interval(rank: int, world_size: int) -> float:
    """Return the most seconds between a reader's reports. Thousands report less often, in turn."""
    return max(_REPORT_EVERY, (world_size + rank) / 2 * _REPORT_EVERY_PER_RANK)


def _has_moved(progress: pb.Progress, reported: pb.Progress) -> bool:
    keys = "finished", "handed", "steps_ahead", "skip_labelled"
    return any(getattr(progress, key) != getattr(reported, key) for key in keys)


class _Attempt:
    """One Read call. Once it is `over`, frames that still arrive on it are ignored."""

    def __init__(self) -> None:
        self.call: Any = None
        self.has_reply = self.is_open = self.over = False
        self.from_prefetch = False
        """Whether the server may refuse it for steps that have not been handed out."""
        self.report_due = threading.Event()
        self.destination: Calls | None = None
        """The connection to a less busy replica, if it was ended in order to move there."""

    def is_prefetch_stale(self, error: Exception) -> bool:
        """Tell whether dropping the buffer is the answer to an error."""
        return isinstance(error, StaleError) and self.from_prefetch

    def end(self) -> None:
        self.over = True
        self.report_due.set()
        if self.call is not None:
            self.call.cancel()


class Prefetcher:
    """Buffers one reader's frames and hands out their steps in order, from `request.start`.

    A connection may break, and the job may change meanwhile, yet no step may be lost or repeated.
    Each frame carries the hash of the changes that it rests on. After a break this asks any replica
    for the steps after its buffer, and sends that hash. If the server finds it stale, the buffer is
    dropped and it asks again from the next step to hand out. If that is stale too, the training
    loop gets a StaleError.

    The training thread calls the public methods, a thread of its own runs `_run`, and one of gRPC's
    runs `_requests`, which now and then starts one for `_rebalance`. `_lock` guards the buffer and
    the position.
    """

    def __init__(self, channel: FailoverChannel, request: pb.Open, timeout: float) -> None:
        raise_mmap_threshold()
        self._channel, self._request, self._timeout = channel, request, ProgressTimeout(timeout)
        self.reader = request.reader = uuid.uuid4().hex
        self.opened: pb.Opened | None = None
        self.step = self.finished = 0
        self.history = ""
        """The hash of the changes below `step`."""
        self.waited = 0.0
        self._waiting_since: float | None = None
        self._busy = BusyClock()
        self.steps_ahead = 0
        """How many of the next steps are to be at hand, for a transform to work on."""
        self.needs_labelled = False
        """Whether the loop reads `Loader.last`. If not, the server stops counting labels."""
        self.error_raised = False
        """Whether the loop has been given the error that ended it."""
        self._frames: deque[Frame] = deque()
        self._ended = self._stopped = False
        self._error: FeedlineError | None = None
        self._first_reply = _FIRST_REPLY + request.world_size * _FIRST_REPLY_PER_RANK
        self._attempt = _Attempt()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._thread = threading.Thread(target=self._run, name="feedline-reader", daemon=True)
        self._thread.start()

    def wait_until_open(self) -> pb.Opened:
        """Return the server's first answer."""
        with self._lock:
            self._timeout.restart()
            while self.opened is None:
                self._wait()
            return self.opened

    def take(self) -> Frame | None:
        """Finish the last step and hand out the next: return its frame, or None at the end."""
        with self._lock:
            self.finished = self.step
            if not self._frames and not self._wait_for_frame():
                return None
            frame = self._frames[0]
            self.step, self.history = self.step + 1, frame.history
            if self.step == frame.stop:
                self._frames.popleft()
                self._busy.thread = threading.get_ident()
                self._attempt.report_due.set()
            return frame

    def peek(self) -> Frame | None:
        """Finish the last step, and return the next one's frame without handing it out."""
        with self._lock:
            self.finished = self.step
            return self._frames[0] if self._frames or self._wait_for_frame() else None

    def upcoming(self, steps: int) -> list[tuple[Frame, int]]:
        """Return some of the next steps that have arrived. They may yet be dropped."""
        with self._lock:
            ahead = (
                (f, step) for f in self._frames for step in range(max(f.start, self.step), f.stop)
            )
            return list(islice(ahead, steps))

    def keep_ahead(self, steps: int) -> None:
        """Have the server send this many of the next steps, however large or slow they are."""
        self.steps_ahead = steps
        self._attempt.report_due.set()

    def position(self) -> pb.Position:
        """Return the next step to be handed out."""
        identity = self.opened.identity if self.opened else ""
        return pb.Position(step=self.step, identity=identity, history=self.history)

    def progress(self) -> pb.Progress:
        """Return how far the loop has come."""
        taken = self.step - self.opened.step if self.opened else 0
        waited, since = self.waited, self._waiting_since  # In this order, no wait counts twice.
        return pb.Progress(
            finished=self.finished,
            handed=self.step,
            waited=waited + (0 if since is None else time.monotonic() - since),
            busy=self._busy.seconds,
            steps_ahead=self.steps_ahead,
            skip_labelled=taken > _STEPS_BEFORE_SKIPPING_TOTALS and not self.needs_labelled,
        )

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the block as a wait for data. The server hears of it while it lasts."""
        self._waiting_since = since = time.monotonic()
        try:
            yield
        finally:
            self._waiting_since = None
            self.waited += time.monotonic() - since

    def refresh(self) -> None:
        """Drop what was prefetched, and ask for it again."""
        with self._lock:
            self._drop_prefetch()
            self._attempt.end()

    def set_limits(self, limits: pb.ShapeLimits) -> None:
        """Open again with other limits, and return once the server has stored them."""
        with self._lock:
            self._request.limits.CopyFrom(limits)
            self._drop_prefetch()
            self._attempt.end()
            self._timeout.restart()
            while self._attempt.over or not self._attempt.is_open:
                self._wait()

    def stop(self) -> None:
        """Stop receiving."""
        self._stopped = True
        self._busy.stop()
        self._attempt.end()
        if threading.current_thread() is not self._thread:
            self._thread.join(1)

    def _wait_for_frame(self) -> bool:
        self._timeout.restart()
        self._attempt.report_due.set()
        with self.waiting():
            while not self._frames and not self._ended:
                self._wait()
        return bool(self._frames)

    def _wait(self) -> None:
        if self._error:
            self.error_raised = True
            raise self._error
        self._changed.wait(min(1.0, self._timeout.left()))

    def _drop_prefetch(self) -> None:
        self._frames.clear()
        self._ended = False

    def _run(self) -> None:
        while True:
            with self._lock:
                destination = self._attempt.destination
                attempt = self._attempt = _Attempt()
                request = self._open(attempt)
            if self._stopped:
                if destination:
                    destination.close()
                return
            try:
                self._receive(attempt, request, destination)
            except Exception as error:
                if not attempt.over and not self._recover(attempt, error):
                    return
            finally:
                attempt.end()

    def _recover(self, attempt: _Attempt, error: Exception) -> bool:
        """Drop the buffer after a refusal. Return whether to retry, or else keep the error."""
        with self._lock:
            self._drop_prefetch()
            if attempt.is_prefetch_stale(error):
                return True
            if not isinstance(error, FeedlineError):
                cause, error = error, FeedlineError(f"The server's reply cannot be read: {error!r}")
                error.__cause__ = cause
            self._error = error
            self._changed.notify_all()
        return False

    def _open(self, attempt: _Attempt) -> pb.Open:
        request = pb.Open()
        request.CopyFrom(self._request)
        if self.opened is None:
            return request
        self._ended = False
        request.generation = self.opened.generation
        request.progress.CopyFrom(self.progress())
        request.start.CopyFrom(self.position())
        if self._frames:
            attempt.from_prefetch = True
            request.start.step, request.start.history = (
                self._frames[-1].stop,
                self._frames[-1].history,
            )
        elif request.observe:  # An observer may have seen steps that have changed since.
            request.start.identity = ""
        return request

    def _receive(self, attempt: _Attempt, request: pb.Open, ready: Calls | None) -> None:
        with self._channel.attempt(
            self._timeout, lambda: attempt.over, attempt.is_prefetch_stale, ready
        ) as calls:
            attempt.call = calls.stream("Read", self._requests(attempt, request, calls))
            if attempt.over:
                return
            fields: list[str] = []
            names: Any = ()
            direct = DirectReader()
            for data in attempt.call:
                attempt.has_reply = True
                reply, payload = split_reply(data)
                if reply.HasField("waiting"):
                    self._timeout.waiting(reply.waiting.reason)
                    continue
                if reply.HasField("warnings"):
                    self._channel.warn(reply.warnings.sentences)
                    continue
                frame = None
                if reply.HasField("frame"):
                    if reply.frame.HasField("places"):
                        try:
                            payload = direct.payload(reply.frame.places, payload)
                        except OSError as error:
                            self._stop_reading_direct(error)
                            attempt.over = True
                            return
                        reply.frame.ClearField("places")
                    frame = Frame(reply.frame, payload, fields, names)
                    names = frame.source_names
                elif reply.HasField("opened"):
                    fields = list(reply.opened.fields)
                    attempt.is_open = attempt.from_prefetch = True
                    self._channel.answered()
                with self._lock:
                    if not attempt.over:
                        self._accept(reply, frame)

    def _rebalance(self, attempt: _Attempt, calls: Calls) -> None:
        """Move to a less busy replica, if one answers. Frames go on arriving until then."""
        with self._lock:
            request = pb.Open.FromString(self._request.SerializeToString())
            request.start.CopyFrom(self.position())
        if destination := rebalancing.less_busy(self._channel, calls, request):
            with self._lock:
                if not attempt.over:
                    attempt.destination = destination
                    attempt.end()
                    return
            destination.close()

    def _stop_reading_direct(self, error: OSError) -> None:
        """Have the next attempt ask for whole frames. Only who has asked for direct is told."""
        if not self._request.direct.machine:
            warning = (
                f"Direct reads have stopped ({error}), so the server sends the batches. Give "
                "`direct` the folder where this machine mounts the cache, readable by this user."
            )
            self._channel.warn([warning])
        with self._lock:
            self._request.ClearField("direct")

    def _accept(self, reply: pb.ReadReply, frame: Frame | None) -> None:
        if frame:
            expected = self._frames[-1].stop if self._frames else self.step
            if frame.start != expected:
                raise FeedlineError(f"The server sent step {frame.start} in place of {expected}.")
            self._frames.append(frame)
        elif reply.HasField("end"):
            self._ended = True
        elif reply.HasField("opened") and self.opened is None:
            self.opened = reply.opened
            self.step = self.finished = reply.opened.step
            self.history = reply.opened.history
            if reply.opened.generation and self._request.world_size > 1 and not self._stopped:
                self._busy.start()
        if not reply.HasField("opened"):  # A replica with another cache gets that far.
            self._timeout.refusals.clear()
        self._timeout.recovered()
        self._changed.notify_all()

    def _requests(self, attempt: _Attempt, request: pb.Open, calls: Calls) -> Iterator[bytes]:
        """Run by a thread of gRPC's: send the Open, then the loop's progress."""
        yield pb.ReadRequest(open=request).SerializeToString()
        reported, interval = request.progress, report_interval(request.rank, request.world_size)
        rebalance_at = time.monotonic() + rebalancing.interval(request.world_size)
        reply_by = time.monotonic() + self._first_reply
        times_due = time.monotonic() + _INTERVALS_AT_ONE_STEP * interval
        while not attempt.over:
            if not attempt.has_reply and time.monotonic() > reply_by:
                # A proxy answers pings for a replica that has hung, and may pick another next time.
                self._first_reply += 1  # Or a server that is only slow would never get to answer.
                attempt.end()
                return
            if attempt.is_open and time.monotonic() > rebalance_at:
                rebalance_at = time.monotonic() + rebalancing.interval(request.world_size)
                with suppress(RuntimeError):  # No thread is to be had, so it stays where it is.
                    threading.Thread(
                        target=self._rebalance, args=(attempt, calls), daemon=True
                    ).start()
            attempt.report_due.wait(interval)
            attempt.report_due.clear()
            with self._lock:
                progress = self.progress()
            has_times = progress.HasField("busy") or progress.waited != reported.waited
            if _has_moved(progress, reported) or (has_times and time.monotonic() > times_due):
                reported, times_due = progress, time.monotonic() + _INTERVALS_AT_ONE_STEP * interval
                yield pb.ReadRequest(progress=progress).SerializeToString()
                time.sleep(_REPORT_AT_MOST_EVERY)  # A report costs both ends half a frame.
