"""A run's ranks, and which of them hold up the others."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from heapq import nsmallest
from itertools import islice
from operator import attrgetter
from statistics import median_low
from typing import Any, Literal

from pydantic import BaseModel

from feedline_server.jobs.state.rank_stats import RankStats
from feedline_server.jobs.state.run import Pace, Run, ranks_of

_MOST_READERS, _MOST_ABSENT = 256, 64
_MARGIN = 25
"""By how many percent of its time a straggler exceeds the median rank."""
_LEAST_STEP_MS = 5

Cause = Literal["step", "data"]


class RecentTime(BaseModel):
    """How a reader has spent about the last 10 seconds."""

    step_seconds: float
    waiting: float
    """The share of the time in which it waited for data."""
    busy: float | None
    """The share in its own step: it waited neither for data, other ranks nor a GPU."""


class ReaderStatus(BaseModel):
    """One process of the current run."""

    rank: int
    step: int
    waited: float
    live: bool
    recent: RecentTime | None = None
    """None in its first seconds on a replica, and once it is gone."""
    straggler: Cause | None = None
    """Whether it holds up the others, by its own step or by waiting for data."""


class RunStatus(BaseModel):
    """The latest launch of a trainer."""

    generation: int
    world_size: int
    start: int
    readers: list[ReaderStatus]
    """By rank. Of more than 256: those that are not live, the worst stragglers, the slowest."""
    readers_left_out: int = 0
    live_ranks: int = 0
    absent_ranks: list[int] = []
    """The first 64 ranks that have never joined."""
    joined_ranks: int = 0
    timed_ranks: int = 0
    """The live ranks whose own step is measured."""
    stragglers: int = 0
    """How many ranks are."""
    median: RecentTime | None = None


def run_status(run: Run, readers: Collection[RankStats], now: float) -> RunStatus:
    """Describe a run."""
    joined = ranks_of(run.readers.values())
    absent = () if run.is_complete else (n for n in range(run.world_size) if not joined >> n & 1)
    return RunStatus(
        generation=run.generation,
        world_size=run.world_size,
        start=run.start,
        live_ranks=ranks_of(run.live(now)).bit_count(),
        absent_ranks=list(islice(absent, _MOST_ABSENT)),
        joined_ranks=joined.bit_count(),
        **_compare(tuple(readers)),
    )


@lru_cache(4)
def _compare(readers: tuple[RankStats, ...]) -> dict[str, Any]:
    """Return the fields that rest on every reader. For thousands, they stay so for seconds."""
    paces = {each: each.pace for each in readers if each.live and each.pace}
    median = _median(list(paces.values()))
    delays = {
        each: delay for each, pace in paces.items() if median and (delay := _delay(pace, median))
    }

    def urgency(each: RankStats) -> tuple[float, ...]:
        return each.live, -delays[each][0] if each in delays else 0, each.step, -each.waited

    def describe(each: RankStats) -> ReaderStatus:
        return ReaderStatus(
            rank=each.rank,
            step=each.step,
            waited=each.waited,
            live=each.live,
            recent=_recent(paces.get(each)),
            straggler=delays[each][1] if each in delays else None,
        )

    shown = nsmallest(_MOST_READERS, readers, key=urgency)
    return {
        "readers": [describe(each) for each in sorted(shown, key=attrgetter("rank", "step"))],
        "readers_left_out": len(readers) - len(shown),
        "timed_ranks": len({each.rank for each, pace in paces.items() if pace.busy is not None}),
        "stragglers": len({each.rank for each in delays}),
        "median": _recent(median),
    }


def _median(paces: Sequence[Pace]) -> Pace | None:
    """Of two middle values the lower is taken, so that one of two ranks can be a straggler."""
    if not paces:
        return None
    busy = [pace.busy for pace in paces if pace.busy is not None]
    return Pace(
        median_low(pace.step_ms for pace in paces),
        median_low(pace.waiting for pace in paces),
        median_low(busy) if busy else None,
    )


def _delay(pace: Pace, median: Pace) -> tuple[float, Cause] | None:
    """Return the percent of its time by which a reader is slower than the median, if it counts."""
    data, step = pace.waiting - median.waiting, 0.0
    if pace.busy is not None and median.busy is not None:
        step = pace.busy - median.busy
    # Ranks that never wait for each other are all busy, and there a slow one takes longer.
    busy = 100 - pace.waiting if pace.busy is None else pace.busy
    if busy * pace.step_ms > 200 * max(median.step_ms, _LEAST_STEP_MS):
        step = max(step, busy - 100 * median.step_ms / pace.step_ms)
    if max(data, step) <= _MARGIN:
        return None
    return (data, "data") if data > step else (step, "step")


def _recent(pace: Pace | None) -> RecentTime | None:
    if pace is None:
        return None
    busy = None if pace.busy is None else pace.busy / 100
    return RecentTime(step_seconds=pace.step_ms / 1000, waiting=pace.waiting / 100, busy=busy)
