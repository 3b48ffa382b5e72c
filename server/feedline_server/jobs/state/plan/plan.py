"""One version of a prepared job: its order, its epochs and its data, joined."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from itertools import accumulate
from typing import NamedTuple

from feedline_server.data import Cache, Dataset, SourceManifest
from feedline_server.data.cache.manifest import StreamManifest
from feedline_server.data.prepare.repair import Repair
from feedline_server.errors import Conflict, Stale
from feedline_server.jobs.state.checkpoints import Identity, Position
from feedline_server.jobs.state.journal import Journal
from feedline_server.jobs.state.plan.catalog import DataCatalog, cuts_streams
from feedline_server.jobs.state.plan.sampler_snapshots import SNAPSHOT_FORMAT, SamplerSnapshots
from feedline_server.jobs.state.warnings import journal_warnings
from feedline_server.order import (
    FOREVER,
    ORDERS,
    Epoch,
    EpochSchedule,
    MixtureSpec,
    OrderConfig,
    Phase,
    Shape,
    ShardShuffle,
    Source,
    Timeline,
    derive_key,
)
from feedline_server.order.shuffle import Ints
from feedline_server.spec.job import MAX_DRAWS, MAX_STEP, JobSpec
from feedline_server.util.hashing import json_hash

_MOST_UNSEEN = 8


def pass_size(spec: JobSpec, mixture: MixtureSpec) -> int | None:
    """Return the size of a pass through some sources, for `EpochSchedule`, if it can have one."""
    sources = mixture.sources.values()
    if spec.traits.has_buckets or any(source.is_streamed for source in sources):
        return None
    if cuts_streams(spec):
        return sum(source.tokens for source in sources)
    return sum(source.sizes[0] for source in sources) * (spec.seq_len or 1)


class PartitionFile(NamedTuple):
    """A streamed file, with its partition's manifest and its number there."""

    manifest: SourceManifest
    number: int
    name: str


class Plan:
    """Answers what is in any step of a job, as one version of its journal has it.

    It joins the pure order to the datasets in the cache. It never changes, so threads share it
    freely, and a longer journal gets a new plan. That one takes over the open datasets and the
    work that the `earlier` plan has done, so a change costs little however long the log is.
    """

    def __init__(self, journal: Journal, cache: Cache, earlier: "Plan | None" = None) -> None:
        spec, prepared = journal.spec, journal.prepared
        if prepared is None:
            raise Conflict(
                f"The job {spec.name!r} failed: {journal.error}"
                if journal.error
                else f"The job {spec.name!r} is still preparing its data. Wait until it is ready."
            )
        self.journal, self.prepared, self.cache = journal, prepared, cache
        self.batch_schema, self.rows = prepared.contract, prepared.rows
        self.order = ORDERS[journal.created.order]
        self.seed = derive_key("readers", spec.seed)
        self.balance = spec.balance
        self.identity: Identity = earlier.identity if earlier else Identity(spec, prepared)
        self.catalog: DataCatalog = earlier.catalog if earlier else DataCatalog(cache, prepared)
        self.catalog.add(journal.log)
        self.repair: Repair = earlier.repair if earlier else Repair()
        self._windows: dict[object, ShardShuffle] = {}
        totals = self._totals()
        is_same = earlier and earlier.timeline.config.totals == totals
        timeline = earlier.timeline if earlier and is_same else self._first_timeline(totals)
        self.timeline: Timeline = timeline.with_changes(
            [e.order_change for e in journal.log if e.digest]
        )
        self._reschedulings = [change.rescheduling for change in journal.log if change.rescheduling]
        reshapings = [change for change in self._reschedulings if change.reshapes]
        first = Shape(0, prepared.rows, spec.seq_len)
        self._shapes = list(accumulate(reshapings, Shape.after, initial=first))

    @cached_property
    def epoch_schedule(self) -> EpochSchedule:
        """The job's epochs and its planned end."""
        spec, prepared = self.journal.spec, self.prepared
        steps, tokens = spec.steps, spec.tokens
        if tokens and (buckets := self.batch_schema.buckets):
            steps, tokens = self.timeline.steps_for([limit for limit, _ in buckets], tokens), None
        return EpochSchedule(
            prepared.steps_per_epoch or FOREVER,
            steps,
            spec.epochs,
            self._reschedulings,
            shape=self._shapes[0],
            pass_size=None if spec.steps_per_epoch else pass_size(spec, prepared.mixture()),
            tokens=tokens,
        )

    def shapes_from(self, step: int) -> list[Shape]:
        """Return the shape of a step, and each one after it."""
        later = self._shapes[bisect_right(self._shapes, step, key=lambda shape: shape.step) - 1 :]
        return list({shape.step: shape for shape in later}.values())

    def seq_len_at(self, step: int) -> int | None:
        """Return the length of a step's rows."""
        return self.sampler_at(step).state.seq_len or self.journal.spec.seq_len

    @property
    def last_step(self) -> int:
        """The highest step that can be asked for."""
        return min(MAX_STEP, MAX_DRAWS // max(max(shape.rows) for shape in self._shapes))

    def end_by(self, step: int = FOREVER) -> int | None:
        """Return where the job ends, if that is no later than a step."""
        planned = self.epoch_schedule.end
        phase = self.timeline.phase_at(step if planned is None else min(step, planned))
        if phase.ended:
            return phase.state.step
        return planned if planned is not None and planned <= step else None

    def steady_until(self, step: int) -> int:
        """Return the next step at which anything changes or the job is set to end."""
        stops = self.epoch_schedule.next_change(step), self.epoch_schedule.end
        return min(self.timeline.steady_until(step), *(stop or FOREVER for stop in stops))

    def sampler_at(self, step: int) -> Phase:
        """Return the phase that holds a step."""
        return self.timeline.phase_at(step)

    def mixture_at(self, step: int) -> MixtureSpec:
        """Return the sources at a step. Unlike a phase, this never reads the cache."""
        earlier = (change for change in self.timeline.changes if change.step <= step)
        return reduce(MixtureSpec.apply, earlier, self.timeline.mixture)

    def history(self, step: int) -> str:
        """Return a hash of the changes below a step."""
        return self.timeline.history(step)

    def epoch_at(self, step: int) -> Epoch:
        """Return the epoch that holds a step."""
        return self.epoch_schedule.epoch_at(step)

    def check(self, position: Position) -> None:
        """Refuse a position that rests on other batches than this plan gives."""
        if not position.identity:
            return
        self.identity.check(position.identity)
        if position.history != self.history(position.step):
            raise Stale(
                f"The job's changes below step {position.step} differ from those that this loader "
                "or checkpoint was trained under, so a replay would not give the same batches. "
                f"{self._unseen_changes(position)}Resume from an earlier checkpoint, and "
                "call change() on all ranks at one step."
            )

    def _unseen_changes(self, position: Position) -> str:
        """Name the newest changes, if the log without them is what a position rests on."""
        below = [e for e in self.journal.log if e.digest and (e.step or 0) < position.step]
        newest = sorted(below, key=lambda change: -change.id)[:_MOST_UNSEEN]
        for count in range(1, len(newest) + 1):
            unseen = {change.id for change in newest[:count]}
            seen = [change.order_change for change in below if change.id not in unseen]
            if self.timeline.with_changes(seen).history(position.step) == position.history:
                named = ", ".join(f"change {e.id} at step {e.step}" for e in newest[:count])
                return f"It has not seen {named}, which `cancel` takes back if no run has met it. "
        return ""

    @cached_property
    def warnings(self) -> list[str]:
        """What may surprise in the job's data and changes."""
        return journal_warnings(self.journal)

    def manifest(self, source: Source) -> SourceManifest:
        """Return what is stored about the files that a source began with."""
        return self.catalog.manifest(source.name, source.fingerprint)

    def manifests(self, source: Source) -> list[SourceManifest]:
        """Return what is stored about each of a source's partitions."""
        return [self.catalog.manifest(source.name, each.fingerprint) for each in source.partitions]

    def samples(self, source: Source, partition: int = 0) -> Dataset:
        """Return the data of one of a source's partitions."""
        return self.catalog.dataset(source.name, source.partitions[partition].fingerprint)

    def excluded(self, source: Source, phase: Phase) -> Sequence[Ints]:
        """Return the records of each of a source's partitions that are excluded in a phase."""
        exclusions = phase.state.exclusions.get(source.family, ())
        return [
            self.catalog.excluded(source.name, each.fingerprint, exclusions)
            for each in source.partitions
        ]

    @cached_property
    def streamed(self) -> list[Source]:
        """The streamed sources that the job has at any step."""
        return [source for source, manifest in self._members if manifest.stream]

    def windows(self, source: Source) -> ShardShuffle:
        """Return a streamed source's order, as far as its files have been counted."""
        key = source.key, source.max_epochs, source.grown, source.revisions
        if (windows := self._windows.get(key)) is None:
            files = [len(each.files) for each in self._streams(source)]
            sizes, first = dict[int, int](), 0
            for partition, count in zip(source.partitions, files, strict=True):
                counts = self.journal.counts.get(partition.fingerprint, {})
                sizes |= {first + number: stats.samples for number, stats in counts.items()}
                first += count
            windows = self._windows[key] = self.order.shard_shuffle(
                self.journal.spec.seed,
                source.shuffle_name,
                files,
                sizes,
                shuffle=self.journal.spec.shuffle,
                revisions=source.revisions,
                max_epochs=source.max_epochs,
            )
        return windows

    def streamed_files(self, source: Source, numbers: Iterable[int]) -> list[PartitionFile]:
        """Return where some of a streamed source's files are listed."""
        manifests, streams = self.manifests(source), self._streams(source)
        firsts = [0, *accumulate(len(stream.files) for stream in streams)]
        owners = {number: bisect_right(firsts, number) - 1 for number in numbers}
        return [
            PartitionFile(
                manifests[n], number - firsts[n], streams[n].files[number - firsts[n]].name
            )
            for number, n in owners.items()
        ]

    def _streams(self, source: Source) -> list[StreamManifest]:
        return [manifest.stream for manifest in self.manifests(source) if manifest.stream]

    @cached_property
    def _members(self) -> list[tuple[Source, SourceManifest]]:
        groups = [self.prepared.members, *(e.members for e in self.journal.log if e.members)]
        return [(m.as_source(name), m.pin) for group in groups for name, m in group.items()]

    def _totals(self) -> dict[str, int]:
        """The known sizes of the partitions of streamed sources that can run out."""
        counts = self.journal.counts
        limited = {s.name for s in self.streamed if s.max_epochs} if counts else ()
        manifests = [
            m for name in sorted(limited) for m in self.catalog.manifests_of(name).values()
        ]
        return {
            m.fingerprint: sum(stats.samples for stats in counts[m.fingerprint].values())
            for m in manifests
            if m.stream and len(counts.get(m.fingerprint, ())) == len(m.stream.files)
        }

    def _first_timeline(self, totals: dict[str, int]) -> Timeline:
        spec, prepared = self.journal.spec, self.prepared
        config = OrderConfig(
            prepared.rows,
            spec.seed,
            spec.shuffle,
            spec.on_exhausted == "stop",
            totals,
            seq_len=spec.seq_len if cuts_streams(spec) else None,
            rebins=spec.repack and not cuts_streams(spec),
            catalog=self.catalog,
        )
        order = self.journal.created.order, SNAPSHOT_FORMAT
        job = json_hash([*order, self.identity.text, prepared.weights, totals])
        snapshots = SamplerSnapshots(self.cache.root / "ledgers" / job)
        return self.order.timeline(config, prepared.mixture(), snapshots)
