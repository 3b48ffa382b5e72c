"""Opening a reader's stream: checking what it asks for, and adding it to a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from feedline._wire import ANSWERS, FIELDS
from feedline_server.data.tokenization.tokenizer import vocabulary_hash
from feedline_server.errors import Conflict, Invalid, Stale
from feedline_server.jobs.batches.answers import answer_columns
from feedline_server.jobs.batches.splits import EvalSplit
from feedline_server.jobs.state.checkpoints import Position
from feedline_server.jobs.state.job import JobSnapshot
from feedline_server.jobs.state.journal import Journal
from feedline_server.jobs.state.plan import Plan
from feedline_server.jobs.state.run import Reader, ReaderProgress
from feedline_server.jobs.state.run_state import JoinRequest
from feedline_server.jobs.state.shape_limits import ShapeLimits, check_reader, check_rows
from feedline_server.jobs.status.sources import SourceStatus, sources_at
from feedline_server.order import Epoch, Shape
from feedline_server.util.text import suggest


@dataclass(frozen=True)
class OpenRequest:
    """See `Open` in the proto."""

    job: str
    join_request: JoinRequest
    start: Position | None = None
    observe: bool = False
    fields: tuple[str, ...] | None = None
    prefetch_bytes: int = 0
    progress: ReaderProgress | None = None
    evaluate: bool = False
    sources: tuple[str, ...] | None = None
    features: frozenset[str] = frozenset()
    limits: ShapeLimits | None = None


@dataclass(frozen=True)
class Opened:
    """See `Opened` in the proto."""

    position: Position
    generation: int
    epoch: Epoch
    fields: tuple[str, ...]
    shapes: Sequence[Shape]
    end: int | None = None
    evaluation: EvalSplit | None = None
    sources: Mapping[str, SourceStatus] | None = None
    vocabulary: str = ""
    mode: str = ""
    fixed_epochs: bool = False


@dataclass(frozen=True)
class LeaveRequest:
    """See `LeaveRequest` in the proto."""

    job: str
    reader: str
    generation: int
    progress: ReaderProgress
    position: Position
    rank: int | None = None


def describe(snapshot: JobSnapshot, request: OpenRequest) -> Opened:
    """Return where a reader would start, provided that it fits the job."""
    plan, join_request = snapshot.plan, request.join_request
    _check_features(plan, request.features)
    _check_rank(join_request)
    if request.evaluate:
        return _evaluation(plan, request)
    step = snapshot.run_state.start_for(join_request, snapshot.now)
    if step > plan.last_step:
        raise Invalid(
            f"Step {step} is too high. With this batch size, steps go up to {plan.last_step}."
        )
    if request.start:
        plan.check(request.start)
    position, shapes = (
        Position(step, plan.identity.text, plan.history(step)),
        plan.shapes_from(step),
    )
    # A loader asks before it has loaded its checkpoint, so only what no later start avoids counts.
    check_rows(shapes[-1].rows, join_request.world_size, others=shapes[0].rows)
    fields = _fields(plan, request.fields)
    return Opened(position, 0, plan.epoch_at(step), fields, shapes)


def describe_fully(snapshot: JobSnapshot, request: OpenRequest) -> Opened:
    """Describe a position fully, with what a stream would not want to wait for."""
    schema = snapshot.plan.batch_schema
    vocabulary = vocabulary_hash(snapshot.cache, key) if (key := schema.tokenizer_key) else ""
    opened = replace(describe(snapshot, request), vocabulary=vocabulary, mode=schema.mode.name)
    if opened.evaluation:
        return opened
    plan, step = snapshot.plan, opened.position.step
    fixed_epochs = _has_fixed_epochs(plan.journal, step)
    return replace(
        opened, end=plan.end_by(), sources=sources_at(plan, step), fixed_epochs=fixed_epochs
    )


def join(snapshot: JobSnapshot, request: OpenRequest, connection: str, waited: float) -> Opened:
    """Add a reader to a run, unless it only observes or evaluates."""
    opened = describe(snapshot, request)
    if request.evaluate:
        return opened
    step = opened.position.step
    _check_end(snapshot.plan, step, Stale if request.progress else Conflict)
    check_reader(request.limits, request.join_request.world_size, opened.shapes[0], opened.shapes)
    if request.observe:
        return opened
    joining, progress = request.join_request, request.progress or ReaderProgress(step, step)
    reader = Reader(
        joining.reader, joining.rank, connection, progress, joining.generation, request.limits
    )
    generation = snapshot.run_state.generation
    run = snapshot.run_state.join(joining, reader, snapshot.now, waited)
    if run.generation > generation and run.start == 0:
        run.warning = _replay_warning(snapshot.journal)
    return replace(opened, generation=run.generation)


def leave(snapshot: JobSnapshot, request: LeaveRequest) -> Stale | None:
    """Take a reader out of its run. If its batches are not the log's, return that as well."""
    state, progress, outcome = snapshot.run_state, request.progress, None
    try:
        snapshot.plan.check(request.position)
        _check_end(snapshot.plan, request.position.step, Stale)
    except Stale as stale:
        progress, outcome = replace(progress, finished=min(progress.finished, state.cursor)), stale
    state.leave(request.reader, request.rank, request.generation, progress, snapshot.now)
    return outcome


def _has_fixed_epochs(journal: Journal, step: int) -> bool:
    """Tell whether epochs have a given length from a step on, and not one that follows the data."""
    is_given = journal.spec.steps_per_epoch is not None
    for change in (each.rescheduling for each in journal.log):
        if change and change.steps_per_epoch:
            is_given = change.pass_size is None and (is_given or change.step <= step)
    return is_given


def _replay_warning(journal: Journal) -> str:
    """A new model starts at step 0, and would meet the changes that another one's trainer made."""
    made = [change for change in journal.log if change.origin == "trainer"]
    if not made:
        return ""
    return (
        f"This run starts at step 0, and an earlier run's trainer made {len(made):,} change(s), "
        f"the first at step {made[0].step}. They apply to this run too. To train without them, "
        f"stop it and run `feedline rewind {journal.spec.name} 0 --drop-changes`."
    )


def _evaluation(plan: Plan, request: OpenRequest) -> Opened:
    check_rows(plan.rows, request.join_request.world_size)
    split, step = EvalSplit(plan, request.sources), request.join_request.start or 0
    end = split.epoch_at(0).length
    if step > end:
        raise Invalid(f"The evaluation has {end} steps, so it cannot start at step {step}.")
    position = Position(step, plan.identity.text, split.history(step))
    fields = _fields(plan, request.fields)
    shape = Shape(0, plan.rows, split.seq_len_at(0))
    return Opened(position, 0, split.epoch_at(step), fields, [shape], end, split)


def _check_end(plan: Plan, step: int, kind: type[Conflict]) -> None:
    if (end := plan.end_by(step)) is not None and end < step:
        raise kind(
            f"The job ends at step {end}, before step {step}. Start earlier, or move its end."
        )


def _check_features(plan: Plan, features: frozenset[str]) -> None:
    if ANSWERS not in features and answer_columns(plan.batch_schema.row_schema):
        raise Invalid(
            "This job has a `target`, a `label` or a `text_pair`, which this client is too old to "
            "read: it would train on other labels. Upgrade the feedline package where it runs."
        )


def _check_rank(join_request: JoinRequest) -> None:
    ranks = join_request.world_size
    if not 0 <= join_request.rank < ranks:
        raise Invalid(
            f"rank {join_request.rank} does not lie in a world of {ranks}. Ranks count from 0."
        )


def _fields(plan: Plan, wanted: tuple[str, ...] | None) -> tuple[str, ...]:
    offered = plan.batch_schema.fields
    on_request = FIELDS[2:] if plan.batch_schema.mode.has_tokens else ()
    for field in wanted or ():
        if field not in (*offered, *on_request):
            raise Invalid(
                f"fields: this job's batches have no {field!r}. {suggest(field, offered)}"
            )
    return offered if wanted is None else tuple(dict.fromkeys(wanted))
