"""What must hold of a job's log from a step on, after a change has entered it or left it."""

from collections import Counter
from collections.abc import Iterable

from feedline_server.data.prepare.appended import KnownFiles
from feedline_server.errors import Conflict, Damaged, Invalid
from feedline_server.jobs.state.job import JobSnapshot
from feedline_server.jobs.state.journal import ChangeEvent
from feedline_server.jobs.state.plan import Plan
from feedline_server.limits import check_source_count, check_step_tokens
from feedline_server.order import MixtureSpec, Phase
from feedline_server.spec.job import ChangeSpec
from feedline_server.util.text import quote_names


def check_step(plan: Plan, spec: ChangeSpec, step: int) -> None:
    """Refuse a change at a step that the job does not reach."""
    if max(step, spec.skip_steps) > plan.last_step:
        raise Invalid(f"With this batch size, steps go up to {plan.last_step}.")
    try:
        end = plan.end_by(step)
    except Damaged as error:
        raise Damaged(f"{error}{plan.journal.advice_on_lost_exclusions(step)}") from None
    if end is not None and end < step:
        fix = "Name an earlier step." if spec.step else "Send it again once the run has closed."
        raise Conflict(f"The job ends at step {end}, before this change at step {step}. {fix}")
    if spec.steps is not None and spec.steps < step:
        raise Conflict(
            f"The job cannot end at step {spec.steps}, before this change at step {step}. "
            f"Give `steps` of {step} or more.",
            earliest_step=step,
        )


def check_mixture(mixture: MixtureSpec, step: int) -> None:
    """Refuse a mixture that has nothing to draw from, or too many sources."""
    check_source_count(len(mixture.sources))
    if not any(mixture.weights.values()):
        raise Invalid(
            f"From step {step} on, all weights would be zero, or no source is left. Give a source "
            "a positive weight, or first cancel the changes further on."
        )


def check_data_is_left(before: Phase, after: Phase, step: int) -> None:
    """Refuse weights that leave only sources which have run out."""
    if not before.ended and not any(after.target_shares.values()):
        weighted = [name for name, weight in after.state.roster.weights.items() if weight]
        raise Invalid(
            f"From step {step} on, only {quote_names(weighted)} would have weight, with nothing "
            "left to give, so training would end. Give another source a positive weight. To end "
            "the job, send a change of `steps` by REST or the command line."
        )


def check_log(snapshot: JobSnapshot, before: Plan, step: int) -> None:
    """Refuse a log that cannot be served from a step on. `before` is the plan that it replaces."""
    plan = snapshot.plan
    state = plan.timeline.phase_at(step).state
    mixture, seq_len = state.roster, state.seq_len
    _check_stretch(plan, mixture, seq_len, step)
    for change in (change for change in plan.journal.log if (change.step or 0) > step):
        if change.digest:
            order = change.order_change
            mixture, seq_len = mixture.rearranged(order), order.seq_len or seq_len
            _check_append(plan, mixture, change)
            mixture = mixture.extended(order.appended)
            _check_stretch(plan, mixture, seq_len, order.step)
    check_shapes(plan, step)
    if (run := snapshot.run_state.run) and run.live(snapshot.now):
        for batch_size, length in _new_shapes(before, plan, step):
            run.check_shape(batch_size, length)


def check_shapes(plan: Plan, step: int) -> None:
    """Refuse steps that are too large. A later change of one side meets the other as it is now."""
    for shape in () if plan.journal.spec.traits.has_buckets else plan.shapes_from(step):
        check_step_tokens(shape.rows[0] * (shape.seq_len or 0), shape.step)


def check_streams(mixture: MixtureSpec, seq_len: int | None, first: int | None, step: int) -> None:
    """Refuse a streamed source beside another `seq_len` than the job's first."""
    if seq_len in (None, first):
        return
    if streamed := [name for name, source in mixture.sources.items() if source.is_streamed]:
        raise Invalid(
            f"From step {step} on, `seq_len` would be {seq_len} while {quote_names(streamed)} is "
            f"streamed. A streamed file is cut into rows of {first} as it is read, so it cannot go "
            "on at another length. Swap it for data that is not streamed, or keep `seq_len`."
        )


def _check_stretch(plan: Plan, mixture: MixtureSpec, seq_len: int | None, step: int) -> None:
    check_mixture(mixture, step)
    check_streams(mixture, seq_len, plan.journal.spec.seq_len, step)
    if any(source.first_name for source in mixture.sources.values()):
        keys = Counter(source.key for source in mixture.sources.values())
        if twins := [name for name, source in mixture.sources.items() if keys[source.key] > 1]:
            raise Conflict(
                f"From step {step} on, {quote_names(twins)} would be one file under its old and "
                "its new name. Cancel the change at that step, and send it again afterwards."
            )


def _check_append(plan: Plan, mixture: MixtureSpec, change: ChangeEvent) -> None:
    """A later append was made for its source as it was, and an earlier change may alter that."""
    for name, more in change.appended.items():
        source = mixture.sources.get(name)
        if source is None or more.pin.fingerprint in (p.fingerprint for p in source.partitions):
            continue
        shared = KnownFiles.of(plan.manifests(source)).shared_with(more.pin)
        if shared or source.is_streamed != bool(more.pin.stream):
            why = f"it would have {quote_names(shared, 3)} twice" if shared else "only one streams"
            raise Conflict(
                f"Change {change.id} appends files to {name!r} at step {change.step}, and then "
                f"{why}. Cancel that change first."
            )


def _new_shapes(before: Plan, after: Plan, step: int) -> Iterable[tuple[int | None, int | None]]:
    """Yield each batch size and `seq_len` that some step would get in place of another."""
    old, new = ({max(s.step, step): s for s in p.shapes_from(step)} for p in (before, after))
    was, now = old[step], new[step]
    for turn in sorted(old | new):
        was, now = old.get(turn, was), new.get(turn, now)
        yield (
            now.rows[0] if now.rows != was.rows else None,
            now.seq_len if now.seq_len != was.seq_len else None,
        )
