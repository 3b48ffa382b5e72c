"""Who is training on a job, how far they are, and how far they may be sent.

This is the part of a job that changes all the time. It is one small document, and these methods
are all that happens to it; the store's compare-and-set makes each of them atomic. Times are the
store's, so replicas need not agree on a clock.
"""

from dataclasses import dataclass

from pydantic import BaseModel

from feedline_server.errors import Busy, Conflict
from feedline_server.jobs.state.run import HEARTBEAT, Reader, ReaderProgress, Run, ranks_of

MOST_LISTED = 64
"""The readers of a run that are stored one by one."""
RECONNECT_TIME = 2 * HEARTBEAT
"""Seconds that a newcomer gives readers to come back, if it was their replica that fell silent."""
_STAMP_SURVIVAL = 3 * HEARTBEAT
"""Seconds that stamps must last to show that no replica of release 0.1.0 is left."""
_LAPSED_RUNS = 4


@dataclass(frozen=True)
class JoinRequest:
    """A reader, and the place in a run that it asks for."""

    reader: str
    rank: int
    world_size: int
    start: int | None = None
    generation: int = 0
    left_generation: int = 0


class Claim(BaseModel):
    """A replica's hold on the job's preparation, which another takes over if it lapses."""

    replica: str
    heard: float
    progress: dict[str, tuple[str, int, int]] = {}
    """By source: the stage, and its bytes done and in all."""
    work: list[int] = []
    """The ids of the changes that are being prepared, or 0 for the job itself."""
    silent: list[str] = []
    """The replicas that fell silent during this work, and have not been heard of since."""


class Failure(BaseModel):
    """Why a step cannot be served. It holds until a change, a new run or the cursor passes it."""

    step: int
    error: str


class Stamp(BaseModel):
    """Which write a run state is, by which a store that has lost writes is found out."""

    uid: str
    revision: int
    """The store's count of this job's writes, which goes back when the store does."""
    serial: int
    """Our own count, which does not."""
    digest: str
    """A running hash of the journal."""
    since: float
    """Since when every write has had a stamp. Release 0.1.0 drops it."""


class RunState(BaseModel):
    """The cursor, the horizon, the current run and those that may yet come back.

    No coordinator names a launch, so readers that agree on their start form a run, and a run whose
    readers have gone silent gives way to the next. It is changed only inside a transaction. It is
    stored as JSON, so its fields keep their names, and release 0.1.0 drops those that it lacks.
    """

    version: int = 0
    """The journal's length."""
    cursor: int = 0
    horizon: int = 0
    generation: int = 0
    run: Run | None = None
    lapsed: list[Run] = []
    claim: Claim | None = None
    furthest: int = 0
    """The highest that the cursor has been since the last rewind."""
    failure: Failure | None = None
    changed_files: list[str] = []
    """Warnings about files that differed from the job's data when a server last opened it."""
    stamp: Stamp | None = None
    diverged: bool = False
    """Whether a replica has found that the store lost events. All then stop, until a restore."""

    def start_for(self, request: JoinRequest, now: float) -> int:
        """Return the step at which a reader would start."""
        if request.start is not None:
            return request.start
        run = self.run
        if run and (request.reader in run.readers or (run.live(now) and run.is_launching)):
            return run.start
        return self.cursor

    def join(self, request: JoinRequest, reader: Reader, now: float, waited: float) -> Run:
        """Add a reader that has `waited` some seconds to a run. Raises Busy if it must wait on."""
        start = self.start_for(request, now)
        if request.generation:
            run = self._return(request)
        elif self.run and request.reader in self.run.readers:  # It never got the answer.
            run = self.run
        else:
            run = self._admit(request, start, now, waited)
        run.add(reader, now)
        if not run.has_closed(reader.id, reader.rank):
            run.lease = max(run.lease, start)
        if len(run.readers) > MOST_LISTED and not run.grouped and self.first_release_is_gone(now):
            run.group_readers()
        return run

    def leave(
        self,
        reader_id: str,
        rank: int | None,
        generation: int,
        progress: ReaderProgress,
        now: float,
    ) -> None:
        """Close a reader."""
        for run in self.lapsed:
            if run.generation == generation and run.has_closed(reader_id, rank):
                return  # A repeat, after the next run has opened.
        self.current(generation).close(reader_id, rank, progress, now)

    def current(self, generation: int) -> Run:
        """Return the current run, provided that it is this one."""
        if self.run is None or self.run.generation != generation:
            raise Conflict(
                "This reader's run is over: the job was rewound or restored, the store lost the "
                "run, or another launch took the job over while this one was out of touch. Stop "
                "it, or resume it from a checkpoint."
            )
        return self.run

    def rewind(self, step: int, now: float) -> None:
        """Move the cursor and the horizon, and end all runs."""
        if self.run and any(reader.connected for reader in self.run.live(now)):
            raise Conflict("The job is being trained on. Stop the trainer, then rewind.")
        self.cursor = self.horizon = self.furthest = step
        self.run, self.lapsed, self.failure = None, [], None

    def settle(self, now: float) -> None:
        """Derive the cursor and the horizon from the current run."""
        self.furthest = max(self.furthest, self.cursor)
        if (run := self.run) is None:
            return
        readers = run.counted(now)
        if readers and all(reader.closed for reader in readers):
            run.lease = max(reader.handed for reader in readers)
        sent = max([run.lease, *(reader.handed for reader in readers if reader.closed)])
        if not run.is_complete:
            self.horizon = max(sent, run.inherited)
            return
        run.assembled |= ranks_of(run.live(now)).bit_count() == run.world_size
        self.cursor, self.horizon = min(reader.finished for reader in readers), sent
        if self.cursor > run.start:
            run.moved, self.lapsed = True, []
        if self.failure and self.cursor > self.failure.step:
            self.failure = None

    def first_release_is_gone(self, now: float) -> bool:
        """Tell whether no replica of release 0.1.0 is on the store.

        Each one, even without readers, writes the job at each heartbeat and so drops its stamp.
        """
        return self.stamp is not None and abs(now - self.stamp.since) > _STAMP_SURVIVAL

    def _admit(self, request: JoinRequest, start: int, now: float, waited: float) -> Run:
        if (run := self.run) is None:
            return self._open(request, start)
        fits = (request.world_size, start) == (run.world_size, run.start) and (
            run.is_launching
            or (request.start is not None and request.left_generation != run.generation)
        )
        live = run.live(now)
        # However long its first readers have been silent. More may share the ranks that it has.
        if fits and (not run.is_complete or (run.is_at_start and not live)):
            run.last_call = run.last_call if live else None
            if all(peer.closed for peer in run.readers.values()):
                run.lease = start  # If their ranks come anew, what they read no longer counts.
            return run
        # Readers that were killed look live for a while, and their relaunch is a new run.
        if fits and any(peer.connected and peer.heard >= now - waited for peer in live):
            return run
        may_return = any(peer.connected for peer in run.readers.values())
        if live or (may_return and waited < RECONNECT_TIME):
            raise Busy(
                f"The job is being trained on, by a run of {run.world_size} rank(s) that started "
                f"at step {run.start}. Stop that run, or pass observe=True to read beside it."
            )
        return self._open(request, start)

    def _open(self, request: JoinRequest, start: int) -> Run:
        self.generation += 1
        self.failure = None
        return self._install(
            Run(
                generation=self.generation,
                world_size=request.world_size,
                start=start,
                lease=start,
                inherited=self.horizon,
                assembled=False,
            )
        )

    def _return(self, request: JoinRequest) -> Run:
        """Make a reconnecting reader's run the current one again, if it may still come back."""
        for run in self.lapsed:
            # A closed reader's last request may arrive late, and must not oust the next run.
            closed = run.has_closed(request.reader, request.rank)
            if run.generation == request.generation and not closed:
                self.lapsed.remove(run)
                run.inherited, run.lease = self.horizon, max(run.lease, self.horizon)
                # Two runs must not take the job from each other in turn.
                self.run = None
                return self._install(run)
        # A job that is deleted and made again counts its runs anew, so the number is not enough.
        run = self.current(request.generation)
        known = run.knows(request.reader) and run.world_size == request.world_size
        return run if known else self.current(0)

    def _install(self, run: Run) -> Run:
        if self.run:
            self.lapsed = [*self.lapsed, self.run][-_LAPSED_RUNS:]
        self.run = run
        return run
