"""A run: one launch of a trainer, and what is stored about its readers.

Every replica rewrites this each second, so it may not grow with the readers. A small run lists
them one by one. A large one keeps a *group* for each replica, one for the readers whose streams
have broken and one for those that have closed: a set of ranks, and the least and the most of their
progress. A single reader is a group of one, so the same rules serve both.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Annotated, NamedTuple

from pydantic import BaseModel, BeforeValidator, PlainSerializer

from feedline_server.jobs.state.shape_limits import ShapeLimits, check_shape, strictest

HEARTBEAT = 1.0
"""Seconds between a replica's reports on its readers."""
READER_TIMEOUT = 5.0
"""Seconds without a report after which a reader no longer holds its run."""
GRACE = 1.0
"""The same for a reader whose connection is known to have broken."""
_FORGET = 30.0
_BROKEN, _CLOSED = "broken", "closed"

RankSet = Annotated[
    int,
    BeforeValidator(lambda bits: int(bits, 16) if isinstance(bits, str) else bits),
    PlainSerializer(lambda bits: f"{bits:x}"),
]
"""Bit r is set for rank r."""


@dataclass(frozen=True)
class ReaderProgress:
    """How far a reader has come."""

    finished: int
    handed: int
    waited: float = 0.0
    skip_labelled: bool = False
    steps_ahead: int = 0
    busy: float | None = None
    """Seconds in its own step, if its client measures them."""


class Pace(NamedTuple):
    """How a reader has spent its time of late, in whole numbers, which are short to store."""

    step_ms: int
    waiting: int
    """The percent of the time in which it waited for data."""
    busy: int | None
    """The percent in its own step."""


@dataclass
class Reader:
    """One process of a run, as the replica that serves it knows it. Several may share a rank."""

    id: str
    rank: int
    connection: str
    """Names its stream, as REPLICA-NUMBER."""
    progress: ReaderProgress
    generation: int = 0
    """The number of the run that it has joined, or 0."""
    limits: ShapeLimits | None = None
    pace: Pace | None = None


class ReaderGroup(BaseModel):
    """One reader, or many that are in the same state."""

    rank: int | None
    """None for many. Release 0.1.0 would misread those, and this makes it refuse them."""
    ranks: RankSet = 0
    finished: int
    handed: int
    waited: float = 0.0
    heard: float
    connection: str | None = None
    """A reader's latest stream, or a group's replica. None once that is known to have broken."""
    closed: bool = False
    limits: ShapeLimits | None = None
    """The strictest of its readers'. None for a client of release 0.1.0, whose replicas drop it."""
    pace: Pace | None = None
    """Of a single reader. Replicas of release 0.1.0 drop this too."""

    @property
    def mask(self) -> int:
        """Its ranks, as bits."""
        return self.ranks if self.rank is None else 1 << self.rank

    @property
    def connected(self) -> bool:
        """Whether it has a stream, as far as is known."""
        return self.connection is not None and not self.closed

    def is_live(self, now: float) -> bool:
        """Tell whether it still holds the run. The store's clock may have stepped either way."""
        timeout = READER_TIMEOUT if self.connected else GRACE
        return not self.closed and abs(now - self.heard) < timeout


def ranks_of(groups: Iterable[ReaderGroup]) -> int:
    """Return the ranks that are in any of some groups, as bits."""
    return reduce(or_, (group.mask for group in groups), 0)


class Run(BaseModel):
    """One launch of a trainer. It is stored as JSON, so its fields keep their names."""

    generation: int
    world_size: int
    start: int
    lease: int
    """The first step that it may not be sent."""
    inherited: int
    """The horizon that it found, which holds until all its ranks have joined."""
    moved: bool = False
    assembled: bool = True
    """Whether all its ranks have ever been live at once."""
    last_call: tuple[int, int] | None = None
    """The step and number of the latest change that it made."""
    warning: str = ""
    """About how it started."""
    grouped: bool = False
    readers: dict[str, ReaderGroup] = {}
    """By the reader's id or, once grouped, by the group's name."""

    @property
    def is_complete(self) -> bool:
        """Whether every rank has joined."""
        return ranks_of(self.readers.values()).bit_count() == self.world_size

    @property
    def is_launching(self) -> bool:
        """Whether more readers may be on their way to its start."""
        return not (self.moved and self.assembled)

    @property
    def is_at_start(self) -> bool:
        """Whether no reader has finished a step, or left."""
        return not any(each.closed or each.finished > self.start for each in self.readers.values())

    @property
    def reads_without_peers(self) -> bool:
        """Whether a rank has finished a step although another has never joined."""
        groups = self.readers.values()
        return not self.is_complete and any(group.finished > self.start for group in groups)

    def live(self, now: float) -> list[ReaderGroup]:
        """Return the readers that hold it."""
        return [group for group in self.readers.values() if group.is_live(now)]

    def knows(self, reader_id: str) -> bool:
        """Tell whether a reader may be one of its own. Groups keep no ids."""
        return self.grouped or reader_id in self.readers

    def has_closed(self, reader_id: str, rank: int | None) -> bool:
        """Tell whether a reader has left it."""
        group = self.readers.get(_CLOSED if self.grouped else reader_id)
        return bool(group and group.closed and (rank is None or group.mask >> rank & 1))

    def check_shape(self, batch_size: int | None, seq_len: int | None) -> None:
        """Raise Invalid unless all its readers can follow a change to these. None is no change."""
        limits = strictest(group.limits for group in self.readers.values() if not group.closed)
        check_shape(limits, self.world_size, batch_size, seq_len)

    def add(self, reader: Reader, now: float) -> None:
        """Take in a newcomer, or a reader that has reconnected."""
        is_new = not reader.generation and reader.id not in self.readers
        # A newcomer takes the place of those that closed, and a group lets go of one that moved.
        self._remove(reader.rank, now, closed=is_new)
        if self.grouped:
            self._merge(_replica_of(reader.connection), _group_of([reader], now))
        else:
            single = _group_of([reader], now).model_copy(update={"rank": reader.rank, "ranks": 0})
            entry = self.readers.setdefault(reader.id, single)
            entry.heard, entry.connection, entry.limits = now, reader.connection, reader.limits

    def report(
        self, replica: str, connected: Sequence[Reader], broken: Sequence[Reader], now: float
    ) -> None:
        """Note the progress of all a replica's readers, and of those whose streams have ended."""
        if self.grouped:
            self.readers.pop(replica, None)
            for name, readers in ((replica, connected), (_BROKEN, broken)):
                if readers:
                    self._merge(name, _group_of(readers, now))
            return
        for reader in (*broken, *connected):
            self._advance(reader.id, reader.progress, now)
        for reader in connected:
            if entry := self._entry_of(reader):
                entry.limits, entry.pace = reader.limits, reader.pace
        for reader in broken:
            if entry := self._entry_of(reader):
                entry.connection = None

    def close(self, reader_id: str, rank: int | None, progress: ReaderProgress, now: float) -> None:
        """Note that a reader has left. In a group, one of unknown rank can only time out."""
        if entry := self.readers.get(reader_id):
            self._advance(reader_id, progress, now)
            entry.closed = True
        elif self.grouped and rank is not None and rank < self.world_size:
            self._remove(rank, now, closed=False)
            self._merge(_CLOSED, _group_of([Reader(reader_id, rank, "", progress)], now))

    def group_readers(self) -> None:
        """Stop listing readers one by one."""
        singles, self.readers, self.grouped = self.readers.values(), {}, True
        for single in singles:
            name = _replica_of(single.connection) if single.connection else _BROKEN
            group = single.model_copy(update={"rank": None, "ranks": single.mask, "pace": None})
            self._merge(_CLOSED if single.closed else name, group)

    def counted(self, now: float) -> list[ReaderGroup]:
        """Return the readers that the cursor waits for, and forget those that are long gone.

        It does not wait for one that is gone while its rank goes on in another process.
        """
        present = [g for g in self.readers.values() if g.closed or (g.connected and g.is_live(now))]
        held, counted = ranks_of(present), present.copy()
        for name, group in list(self.readers.items()):
            if any(group is other for other in present):
                continue
            group.ranks &= ~held
            if group.mask & ~held or (group.mask and group.is_live(now)):
                counted.append(group)
            elif not group.mask or now - group.heard > _FORGET:
                del self.readers[name]
        return counted

    def _entry_of(self, reader: Reader) -> ReaderGroup | None:
        """Return a listed reader's entry, unless it has another stream by now."""
        entry = self.readers.get(reader.id)
        return entry if entry and entry.connection == reader.connection else None

    def _advance(self, reader_id: str, progress: ReaderProgress, now: float) -> None:
        if (entry := self.readers.get(reader_id)) and not entry.closed:
            entry.finished = max(entry.finished, progress.finished)
            entry.handed = max(entry.handed, progress.handed)
            entry.waited, entry.heard = max(entry.waited, progress.waited), now

    def _remove(self, rank: int, now: float, *, closed: bool) -> None:
        """Take a rank out of the closed readers, or out of the groups that are not closed.

        If a live replica has another reader of that rank, its next report puts the rank back. The
        group of the replica that has reported just now is right as it is.
        """
        for name, group in list(self.readers.items()):
            if group.closed == closed and not (group.connected and group.heard == now):
                group.ranks &= ~(1 << rank)
                if not group.mask or (closed and group.rank == rank):
                    del self.readers[name]

    def _merge(self, name: str, group: ReaderGroup) -> None:
        group.closed, group.connection = (
            name == _CLOSED,
            None if name in (_BROKEN, _CLOSED) else name,
        )
        if (known := self.readers.setdefault(name, group)) is not group:
            known.ranks |= group.ranks
            known.finished = min(known.finished, group.finished)
            known.handed, known.heard = max(known.handed, group.handed), group.heard
            known.limits = strictest([known.limits, group.limits])


def _replica_of(connection: str) -> str:
    return connection.partition("-")[0]


def _group_of(readers: Sequence[Reader], now: float) -> ReaderGroup:
    return ReaderGroup(
        rank=None,
        ranks=sum(1 << rank for rank in {reader.rank for reader in readers}),
        finished=min(reader.progress.finished for reader in readers),
        handed=max(reader.progress.handed for reader in readers),
        heard=now,
        limits=strictest(reader.limits for reader in readers),
    )
