"""Opening a reader's stream: checking what it asks for, and adding it to a run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from feedline._wire import ANSWERS
from feedline_server.data.tokenization.tokenizer import vocabulary_hash
from feedline_server.errors import Conflict, Invalid, Stale
from feedline_server.jobs.batches.answers import answer_columns
from feedline_server.jobs.batches.splits import EvalSplit
from feedline_server.jobs.shape_limits import ShapeLimits, check_rows
from feedline_server.jobs.state.checkpoints import Position
from feedline_server.jobs.state.job import JobSnapshot
from feedline_server.jobs.state.plan import Plan
from feedline_server.jobs.state.run import Reader, ReaderProgress
from feedline_server.jobs.state.run_state import JoinRequest
from feedline_server.jobs.status.reports import SourceStatus, sources_at
from feedline_server.order import Epoch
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
    batch_sizes: tuple[int, ...]
    end: int | None = None
    evaluation: EvalSplit | None = None
    sources: Mapping[str, SourceStatus] | None = None
    vocabulary: str = ""
    mode: str = ""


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
    _check_ranks(plan, join_request)
    if request.evaluate:
        return _evaluation(plan, request)
    step = snapshot.run_state.start_for(join_request, snapshot.now)
    if step > plan.last_step:
        raise Invalid(
            f"Step {step} is too high. With this batch size, steps go up to {plan.last_step}."
        )
    if request.start:
        plan.check(request.start)
    position = Position(step, plan.identity.text, plan.history(step))
    fields = _fields(plan, request.fields)
    return Opened(position, 0, plan.epoch_at(step), fields, plan.rows)


def describe_fully(snapshot: JobSnapshot, request: OpenRequest) -> Opened:
    """Describe a position fully, with what a stream would not want to wait for."""
    schema = snapshot.plan.batch_schema
    vocabulary = vocabulary_hash(snapshot.cache, key) if (key := schema.tokenizer_key) else ""
    opened = replace(describe(snapshot, request), vocabulary=vocabulary, mode=schema.mode.name)
    if opened.evaluation:
        return opened
    return replace(
        opened, end=snapshot.plan.end_by(), sources=sources_at(snapshot.plan, opened.position.step)
    )


def join(snapshot: JobSnapshot, request: OpenRequest, connection: str, waited: float) -> Opened:
    """Add a reader to a run, unless it only observes or evaluates."""
    opened = describe(snapshot, request)
    if request.evaluate:
        return opened
    step = opened.position.step
    _check_end(snapshot.plan, step, Stale if request.progress else Conflict)
    if request.observe:
        return opened
    joining, progress = request.join_request, request.progress or ReaderProgress(step, step)
    reader = Reader(
        joining.reader, joining.rank, connection, progress, joining.generation, request.limits
    )
    run = snapshot.run_state.join(joining, reader, snapshot.now, waited)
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


def _evaluation(plan: Plan, request: OpenRequest) -> Opened:
    split, step = EvalSplit(plan, request.sources), request.join_request.start or 0
    end = split.epoch_at(0).length
    if step > end:
        raise Invalid(f"The evaluation has {end} steps, so it cannot start at step {step}.")
    position = Position(step, plan.identity.text, split.history(step))
    fields = _fields(plan, request.fields)
    return Opened(position, 0, split.epoch_at(step), fields, plan.rows, end, split)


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


def _check_ranks(plan: Plan, join_request: JoinRequest) -> None:
    ranks = join_request.world_size
    if not 0 <= join_request.rank < ranks:
        raise Invalid(
            f"rank {join_request.rank} does not lie in a world of {ranks}. Ranks count from 0."
        )
    check_rows(plan.rows, ranks)


def _fields(plan: Plan, wanted: tuple[str, ...] | None) -> tuple[str, ...]:
    offered = plan.batch_schema.fields
    for field in wanted or ():
        if field not in offered:
            raise Invalid(
                f"fields: this job's batches have no {field!r}. {suggest(field, offered)}"
            )
    return offered if wanted is None else tuple(dict.fromkeys(wanted))
