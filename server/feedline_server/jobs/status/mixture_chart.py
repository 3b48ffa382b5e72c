"""What share of the rows each source was meant to have, and really had, over a job's steps."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter, itemgetter
from weakref import WeakKeyDictionary

from pydantic import BaseModel

from feedline_server.jobs.state.job import Job
from feedline_server.jobs.state.plan import Plan
from feedline_server.jobs.status.share_ranges import Extremes, ShareRanges, basis_of
from feedline_server.order import Change, Timeline

MOST_SERIES = 8
MOST_MARKS = 24
_MOST_SPANS, _FEWEST_SPANS = 80, 16
_BUDGET = 16_000
"""Spans times sources: each reading takes time and memory for every source."""
_SECONDS = 0.25
"""The CPU time that one report may spend on reading dense changes."""
_step = attrgetter("step")


class Target(BaseModel):
    """The shares in force at a step."""

    step: int
    shares: list[float]


class TargetRange(BaseModel):
    """What the target keeps within from `start` up to `stop`, where changes are too dense to list.

    `low` and `high` are null until all those changes have been read. Each request reads more.
    """

    start: int
    stop: int
    low: list[float] | None = None
    high: list[float] | None = None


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
    marks_left_out: int = 0
    ranges: list[TargetRange] = []


@dataclass(frozen=True)
class _Reading:
    """The shares at a step, the largest of them, and the rows served below it, by source key."""

    shares: Mapping[str, float]
    largest: list[tuple[str, float]]
    served: Mapping[str, int]
    total: int
    names: Mapping[str, str]
    """By key, since a renamed source keeps the one that it had."""
    end: int | None
    """The step at which the data has run out, if it has."""

    @classmethod
    def at(cls, timeline: Timeline, step: int) -> "_Reading":
        phase, state = timeline.phase_at(step), timeline.state_at(step)
        served = {key: sum(n) - state.discarded.get(key, 0) for key, n in state.drawn.items()}
        names = {source.key: name for name, source in state.roster.sources.items()}
        end = state.step if phase.ended else None
        return cls(phase.shares, _largest(phase.shares), served, sum(served.values()), names, end)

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
        self._ranges: WeakKeyDictionary[Job, ShareRanges] = WeakKeyDictionary()

    def report(self, job: Job) -> SharesReport:
        """Chart a job from step 0 to a little past its cursor."""
        snapshot = job.snapshot
        plan = snapshot.plan
        # A copy, so that walking it neither holds the readers' lock nor evicts their stages.
        timeline = plan.timeline.with_changes(plan.timeline.changes)
        kept, used = self._kept.get(job, {}), dict[Hashable, _Reading]()

        def read(step: int) -> _Reading:
            key = step, basis_of(timeline, step + 1)
            used[key] = used.get(key) or kept.get(key) or _Reading.at(timeline, step)
            return used[key]

        stop, spacing = _extent(plan, snapshot.run_state.cursor, read)
        cursor, last = min(snapshot.run_state.cursor, stop), max(stop - 1, 0)
        log = plan.journal.log[: bisect_right(plan.journal.log, last, key=_step)]
        marked = log[:: -(len(log) // MOST_MARKS + 1)][::-1]
        grid = range(0, stop, spacing)
        fixed = sorted({*grid, min(cursor, last), last})
        turns, ramped, dense = _turns(timeline.changes, fixed, max(MOST_MARKS, len(grid)))
        steps = sorted({*fixed, *turns, *ramped, *(step - 1 for step in turns)})
        edges = _edges(grid, {0, cursor, *(step for step in turns if step < cursor)})
        readings = {step: read(step) for step in sorted({*steps, *edges})}
        self._kept[job] = used
        # The latest first, since those are the ones that an operator is watching.
        ranges = self._ranges.setdefault(job, ShareRanges()).read(timeline, dense[::-1], _SECONDS)
        names, others = _series(readings, filter(None, ranges.values()))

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
            marks_left_out=len(log) - len(marked),
            ranges=[_range(span, ranges[span], names, others=others) for span in dense],
        )


def _extent(plan: Plan, cursor: int, read: Callable[[int], _Reading]) -> tuple[int, int]:
    """Return the step before which the chart stops, and the steps between two of its readings.

    It takes in the changes to come, as long as training so far still fills a third of it.
    """
    changes, reach = plan.timeline.changes, 3 * cursor or plan.last_step
    near = changes[: bisect_left(changes, reach, key=_step)][-1:]
    wanted = max(cursor, *(min(c.step + c.ramp_steps, reach) for c in near), 10) * 8 // 7
    spans = max(_FEWEST_SPANS, min(_MOST_SPANS, _BUDGET // len(plan.timeline.mixture.sources)))
    end = (
        plan.last_step
        if plan.epoch_schedule.end is None
        else min(plan.epoch_schedule.end, plan.last_step)
    )

    def up_to(end: int) -> tuple[int, int]:
        spacing = 1 << (min(wanted, end) // spans).bit_length()
        return min(-(-wanted // spacing) * spacing, end), spacing

    run_out = read(up_to(end)[0]).end
    return up_to(end if run_out is None else run_out)


def _turns(
    changes: Sequence[Change], fixed: list[int], most: int
) -> tuple[set[int], set[int], list[range]]:
    """Return the steps of the changes to chart one by one, those where ramps end, and the rest.

    The rest are spans from one fixed step through the next: those that hold the most changes.
    """
    bounds = {step: bisect_right(changes, step, key=_step) for step in fixed}
    held = {range(a, b + 1): changes[bounds[a] : bounds[b]] for a, b in pairwise(fixed)}
    drawn, dense = list[Change](), []
    for span in sorted(held, key=lambda span: (len(held[span]), -span.start)):
        if len(drawn) + len(held[span]) <= most:
            drawn += held[span]
        else:
            dense.append(span)
    # Of changes that are not drawn, the last to set weights may start a ramp that goes on.
    undrawn = [changes[: bounds[0]], *(held[span] for span in dense)]
    lasting = (next((c for c in reversed(own) if c.weights), None) for own in undrawn)
    ends = {change.step + change.ramp_steps for change in (*drawn, *filter(None, lasting))}
    ramped = {end for end in ends if end < fixed[-1] and not any(end in span for span in dense)}
    return set(map(_step, drawn)), ramped, sorted(dense, key=attrgetter("start"))


def _range(
    span: range, extremes: Extremes | None, names: list[str], *, others: bool
) -> TargetRange:
    if extremes is None:
        return TargetRange(start=span.start, stop=span.stop)
    low, high = ([each.get(name, 0) for name in names] for each in (extremes.low, extremes.high))
    if others:  # Their sum keeps within their own extremes, and within what the named leave.
        least = max(math.fsum(extremes.low.values()) - math.fsum(low), 1 - math.fsum(high))
        most = min(math.fsum(extremes.high.values()) - math.fsum(high), 1 - math.fsum(low))
        low, high = [*low, least], [*high, most]
    return TargetRange(start=span.start, stop=span.stop, low=low, high=high)


def _edges(grid: range, fixed: set[int]) -> list[int]:
    """Cut the steps into spans. One that is much too short would show mostly rounding."""
    last = max(fixed)
    free = (s for s in grid if s < last and all(2 * abs(s - edge) >= grid.step for edge in fixed))
    return sorted({*fixed, *free})


def _largest(shares: Mapping[str, float]) -> list[tuple[str, float]]:
    return heapq.nlargest(MOST_SERIES + 1, shares.items(), key=itemgetter(1))


def _series(readings: Mapping[int, _Reading], ranges: Iterable[Extremes]) -> tuple[list[str], bool]:
    """Choose the sources whose shares come highest, and tell whether there are more."""
    peaks: dict[str, float] = {}
    between = (_largest(extremes.high) for extremes in ranges)
    for largest in (*(reading.largest for reading in readings.values()), *between):
        for name, share in largest:
            peaks[name] = max(share, peaks.get(name, 0))
    highest = set(heapq.nlargest(MOST_SERIES, peaks, key=peaks.__getitem__))
    first = readings[0].shares
    # A source that is added comes last, so the others keep their places and colours.
    names = sorted(name for name in highest if name in first)
    names += [name for name in peaks if name in highest and name not in first]
    return names, len(peaks) > MOST_SERIES
