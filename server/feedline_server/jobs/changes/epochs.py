"""The length of a job's epochs, which follows from its data unless the job gives one."""

from dataclasses import replace

from feedline_server.errors import Invalid
from feedline_server.jobs.changes.at_step import JobAtStep
from feedline_server.jobs.state.journal import ChangeEvent
from feedline_server.jobs.state.plan import cuts_streams, pass_size
from feedline_server.order import MixtureSpec, Phase, Shape, Source
from feedline_server.spec.job import JobSpec

_UNIMAX_STAYS = (
    "`unimax` has set its weights and limits for steps of the first shape, so sources may run out "
    "before the job's end. A job that ends by `tokens`, and not by `steps`, is spared that."
)


def steps_in_a_pass(job: JobSpec, mixture: MixtureSpec, shape: Shape) -> int | None:
    """Count the steps that hold as much as the sources have. None if one streams."""
    sources = mixture.sources.values()
    if any(source.is_streamed for source in sources):
        return None
    if (size := pass_size(job, mixture)) is not None:
        return max(1, shape.steps_for(size))
    samples = map(sum, zip(*(source.sizes for source in sources), strict=True))
    return max(1, sum(count // rows for count, rows in zip(samples, shape.rows, strict=False)))


def follow_data(change: ChangeEvent, at: JobAtStep) -> ChangeEvent:
    """Resolve `steps_per_epoch: auto`, or warn if new data no longer fits an epoch."""
    asked, job = change.request.get("steps_per_epoch"), at.job
    if job.unimax and job.steps and change.rescheduling and change.rescheduling.reshapes:
        change = change.revised(warnings=(*change.warnings, _UNIMAX_STAYS))
    if asked is None and _must_follow(change, at):
        asked = "auto"
    counts_epochs = not (job.steps or job.tokens or job.steps_per_epoch)
    has_other_data = change.members or change.removed or change.appended or change.excluded
    if not (asked == "auto" or (asked is None and counts_epochs and has_other_data)):
        return change
    before = at.plan.shapes_from(at.step)[0]
    shape = before.after(change.rescheduling) if change.rescheduling else before
    mixture = at.mixture.apply(change.order_change)
    if change.excluded or (asked and any(earlier.excluded for earlier in at.earlier)):
        mixture = _without_excluded(job, mixture, at.phase_after(change))
    if asked:
        if (steps := steps_in_a_pass(job, mixture, shape)) is None:
            raise Invalid(
                "`steps_per_epoch: auto` needs the size of a streamed source. Give a number."
            )
        request = change.request | {"steps_per_epoch": steps}
        return change.revised(
            request=request, pass_size=pass_size(job, mixture), forgotten=_forgotten(change, at)
        )
    steps, length = steps_in_a_pass(job, mixture, shape), at.plan.epoch_at(at.step).known_length
    if shape[1:] != before[1:]:
        length = steps_in_a_pass(job, at.mixture, shape)
    if not (steps and length) or steps == length:
        return change
    warning = (
        f"From step {change.step} on, a pass through the data takes {steps:,} steps, but an epoch "
        f"stays {length:,} steps long. If training goes by epochs, a change with "
        "`steps_per_epoch: auto` makes the two agree."
    )
    return change.revised(warnings=(*change.warnings, warning))


def _must_follow(change: ChangeEvent, at: JobAtStep) -> bool:
    """Tell whether the job ends after whole passes, and so would lose or repeat records."""
    job, sources = at.job, at.mixture.sources.values()
    if (
        not (job.epochs and (change.appended or change.excluded))
        or change.members
        or change.removed
    ):
        return False
    given = [earlier for earlier in at.earlier if "steps_per_epoch" in earlier.request]
    is_derived = given[-1].forgotten is not None if given else not job.steps_per_epoch
    is_running = at.plan.epoch_at(at.step).number < job.epochs
    return is_derived and is_running and not any(source.is_streamed for source in sources)


def _forgotten(change: ChangeEvent, at: JobAtStep) -> int:
    """Measure what a change excludes of all that the sources have given in their running epochs."""
    if not change.excluded:
        return 0
    before, after = at.plan.sampler_at(at.step), at.phase_after(change)
    state, staying = before.state_at(at.step), {source.key for source in before.sources}
    gone = [0] * len(before.rows)
    for source in (s for s in after.sources if s.family in change.excluded and s.key in staying):
        for bucket, drawn in enumerate(state.drawn.get(source.key, ())):
            read = before.order_of(state.roster.sources.get(source.name, source), bucket).read_by(
                drawn
            )
            gone[bucket] += read - sum(after.order_of(source, bucket).position.offsets)
    if at.job.traits.has_buckets:
        return sum(count // rows for count, rows in zip(gone, before.rows, strict=True))
    return gone[0] * (1 if cuts_streams(at.job) else at.job.seq_len or 1)


def _without_excluded(job: JobSpec, mixture: MixtureSpec, phase: Phase) -> MixtureSpec:
    """Return the mixture with the sizes that its sources have in their later epochs."""

    def smaller(source: Source) -> Source:
        if source.is_streamed or source.family not in phase.state.exclusions:
            return source
        sizes = tuple(phase.order_of(source, b).size for b in range(len(source.sizes)))
        tokens = phase.order_of(source).total if cuts_streams(job) else source.tokens
        return replace(source, sizes=sizes, tokens=tokens)

    return replace(mixture, sources={n: smaller(each) for n, each in mixture.sources.items()})
