"""From a record to the steps that hold it. The order is inverted, and no step is walked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, islice

import numpy as np
from pydantic import BaseModel

from feedline_server.errors import Conflict, Invalid, NotFound
from feedline_server.jobs.batches.streamed import ShardResolver
from feedline_server.jobs.state.plan import Plan
from feedline_server.jobs.status.inspect_step import step_block
from feedline_server.order import Binning, Phase, Source, SourceOrder
from feedline_server.order.arrays import NONE
from feedline_server.order.shuffle import Ints
from feedline_server.util.text import suggest, which_file

MOST_PLACES = 1000
_MOST_STREAMED_STEPS = 16


class Place(BaseModel):
    """A row of a step over all ranks, and the source's epoch there."""

    step: int
    row: int | None
    """None under `balance`, if it depends on streamed files that were not read for this."""
    epoch: int


class FindReport(BaseModel):
    """Where a record has been below the cursor, and where it comes next."""

    served: list[Place]
    next: Place | None
    served_earlier: bool = False
    """Whether there are places before these, which are the latest 1,000."""


@dataclass(frozen=True)
class _Stretch:
    """The draws that one source gives from one bucket, in some steps of one phase."""

    phase: Phase
    member: int
    bucket: int
    draws: range

    @property
    def source(self) -> Source:
        return self.phase.sources[self.member]


def find(shard_resolver: ShardResolver, source: str, file: str, row: int) -> FindReport:
    """Return the places of a record, in any file that has the same content."""
    snapshot = shard_resolver.job.snapshot
    plan, cursor = snapshot.plan, snapshot.run_state.cursor
    search = _Search(plan, source, file, row)
    end = plan.epoch_schedule.end
    end = plan.last_step if end is None else min(end, plan.last_step)
    past = search.by_phase(range(min(cursor, end)))
    served: list[Place] = []
    while past and len(served) <= MOST_PLACES:
        found = (islice(search.places(each, backward=True), MOST_PLACES + 1) for each in past.pop())
        served[:0] = sorted((place for places in found for place in places), key=_order)
    coming = (
        min((place for each in stretches for place in search.first(each)), key=_order, default=None)
        for stretches in search.by_phase(range(cursor, end))
    )
    report = FindReport(
        served=served[-MOST_PLACES:],
        next=next(filter(None, coming), None),
        served_earlier=len(served) > MOST_PLACES,
    )
    if plan.balance:
        _follow_balance(shard_resolver, plan, [*report.served, *filter(None, [report.next])])
        report.served.sort(key=_order)
    return report


def _order(place: Place) -> tuple[int, int]:
    return place.step, place.row or 0


def _follow_balance(shard_resolver: ShardResolver, plan: Plan, places: list[Place]) -> None:
    """Move places to where `balance` puts their rows, which takes the lengths of all in a step.

    Streamed files may have to be fetched for that, so only the latest steps that need any get it.
    """
    streamed = 0
    for step, own in groupby(reversed(places), lambda place: place.step):
        phase = plan.sampler_at(step)
        is_streamed = any(s.is_streamed and phase.shares[s.name] for s in phase.sources)
        streamed += is_streamed
        is_skipped = is_streamed and streamed > _MOST_STREAMED_STEPS
        moved = None if is_skipped else _balanced_rows(shard_resolver, plan, step)
        for place in own:
            place.row = None if moved is None else int(moved[place.row])


def _balanced_rows(shard_resolver: ShardResolver, plan: Plan, step: int) -> Ints | None:
    """Return where each row of a step goes; None if that is far ahead or has changed just now."""
    try:
        block = step_block(shard_resolver, step)
    except (Conflict, NotFound):
        return None
    assert block.order is not None
    is_same = block.split.history(step + 1) == plan.history(step + 1)
    return np.argsort(block.order) if is_same else None


class _Search:
    """One record, in whichever of a job's datasets have it."""

    def __init__(self, plan: Plan, name: str, file: str, row: int) -> None:
        manifests = plan.catalog.manifests_of(name)
        if not manifests:
            raise NotFound(f"The job has no source {name!r}. {suggest(name, plan.catalog.names)}")
        files = [each for manifest in manifests.values() for each in manifest.files]
        streamed = {f.name for m in manifests.values() if m.stream for f in m.stream.files}
        if files:
            file = which_file(file, streamed | {each.path for each in files})
        if file in streamed or not files:
            raise Invalid(
                f"The source {name!r} is streamed, so its files are not at hand to be searched. "
                "Look at single steps instead."
            )
        contents = {c for each in files if each.path == file for c in (each.hash, each.shard) if c}
        rows = dict.fromkeys(contents, np.array([row]))
        self._plan = plan
        found = {key: plan.catalog.records_at(*key, rows) for key in manifests}
        self._records = {key: records for key, records in found.items() if len(records)}
        self._draws_of = cache(self._find_draws)
        if not self._records:
            raise NotFound(
                f"Row {row} of {file} gave no record: the file is shorter, or the row was skipped. "
                "Rows count from 0, as a step's records show them."
            )

    def by_phase(self, steps: range) -> list[list[_Stretch]]:
        """Return, for each phase of some steps, the stretches of the sources with the record."""
        names, found = {name for name, _ in self._records}, []
        for phase, own in self._plan.timeline.phases(steps):
            before, after = (phase.state_at(step).drawn for step in (own.start, own.stop))
            stretches = [
                _Stretch(
                    phase,
                    member,
                    bucket,
                    range(before.get(s.key, [0] * len(s.sizes))[bucket], stop),
                )
                for member, s in enumerate(phase.sources)
                if s.name in names and not s.is_streamed
                for bucket, stop in enumerate(after[s.key])
            ]
            found.append([each for each in stretches if each.draws])
        return found

    def places(self, stretch: _Stretch, *, backward: bool = False) -> Iterator[Place]:
        """Yield the record's places in a stretch, in the order of its draws."""
        order, direction = (
            stretch.phase.order_of(stretch.source, stretch.bucket),
            -1 if backward else 1,
        )
        exclusions = stretch.phase.state.exclusions.get(stretch.source.family, ())
        first, last = (order.epoch_of(stretch.draws[end]) for end in (0, -1))
        # What one whole epoch lacks, so do all that follow.
        if last > first and not self._draws_of(order, exclusions, first + 1):
            last = first
        for epoch in range(first, last + 1)[::direction]:
            for draw in self._draws_of(order, exclusions, epoch)[::direction]:
                if draw in stretch.draws:
                    step, row = stretch.phase.place_of(stretch.member, stretch.bucket, draw)
                    yield Place(step=step, row=row, epoch=epoch)

    def first(self, stretch: _Stretch) -> list[Place]:
        """Return the record's places in the first step of a stretch that has any."""
        steps = groupby(self.places(stretch), lambda place: place.step)
        return next((list(places) for _, places in steps), [])

    def _find_draws(self, order: SourceOrder, exclusions: tuple[str, ...], epoch: int) -> list[int]:
        name, catalog = order.source.name, self._plan.catalog
        keys = [(name, partition.fingerprint) for partition in order.partitions]
        # A sample that holds other records too is still served, without the excluded one.
        kept = {
            key: np.setdiff1d(self._records[key], catalog.excluded(*key, exclusions))
            for key in keys
            if key in self._records
        }

        def samples(binning: Binning | None) -> Sequence[Ints]:
            return [
                np.unique(catalog.arranged(*key, binning).samples_of(kept[key])[1])
                if len(kept.get(key, NONE))
                else NONE
                for key in keys
            ]

        return order.draws_of(epoch, samples)
