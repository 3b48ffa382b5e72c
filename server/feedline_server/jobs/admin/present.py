"""A job as a change would find it at its step: what a form starts from."""

import glob
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from feedline_server.data.files.folders import LocalListing
from feedline_server.data.files.urls import is_url
from feedline_server.errors import Invalid, NotFound
from feedline_server.jobs.changes.at_step import JobAtStep
from feedline_server.jobs.changes.basis import basis_of
from feedline_server.jobs.state.job import Job, JobSnapshot
from feedline_server.jobs.state.weights import divide
from feedline_server.order import Source
from feedline_server.spec.base import as_written
from feedline_server.util.text import suggest


class SourceWeight(BaseModel):
    """A source's place in the mixture."""

    weight: float
    share: float
    family: str | None
    """The expanded source that it is a part of."""
    portion: float
    """How much it would get, by its size, of a weight of 1 for its family."""


class MixtureAtStep(BaseModel):
    """The weights and the shape at a step, after all changes up to it."""

    step: int
    basis: str
    """For a change that starts from these values."""
    batch_size: int | None
    """None in mode `bucket`, whose steps differ."""
    seq_len: int | None
    sources: dict[str, SourceWeight]


class SourceAtStep(BaseModel):
    """A source's keys at a step, as a swap would take them."""

    step: int
    basis: str
    spec: dict[str, Any]


def mixture_at(job: Job, step: int | None) -> MixtureAtStep:
    """Describe the mixture at a step, by default the horizon."""
    snapshot = job.snapshot
    plan, step = snapshot.plan, _reached(snapshot, step)
    phase, shape = plan.timeline.phase_at(step), plan.shapes_from(step)[0]
    sources = phase.state.roster.sources
    portions = _portions(sources.values(), plan.journal.spec.temperature)
    return MixtureAtStep(
        step=step,
        basis=basis_of(job.uid, snapshot, step),
        batch_size=None if plan.journal.spec.traits.has_buckets else shape.rows[0],
        seq_len=shape.seq_len,
        sources={
            name: SourceWeight(
                weight=phase.weights[name],
                share=phase.shares[name],
                family=source.parent,
                portion=portions[name],
            )
            for name, source in sources.items()
        },
    )


def _portions(sources: Iterable[Source], temperature: float) -> dict[str, float]:
    families: dict[str, dict[str, int]] = {}
    for source in sources:
        families.setdefault(source.family, {})[source.name] = sum(source.sizes)
    divided = (divide(1.0, parts, temperature) for parts in families.values())
    return {name: portion for parts in divided for name, portion in parts.items()}


def source_at(job: Job, name: str, step: int | None) -> SourceAtStep:
    """Describe a source at a step, by default the horizon."""
    snapshot = job.snapshot
    at = JobAtStep.of(snapshot, _reached(snapshot, step))
    spec = keys_of(at, name)
    return SourceAtStep(step=at.step, basis=basis_of(job.uid, snapshot, at.step), spec=spec)


def keys_of(at: JobAtStep, name: str) -> dict[str, Any]:
    """Return a source's keys but its weight, with paths that mean the same in a change."""
    if not (sources := at.sources(name)):
        raise NotFound(f"There is no source {name!r}. {suggest(name, at.mixture.sources)}")
    if all(source.family != name for source in sources):
        raise Invalid(f"{name!r} has no keys of its own. It is a part of {sources[0].family!r}.")
    journal = at.plan.journal
    spec, is_own = journal.source_spec(name, at.step)
    keys = as_written(spec.model_copy(update={"weight": None}))
    if is_own and journal.created.base is not None:
        _make_absolute(keys, Path(journal.created.base))
    return keys


def _make_absolute(keys: dict[str, Any], base: Path) -> None:
    """A job file's paths start at its folder, and a change's at the first data root."""

    def absolute(path: str, base: Path = base) -> str:
        return path if is_url(path) else str(LocalListing(base, None).absolute(path))

    def pattern(path: str) -> str:
        exists = is_url(path) or Path(absolute(path)).exists()
        return absolute(path, base if exists else Path(glob.escape(str(base))))

    for key in keys.keys() & {"path", "eval_path"}:
        keys[key] = pattern(keys[key]) if isinstance(keys[key], str) else [*map(pattern, keys[key])]
    for condition in keys.get("where", {}).values():
        if isinstance(condition, dict) and "not_in_file" in condition:
            condition["not_in_file"] = absolute(condition["not_in_file"])


def _reached(snapshot: JobSnapshot, step: int | None) -> int:
    """Return a step or the horizon, or the job's end if that comes first."""
    plan = snapshot.plan
    step = min(snapshot.run_state.horizon if step is None else step, plan.last_step)
    return step if (end := plan.end_by(step)) is None else end
