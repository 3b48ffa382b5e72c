"""A range of steps over which the sources and their weights stay the same."""

import math
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline_server.order.arrays import groups
from feedline_server.order.bounded_mixture import BoundedMixture
from feedline_server.order.catalog import OrderConfig
from feedline_server.order.draws.source_order import SourceOrder
from feedline_server.order.mixture_spec import STREAMED, Source
from feedline_server.order.sampler_state import SamplerState
from feedline_server.order.shuffle import Ints, Words, derive_key, permute, scramble


class Draws(NamedTuple):
    """The rows of some steps, end to end."""

    rows: Ints
    """For each step, how many rows it has."""
    source: Ints
    """For each row, an index into the phase's sources."""
    sample: Ints
    """Its number in its partition. A streamed source or a token stream only numbers its draws."""
    epoch: Ints
    partition: Ints
    valid: NDArray[np.bool_] | None = None
    """In an evaluation, False for the rows that only fill a step."""


class Phase:
    """The steps from a `SamplerState` on, until a ramp moves or a source has run out.

    With the weights fixed, any row of any step is arithmetic. One mixture picks each step's bucket,
    that bucket's own mixture picks the source of each row, and the source's shuffle picks the
    sample. A phase that has `ended` has no steps: no bucket can fill one. It never changes, so
    threads share it.
    """

    def __init__(self, config: OrderConfig, state: SamplerState) -> None:
        self.config, self.state = config, state
        self.sources = [source for _, source in sorted(state.roster.sources.items())]
        self.weights = state.roster.weights_at(state.step)
        self.rows = (state.batch_size,) if state.batch_size else config.rows
        self._buckets = [self._mixture_of(bucket) for bucket in range(len(self.rows))]
        quotas = [_steps_in(*bucket) for bucket in zip(self._buckets, self.rows, strict=True)]
        self._open = [
            mixture for mixture, quota in zip(self._buckets, quotas, strict=True) if quota != 0
        ]
        paces = [
            math.fsum(mixture.weights) / rows
            for mixture, rows in zip(self._buckets, self.rows, strict=True)
        ]
        zeros = [0] * len(paces)
        self._picker = BoundedMixture(paces, zeros, state.bucket_debts or zeros, quotas)
        self.ended = not self._open or (config.stop_when_exhausted and self._one_is_exhausted())

    @cached_property
    def stop(self) -> int | None:
        """The first step that is no longer in this phase, if there is one."""
        start, span = self.state.step, self._picker.span
        stops = [self.state.roster.next_move(start), span and start + span]
        return min(filter(None, stops), default=None)

    @cached_property
    def shares(self) -> dict[str, float]:
        """The part of the rows that each source is given; 0 for one that has run out."""
        weights = {
            source.name: math.fsum(mixture.weights[member] for mixture in self._buckets)
            for member, source in enumerate(self.sources)
        }
        total = math.fsum(weights.values()) or 1
        return {name: weight / total for name, weight in weights.items()}

    @property
    def target_shares(self) -> dict[str, float]:
        """The shares that a running ramp leads to."""
        mixture = replace(self.state.roster, ramp=None)
        return Phase(self.config, replace(self.state, roster=mixture)).shares

    def state_at(self, step: int) -> SamplerState:
        """Return the sampler's state before a step of this phase, or before its `stop`."""
        if step == self.state.step:
            return self.state
        picker = self._picker.after(step - self.state.step)
        mixtures = [
            mixture.after(steps * rows)
            for mixture, steps, rows in zip(self._buckets, picker.drawn, self.rows, strict=True)
        ]
        drawn, debts = dict(self.state.drawn), {}
        for member, source in enumerate(self.sources):
            drawn[source.key] = [mixture.drawn[member] for mixture in mixtures]
            debts[source.name] = [mixture.debts[member] for mixture in mixtures]
        steps = list(map(sum, zip_longest(self.state.bucket_steps, picker.drawn, fillvalue=0)))
        return replace(
            self.state,
            step=step,
            drawn=drawn,
            debts=debts,
            bucket_debts=picker.debts,
            bucket_steps=steps,
        )

    def draws(
        self, steps: range, rank: int = 0, world_size: int = 1, picks: Ints | None = None
    ) -> Draws:
        """Return one rank's rows of some steps of this phase, at a cost of those rows alone.

        They are its slice of each step, unless `picks` has each one's number in its step.
        """
        numbers = np.arange(steps.start, steps.stop)
        buckets, turns = self._picker.locate(numbers - self.state.step)
        rows = np.array(self.rows)[buckets] // world_size
        draws = Draws(rows, *np.empty((4, rows.sum()), np.int64))
        for bucket in np.unique(buckets).tolist():
            chosen = buckets == bucket
            where = slice(None) if chosen.all() else np.repeat(chosen, rows)
            size = self.rows[bucket]
            own: Ints = np.arange(rank * size // world_size, (rank + 1) * size // world_size)
            own = own if picks is None else picks[where].reshape(-1, len(own))
            positions = turns[chosen, None] * size + self._slots(bucket, numbers[chosen], own)
            members, *found = self._samples(bucket, positions.ravel())
            draws.source[where] = members
            draws.sample[where], draws.epoch[where], draws.partition[where] = found
        return draws

    def order_of(self, source: Source, bucket: int = 0) -> SourceOrder:
        """Return what a source's draws give from this phase's start on."""
        return SourceOrder.of(self.config, self.state, source, bucket)

    def limit(self, source: Source, bucket: int = 0) -> int | None:
        """Count the draws after which a source has run out in a bucket, if it does."""
        if source.key in self.state.positions and not source.is_streamed:
            return self.order_of(source, bucket).limit
        return source.limit(bucket, self.config.totals)

    def place_of(self, member: int, bucket: int, draw: int) -> tuple[int, int]:
        """Return the step and the row that make a source's draw, were this phase to go on."""
        mixture = self._buckets[bucket]
        turn, slot = divmod(mixture.position_of(member, draw), self.rows[bucket])
        step = self.state.step + self._picker.position_of(bucket, turn)
        first = int(self._slots(bucket, np.array([step]), np.array([0])).flat[0])
        return step, (slot - first) % self.rows[bucket]

    def _slots(self, bucket: int, steps: Ints, slots: Ints) -> Ints:
        """Place some rows in each step, rotated so that no rank is tied to one source."""
        rows = self.rows[bucket]
        if np.count_nonzero(self._buckets[bucket].shares) == 1:
            return slots
        key = np.array([derive_key("rotation", self.config.seed)], np.uint64)
        offsets = (scramble(key, steps) % np.uint64(rows)).astype(np.int64)
        return (offsets[:, None] + slots) % rows

    def _samples(self, bucket: int, positions: Ints) -> tuple[Ints, ...]:
        """Return each position's source, sample, epoch and partition."""
        members, turns = self._buckets[bucket].locate(positions)
        found = np.zeros((3, len(members)), np.int64)
        has_own = self._has_own_order[members]
        plain = np.flatnonzero(~has_own) if has_own.any() else slice(None)
        found[:2, plain] = self._plain_samples(bucket, members[plain], turns[plain])
        own = np.flatnonzero(has_own)
        for member, places in groups(members[own]):
            order = self.order_of(self.sources[member], bucket)
            found[:, own[places]] = order.samples(turns[own[places]])
        return members, *found

    def _plain_samples(self, bucket: int, members: Ints, turns: Ints) -> tuple[Ints, Ints]:
        """What `SourceOrder` gives for sources that are as they came, for all of them at once."""
        sizes = self._sizes[members, bucket]
        epochs, places = np.divmod(turns, sizes)
        if self.config.shuffle:
            shuffled = permute(places, sizes, scramble(self._keys[members, bucket], epochs))
            places = np.where(sizes == STREAMED, places, shuffled)
        # A source's samples are numbered bucket by bucket.
        return places + self._sizes[:, :bucket].sum(axis=1)[members], epochs

    def _mixture_of(self, bucket: int) -> BoundedMixture:
        state, zeros = self.state, [0] * len(self.rows)
        left = state.debts.keys() - state.roster.sources.keys()
        return BoundedMixture(
            [self.weights[s.name] * self._part_in(s, bucket) for s in self.sources],
            [state.drawn.get(source.key, zeros)[bucket] for source in self.sources],
            [state.debts.get(source.name, zeros)[bucket] for source in self.sources],
            [self.limit(source, bucket) for source in self.sources],
            orphaned_debt=sum(state.debts[name][bucket] for name in left),
        )

    def _part_in(self, source: Source, bucket: int) -> float:
        """The part of a source's samples that lies in a bucket."""
        sizes = source.sizes
        if sizes[1:] and source.family in self.state.exclusions:
            sizes = tuple(self.order_of(source, each).size for each in range(len(sizes)))
        return sizes[bucket] / (sum(sizes) or 1)

    def _one_is_exhausted(self) -> bool:
        return any(
            source.max_epochs
            and self.weights[source.name]
            and not any(mixture.shares[member] for mixture in self._open)
            for member, source in enumerate(self.sources)
        )

    @cached_property
    def _has_own_order(self) -> NDArray[np.bool_]:
        positions, is_repacked = self.state.positions, bool(self.config.seq_len)
        return np.array(
            [(is_repacked or s.key in positions) and not s.is_streamed for s in self.sources]
        )

    @cached_property
    def _sizes(self) -> Ints:
        return np.array([source.sizes for source in self.sources], np.int64)

    @cached_property
    def _keys(self) -> Words:
        seed, buckets = self.config.seed, range(len(self.rows))
        keys = [[source.shuffle_key(seed, b) for b in buckets] for source in self.sources]
        return np.array(keys, np.uint64)


def _steps_in(mixture: BoundedMixture, rows: int) -> int | None:
    """Count the full steps that a bucket gives, through the one in which a source runs out."""
    if mixture.remaining is not None and mixture.remaining < rows:
        return 0
    if mixture.span is None:
        return None
    steps = -(-mixture.span // rows)
    return steps if mixture.remaining is None else min(steps, mixture.remaining // rows)
