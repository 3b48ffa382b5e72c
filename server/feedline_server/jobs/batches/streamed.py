"""Mapping the draws of a streamed source to the shards that are on disk.

What a step holds never depends on this, only when it can be sent.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from feedline_server.data import Dataset
from feedline_server.data.progress import describe_progress
from feedline_server.jobs.batches.shard_prefetch import Fetch, ShardPrefetcher
from feedline_server.jobs.batches.splits import Split
from feedline_server.jobs.state.job import Job
from feedline_server.jobs.state.plan import Plan
from feedline_server.order import FOREVER, Draws, Phase, ShardShuffle, Source, Window
from feedline_server.order.shuffle import Ints


class ShardNotReady(Exception):
    """A step has to wait for a fetch. Its other fetches go on as long as this refers to them."""

    def __init__(self, awaited: Fetch, kept: list[Fetch]) -> None:
        self.awaited, self.kept = awaited, kept

    def __str__(self) -> str:
        """Sum up all the fetches: they share the workers, so the awaited one may stand still."""
        stages = [each for fetch in self.kept for each in list(fetch.progress.sources.values())]
        progress = {str(number): each for number, each in enumerate(stages)}
        return f"{self.awaited.about}: {describe_progress(progress)}"


@dataclass
class _WindowSpan:
    """Consecutive windows of one of a phase's sources, with their shards' datasets end to end."""

    member: int
    order: ShardShuffle
    windows: list[Window]
    samples: list[Dataset | None]


@dataclass
class ResidentShards:
    """Some steps of one phase, and the streamed shards on disk that they draw from."""

    steps: range
    spans: list[_WindowSpan] = field(default_factory=list)
    kept: list[Fetch] = field(default_factory=list)

    def place(self, draws: Draws, dataset_ids: Ints, first: int) -> dict[int, Dataset]:
        """Turn the streamed draws into samples of files, and set their dataset ids, in place.

        Return the shards' datasets by id. They are numbered from `first` on.
        """
        files: dict[int, Dataset] = {}
        for span in self.spans:
            rows = np.flatnonzero(draws.source == span.member)
            found = span.order.locate(span.windows, draws.sample[rows])
            dataset_ids[rows], draws.sample[rows], draws.epoch[rows] = first + found[0], *found[1:]
            files |= {number: data for number, data in enumerate(span.samples, first) if data}
            first += len(span.samples)
        return files


@dataclass(frozen=True)
class ShardResolver:
    """Finds the shards that a job's steps need, and has the missing ones fetched.

    The order only numbers a streamed source's draws. A draw belongs to a window, which is a few
    files that are shuffled together. This asks for the windows of a step, and for the next one
    ahead of time. It never waits, and any thread may call it.
    """

    prefetcher: ShardPrefetcher
    job: Job

    def resident(self, plan: Split, steps: range, *, ahead: bool = True) -> ResidentShards:
        """Return the leading steps whose streamed shards are all on disk.

        Raises ShardNotReady if the first step's are not.
        """
        if not (isinstance(plan, Plan) and plan.streamed):
            return ResidentShards(steps)
        phase = plan.sampler_at(steps.start)
        wanted = [
            (source, member, window, self.prefetcher.want(self.job, plan, source, window.shards))
            for source, member, window in _needed(plan, phase, steps.start)
        ]
        lasts = {member: (source, window) for source, member, window, _ in wanted}
        resident = ResidentShards(steps, kept=[fetch for *_, fetch in wanted])
        for source, window in lasts.values() if ahead else ():
            if window.draws and window.draws.stop < _limit(plan, source):
                following = plan.windows(source).at(window.draws.stop).shards
                resident.kept.append(
                    self.prefetcher.want(self.job, plan, source, following, ahead=True)
                )
        spans: dict[int, _WindowSpan] = {}
        for source, member, window, fetch in wanted:
            self._check(fetch, window, resident.kept)
            span = spans.setdefault(member, _WindowSpan(member, plan.windows(source), [], []))
            span.windows.append(window)
            span.samples += [fetch.opened.result()[number][1] for number in window.shards]
        resident.spans = list(spans.values())
        # A step that lies in two windows goes alone, so that the older can be evicted after it.
        ends = {s.key: w.draws.stop for s, w in lasts.values() if w.draws.stop < _limit(plan, s)}
        resident.steps = steps[: 1 if len(wanted) > len(lasts) else _below(phase, steps, ends)]
        return resident

    def _check(self, fetch: Fetch, window: Window, kept: list[Fetch]) -> None:
        if fetch.opened.done() and (error := fetch.opened.exception()):
            self.prefetcher.forget(fetch)
            raise type(error)(*error.args) from error
        if not (fetch.opened.done() and window.draws):
            raise ShardNotReady(fetch, kept)


def _needed(plan: Plan, phase: Phase, step: int) -> Iterator[tuple[Source, int, Window]]:
    """Yield the windows of a step's draws, and of the draw after them.

    That one shows that a source has not run out. For the same reason, a source that has or had
    a limit has to be counted as far as it was ever drawn from.
    """
    before, after = (phase.state_at(each).drawn for each in (step, step + 1))
    active = {
        s.key: (s, n) for n, s in enumerate(phase.sources) if s.is_streamed and phase.shares[s.name]
    }
    present = {source.key: source for source in phase.sources}
    for listed in plan.streamed:
        if listed.max_epochs and (drawn := sum(after.get(listed.key, ()))):
            source = present.get(listed.key) or phase.state.roster.resumed(listed)
            source = replace(source, max_epochs=listed.max_epochs)
            if not (window := plan.windows(source).at(drawn)).draws:
                yield source, -1, window
    for source, member in active.values():
        draw, last = sum(before.get(source.key, ())), sum(after[source.key])
        while draw <= min(last, _limit(plan, source) - 1):
            yield source, member, (window := plan.windows(source).at(draw))
            draw = window.draws.stop or FOREVER


def _limit(plan: Plan, source: Source) -> int:
    return source.limit(0, plan.timeline.config.totals) or FOREVER


def _below(phase: Phase, steps: range, ends: dict[str, int]) -> int:
    """Count the steps after which each of some sources has still drawn less than its end."""

    def passes(step: int) -> bool:
        drawn = phase.state_at(step + 1).drawn
        return any(sum(drawn[key]) >= end for key, end in ends.items())

    return bisect_right(steps, False, key=passes)
