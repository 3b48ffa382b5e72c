"""One process of a group reads from the server, and passes on what it gets, errors included."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from feedline import errors
from feedline._batches.frame import Frame
from feedline._rpc.channel import FailoverChannel
from feedline._rpc.session import Session
from feedline.v1 import feedline_pb2 as pb

_Outcome = tuple[dict[str, Any], bytes]


class BroadcastSession(Session):
    """A Session for processes that share a data-parallel rank, of which only one connects.

    If each decided for itself, one could stop or raise while the others hang in a collective. So
    the first process, the leader, makes every call and broadcasts its result or error, with its
    position. Frames are broadcast whole, in the server's compact form. The training thread of every
    process must make the same calls in the same order.
    """

    def __init__(
        self, channel: FailoverChannel, request: pb.Open, timeout: float, group: Any
    ) -> None:
        super().__init__(channel, request, timeout)
        self._group, self._is_leader = group, dist.get_rank(group) == 0
        self._frame: Frame | None = None
        self._needs_labelled = True  # The leader cannot tell what the others look at.
        self._started = False
        """Whether the leader may be in a run. It is the same in every process."""
        self._in_collective = False
        """Whether the leader is inside a shared call, of which the others await only the end."""

    def take(self) -> tuple[Frame, int] | None:
        def on_leader() -> _Outcome:
            if (taken := Session.take(self)) is None:
                return {}, b""
            known, self._frame = self._frame, taken[0]
            data = b"" if self._frame is known else self._frame.to_bytes()
            return {"step": taken[1], "fields": list(self._frame.fields)}, data

        self._started = True
        result, data = self._collective(on_leader)
        if data and not self._is_leader:
            self._frame = Frame.from_bytes(data, result["fields"])
        return (self._frame, result["step"]) if self._frame and result else None

    def begins_epoch(self) -> bool:
        if not self._started:
            return False
        return bool(
            self._collective(lambda: ({"begins": Session.begins_epoch(self)}, b""))[0]["begins"]
        )

    def upcoming(self, steps: int) -> list[tuple[Frame, int]]:
        frame = self._frame
        return [(frame, s) for s in range(self.step, frame.stop)[:steps]] if frame else []

    def change(self, change: str, *, partial: bool) -> dict[str, Any]:
        if not self._all_have(json.dumps([json.loads(change), partial], sort_keys=True)):
            raise errors.ConflictError(
                f"The processes of a group asked for different changes at step {self.step}. "
                "Every process must call change() with the same arguments."
            )
        self._started = True
        return self._collective(lambda: (Session.change(self, change, partial=partial), b""))[0]

    def set_limits(self, limits: pb.ShapeLimits) -> None:
        def on_leader() -> _Outcome:
            Session.set_limits(self, limits)
            return {}, b""

        if self._started and limits != self._request.limits:
            self._collective(on_leader)
        super().set_limits(limits)

    def move(self, position: pb.Position, calls: int = 0) -> None:
        self._leave_together(lambda: Session.move(self, position, calls))

    def leave(self, *, finished: bool, timeout: float | None = None) -> None:
        if timeout is None:
            self._leave_together(lambda: Session.leave(self, finished=finished))
        else:  # After an exception the others may be anywhere, so nothing is asked of them.
            self._started = False
            super().leave(finished=finished, timeout=timeout)

    def _leave_together(self, action: Callable[[], None]) -> None:
        """Do something that takes the leader out of its run: together, if it may be in one."""

        def on_leader() -> _Outcome:
            action()
            return {}, b""

        if self._in_collective or not self._started or not dist.is_initialized():
            action()
        else:
            self._started = False
            self._collective(on_leader)

    def _collective(self, on_leader: Callable[[], _Outcome]) -> _Outcome:
        """Run a function on the leader, and broadcast its outcome and the leader's position."""
        message, data = self._run_as_leader(on_leader) if self._is_leader else ({}, b"")
        text, data = self._broadcast(json.dumps(message).encode(), data)
        message = json.loads(text)
        if "error" in message:
            kind, detail, attributes = message["error"]
            error = getattr(errors, kind)(detail)
            vars(error).update(attributes)
            raise error
        if not self._is_leader and "at" in message:
            self._waited = message["waited"]
            step, identity, history, calls = message["at"]
            self._set_position(pb.Position(step=step, identity=identity, history=history), calls)
        return message["result"], data

    def _run_as_leader(self, on_leader: Callable[[], _Outcome]) -> _Outcome:
        self._in_collective = True
        try:
            result, data = on_leader()
        except errors.FeedlineError as error:
            return {"error": (type(error).__name__, str(error), vars(error))}, b""
        finally:
            self._in_collective = False
        prefetcher, message = self._prefetcher, {"result": result, "waited": self.waited}
        if prefetcher and prefetcher.opened:
            at = prefetcher.position()
        elif self._request.HasField("start"):
            at = self._request.start
        else:
            return message, data
        return message | {"at": (at.step, at.identity, at.history, self.calls(at.step))}, data

    def _broadcast(self, text: bytes, data: bytes) -> tuple[bytes, bytes]:
        sizes = torch.tensor([len(text), len(data)], device="cpu")
        with _peers():
            source = dist.get_global_rank(self._group, 0)
            dist.broadcast(sizes, source, self._group)
            split, rest = sizes.tolist()
            buffer = bytearray(text + data) if self._is_leader else bytearray(split + rest)
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source, self._group)
        return bytes(buffer[:split]), bytes(memoryview(buffer)[split:])

    def _all_have(self, text: str) -> bool:
        own = torch.tensor(list(hashlib.sha256(text.encode()).digest()), device="cpu")
        with _peers():
            theirs = [torch.empty_like(own) for _ in range(dist.get_world_size(self._group))]
            dist.all_gather(theirs, own, self._group)
        return all(torch.equal(own, each) for each in theirs)


@contextmanager
def _peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise errors.UnavailableError(f"A process of this group has gone: {error}") from error
