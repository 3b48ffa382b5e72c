"""One process of a group reads from the server, and passes on what it gets, errors included."""

import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from feedline import errors
from feedline.frames import Frame
from feedline.link import Link
from feedline.reader import Reader
from feedline.v1 import feedline_pb2 as pb

_Outcome = tuple[dict[str, Any], bytes]


class Relay(Reader):
    """A Reader whose moves are collective. Frames travel whole, in the server's compact form."""

    def __init__(self, link: Link, request: pb.Open, timeout: float, group: Any) -> None:
        super().__init__(link, request, timeout)
        self._group, self._leads = group, dist.get_rank(group) == 0
        self._frame: Frame | None = None
        self._started = self._sharing = False

    def take(self) -> tuple[Frame, int] | None:
        def lead() -> _Outcome:
            if (taken := Reader.take(self)) is None:
                return {}, b""
            known, self._frame = self._frame, taken[0]
            data = b"" if self._frame is known else self._frame.to_bytes()
            return {"step": taken[1], "fields": list(self._frame.fields)}, data

        note, data = self._share(lead)
        if data and not self._leads:
            self._frame = Frame.from_bytes(data, note["fields"])
        return (self._frame, note["step"]) if self._frame and note else None

    def upcoming(self, steps: int) -> list[tuple[Frame, int]]:
        frame = self._frame
        return [(frame, s) for s in range(self.step, frame.stop)[:steps]] if frame else []

    def begins_epoch(self) -> bool:
        note, _ = self._share(lambda: ({"begins": Reader.begins_epoch(self)}, b""))
        return bool(note["begins"])

    def change(self, change: str) -> dict[str, Any]:
        return self._share(lambda: (Reader.change(self, change), b""))[0]

    def leave(self, *, finished: bool, timeout: float | None = None) -> None:
        def lead() -> _Outcome:
            Reader.leave(self, finished=finished, timeout=timeout)
            return {}, b""

        # After an exception the others may be anywhere, so nothing is asked of them.
        if self._sharing or not self._started or timeout is not None:
            lead()
        else:
            self._started = False
            self._share(lead, starts=False)

    def _share(self, lead: Callable[[], _Outcome], *, starts: bool = True) -> _Outcome:
        """Have the first process do something, and give all its outcome and its position."""
        self._started |= starts
        message: dict[str, Any] = {}
        data = b""
        if self._leads:
            self._sharing = True
            try:
                message["note"], data = lead()
                at = self.position()
                message["at"] = at.step, at.identity, at.history, self.calls(at.step)
            except errors.FeedlineError as error:
                message["error"] = type(error).__name__, str(error)
            finally:
                self._sharing = False
        text, data = self._broadcast(json.dumps(message).encode(), data)
        message = json.loads(text)
        if "error" in message:
            kind, detail = message["error"]
            raise getattr(errors, kind)(detail)
        if not self._leads:
            step, identity, history, calls = message["at"]
            self._place(pb.Position(step=step, identity=identity, history=history), calls)
        return message["note"], data

    def _broadcast(self, text: bytes, data: bytes) -> tuple[bytes, bytes]:
        source, sizes = dist.get_global_rank(self._group, 0), torch.tensor([len(text), len(data)])
        try:
            dist.broadcast(sizes, source, self._group)
            buffer = bytearray(text + data) if self._leads else bytearray(int(sizes.sum()))
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source, self._group)
        except RuntimeError as error:
            raise errors.UnavailableError(f"A process of this group has gone: {error}") from error
        return bytes(buffer[: sizes[0]]), bytes(buffer[sizes[0] :])
