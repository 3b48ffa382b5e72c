"""A loader's position in a job, and joining and leaving the job's runs."""

import json
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from feedline import _checks
from feedline._batches.frame import Frame
from feedline._rpc.channel import FailoverChannel
from feedline._rpc.prefetcher import Prefetcher
from feedline.errors import ConflictError, InvalidError
from feedline.v1 import feedline_pb2 as pb

LEAVE_TIMEOUT = 2.0
"""How long to try to leave a run after an exception."""


class Session:
    """A loader's position in a job, whether or not it is connected.

    A run is the set of ranks that train on a job together. A loader must be able to seek and load a
    checkpoint without disturbing one, so it joins only at its first fetch or change, by starting a
    Prefetcher. Within a run the Prefetcher has the position, and outside it `_request.start` does.
    Only the training thread calls it.
    """

    def __init__(self, channel: FailoverChannel, request: pb.Open, timeout: float) -> None:
        self._channel, self._request, self._timeout = channel, request, timeout
        self.rank, self.world_size = request.rank, request.world_size
        self._prefetcher: Prefetcher | None = None
        self._forks = _checks.forks
        self._calls_at = 0, 0
        """A step, and the changes made at it."""
        self._fetched = self.ended = self._needs_labelled = False
        self._waited = 0.0

    @property
    def waited(self) -> float:
        """The seconds spent waiting for data."""
        return self._waited + (self._prefetcher.waited if self._prefetcher else 0)

    def waiting(self) -> AbstractContextManager[None]:
        """Count a block as time that this reader waits in its run, which the server is told."""
        return self._prefetcher.waiting() if self._prefetcher else nullcontext()

    @property
    def step(self) -> int:
        """The next step to be handed out."""
        if self._prefetcher is None and self._request.HasField("start"):
            return self._request.start.step
        return self.position().step

    def position(self) -> pb.Position:
        """Return the next step to be handed out. Once started, this needs no network."""
        if self._prefetcher and self._prefetcher.opened:
            return self._prefetcher.position()
        if self._request.start.identity:
            return self._request.start
        opened = self.describe()
        return pb.Position(step=opened.step, identity=opened.identity, history=opened.history)

    def calls(self, step: int) -> int:
        """Count the changes made at a step."""
        return self._calls_at[1] if self._calls_at[0] == step else 0

    def describe(self, position: pb.Position | None = None) -> pb.Opened:
        """Ask the server about a position; by default, this reader's."""
        request = self._copy_of_request()
        if position is None and self._prefetcher and self._prefetcher.opened:
            position = pb.Position(step=self._prefetcher.step)
        if position is not None:
            request.start.CopyFrom(position)
        opened: pb.Opened = self._channel.ask(
            "Describe", request, pb.ReadReply, self._timeout
        ).opened
        return opened

    def take(self) -> tuple[Frame, int] | None:
        """Return the next step and its frame, or None at the job's end."""
        prefetcher = self._prefetcher
        if prefetcher is None or prefetcher.opened is None or self._forks != _checks.forks:
            if self.ended:
                return None
            prefetcher = self._join()
        if frame := prefetcher.take():
            self._fetched = True
            return frame, prefetcher.step - 1
        self.leave(finished=True)
        if not self._fetched:
            raise ConflictError(
                f"The job {self._request.job!r} has ended, at step {prefetcher.step}. To go on, "
                "move its end with a change of `steps`; to read it again, pass start_step or "
                "rewind it."
            )
        self.ended = True
        return None

    def ensure_total(self, frame: Frame, step: int) -> None:
        """Fetch a step's count of labelled tokens if its frame lacks it, and ask for later ones."""
        self._needs_labelled = True
        if self._prefetcher:
            self._prefetcher.needs_labelled = True
        if frame.has_total(step):
            return
        request = self._observer_request(step)
        request.fields.CopyFrom(pb.Names())
        observer = Prefetcher(self._channel, request, self._timeout)
        try:
            if again := observer.take():
                frame.totals[step] = again.totals[step]
        finally:
            observer.stop()
        if self._prefetcher:
            self._prefetcher.refresh()

    def set_limits(self, limits: pb.ShapeLimits) -> None:
        """State which shapes this reader can take. In a run, they hold once this returns."""
        if limits == self._request.limits:
            return
        if self._prefetcher and self._prefetcher.opened:
            self._join().set_limits(limits)
        else:
            Session.leave(self, finished=False)  # The old limits may be why it was refused.
        self._request.limits.CopyFrom(limits)

    def first_frame(self) -> Frame:
        """Return the job's first step with the rows of all ranks. This joins no run."""
        request = self._observer_request(0)
        request.rank, request.world_size, request.prefetch_bytes = 0, 1, 1
        observer = Session(self._channel, request, self._timeout)
        try:
            return observer.take()[0]  # type: ignore[index]  # A first one raises at the end.
        finally:
            observer.leave(finished=False)

    def begins_epoch(self) -> bool:
        """Tell whether the next step is an epoch's first, while this reader is in a run."""
        frame = self._join().peek() if self._prefetcher else None
        return frame is not None and frame.begins_epoch(self.step)

    def upcoming(self, steps: int) -> list[tuple[Frame, int]]:
        """Return up to this many of the next steps, of those that have arrived."""
        return self._prefetcher.upcoming(steps) if self._prefetcher else []

    def keep_ahead(self, steps: int) -> None:
        """Ask that this many of the next steps be at hand, while this reader is in a run."""
        if self._prefetcher and self._prefetcher.steps_ahead != steps:
            self._prefetcher.keep_ahead(steps)

    def move(self, position: pb.Position, calls: int = 0) -> None:
        """Leave the run, to go on from another position."""
        error_raised = self._prefetcher is not None and self._prefetcher.error_raised
        try:
            self.leave(finished=False)
        except ConflictError:
            if not error_raised:  # Or moving is the very cure for the error that it has had.
                raise
        self._set_position(position, calls)
        self._fetched = self.ended = False

    def change(self, change: str, *, partial: bool) -> dict[str, Any]:
        """Make a change that applies from the next step on."""
        if self._request.observe:
            raise InvalidError("Only a training loader makes changes. Use feedline.Control.")
        prefetcher = self._join()
        request = pb.ChangeRequest(
            job=self._request.job,
            reader=prefetcher.reader,
            generation=prefetcher.wait_until_open().generation,
            position=prefetcher.position(),
            call=self.calls(prefetcher.step),
            change=change,
            partial=partial,
        )
        try:
            reply = self._channel.ask("Change", request, pb.ChangeReply, self._timeout)
        finally:
            prefetcher.refresh()  # Even without an answer, the change may have been made.
        self._calls_at, self.ended = (prefetcher.step, request.call + 1), False
        answer: dict[str, Any] = json.loads(reply.answer)
        self._channel.warn(answer.get("warnings", ()))
        return answer

    def leave(self, *, finished: bool, timeout: float | None = None) -> None:
        """Leave the run, if it is in one. `finished` says whether the last step was trained on."""
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is None or self._forks != _checks.forks:
            return
        self._stop()
        self._waited += prefetcher.waited
        if prefetcher.opened is None:
            return
        position, generation = prefetcher.position(), prefetcher.opened.generation
        self._request.start.CopyFrom(
            pb.Position(step=position.step) if not generation else position
        )
        self._request.left_generation = generation
        if finished:
            prefetcher.finished = prefetcher.step
        if generation:
            request = pb.LeaveRequest(
                job=self._request.job,
                reader=prefetcher.reader,
                generation=generation,
                progress=prefetcher.progress(),
                position=position,
                rank=self.rank,
            )
            reply = self._channel.ask("Leave", request, pb.LeaveReply, timeout or self._timeout)
            self._channel.warn(reply.warnings.sentences)

    def disconnect(self) -> None:
        """Stop reading without telling the server, as when the session is dropped."""
        if self._prefetcher:
            self._stop()

    def _set_position(self, position: pb.Position, calls: int) -> None:
        self._request.start.CopyFrom(position)
        self._calls_at = position.step, calls

    def _join(self) -> Prefetcher:
        _checks.check_not_in_a_worker()
        if self._prefetcher is None:
            self._prefetcher = Prefetcher(self._channel, self._copy_of_request(), self._timeout)
            self._forks, self._prefetcher.needs_labelled = _checks.forks, self._needs_labelled
            # A loader that is dropped without being closed must not hold the run for ever.
            self._stop = weakref.finalize(self, _stop, self._prefetcher, self._forks)
        elif self._forks != _checks.forks:
            raise InvalidError(_checks.IN_A_WORKER)
        self._prefetcher.wait_until_open()
        return self._prefetcher

    def _observer_request(self, step: int) -> pb.Open:
        request = self._copy_of_request()
        request.observe, request.left_generation = True, 0
        request.start.CopyFrom(pb.Position(step=step))
        request.ClearField("limits")
        return request

    def _copy_of_request(self) -> pb.Open:
        return pb.Open.FromString(self._request.SerializeToString())


def _stop(prefetcher: Prefetcher, forks: int) -> None:
    if forks == _checks.forks:
        prefetcher.stop()
