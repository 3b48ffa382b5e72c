"""What share of the rows each source was meant to have, and really had, over a job's steps."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter, itemgetter
from weakref import WeakKeyDictionary

from pydantic import BaseModel

from feedline_server.jobs.state.job import Job
from feedline_server.jobs.state.plan import Plan
from feedline_server.order import Timeline

MOST_SERIES = 8
MOST_MARKS = 24
_MOST_SPANS, _FEWEST_SPANS = 80, 16
_BUDGET = 16_000
"""Spans times sources: each reading takes time and memory for every source."""
_step = attrgetter("step")


class Target(BaseModel):
    """The shares in force at a step."""

    step: int
    shares: list[float]


class Delivered(BaseModel):
    """The shares of the rows in the steps from `start` up to, but not including, `stop`."""

    start: int
    stop: int
    shares: list[float]


class Mark(BaseModel):
    """Where a change takes effect."""

    id: int
    step: int


class SharesReport(BaseModel):
    """Each list of shares has one for each of `sources`, then one for the `others` if any."""

    cursor: int
    sources: list[str]
    others: bool
    target: list[Target]
    delivered: list[Delivered]
    marks: list[Mark]


@dataclass(frozen=True)
class _Reading:
    """The shares at a step, the largest of them, and the rows served below it, by source key."""

    shares: Mapping[str, float]
    largest: list[tuple[str, float]]
    served: Mapping[str, int]
    total: int
    names: Mapping[str, str]
    """By key, since a renamed source keeps the one that it had."""

    @classmethod
    def at(cls, timeline: Timeline, step: int) -> "_Reading":
        shares, state = timeline.phase_at(step).shares, timeline.state_at(step)
        served = {key: sum(n) - state.discarded.get(key, 0) for key, n in state.drawn.items()}
        largest = heapq.nlargest(MOST_SERIES + 1, shares.items(), key=itemgetter(1))
        names = {source.key: name for name, source in state.roster.sources.items()}
        return cls(shares, largest, served, sum(served.values()), names)

    def since(self, before: "_Reading") -> Counter[str]:
        """Count the rows that each source has had since an earlier reading, by name."""
        rows: Counter[str] = Counter()
        for key, served in self.served.items():
            name = before.names.get(key) or self.names.get(key) or key.partition(":")[2]
            rows[name] += served - before.served.get(key, 0)
        return rows


class MixtureChart:
    """Charts jobs at a bounded number of steps.

    The steps are multiples of a power of two, so a chart that is asked for again has nearly the
    same ones as the last, and their readings are used again.
    """

    def __init__(self) -> None:
        self._kept: WeakKeyDictionary[Job, dict[Hashable, _Reading]] = WeakKeyDictionary()

    def report(self, job: Job) -> SharesReport:
        """Chart a job from step 0 to a little past its cursor."""
        snapshot = job.snapshot
        plan = snapshot.plan
        # A copy, so that walking it neither holds the readers' lock nor evicts their stages.
        timeline = plan.timeline.with_changes(plan.timeline.changes)
        stop, spacing = _extent(plan, timeline, snapshot.run_state.cursor)
        cursor, last = min(snapshot.run_state.cursor, stop), max(stop - 1, 0)
        log = plan.journal.log[: bisect_right(plan.journal.log, last, key=_step)]
        marked = log[:: -(len(log) // MOST_MARKS + 1)][::-1]
        turns = {change.order_change.step for change in log} if len(marked) == len(log) else set()
        ramped = {
            e.order_change.step + e.order_change.ramp_steps for e in marked if e.step in turns
        }
        grid = range(0, stop, spacing)
        corners = {*grid, *turns, *ramped, *(step - 1 for step in turns), cursor, last}
        steps = sorted(step for step in corners if 0 <= step <= last)
        edges = _edges(grid, {0, cursor, *(step for step in turns if step < cursor)})
        readings = self._read(job, timeline, sorted({*steps, *edges}))
        names, others = _series(readings)

        def with_rest(shares: list[float]) -> list[float]:
            return [*shares, max(0.0, 1 - math.fsum(shares))] if others else shares

        def between(before: _Reading, after: _Reading) -> list[float]:
            rows = after.since(before)
            return [rows[name] / (after.total - before.total) for name in names]

        return SharesReport(
            cursor=cursor,
            sources=names,
            others=others,
            target=[
                Target(
                    step=step, shares=with_rest([readings[step].shares.get(n, 0) for n in names])
                )
                for step in steps
            ],
            delivered=[
                Delivered(start=a, stop=b, shares=with_rest(between(readings[a], readings[b])))
                for a, b in pairwise(edges)
            ],
            marks=[Mark(id=change.id, step=change.order_change.step) for change in marked],
        )

    def _read(self, job: Job, timeline: Timeline, steps: list[int]) -> dict[int, _Reading]:
        kept, totals = self._kept.get(job, {}), frozenset(timeline.config.totals.items())
        keys = {step: (step, timeline.history(step + 1), totals) for step in steps}
        readings = {
            step: kept.get(key) or _Reading.at(timeline, step) for step, key in keys.items()
        }
        self._kept[job] = {keys[step]: reading for step, reading in readings.items()}
        return readings


def _extent(plan: Plan, timeline: Timeline, cursor: int) -> tuple[int, int]:
    """Return the step before which the chart stops, and the steps between two of its readings.

    It takes in the changes to come, as long as training so far still fills a third of it.
    """
    changes, reach = timeline.changes, 3 * cursor or plan.last_step
    near = changes[: bisect_left(changes, reach, key=_step)][-1:]
    wanted = max(cursor, *(min(c.step + c.ramp_steps, reach) for c in near), 10) * 8 // 7
    spans = max(_FEWEST_SPANS, min(_MOST_SPANS, _BUDGET // len(timeline.mixture.sources)))
    end = (
        plan.last_step
        if plan.epoch_schedule.end is None
        else min(plan.epoch_schedule.end, plan.last_step)
    )
    if (phase := timeline.phase_at(min(wanted, end))).ended:
        end = phase.state.step
    spacing = 1 << (min(wanted, end) // spans).bit_length()
    stop = min(-(-wanted // spacing) * spacing, end)
    return (phase.state.step if (phase := timeline.phase_at(stop)).ended else stop), spacing


def _edges(grid: range, fixed: set[int]) -> list[int]:
    """Cut the steps into spans. One that is much too short would show mostly rounding."""
    last = max(fixed)
    free = (s for s in grid if s < last and all(2 * abs(s - edge) >= grid.step for edge in fixed))
    return sorted({*fixed, *free})


def _series(readings: Mapping[int, _Reading]) -> tuple[list[str], bool]:
    """Choose the sources whose shares come highest, and tell whether there are more."""
    peaks: dict[str, float] = {}
    for reading in readings.values():
        for name, share in reading.largest:
            peaks[name] = max(share, peaks.get(name, 0))
    highest = set(heapq.nlargest(MOST_SERIES, peaks, key=peaks.__getitem__))
    first = readings[0].shares
    # A source that is added comes last, so the others keep their places and colours.
    names = sorted(name for name in highest if name in first)
    names += [name for name in peaks if name in highest and name not in first]
    return names, len(peaks) > MOST_SERIES
