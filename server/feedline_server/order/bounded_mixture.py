"""A mixture that counts what each member has given, and whose members can run out."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from feedline_server.order.mixture import UNIT, Mixture, apportion
from feedline_server.order.shuffle import Ints


class BoundedMixture:
    """A `Mixture` whose members each have a limit, such as a source's `max_epochs`.

    A member is a source, or a bucket. Its debt is the share that it should have had so far, less
    what it has given. Carrying debts over a change of weights keeps the shares exact.

    The position at which a member meets its limit acts as a change of weights: there the mixture
    goes on as another, in which the rest have taken over that member's weight and debt. A member
    whose weight is merely zero keeps its debt for when it returns.
    """

    def __init__(
        self,
        weights: Sequence[float],
        drawn: Sequence[int],
        debts: Sequence[int],
        limits: Sequence[int | None],
        orphaned_debt: int = 0,
    ) -> None:
        self.weights, self.debts = list(weights), list(debts)
        self.drawn, self._limits = drawn, limits
        self._room = [
            None if limit is None else limit - given
            for limit, given in zip(limits, drawn, strict=True)
        ]
        for member, room in enumerate(self._room):
            if room is not None and room <= 0:
                orphaned_debt += self.debts[member]
                self.weights[member], self.debts[member] = 0.0, 0
        self.shares = apportion(self.weights)
        if orphaned_debt:
            for member, share in enumerate(self.shares):
                self.debts[member] += orphaned_debt * share // UNIT

    @cached_property
    def remaining(self) -> int | None:
        """The draws left before all have run out; None if one never does."""
        rooms = [room for room, share in zip(self._room, self.shares, strict=True) if share]
        return None if None in rooms else sum(filter(None, rooms))

    @cached_property
    def span(self) -> int | None:
        """The draws left before the first runs out; None if none does."""
        return self._mixture.draws_until(self._room) if any(self._room) else None

    def after(self, draws: int) -> "BoundedMixture":
        """Return the mixture as it stands that many draws on."""
        mixture = self
        while draws and mixture.span is not None and draws >= mixture.span:
            draws, mixture = draws - mixture.span, mixture._successor
        return mixture._advance(draws) if draws else mixture

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Return the member drawn at each position, and how many draws it has given by then."""
        members, turns = np.empty_like(positions), np.empty_like(positions)
        mixture, pending = self, np.arange(len(positions))
        while True:
            members[pending], turns[pending] = mixture._mixture.locate(positions)
            turns[pending] += mixture._drawn[members[pending]]
            if mixture.span is None or not (later := positions >= min(mixture.span, 1 << 62)).any():
                return members, turns
            pending, positions = pending[later], positions[later] - mixture.span
            mixture = mixture._successor

    def position_of(self, member: int, draw: int) -> int:
        """Return the position at which a member gives a draw that it is still to give."""
        mixture, start = self, 0
        while True:
            position = mixture._mixture.position_of(member, draw - mixture.drawn[member])
            if (span := mixture.span) is None or position < span:
                return start + position
            mixture, start = mixture._successor, start + span

    def _advance(self, draws: int) -> "BoundedMixture":
        counts = self._mixture.counts(draws)
        drawn = [given + count for given, count in zip(self.drawn, counts, strict=True)]
        debts = [
            debt + draws * share - count * UNIT
            for debt, share, count in zip(self.debts, self.shares, counts, strict=True)
        ]
        return BoundedMixture(self.weights, drawn, debts, self._limits)

    @cached_property
    def _successor(self) -> "BoundedMixture":
        return self._advance(self.span or 0)

    @cached_property
    def _mixture(self) -> Mixture:
        return Mixture(self.shares, self.debts)

    @cached_property
    def _drawn(self) -> Ints:
        return np.array(self.drawn, np.int64)
