"""The sources in a mixture and their weights, and what a change does to them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from operator import add

from feedline_server.order.shard_shuffle import WINDOW, Revision, draw_limit
from feedline_server.order.shuffle import derive_key

STREAMED = 1 << 62
"""In place of a streamed source's size: its draws are only numbered. See `ShardShuffle`."""
MOST_INCREMENTS = 1000
"""A ramp moves at every step or, if it is longer, this many times: each move costs a seek time."""


@dataclass(frozen=True)
class Partition:
    """The files that a source began with, or those of one append."""

    fingerprint: str
    sizes: tuple[int, ...]
    tokens: int = 0


@dataclass(frozen=True)
class Source:
    """One dataset, as far as order is concerned."""

    name: str
    fingerprint: str
    """That of the files which it began with."""
    sizes: tuple[int, ...]
    """Its samples in each bucket, with those appended. A job without buckets has one."""
    max_epochs: float | None = None
    tokens: int = 0
    parent: str | None = None
    """The source that `expand` made it from."""
    first_name: str | None = None
    """The name under which its data came, if `expand` has given it another since."""
    grown: tuple[Partition, ...] = ()
    """Its partitions, once it has more than one."""
    revisions: tuple[Revision, ...] = ()
    """Those of a streamed source, once it has another partition or size of window."""

    @property
    def key(self) -> str:
        """What its position is kept under, so that data swapped out and back goes on."""
        return f"{self.fingerprint}:{self.shuffle_name}"

    @property
    def shuffle_name(self) -> str:
        """The name that seeds its shuffle, which has to stay with its position."""
        return self.first_name or self.name

    @property
    def family(self) -> str:
        """The name that its exclusions are kept under, which outlasts the names of parts."""
        return self.parent or self.name

    @property
    def partitions(self) -> tuple[Partition, ...]:
        """Its data, in the order of arrival."""
        return self.grown or (Partition(self.fingerprint, self.sizes, self.tokens),)

    @property
    def is_streamed(self) -> bool:
        """Whether its size is found out as it is read."""
        return self.sizes == (STREAMED,)

    @property
    def window(self) -> int:
        """How many of its files are shuffled together, if it is streamed."""
        return self.revisions[-1].window if self.revisions else WINDOW

    def shuffle_key(self, seed: int, bucket: int) -> int:
        """Return the key of its shuffle in a bucket, for `scramble` with an epoch."""
        return derive_key("shuffle", seed, bucket, self.shuffle_name)

    def describe(self) -> dict[str, object]:
        """Return its part of a change's digest."""
        names = ["name", "fingerprint", "sizes", "max_epochs"]
        names += ["first_name"] * bool(self.first_name) + ["window"] * (self.window != WINDOW)
        return {name: getattr(self, name) for name in names}

    def limit(self, bucket: int, totals: Mapping[str, int]) -> int | None:
        """Count the draws that it may give from a bucket, if it is streamed or as it came."""
        if self.max_epochs is None:
            return None
        if not self.is_streamed:
            return int(Fraction(str(self.max_epochs)) * self.sizes[bucket])
        sizes = [totals.get(partition.fingerprint, 0) for partition in self.partitions]
        return draw_limit(self.revisions, sizes, self.max_epochs) if all(sizes) else None

    def extended(self, more: Partition) -> "Source":
        """Return it with one more partition, unless it has that data."""
        if any(each.fingerprint == more.fingerprint for each in self.partitions):
            return self
        sizes = self.sizes if self.is_streamed else tuple(map(add, self.sizes, more.sizes))
        tokens, grown = self.tokens + more.tokens, (*self.partitions, more)
        return replace(self, sizes=sizes, tokens=tokens, grown=grown)


@dataclass(frozen=True)
class Change:
    """Whatever alters the batches from `step` on. `digest` is a hash of all the other fields."""

    step: int
    digest: str
    weights: Mapping[str, float] = field(default_factory=dict)
    added: tuple[Source, ...] = ()
    swapped: tuple[Source, ...] = ()
    removed: tuple[str, ...] = ()
    ramp_steps: int = 0
    skip_steps: int = 0
    keeps_ramp: bool = False
    """Whether a running ramp goes on. Only for a change without weights."""
    appended: Mapping[str, Partition] = field(default_factory=dict)
    excluded: tuple[str, ...] = ()
    """The families that lose records. The `Catalog` knows which, by the digest."""
    batch_size: int | None = None
    seq_len: int | None = None


@dataclass(frozen=True)
class Ramp:
    """A gradual move away from the `origin` weights."""

    step: int
    length: int
    origin: dict[str, float]

    @property
    def increment(self) -> int:
        """The steps between two moves."""
        return -(-self.length // MOST_INCREMENTS)


@dataclass(frozen=True)
class MixtureSpec:
    """The sources, and the weights that hold once any ramp has ended."""

    sources: dict[str, Source]
    weights: dict[str, float]
    ramp: Ramp | None = None
    left: dict[str, Source] = field(default_factory=dict)
    """By key, the sources that have left, if they had grown or been revised."""

    def resumed(self, source: Source) -> Source:
        """Return a streamed source with the partitions and revisions that it had when it left."""
        left = self.left.get(source.key)
        grown, revisions = (left.grown, left.revisions) if left else ((), ())
        return replace(source, grown=grown, revisions=revisions)

    def weights_at(self, step: int) -> dict[str, float]:
        """Return the weights in force at a step."""
        ramp = self.ramp
        if ramp is None or step >= ramp.step + ramp.length:
            return self.weights
        done = (step - ramp.step) // ramp.increment * ramp.increment / ramp.length
        return {
            name: ramp.origin.get(name, 0.0) * (1 - done) + weight * done
            for name, weight in self.weights.items()
        }

    def next_move(self, step: int) -> int | None:
        """Return the next step at which a ramp moves the weights."""
        ramp = self.ramp
        if ramp is None or step >= ramp.step + ramp.length:
            return None
        increments = (step - ramp.step) // ramp.increment + 1
        return ramp.step + min(increments * ramp.increment, ramp.length)

    def apply(self, change: Change) -> "MixtureSpec":
        """Return the mixture after a change.

        A change may have been written before an earlier one removed a source. It then passes over
        that source.
        """
        return self.rearranged(change).extended(change.appended)

    def extended(self, appended: Mapping[str, Partition]) -> "MixtureSpec":
        """Return the mixture with more data in some of its sources."""
        grown = {n: self.sources[n].extended(appended[n]) for n in appended if n in self.sources}
        return replace(self, sources=self.sources | grown) if grown else self

    def rearranged(self, change: Change) -> "MixtureSpec":
        """Return the mixture with a change's sources and weights. A ramp stops where it is."""
        if not (change.weights or change.added or change.swapped or change.removed):
            return self
        mixture = self._with_sources(change)
        sources = mixture.sources
        if change.keeps_ramp:
            return replace(mixture, weights={n: self.weights.get(n, 0.0) for n in sources})
        current = self.weights_at(change.step)
        before = {name: current.get(name, 0.0) for name in sources}
        after = {name: change.weights.get(name, weight) for name, weight in before.items()}
        total = math.fsum(before.values())
        if not (change.ramp_steps and total):
            return replace(mixture, weights=after, ramp=None)
        # On one scale, a straight line between the weights is one between the shares.
        scale = math.fsum(after.values())
        origin = {name: weight / total * scale for name, weight in before.items()}
        return replace(mixture, weights=after, ramp=Ramp(change.step, change.ramp_steps, origin))

    def _with_sources(self, change: Change) -> "MixtureSpec":
        sources = {name: kept for name, kept in self.sources.items() if name not in change.removed}
        arriving = [*(source for source in change.swapped if source.name in sources), *change.added]
        leaving = map(self.sources.get, (*change.removed, *(source.name for source in arriving)))
        left = self.left | {s.key: s for s in leaving if s and (s.grown or s.revisions)}
        for new in arriving:
            sources[new.name] = new
            if old := left.get(new.key):  # An epoch that has begun may hold all its partitions.
                sources[new.name] = replace(
                    new, sizes=old.sizes, tokens=old.tokens, grown=old.grown
                )
        return replace(self, sources=sources, left=left)
