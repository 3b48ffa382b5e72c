"""One epoch of one source in one bucket: what lies at each offset of each of its groups.

See `SourcePosition` for groups and offsets. There are two kinds, as a row is either a sample that
was laid out beforehand or a range of a token stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from feedline_server.order.arrays import NONE, groups, is_among
from feedline_server.order.catalog import Binning, OrderConfig
from feedline_server.order.draws.token_stream import Cuts, TokenStream
from feedline_server.order.mixture_spec import Partition, Source
from feedline_server.order.shuffle import Ints, Words, derive_key, permute, scramble, unpermute


@dataclass(frozen=True, eq=False)
class _Epoch:
    config: OrderConfig
    source: Source
    partitions: Sequence[Partition]
    bucket: int
    number: int
    merged: int
    exclusions: tuple[str, ...]
    first_exclusions: int

    @cached_property
    def binning(self) -> Binning | None:
        """The epoch's own bins, if it has any."""
        earlier = self.exclusions[: self.first_exclusions]
        return binning_of(self.config, self.source.shuffle_name, self.number, earlier)

    def emptied(self, exclusions: tuple[str, ...]) -> Sequence[Ints]:
        """Return each partition's samples or pieces of which these exclusions leave nothing."""
        if not exclusions:
            return [NONE] * len(self.partitions)
        # What was excluded before the epoch began has stayed in its bins.
        binning = self.binning if len(exclusions) > self.first_exclusions else None
        name, emptied = self.source.name, self.config.data.emptied
        return [emptied(name, each.fingerprint, exclusions, binning) for each in self.partitions]

    @cached_property
    def _excluded(self) -> Sequence[Ints]:
        return self.emptied(self.exclusions)

    @cached_property
    def _firsts(self) -> Ints:
        """The first partition of each group, and the end of the last."""
        return np.append(0, np.arange(self.merged, len(self.partitions) + 1))

    @cached_property
    def _keys(self) -> Words:
        key = np.array([self.source.shuffle_key(self.config.seed, self.bucket)], np.uint64)
        keys = np.append(key, scramble(key, -self._firsts[1:-1]))
        return scramble(keys, np.full(len(keys), self.number))


def binning_of(
    config: OrderConfig, name: str, epoch: int, exclusions: tuple[str, ...] = ()
) -> Binning | None:
    """Return a source's bins in an epoch, if each has its own."""
    return (
        Binning(derive_key("bins", config.seed, name, epoch), exclusions) if config.rebins else None
    )


class SampleEpoch(_Epoch):
    """Each group is a permutation of its samples, in which an excluded one leaves a hole.

    The samples of all partitions are numbered end to end, and so are the places of all groups.
    """

    @cached_property
    def totals(self) -> list[int]:
        """The length of each group."""
        sizes = [partition.sizes[self.bucket] for partition in self.partitions]
        for number, gone in enumerate(self._excluded):
            if len(gone):
                first = self._skipped[number]
                sizes[number] -= int(np.ptp(np.searchsorted(gone, [first, first + sizes[number]])))
        return [sum(sizes[: self.merged]), *sizes[self.merged :]]

    def samples(self, group: Ints, offsets: Ints) -> tuple[Ints, Ints]:
        """Return the partition and the sample at each offset of a group."""
        places = self._offset_at(self._bounds)[group] + offsets
        places += np.searchsorted(self._holes - np.arange(len(self._holes)), places, "right")
        numbers = self._shuffled(places)
        partition = np.searchsorted(self._starts, numbers, "right") - 1
        return partition, numbers - self._starts[partition] + self._skipped[partition]

    def spans(self, samples: Sequence[Ints]) -> tuple[Ints, Ints, Ints]:
        """Return the group, start and stop of each partition's samples, unless it is excluded."""
        places = self._shuffled(self._numbers(samples), backward=True)
        places = places[~is_among(places, self._holes)]
        group = np.searchsorted(self._bounds, places, "right") - 1
        starts = self._offset_at(places) - self._offset_at(self._bounds)[group]
        return group, starts, starts + 1

    def read_of(self, samples: Sequence[Ints], offsets: Sequence[int]) -> list[int]:
        """Count those of some samples that lie before each group's offset."""
        group, starts, _ = self.spans(samples)
        read = group[starts < np.array(offsets)[group]]
        return list(np.bincount(read, minlength=len(offsets)).tolist())

    @cached_property
    def _starts(self) -> Ints:
        return np.cumsum([0, *(partition.sizes[self.bucket] for partition in self.partitions)])

    @cached_property
    def _skipped(self) -> Ints:
        """A partition's samples are numbered bucket by bucket."""
        return np.array([sum(each.sizes[: self.bucket]) for each in self.partitions], np.int64)

    @cached_property
    def _bounds(self) -> Ints:
        return self._starts[self._firsts]

    @cached_property
    def _holes(self) -> Ints:
        if not self.exclusions:
            return NONE
        return np.sort(self._shuffled(self._numbers(self._excluded), backward=True))

    def _offset_at(self, places: Ints) -> Ints:
        return places - np.searchsorted(self._holes, places)

    def _numbers(self, samples: Sequence[Ints]) -> Ints:
        owners = np.repeat(np.arange(len(samples)), [len(each) for each in samples])
        own = np.concatenate(samples) - self._skipped[owners]
        return (own + self._starts[owners])[(own >= 0) & (own < np.diff(self._starts)[owners])]

    def _shuffled(self, values: Ints, *, backward: bool = False) -> Ints:
        if not self.config.shuffle:
            return values
        group = np.searchsorted(self._bounds, values, "right") - 1
        first, sizes = self._bounds[group], np.diff(self._bounds)[group]
        return first + (unpermute if backward else permute)(
            values - first, sizes, self._keys[group]
        )


class TokenEpoch(_Epoch):
    """Each group is a `TokenStream`, which is opened when it is first read."""

    @cached_property
    def totals(self) -> list[int]:
        """The length of each group."""
        tokens = [
            partition.tokens - self._tokens_in(partition, pieces)
            for partition, pieces in zip(self.partitions, self._excluded, strict=True)
        ]
        return [sum(tokens[: self.merged]), *tokens[self.merged :]]

    def cuts(self, group: Ints, offsets: Ints, width: int) -> list[tuple[Ints, Cuts]]:
        """Return the rows that begin at some offsets, group by group, with their places."""
        found = []
        for number, places in groups(group):
            cuts = self._stream(number).cut(offsets[places], width)
            found.append((places, cuts._replace(partition=cuts.partition + self._firsts[number])))
        return found

    def spans(self, pieces: Sequence[Ints]) -> tuple[Ints, Ints, Ints]:
        """Return the group, start and stop of each partition's pieces, unless it is excluded."""
        found = [(NONE, NONE, NONE)]
        for number, own in self._by_group(pieces).items():
            starts, stops = self._stream(number).spans(own)
            found.append((np.full(len(starts), number), starts, stops))
        group, starts, stops = map(np.concatenate, zip(*found, strict=True))
        return group, starts, stops

    def read_of(self, pieces: Sequence[Ints], offsets: Sequence[int]) -> list[int]:
        """Count the tokens of some pieces that lie before each group's offset."""
        own = self._by_group(pieces)
        return [
            self._stream(number).tokens_before(offset, own[number]) if number in own else 0
            for number, offset in enumerate(offsets)
        ]

    def _by_group(self, pieces: Sequence[Ints]) -> dict[int, Sequence[Ints]]:
        each = [pieces[: self.merged], *([own] for own in pieces[self.merged :])]
        return {number: own for number, own in enumerate(each) if any(map(len, own))}

    def _tokens_in(self, partition: Partition, pieces: Ints) -> int:
        if not len(pieces):
            return 0
        table = self.config.data.pieces(self.source.name, partition.fingerprint)
        return int(table.pieces["length"][pieces].sum(dtype=np.int64))

    @cached_property
    def _streams(self) -> dict[int, TokenStream]:
        return {}

    def _stream(self, group: int) -> TokenStream:
        if group not in self._streams:
            own, data = slice(*self._firsts[group : group + 2].tolist()), self.config.data
            tables = [data.pieces(self.source.name, p.fingerprint) for p in self.partitions[own]]
            key = int(self._keys[group]) if self.config.shuffle else None
            self._streams[group] = TokenStream(tables, self._excluded[own], key)
        return self._streams[group]
