"""Trying a job with no server or store: `feedline check` and `feedline prepare`."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from pydantic import BaseModel

from feedline_server.data import Cache, PathResolver, Preparer, Progress
from feedline_server.data.prepare.preview import SourcePreview, preview_source, trial_schema
from feedline_server.data.prepare.rebuild import correction_warnings
from feedline_server.errors import DataError, Invalid, NotFound
from feedline_server.jobs.admin.pins import Pins, stored_journals
from feedline_server.jobs.changes import initialize
from feedline_server.jobs.state import validation
from feedline_server.jobs.state.job import JobSnapshot
from feedline_server.jobs.state.journal import (
    Journal,
    MixtureSource,
    creation,
)
from feedline_server.jobs.state.plan import Plan
from feedline_server.jobs.state.run_state import RunState
from feedline_server.jobs.state.warnings import about_source
from feedline_server.jobs.state.weights import WeightResolver, expand_name
from feedline_server.spec.base import as_written
from feedline_server.spec.job import ChangeSpec, JobSpec
from feedline_server.spec.source import SourceSpec
from feedline_server.util.text import quote_names, suggest

_SMALL_JOB = 2 << 20
"""Bytes of data up to which `check` prepares all of it, and so meets what only totals tell."""


class SourceSummary(BaseModel):
    """A source, as of the step at which it joins."""

    name: str
    step: int
    samples: int | None
    """None if it is streamed."""
    tokens: int
    eval_samples: int
    skipped: dict[str, int]
    share: float
    epochs: float | None
    """How often it is gone through by the job's end or, with none, in the job's first epoch."""


class PrepareSummary(BaseModel):
    """A prepared job. `steps` is None if it has no end."""

    name: str
    steps: int | None
    steps_per_epoch: int | None
    sources: list[SourceSummary]
    warnings: list[str]


def check_job(spec: JobSpec, resolver: PathResolver) -> list[SourcePreview]:
    """Look at each source, those of the schedule too. A problem in one does not hide the next."""
    sources = list(spec.sources.items())
    for change in spec.schedule:
        sources += [(f"{name} (from step {change.step})", s) for name, s in change.new_data.items()]
    with tempfile.TemporaryDirectory(prefix="feedline-") as folder:
        cache = Cache(Path(folder))
        batch_schema = trial_schema(cache, spec.sample_spec, resolver)
        found = [
            preview_source(cache, batch_schema, name, source, resolver) for name, source in sources
        ]
        if any(each.problem for each in found):
            return found
        validation.check_spec(spec, resolver)
        if sum(each.bytes for each in found) <= _SMALL_JOB:
            summary = prepare_job(spec, cache, resolver, lambda _: None, workers=0)
            _add_warnings(found, summary.warnings)
        else:
            _add_warnings(found, _check_schedule(spec, resolver))
    return found


def _check_schedule(spec: JobSpec, resolver: PathResolver) -> list[str]:
    """Check the names in a schedule against the parts of `expand`, and tell which are unchecked.

    A listing tells the parts by file or split. Those by column are taken as the schedule has them.
    """
    named = {name for change in spec.schedule for name in _names_in(change)}
    unchecked: set[str] = set()

    def parts(name: str, source: SourceSpec) -> dict[str, int]:
        if source.group_column:
            unchecked.update(assumed := [each for each in named if each.startswith(f"{name}/")])
            return dict.fromkeys([f"{name}/…", *assumed], 1)
        own = resolver.parts(source) if source.expand else ()
        return {f"{name}/{part}": 1 for part in own} or {name: 1}

    known = {part: 1 for item in spec.sources.items() if spec.schedule for part in parts(*item)}
    for index, change in validation.schedule_by_step(spec):
        with validation.naming_field(f"schedule.{index}"):
            new = {name: parts(name, source) for name, source in change.new_data.items()}
            _, removed = WeightResolver(known, known).resolve(change, new, partial=True)
            known = {name: 1 for name in known if name not in removed}
            known |= {part: 1 for each in new.values() for part in each}
            for name in _names_in(change).difference(change.sources):
                if not expand_name(name, known):
                    raise Invalid(f"there is no source {name!r}. {suggest(name, known)}")
    warning = (
        f"The schedule names {quote_names(sorted(unchecked))}, which is not checked yet: only all "
        "of the data tells a column's values. `feedline prepare` checks it."
    )
    return [warning] if unchecked else []


def _names_in(change: ChangeSpec) -> set[str]:
    keyed = change.weights, change.sources, change.append, change.exclude
    return {name for each in keyed for name in each or ()}


def _add_warnings(found: list[SourcePreview], warnings: list[str]) -> None:
    """Show each warning with its source, and those about the whole job with the first."""
    prefixes = {about_source(each.source.partition(" (from")[0], ""): each for each in found[::-1]}
    for warning in warnings:
        prefix = next((prefix for prefix in prefixes if warning.startswith(prefix)), "")
        preview, sentence = prefixes.get(prefix, found[0]), warning.removeprefix(prefix)
        if sentence not in preview.warnings:
            preview.warnings.append(sentence)


def prepare_job(
    spec: JobSpec,
    cache: Cache,
    resolver: PathResolver,
    progress: Callable[[Progress], None],
    dask: str | None = None,
    workers: int | None = None,
) -> PrepareSummary:
    """Fill the cache just as a server would on being given the job."""
    validation.check_spec(spec, resolver)
    created = creation(as_written(spec), str(resolver.base))
    snapshot = JobSnapshot(Journal.of([created]), RunState(), time.time(), cache)
    with closing(Preparer(cache, workers, dask=dask)) as preparer:
        snapshot.append(*initialize.prepare(snapshot, preparer, resolver, progress))
    return _summary(snapshot.plan)


def prepare_stored_job(
    name: str,
    store: str,
    cache: Cache,
    resolver: PathResolver,
    progress: Callable[[Progress], None],
    dask: str | None = None,
) -> PrepareSummary:
    """Verify all that a job of the store has ever pinned, and build what is missing or damaged."""
    journals = dict(stored_journals(store))
    if name not in journals:
        raise NotFound(
            f"There is no job named {name!r} in the store, which has: "
            f"{quote_names(journals) or 'none'}. Give --store as the server has it."
        )
    plan, pins = Plan(journals[name], cache), Pins(journals[name])
    for entry in pins.entries:
        cache.verify(*entry)
    with closing(Preparer(cache, dask=dask)) as preparer:
        if failures := pins.rebuild(preparer, resolver, progress):
            raise DataError("\n".join(dict.fromkeys(str(error) for _, error in failures)))
    summary = _summary(plan)
    for source in pins.sources:
        summary.warnings += [
            about_source(source.name, w) for w in correction_warnings(cache, source)
        ]
    return summary


def _summary(plan: Plan) -> PrepareSummary:
    spec = plan.journal.spec
    end, epoch = plan.end_by(), plan.epoch_schedule.epoch_at(0).known_length
    sources = list(_sources(plan, (epoch or 0) if end is None else end))
    return PrepareSummary(
        name=spec.name, steps=end, steps_per_epoch=epoch, sources=sources, warnings=plan.warnings
    )


def _sources(plan: Plan, until: int) -> Iterator[SourceSummary]:
    drawn = plan.timeline.state_at(until).drawn
    arrivals: list[tuple[int, dict[str, MixtureSource]]] = [(0, plan.prepared.members)]
    arrivals += [(change.order_change.step, change.members) for change in plan.journal.log]
    for step, members in arrivals:
        for name, member in members.items():
            manifest, given = member.pin, sum(drawn.get(member.as_source(name).key, ()))
            yield SourceSummary(
                name=name,
                step=step,
                samples=manifest.samples or None,
                tokens=manifest.tokens,
                eval_samples=manifest.eval.samples if manifest.eval else 0,
                skipped=manifest.skipped,
                share=plan.timeline.phase_at(step).target_shares.get(name, 0),
                epochs=given / manifest.samples if manifest.samples and until else None,
            )
