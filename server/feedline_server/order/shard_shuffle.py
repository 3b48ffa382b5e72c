"""The order of a source that is streamed, and whose size is known only as far as it has been read.

Each epoch visits the shards in a new order, a window of a few at a time, and shuffles the samples
of each window together. So a draw depends on the sizes of the shards before it, and on no others.

When shards are appended or the window's size changes, the windows that have begun stay as they are,
and the shards that the epoch has not reached are put in a new order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from feedline_server.order.shuffle import Ints, derive_key, permute, scramble

WINDOW = 4
"""Shards that are shuffled together, unless the source says otherwise."""


@dataclass(frozen=True)
class Revision:
    """What a streamed source consists of from one of its draws on. The first is at draw 0."""

    draw: int = 0
    partitions: int = 1
    window: int = WINDOW
    max_epochs: float | None = None
    """As it was at that draw."""

    def has_run_out(self, epoch: int, place: int) -> bool:
        """Tell, from where its draw lies, whether it still belongs to the epoch before."""
        return not place and epoch >= (self.max_epochs or epoch + 1)


def draw_limit(revisions: Sequence[Revision], totals: Sequence[int], max_epochs: float) -> int:
    """Count the draws after which a source runs out, given the samples in each partition."""
    sizes = [0, *accumulate(totals)]
    epoch, start, size = 0, 0, sizes[1]
    for revision in revisions:
        passes, place = divmod(revision.draw - start, size)
        passes -= passes > 0 and revision.has_run_out(epoch + passes, place)
        epoch, start, size = epoch + passes, start + passes * size, sizes[revision.partitions]
    return start + max(int((Fraction(str(max_epochs)) - epoch) * size), 0)


class Window(NamedTuple):
    """Some shards, and the draws that they give. Those are empty until the shards are counted."""

    epoch: int
    shards: tuple[int, ...]
    draws: range


class _Pass:
    """The windows in which some shards are read once, from a draw on. A size of -1 is unknown."""

    def __init__(self, epoch: int, start: int, shards: Ints, window: int, sizes: Ints) -> None:
        self.epoch, self.start, self._shards, self._window = epoch, start, shards, window
        own, firsts = sizes[shards], np.arange(0, len(shards), window)
        known = np.logical_and.accumulate(np.minimum.reduceat(own, firsts) >= 0)
        self._edges = np.append(0, np.cumsum(np.add.reduceat(own, firsts))[known])
        self.stop = start + int(self._edges[-1]) if known.all() else None

    def at(self, draw: int) -> Window:
        number = self._number(draw)
        shards = tuple(self._shards[number * self._window :][: self._window].tolist())
        edges = [self.start + edge for edge in self._edges[number : number + 2].tolist()]
        return Window(self.epoch, shards, range(*edges) if edges[1:] else range(0))

    def unbegun(self, draw: int) -> tuple[int, Ints]:
        """Return the first draw and the shards of the windows that begin at a draw or after it."""
        number = self._number(draw)
        number += bool(self._edges[number] < draw - self.start)
        return self.start + int(self._edges[number]), self._shards[number * self._window :]

    def _number(self, draw: int) -> int:
        return int(np.searchsorted(self._edges, draw - self.start, "right")) - 1


class _Stage:
    """The order under one revision: the rest of an epoch, and then all its shards in each."""

    def __init__(
        self, key: int | None, sizes: Ints, window: int, epoch: int, start: int, unread: Ints
    ) -> None:
        self._key, self.sizes, self._window = key, sizes, window
        self.epoch, self.start, self.unread = epoch, start, unread
        self._latest: _Pass | None = None

    @cached_property
    def rest(self) -> _Pass:
        if self._key is None or not self.start:
            shards = np.sort(self.unread)[_visits(self._key, len(self.unread), self.epoch)]
        else:  # Each of a thousand appends does this, and sorting is quicker than `permute`.
            key = np.array([derive_key("rest", self._key, self.start)], np.uint64)
            shards = self.unread[np.argsort(scramble(key, self.unread))]
        return _Pass(self.epoch, self.start, shards, self._window, self.sizes)

    def pass_at(self, draw: int) -> _Pass:
        stop = self.rest.stop
        if stop is None or draw < stop:
            return self.rest
        passes, place = divmod(draw - stop, int(self.sizes.sum()))
        epoch, latest = self.epoch + 1 + passes, self._latest
        if latest is None or latest.epoch != epoch:
            shards = _visits(self._key, len(self.sizes), epoch)
            latest = self._latest = _Pass(epoch, draw - place, shards, self._window, self.sizes)
        return latest

    def revised(self, revision: Revision, sizes: Ints) -> "_Stage | None":
        """Return the next stage, unless the window of the revision's draw is yet to be counted."""
        draw, epoch, start, unread = revision.draw, self.epoch, self.start, self.unread
        if draw >= start:
            current = self.pass_at(draw)
            if not current.at(draw).draws:
                return None
            epoch, (start, unread) = current.epoch, current.unbegun(draw)
            if current is not self.rest and revision.has_run_out(epoch, draw - current.start):
                epoch, unread = epoch - 1, unread[:0]
        unread = np.append(unread, np.arange(len(self.sizes), len(sizes)))
        return _Stage(self._key, sizes, revision.window, epoch, start, unread)


class ShardShuffle:
    """Maps a streamed source's draws to samples of its shards.

    It is given the shards in each partition, which are numbered as one list, and the number of
    samples in each shard that has been read. A draw past those has no answer yet, and `at` then
    tells which shards to read next. It answers for draws from the last revision's on. Threads may
    share it.
    """

    def __init__(
        self,
        seed: int,
        name: str,
        shards: Sequence[int],
        counted: Mapping[int, int],
        *,
        shuffle: bool,
        revisions: Sequence[Revision] = (),
        max_epochs: float | None = None,
    ) -> None:
        self._key = derive_key("windows", seed, name) if shuffle else None
        self._ends = [0, *accumulate(shards)]
        self._sizes = np.full(self._ends[-1], -1)
        self._sizes[list(counted)] = list(counted.values())
        self.total = int(self._sizes.sum()) if len(counted) == len(self._sizes) else None
        self._revisions, self._max_epochs = revisions or [Revision()], max_epochs

    def first_shards(self) -> list[int]:
        """Return the shards in the order of the first epoch, were nothing to be revised."""
        return list(_visits(self._key, self._ends[1], 0).tolist())

    def at(self, draw: int) -> Window:
        """Return the window that gives a draw or, if that is unknown, the next to be counted."""
        (before, last), waiting = self._stages
        if waiting:
            return last.pass_at(waiting.draw).at(waiting.draw)
        if self.total is None and self._max_epochs and last.epoch + 1 > self._max_epochs:
            # Where a part of an epoch ends depends on all the shards, read or not.
            uncounted = np.flatnonzero(self._sizes < 0)[: self._revisions[-1].window]
            return Window(last.epoch, tuple(uncounted.tolist()), range(0))
        return (before if draw < last.start else last).pass_at(draw).at(draw)

    def epochs_by(self, draw: int) -> float | None:
        """Return how many passes a number of draws has made, once the size is known."""
        (_, last), _ = self._stages
        if not self.total or last.rest.stop is None:
            return None
        return ((last.epoch + 1) * self.total + draw - last.rest.stop) / self.total

    def locate(self, windows: Sequence[Window], draws: Ints) -> tuple[Ints, Ints, Ints]:
        """Return each draw's shard, as an index among those of these consecutive windows; its
        sample in that shard; and its epoch.
        """
        starts, stops, epochs = np.transpose([(w.draws[0], w.draws.stop, w.epoch) for w in windows])
        window = np.searchsorted(stops, draws, "right")
        if self._key is not None:
            keys = scramble(np.array([self._key], np.uint64), starts)[window]
            first = starts[window]
            draws = first + permute(draws - first, (stops - starts)[window], keys)
        sizes = self._sizes[[shard for each in windows for shard in each.shards]]
        ends = starts[0] + np.cumsum(sizes)
        shard = np.searchsorted(ends, draws, "right")
        return shard, draws - (ends - sizes)[shard], epochs[window]

    @cached_property
    def _stages(self) -> tuple[list[_Stage], Revision | None]:
        """The latest stages that the counts tell, and the revision that needs more counts."""
        first, *later = self._revisions
        sizes = self._sizes[: self._ends[first.partitions]]
        stages = [_Stage(self._key, sizes, first.window, 0, 0, np.arange(len(sizes)))] * 2
        for revision in later:
            stage = stages[-1].revised(revision, self._sizes[: self._ends[revision.partitions]])
            if stage is None:
                return stages, revision
            # The draws that are still to come lie in the last stage, or the last window before it.
            stages = [stages[0] if stage.start == stages[-1].start else stages[-1], stage]
        return stages, None


@lru_cache(maxsize=64)
def _visits(key: int | None, shards: int, epoch: int) -> Ints:
    numbers = np.arange(shards)
    if key is None or not shards:
        return numbers
    keys = scramble(np.array([derive_key("shards", key)], np.uint64), np.full(shards, epoch))
    return permute(numbers, np.full(shards, shards), keys)
