"""How much each source has, has given and has left out, as of a step."""

from collections import Counter
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel

from feedline_server.data import FileStats, SourceManifest, TokenDataset
from feedline_server.jobs.state.plan import Plan
from feedline_server.order import Phase, SamplerState, Source

_counted = WeakKeyDictionary[object, dict[str, tuple[object, tuple[int, int]]]]()
"""For each job's catalog and each source, the last count of what is excluded, with its inputs."""


class SourceStatus(BaseModel):
    """A source as of the cursor."""

    weight: float
    share: float
    samples: int | None
    tokens: int
    eval_samples: int
    drawn: int
    epochs: float | None
    skipped: dict[str, int]


def sources_at(plan: Plan, step: int) -> dict[str, SourceStatus]:
    """Describe the sources as of a step, or of the job's end if that comes first."""
    end = plan.end_by(step)
    step = step if end is None else end
    phase, state = plan.timeline.phase_at(step), plan.timeline.state_at(step)
    return {
        name: _source_status(plan, phase, state, source, ended=end is not None)
        for name, source in state.roster.sources.items()
    }


def _source_status(
    plan: Plan, phase: Phase, state: SamplerState, source: Source, *, ended: bool
) -> SourceStatus:
    held, parts = plan.manifest(source).eval, _counted_parts(plan, source)
    draws = state.drawn.get(source.key) or [0] * len(source.sizes)
    samples, epochs = size_and_epochs(plan, phase, source, draws)
    records, tokens = _excluded(plan, phase, source)
    skipped = Counter(skip_steps=state.discarded.get(source.key, 0), excluded=records)
    for part in parts:
        skipped.update(part.skipped)
    if ended and source.max_epochs and phase.ended:
        limits = (phase.limit(source, bucket) for bucket in range(len(source.sizes)))
        skipped["unserved_at_end"] = sum(filter(None, limits)) - sum(draws)
    elif ended and (planned := plan.epoch_schedule.epochs) and samples and epochs is not None:
        wanted = int(min(planned, source.max_epochs or planned) * samples)
        skipped["unserved_at_end"] = wanted - round(epochs * samples)
    return SourceStatus(
        weight=phase.weights[source.name],
        share=phase.shares[source.name],
        samples=samples,
        tokens=sum(part.tokens for part in parts) - tokens,
        eval_samples=held.samples if held else 0,
        drawn=sum(draws),
        epochs=epochs,
        skipped=+skipped,
    )


def size_and_epochs(
    plan: Plan, phase: Phase, source: Source, draws: Sequence[int]
) -> tuple[int | None, float | None]:
    """Return the rows in a pass through a source, and the passes that its draws have made."""
    if source.is_streamed:
        windows = plan.windows(source)
        return windows.total, windows.epochs_by(sum(draws))
    if not (source.key in phase.state.positions or phase.config.seq_len):
        size = sum(source.sizes)
        return size, sum(draws) / size if size else None
    orders = [phase.order_of(source, bucket) for bucket in range(len(draws))]
    size = sum(order.size for order in orders)
    read = sum(o.epochs_by(drawn) * o.size for o, drawn in zip(orders, draws, strict=True))
    return size, read / size if size else None


def _counted_parts(plan: Plan, source: Source) -> Sequence[SourceManifest | FileStats]:
    if not source.is_streamed:
        return plan.manifests(source)
    counts = (plan.journal.counts.get(each.fingerprint, {}) for each in source.partitions)
    return [stats for files in counts for stats in files.values()]


def _excluded(plan: Plan, phase: Phase, source: Source) -> tuple[int, int]:
    """Count the excluded records that a source would have served, and their tokens."""
    exclusions = phase.state.exclusions.get(source.family)
    if not exclusions or source.is_streamed:
        return 0, 0
    known, inputs = _counted.setdefault(plan.catalog, {}), (source.partitions, exclusions)
    if (last := known.get(source.name)) and last[0] == inputs:
        return last[1]
    count = tokens = 0
    for partition, records in enumerate(plan.excluded(source, phase)):
        if len(records):
            data = plan.samples(source, partition)
            served, samples = map(np.unique, data.samples_of(records))
            count += len(served)
            if isinstance(data, TokenDataset):
                segments = data.rows(samples).segments
                tokens += int(segments["length"][np.isin(segments["record"], served)].sum())
    known[source.name] = inputs, (count, tokens)
    return count, tokens
