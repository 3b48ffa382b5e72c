"""The two splits that a reader can ask for: a job's training steps, or its held-out samples."""

from collections.abc import Sequence
from typing import Protocol

from feedline_server.data import BatchSchema, Dataset, SourceManifest
from feedline_server.errors import Invalid
from feedline_server.jobs.state.plan import Plan
from feedline_server.jobs.state.weights import expand_name
from feedline_server.order import FOREVER, Draws, Epoch, Source
from feedline_server.util.hashing import json_hash
from feedline_server.util.text import quote_names, suggest


class Sampler(Protocol):
    """Tells which sample fills which row, for steps over which the sources stay the same."""

    @property
    def sources(self) -> Sequence[Source]: ...

    @property
    def rows(self) -> tuple[int, ...]: ...

    def draws(self, steps: range, rank: int = 0, world_size: int = 1) -> Draws: ...


class Split(Protocol):
    """A sequence of steps that never changes: a `Plan` for training, or an `EvalSplit`."""

    batch_schema: BatchSchema
    seed: int
    balance: bool
    """Whether each step's rows are ordered by their cost."""

    def end_by(self, step: int = FOREVER) -> int | None: ...

    def steady_until(self, step: int) -> int: ...

    def sampler_at(self, step: int) -> Sampler: ...

    def history(self, step: int) -> str: ...

    def epoch_at(self, step: int) -> Epoch: ...

    def seq_len_at(self, step: int) -> int | None: ...

    def samples(self, source: Source, partition: int = 0) -> Dataset: ...


class EvalSplit:
    """The held-out samples of the initial sources, or of those named.

    A name stands for the first data that was held out under it, so a swap does not move a metric.
    """

    balance = False

    def __init__(self, plan: Plan, names: Sequence[str] | None) -> None:
        self.batch_schema, self.rows, self.seed = plan.batch_schema, plan.rows, plan.seed
        self._plan = plan
        self._manifests = _held_out(plan, names)
        sources = [
            Source(n, manifest.fingerprint, manifest.sizes)
            for n, manifest in sorted(self._manifests.items())
        ]
        self._order = plan.order.evaluation(sources, self.rows)
        self._history = json_hash([source.key for source in sources])

    def end_by(self, step: int = FOREVER) -> int | None:
        return self._order.steps if self._order.steps <= step else None

    def steady_until(self, step: int) -> int:
        return self._order.steady_until(step)

    def sampler_at(self, step: int) -> Sampler:
        return self._order

    def history(self, step: int) -> str:
        return self._history

    def epoch_at(self, step: int) -> Epoch:
        return Epoch(0, 0, self._order.steps)

    def seq_len_at(self, step: int) -> int | None:
        return self.batch_schema.shaping.seq_len

    def samples(self, source: Source, partition: int = 0) -> Dataset:
        return self._plan.catalog.open(source.name, self._manifests[source.name])


def _held_out(plan: Plan, names: Sequence[str] | None) -> dict[str, SourceManifest]:
    groups = [plan.prepared.members]
    if names is not None:
        groups += [change.members for change in plan.journal.log]
    manifests: dict[str, SourceManifest] = {}
    for name, member in (item for group in groups for item in group.items()):
        if member.pin.eval and member.pin.eval.samples:
            manifests.setdefault(name, member.pin.eval)
    if not manifests:
        raise Invalid(
            "The job's evaluation split is empty. Give the job an `eval_fraction`, or a source an "
            "`eval_path` or `eval_split`."
        )
    if names is None:
        return manifests
    if lacking := [name for name in names if not expand_name(name, manifests)]:
        raise Invalid(
            f"sources: nothing is held out of {quote_names(lacking)}. "
            f"{suggest(lacking[0], manifests)}"
        )
    if not names:
        raise Invalid("sources: the list is empty. Name some, or leave it out for all.")
    return {part: manifests[part] for name in names for part in expand_name(name, manifests)}
