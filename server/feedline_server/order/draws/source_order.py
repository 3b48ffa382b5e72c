"""What each of a source's draws gives, when its data or the length of its rows changes under it.

The mixture only counts a source's draws. Were a draw simply a place in a shuffle, then one more
file, one record less or a new `seq_len` would move all places, and data would come again. So each
such change pins down a `SourcePosition`, and later draws count from there.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from operator import sub
from typing import cast

import numpy as np

from feedline_server.order.arrays import Recent, groups
from feedline_server.order.catalog import Binning, OrderConfig
from feedline_server.order.draws.source_epoch import SampleEpoch, TokenEpoch
from feedline_server.order.draws.token_stream import Cuts
from feedline_server.order.mixture import Concatenation, Mixture
from feedline_server.order.mixture_spec import Source
from feedline_server.order.sampler_state import SamplerState, SourcePosition
from feedline_server.order.shuffle import Ints

_KEPT_ORDERS = 3


class SourceOrder:
    """A source's draws from one bucket, from a position on.

    The rest of that epoch is a `Mixture` of its groups, weighted by the rows that each has left, so
    that all end together. Every later epoch is one group. Threads may share it.
    """

    def __init__(
        self,
        config: OrderConfig,
        source: Source,
        bucket: int,
        position: SourcePosition,
        exclusions: tuple[str, ...],
    ) -> None:
        self._config, self.source, self._bucket, self.position = config, source, bucket, position
        self._exclusions, self._width = exclusions[: position.exclusions], position.width
        self.partitions = source.partitions[: position.partitions]
        self._epochs = Recent[SampleEpoch | TokenEpoch]()

    @classmethod
    def of(
        cls, config: OrderConfig, state: SamplerState, source: Source, bucket: int
    ) -> "SourceOrder":
        """Return a source's order at its last position; the same object again, with its tables."""
        positions = state.positions.get(source.key)
        position = positions[bucket] if positions else SourcePosition(config.seq_len or 1)
        order = cls(config, source, bucket, position, state.exclusions.get(source.family, ()))
        known: list[SourceOrder] = config.source_orders.get((source.key, bucket), [])
        if same := next((each for each in known if each._inputs == order._inputs), None):
            return same
        config.source_orders[source.key, bucket] = [order, *known][:_KEPT_ORDERS]
        return order

    @cached_property
    def size(self) -> int:
        """The draws in each later epoch."""
        return -(-self.total // self._width)

    @cached_property
    def limit(self) -> int | None:
        """The draws after which it has run out, if it does."""
        position, most = self.position, self.source.max_epochs
        if not self.size:
            return position.draw
        if most is None:
            return None
        whole, part = divmod(Fraction(str(most)), 1)
        if position.epoch < whole:
            return self._end + (whole - position.epoch - 1) * self.size + int(part * self.size)
        unread = part * self.size * self._width - sum(position.offsets)
        left = min(max(unread // self._width, 0), sum(self._left))
        return position.draw + (left if position.epoch == whole else 0)

    def epochs_by(self, draw: int) -> float:
        """Return how many passes through its data a number of draws has made."""
        return self.position_at(draw).epoch + self.read_by(draw) / (self.total or 1)

    def read_by(self, draw: int) -> int:
        """Return how much of its running epoch a number of draws has read."""
        return sum(self.position_at(draw).offsets)

    def epoch(self, number: int) -> SampleEpoch | TokenEpoch:
        """Return the epoch of its position, or a later one."""
        return self._first if number == self.position.epoch else self._later([number])[0]

    def samples(self, draws: Ints) -> tuple[Ints, Ints, Ints]:
        """Return each draw's sample, epoch and partition. See `Draws`."""
        epochs, group, offsets = self._locate(draws)
        samples, partitions = draws.copy(), np.zeros_like(draws)
        for epoch, places in () if self._config.seq_len else self._by_epoch(epochs):
            found = cast(SampleEpoch, epoch).samples(group[places], offsets[places])
            partitions[places], samples[places] = found
        return samples, epochs, partitions

    def cuts(self, draws: Ints) -> Iterator[tuple[Ints, Cuts]]:
        """Yield the rows that some draws cut from token streams, with their places among those."""
        order = np.argsort(draws)
        epochs, group, offsets = self._locate(draws[order])
        for epoch, places in self._by_epoch(epochs):
            found = cast(TokenEpoch, epoch).cuts(group[places], offsets[places], self._width)
            yield from ((order[places[own]], cuts) for own, cuts in found)

    def epoch_of(self, draw: int) -> int:
        """Return the epoch that holds a draw."""
        later = 0 if draw < self._end else 1 + (draw - self._end) // (self.size or 1)
        return self.position.epoch + later

    def draws_of(self, number: int, find: Callable[[Binning | None], Sequence[Ints]]) -> list[int]:
        """Return, in order, the draws of an epoch that hold any of some samples or pieces.

        `find` gives those for each partition, as they are numbered under the epoch's bins.
        """
        epoch, position, found = self.epoch(number), self.position, set()
        spans = np.transpose(epoch.spans(find(epoch.binning))).tolist()
        for group, start, stop in spans:
            offset = position.offsets[group] if epoch is self._first else 0
            rows = range(max(start - offset, 0) // self._width, -((offset - stop) // self._width))
            if epoch is self._first:
                found |= {position.draw + self._rest.position_of(group, row) for row in rows}
            else:
                found |= {self._end + (number - position.epoch - 1) * self.size + r for r in rows}
        return sorted(found)

    def position_at(self, draw: int) -> SourcePosition:
        """Return where a number of draws leads. A source that has run out stays in its epoch."""
        position, most = self.position, self.source.max_epochs
        if not self.total or (draw == position.draw < self._end):
            return position
        number = self.epoch_of(draw)
        if most is not None and number >= most and draw == self.limit:
            number = self.epoch_of(draw - 1) if draw > position.draw else position.epoch
        if number > position.epoch:
            rows = draw - self._end - (number - position.epoch - 1) * self.size
            offset, count = min(rows * self._width, self.total), position.exclusions
            merged = len(self.partitions)
            return SourcePosition(self._width, draw, number, merged, (offset,), count, count)
        if draw == position.draw:
            return position
        read = zip(
            position.offsets,
            self._rest.counts(draw - position.draw),
            self._first.totals,
            strict=True,
        )
        offsets = tuple(min(offset + rows * self._width, total) for offset, rows, total in read)
        return replace(position, draw=draw, offsets=offsets)

    @property
    def _inputs(self) -> object:
        source = self.source
        return self.position, source.name, source.max_epochs, self.partitions, self._exclusions

    @cached_property
    def _first(self) -> SampleEpoch | TokenEpoch:
        position = self.position
        return self._epoch(position.epoch, position.merged, position.first_exclusions)

    @cached_property
    def total(self) -> int:
        """The length of each later epoch."""
        position = self.position
        differs = self._config.rebins and position.first_exclusions < position.exclusions
        return sum(self.epoch(position.epoch + differs).totals)

    @cached_property
    def _left(self) -> list[int]:
        """The rows that each group has left in the position's epoch."""
        unread = map(sub, self._first.totals, self.position.offsets)
        return [-(-each // self._width) for each in unread]

    @cached_property
    def _end(self) -> int:
        """The first draw of the next epoch."""
        return self.position.draw + sum(self._left)

    @cached_property
    def _rest(self) -> Mixture | Concatenation:
        left = self._left
        return Mixture(left, [0] * len(left)) if self._config.shuffle else Concatenation(left)

    def _locate(self, draws: Ints) -> tuple[Ints, Ints, Ints]:
        """Return each draw's epoch, group and offset."""
        epochs, rows = np.divmod(draws - self._end, self.size)
        epochs += self.position.epoch + 1
        group, offsets = np.zeros_like(draws), rows * self._width
        if (now := np.flatnonzero(draws < self._end)).size:
            group[now], rows = self._rest.locate(draws[now] - self.position.draw)
            offsets[now] = np.array(self.position.offsets)[group[now]] + rows * self._width
            epochs[now] = self.position.epoch
        return epochs, group, offsets

    def _by_epoch(self, epochs: Ints) -> Iterator[tuple[SampleEpoch | TokenEpoch, Ints]]:
        places = dict(groups(epochs))
        if (own := places.pop(self.position.epoch, None)) is not None:
            yield self._first, own
        yield from zip(self._later(list(places)), places.values(), strict=True)

    def _later(self, numbers: Sequence[int]) -> list[SampleEpoch | TokenEpoch]:
        merged, exclusions = len(self.partitions), len(self._exclusions)
        return self._epochs.each(numbers, lambda number: self._epoch(number, merged, exclusions))

    def _epoch(self, number: int, merged: int, first_exclusions: int) -> SampleEpoch | TokenEpoch:
        kind = TokenEpoch if self._config.seq_len else SampleEpoch
        data = self.source, self.partitions, self._bucket
        return kind(self._config, *data, number, merged, self._exclusions, first_exclusions)


def reposition(config: OrderConfig, state: SamplerState, names: Iterable[str]) -> SamplerState:
    """Give new positions to those of some sources whose data or length of rows has changed."""
    moved, width = {}, (state.seq_len or config.seq_len or 1) if config.seq_len else 1
    for source in filter(None, map(state.roster.sources.get, names)):
        last = state.positions.get(source.key, [SourcePosition(config.seq_len or 1)])[0]
        exclusions = state.exclusions.get(source.family, ())
        now = width, len(exclusions), len(source.partitions)
        if now != (last.width, last.exclusions, last.partitions) and not source.is_streamed:
            moved[source.key] = [
                replace(_moved(config, state, source, bucket), width=width)
                for bucket in range(len(source.sizes))
            ]
    return replace(state, positions=state.positions | moved) if moved else state


def _moved(config: OrderConfig, state: SamplerState, source: Source, bucket: int) -> SourcePosition:
    """Carry what a source has read over to its present data."""
    drawn = state.drawn[source.key][bucket] if source.key in state.drawn else 0
    exclusions = state.exclusions.get(source.family, ())
    position = SourceOrder.of(config, state, source, bucket).position_at(drawn)
    if position.exclusions < len(exclusions):
        epoch = SourceOrder(config, source, bucket, position, exclusions).epoch(position.epoch)
        gone = epoch.read_of(epoch.emptied(exclusions), position.offsets)
        offsets = tuple(map(sub, position.offsets, gone))
        position = replace(position, offsets=offsets, exclusions=len(exclusions))
    more = len(source.partitions) - position.partitions
    if not any(position.offsets):  # Nothing of this epoch has been read.
        return replace(position, merged=len(source.partitions), offsets=(0,))
    return replace(position, offsets=position.offsets + (0,) * more)
