"""The least and the most share of each source, over steps with too many changes to chart."""

import time
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

import numpy as np

from feedline_server.order import Change, MixtureSpec, Phase, Timeline

_MOST_CHANGES = 256
"""So many are read between two looks at the clock."""


@dataclass(frozen=True)
class Extremes:
    """Those of some steps before `stop`. A source that is not named had no share in any."""

    stop: int
    low: Mapping[str, float] = field(default_factory=dict)
    high: Mapping[str, float] = field(default_factory=dict)

    def then(self, later: "Extremes") -> "Extremes":
        """Return those of its steps and the following ones together."""
        if not self.high:
            return later
        low = {name: min(share, later.low.get(name, 0)) for name, share in self.low.items()}
        higher = {name: s for name, s in later.high.items() if s > self.high.get(name, 0)}
        return Extremes(later.stop, low, {**self.high, **higher})


def basis_of(timeline: Timeline, stop: int) -> Hashable:
    """Return all that the shares below a step depend on."""
    return timeline.history(stop), frozenset(timeline.config.totals.items())


class ShareRanges:
    """Reads every change of a job once, for a bounded time in each call."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Hashable, Extremes]] = {}
        """By their first step."""

    def read(
        self, timeline: Timeline, spans: Iterable[range], seconds: float
    ) -> dict[range, Extremes | None]:
        """Return the extremes of each span, or None where a later call has to go on reading."""
        deadline = time.thread_time() + seconds
        known = {
            start: extremes
            for start, (basis, extremes) in self._kept.items()
            if basis == basis_of(timeline, extremes.stop)
        }
        found = {}
        for span in spans:
            extremes = Extremes(span.start)
            while (step := extremes.stop) < span.stop:
                if step in known and known[step].stop <= span.stop:
                    extremes = extremes.then(known.pop(step))
                elif time.thread_time() < deadline:
                    extremes = extremes.then(_leading(timeline, range(step, span.stop)))
                else:
                    break
            found[span] = extremes
        self._kept = {
            span.start: (basis_of(timeline, extremes.stop), extremes)
            for span, extremes in found.items()
            if extremes.stop > span.start
        }
        return {span: each if each.stop == span.stop else None for span, each in found.items()}


def _leading(timeline: Timeline, steps: range) -> Extremes:
    """Return the extremes of the first of some steps, and of those after it that only reweight.

    There the shares follow from the weights, at a small part of what a phase for each would cost.
    """
    changes = timeline.changes_after(steps.start)[: _MOST_CHANGES + 1]
    stops = (c.step for n, c in enumerate(changes) if n == _MOST_CHANGES or _alters_data(c))
    stop, first = min(next(stops, steps.stop), steps.stop), timeline.phase_at(steps.start)
    even = _even_shares(first)
    while stop - 1 > steps.start and _even_shares(timeline.phase_at(stop - 1)) != even:
        stop = (steps.start + stop) // 2  # A source runs out on the way.
    changes = changes[: bisect_left(changes, stop, key=attrgetter("step"))]
    corners = _corners(first.state.roster, changes, range(steps.start, stop))
    weights = np.array([list(map(each.__getitem__, even)) for each in corners], float)
    weights *= list(even.values())
    shares = weights / np.maximum(weights.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    low, high = (dict(zip(even, f(shares, axis=0).tolist(), strict=True)) for f in (np.min, np.max))
    return Extremes(stop, low, high)


def _alters_data(change: Change) -> bool:
    other_sources = change.added or change.swapped or change.removed
    return bool(other_sources or change.appended or change.excluded or change.seq_len)


def _even_shares(phase: Phase) -> dict[str, float]:
    """Return the shares that equal weights would give, which tell what has run out."""
    sources = phase.state.roster.sources
    even = MixtureSpec(sources, dict.fromkeys(sources, 1.0))
    return Phase(phase.config, replace(phase.state, roster=even)).shares


def _corners(
    mixture: MixtureSpec, changes: Sequence[Change], steps: range
) -> Iterator[dict[str, float]]:
    """Yield the weights at each end of the steps between two changes. A ramp keeps within them."""
    start = steps.start
    for change in (*changes, None):
        stop = change.step if change else steps.stop
        if start < stop:
            yield from map(mixture.weights_at, {start, stop - 1} if mixture.ramp else [start])
        if change:
            mixture, start = mixture.rearranged(change), stop
