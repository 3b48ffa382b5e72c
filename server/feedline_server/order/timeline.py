"""A job's whole order: its phases, one after another."""

import hashlib
import threading
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress, count
from operator import attrgetter, is_not, mul
from typing import NamedTuple, Protocol

from feedline_server.order.catalog import OrderConfig
from feedline_server.order.draws.source_order import reposition
from feedline_server.order.draws.streamed import note_appends, resume_streams
from feedline_server.order.mixture_spec import Change, MixtureSpec
from feedline_server.order.phase import Phase
from feedline_server.order.sampler_state import SamplerState

FOREVER = 1 << 62
"""A step that no job reaches."""

_SNAPSHOT_SPACING = 32
_RECENT_PHASES = 64
_step = attrgetter("step")


class SnapshotStore(Protocol):
    """Sampler states of one job, by a hash of the changes behind them. Any may be forgotten."""

    def get(self, history: str, /) -> SamplerState | None: ...

    def __setitem__(self, history: str, state: SamplerState, /) -> None: ...


class _Position(NamedTuple):
    """A phase, and how many of the changes lie behind it."""

    applied: int
    phase: Phase


class Timeline:
    """Finds the phase of any step, in time that does not depend on the step.

    Each phase follows from the one before, so a long change log would make for a long walk. A walk
    starts from a phase seen lately or from a stored snapshot, whichever is nearer. Threads may
    share it.
    """

    def __init__(
        self, config: OrderConfig, mixture: MixtureSpec, snapshots: SnapshotStore | None = None
    ) -> None:
        self.config, self.mixture = config, mixture
        self.changes: Sequence[Change] = ()
        self._snapshots: SnapshotStore = {} if snapshots is None else snapshots
        self._histories = [""]
        self._recent: deque[_Position] = deque(maxlen=_RECENT_PHASES)
        self._lock = threading.Lock()

    def with_changes(self, changes: Sequence[Change]) -> "Timeline":
        """Return the same job under another log, in order of step. Work done so far is kept."""
        other = type(self)(self.config, self.mixture, self._snapshots)
        differing = compress(count(), map(is_not, self.changes, changes))
        shared = next(differing, min(len(self.changes), len(changes)))
        other.changes, other._histories = changes, self._histories[: shared + 1]
        for change in changes[shared:]:
            text = other._histories[-1] + change.digest
            other._histories.append(hashlib.blake2b(text.encode(), digest_size=12).hexdigest())
        other._recent.extend(
            position
            for position in self._recent.copy()
            if position.applied <= shared
            and position.phase.state.step <= other._step_of(position.applied)
        )
        return other

    def history(self, step: int) -> str:
        """Return a hash of the changes below a step."""
        return self._histories[bisect_left(self.changes, step, key=_step)]

    def changes_after(self, step: int) -> Sequence[Change]:
        """Return the changes above a step."""
        return self.changes[bisect_right(self.changes, step, key=_step) :]

    def phase_at(self, step: int) -> Phase:
        """Return the phase that holds a step or, past the data's end, the one that has ended."""
        with self._lock:
            position, walked = self._nearest(step), 0
            while (following := self._following(position, step)) is not None:
                walked += 1
                if following.applied > position.applied and (
                    following.applied % _SNAPSHOT_SPACING == 0
                    or walked > _SNAPSHOT_SPACING
                    or self.changes[position.applied].excluded  # Which has to read data.
                ):
                    self._snapshots[self._histories[following.applied]] = following.phase.state
                    walked = 0
                position = following
            if position not in self._recent:
                self._recent.append(position)
            return position.phase

    def state_at(self, step: int) -> SamplerState:
        """Return the sampler's state before a step, with its changes made; at most the last one."""
        phase = self.phase_at(step)
        return phase.state if phase.ended else phase.state_at(step)

    def steady_until(self, step: int) -> int:
        """Return the next step that has a change or belongs to another phase."""
        upcoming = self._step_of(bisect_right(self.changes, step, key=_step))
        return min(upcoming, self.phase_at(step).stop or FOREVER)

    def steps_for(self, widths: Sequence[int], tokens: int) -> int:
        """Count the steps that reach so many tokens, given the length of each bucket's rows."""
        sizes = [rows * width for rows, width in zip(self.config.rows, widths, strict=True)]
        least, most = (-(-tokens // size) for size in (max(sizes), min(sizes)))

        def served(step: int) -> int:
            return sum(map(mul, self.state_at(step).bucket_steps, sizes))

        return bisect_left(range(most), tokens, least, key=served)

    def phases(self, steps: range) -> Iterator[tuple[Phase, range]]:
        """Yield each phase that holds any of some steps, with those steps."""
        step = steps.start
        while step < steps.stop and not (phase := self.phase_at(step)).ended:
            yield phase, range(step, step := min(self.steady_until(step), steps.stop))

    def _nearest(self, step: int) -> _Position:
        """Find where to start walking to a step."""
        known = max(
            (position for position in self._recent if position.phase.state.step <= step),
            key=lambda position: (position.applied, position.phase.state.step),
            default=None,
        )
        due = bisect_right(self.changes, step, key=_step)
        for applied in range(due, known.applied + 1 if known else 0, -1):
            if state := self._snapshots.get(self._histories[applied]):
                return _Position(applied, Phase(self.config, state))
        return known or _Position(0, Phase(self.config, SamplerState(0, self.mixture)))

    def _following(self, position: _Position, step: int) -> _Position | None:
        """Take one change or phase further, unless that would pass the step."""
        applied, phase = position
        upcoming = self._step_of(applied)
        if phase.ended and upcoming > phase.state.step:
            return None
        stop = upcoming if phase.ended else min(upcoming, phase.stop or FOREVER)
        if stop > step or stop == FOREVER:
            return None
        state = phase.state_at(stop)
        if stop == upcoming:
            state, applied = self._apply(state, self.changes[applied]), applied + 1
        return _Position(applied, Phase(self.config, state))

    def _apply(self, state: SamplerState, change: Change) -> SamplerState:
        exclusions = {f: (*state.exclusions.get(f, ()), change.digest) for f in change.excluded}
        arriving = [source.name for source in (*change.swapped, *change.added)]
        state = replace(
            state,
            roster=state.roster.rearranged(change),
            batch_size=change.batch_size or state.batch_size,
            seq_len=change.seq_len or state.seq_len,
            exclusions=state.exclusions | exclusions,
        )
        if arriving:
            state = resume_streams(state, arriving)
        if arriving or change.excluded or change.seq_len:
            state = reposition(self.config, state, state.roster.sources)
        if change.appended:
            state = replace(state, roster=state.roster.extended(change.appended))
            state = reposition(self.config, note_appends(state, change.appended), change.appended)
        return self._skip(state, change.skip_steps) if change.skip_steps else state

    def _skip(self, state: SamplerState, steps: int) -> SamplerState:
        """Draw some steps' worth of data while the step itself stands still."""
        steady = MixtureSpec(state.roster.sources, state.roster.weights_at(state.step))
        ahead, target = replace(state, roster=steady), state.step + steps
        while ahead.step < target and not (phase := Phase(self.config, ahead)).ended:
            ahead = phase.state_at(min(target, phase.stop or FOREVER))
        discarded = {
            key: state.discarded.get(key, 0) + sum(drawn) - sum(state.drawn.get(key, ()))
            for key, drawn in ahead.drawn.items()
        }
        return replace(
            state,
            drawn=ahead.drawn,
            debts=ahead.debts,
            bucket_debts=ahead.bucket_debts,
            discarded=discarded,
        )

    def _step_of(self, index: int) -> int:
        return self.changes[index].step if index < len(self.changes) else FOREVER
