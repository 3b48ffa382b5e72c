"""The data that a change brings: whole sources, and files for those that the job has."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from feedline_server.data import (
    BatchSchema,
    Cache,
    PathResolver,
    Preparer,
    Progress,
    ShardOrder,
    SourceManifest,
)
from feedline_server.data.prepare.source_files import SourceFiles
from feedline_server.data.tokenization.tokenizer import vocabulary_size
from feedline_server.errors import Invalid
from feedline_server.jobs.changes.append import Append, prepare_append
from feedline_server.jobs.changes.at_step import JobAtStep
from feedline_server.jobs.state.warnings import about_source, data_warnings
from feedline_server.order import WINDOW, ShardShuffle
from feedline_server.spec.job import ChangeSpec, JobSpec


@dataclass(frozen=True)
class NewData:
    """A change's data, prepared."""

    sources: Mapping[str, SourceManifest] = field(default_factory=dict)
    appends: Mapping[str, Append] = field(default_factory=dict)

    @property
    def appended(self) -> dict[str, SourceManifest]:
        """The files of all its appends, by source or part."""
        return {n: each for append in self.appends.values() for n, each in append.manifests.items()}

    @property
    def manifests(self) -> dict[str, SourceManifest]:
        """All of it, by source or part."""
        return {**self.sources, **self.appended}

    @property
    def warnings(self) -> tuple[str, ...]:
        """What may surprise in it."""
        appending = (line for append in self.appends.values() for line in append.warnings)
        return *data_warnings(self.manifests), *appending

    def fits(self, at: JobAtStep) -> bool:
        """Tell whether the sources that it appends to are as they were when it was prepared."""
        return all(
            append.onto == [source for source in at.sources(name) if source.family == name]
            for name, append in self.appends.items()
        )


NO_DATA = NewData()


def prepare(
    at: JobAtStep,
    spec: ChangeSpec,
    preparer: Preparer,
    resolver: PathResolver,
    own: PathResolver,
    progress: Callable[[Progress], None],
) -> NewData:
    """Prepare what a change names. `resolver` is what it may read, and `own` the job's spec."""
    if not spec.needs_data:
        return NO_DATA
    batch_schema, order = at.plan.batch_schema, first_shard_order(at.job)

    def prepare_files(found: Mapping[str, SourceFiles]) -> dict[str, SourceManifest]:
        return preparer.prepare_files(batch_schema, found, resolver, progress, order)

    sources = {}
    if spec.new_data:
        sources = preparer.prepare_more(batch_schema, spec.new_data, resolver, progress, order)
    appends = {
        name: prepare_append(at, name, paths, prepare_files, resolver, own)
        for name, paths in spec.append.items()
    }
    return NewData(sources, appends)


def first_shard_order(spec: JobSpec) -> ShardOrder:
    """Return what tells the preparer which files of a streamed source training begins with.

    They enter its fingerprint, so they are as many whatever its `window`: a swap that changes only
    that keeps the source's position.
    """

    def shard_order(name: str, files: int) -> Iterator[Sequence[int]]:
        order = ShardShuffle(spec.seed, name, [files], {}, shuffle=spec.shuffle).first_shards()
        return (order[first : first + WINDOW] for first in range(0, files, WINDOW))

    return shard_order


def vocabulary_warnings(
    cache: Cache, batch_schema: BatchSchema, manifests: Mapping[str, SourceManifest], had: int = -1
) -> tuple[str, ...]:
    """Tell of the sources with ids above the tokenizer's and the highest that a job `had`."""
    highest = {n: m.max_id for n, m in manifests.items() if m.max_id and m.max_id > had}
    if not highest or (size := vocabulary_size(cache, batch_schema)) is None:
        return ()
    return tuple(
        about_source(
            name,
            f"it has the id {id_:,}, and the tokenizer's ids end at {size - 1:,}, so the model may "
            "have no embedding for it. Check that it was tokenized with the job's `tokenizer`.",
        )
        for name, id_ in highest.items()
        if id_ >= size
    )


def check_vocabulary(at: JobAtStep, data: NewData) -> tuple[str, ...]:
    """Refuse ids that a running model has never been given. Warn if that cannot be told."""
    plan = at.plan
    groups = [plan.prepared.members, *(g for e in at.earlier for g in (e.members, e.appended))]
    had = [member.pin.max_id for group in groups for member in group.values()]
    highest = max(filter(None, had), default=0)
    warnings = vocabulary_warnings(plan.cache, plan.batch_schema, data.manifests, highest)
    if warnings and None not in had:
        raise Invalid(f"{warnings[0]} The job's data so far has no id above {highest:,}.")
    return warnings
