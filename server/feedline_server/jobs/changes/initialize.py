"""Preparing a new job: from its spec to the events with which it becomes ready."""

from collections.abc import Callable, Mapping, Sequence

from feedline_server.data import PathResolver, Preparer, Progress, SourceManifest
from feedline_server.errors import Invalid
from feedline_server.jobs.changes import checks, new_data, schedule
from feedline_server.jobs.changes.at_step import JobAtStep
from feedline_server.jobs.changes.epochs import steps_in_a_pass
from feedline_server.jobs.changes.resolve import resolve
from feedline_server.jobs.state.job import JobSnapshot
from feedline_server.jobs.state.journal import Event, Prepared, mixture_sources
from feedline_server.jobs.state.plan import Plan
from feedline_server.jobs.state.unimax import unimax_weights
from feedline_server.jobs.state.validation import naming_field, schedule_by_step
from feedline_server.jobs.state.warnings import data_warnings
from feedline_server.jobs.state.weights import initial_weights
from feedline_server.order import Shape


def prepare(
    snapshot: JobSnapshot,
    preparer: Preparer,
    resolver: PathResolver,
    progress: Callable[[Progress], None],
) -> list[Event]:
    """Prepare a job's sources, those of its schedule too, and resolve what the spec left open."""
    spec, prepared = snapshot.journal.spec, _prepare_sources(snapshot, preparer, resolver, progress)
    trial = snapshot.trial()
    events: list[Event] = [prepared]

    def plan_so_far() -> Plan:
        trial.append(*events[len(trial.appended) :])
        return trial.plan

    mixture, seq_len = prepared.mixture(), spec.seq_len
    checks.check_mixture(mixture, 0)
    for index, change in schedule_by_step(spec):
        with naming_field(f"schedule.{index}"):
            at = JobAtStep(spec, change.step or 0, mixture, plan_so_far)
            data = new_data.prepare(at, change, preparer, resolver, resolver, progress)
            odd_ids = new_data.vocabulary_warnings(trial.cache, prepared.contract, data.manifests)
            marks = {"id": len(events), "partial": True, "warnings": odd_ids}
            event = resolve(schedule.draft(snapshot, change, "schedule", **marks), change, data, at)
            mixture, seq_len = mixture.apply(event.order_change), change.seq_len or seq_len
            checks.check_mixture(mixture, at.step)
            checks.check_streams(mixture, seq_len, spec.seq_len, at.step)
        events.append(event)
    if plan_so_far().timeline.phase_at(0).ended:
        raise Invalid(
            f"Within their `max_epochs`, the sources cannot fill one step of "
            f"{min(prepared.rows):,} rows, so the job would end at step 0. Lower `batch_size`, "
            "raise `max_epochs`, or add data."
        )
    return events


def _prepare_sources(
    snapshot: JobSnapshot,
    preparer: Preparer,
    resolver: PathResolver,
    progress: Callable[[Progress], None],
) -> Prepared:
    spec = snapshot.journal.spec
    batch_schema, manifests = preparer.prepare_job(
        spec.sample_spec, spec.sources, resolver, progress, new_data.first_shard_order(spec)
    )
    rows = tuple(rows for _, rows in batch_schema.buckets) or (spec.batch_size or 0,)
    prepared = Prepared(
        event="prepared",
        contract=batch_schema,
        members=mixture_sources(manifests, spec.sources, spec),
        weights=initial_weights(spec, manifests),
        rows=rows,
        steps_per_epoch=None,
        warnings=(
            *data_warnings(manifests),
            *new_data.vocabulary_warnings(snapshot.cache, batch_schema, manifests),
            *_too_little_data(manifests, rows),
        ),
    )
    mixture, shape = prepared.mixture(), Shape(0, rows, spec.seq_len)
    prepared.steps_per_epoch = spec.steps_per_epoch or steps_in_a_pass(spec, mixture, shape)
    if spec.unimax:
        prepared.weights = unimax_weights(spec, mixture, shape)
    return prepared


def _too_little_data(manifests: Mapping[str, SourceManifest], rows: Sequence[int]) -> list[str]:
    samples = sum(manifest.samples for manifest in manifests.values())
    if samples >= min(rows) or any(manifest.stream for manifest in manifests.values()):
        return []
    warning = (
        f"The sources have {samples:,} sample(s) and `batch_size` is {min(rows):,}, so samples "
        "come more than once in every step and epoch. Lower `batch_size`, or add data."
    )
    return [warning]
