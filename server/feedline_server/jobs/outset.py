"""From a job's spec and its prepared data to the events with which it becomes ready."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from feedline_server.data import Access, Pin, Preparer, Progress, SourceSpec
from feedline_server.jobs import changes
from feedline_server.jobs.errors import EXPECTED, Denied, Invalid, as_refusal
from feedline_server.jobs.job import View
from feedline_server.jobs.journal import Event, Member, Prepared
from feedline_server.jobs.spec import ChangeSpec, JobSpec


def check(spec: JobSpec, access: Access) -> None:
    """Refuse what can be seen to be wrong without reading any data."""
    check_paths(spec.sources, access)
    names = set(spec.sources)
    for index, change in _schedule(spec):
        with _at(f"schedule.{index}"):
            check_paths(change.new_data, access)
            changes.resolve_weights(change, names, partial=True)
        names = (names - change.sources.keys()) | change.new_data.keys()


def check_paths(sources: Mapping[str, SourceSpec], access: Access) -> None:
    """Refuse sources whose paths are not allowed or match nothing."""
    for name, source in sources.items():
        with _at(f"sources.{name}"):
            access.check(source)


def prepare(
    view: View, preparer: Preparer, access: Access, progress: Callable[[Progress], None]
) -> list[Event]:
    """Prepare a job's sources, those of its schedule too, and resolve what the spec left open."""
    spec = view.record.spec
    contract, pins = preparer.prepare_job(spec.shaping, spec.sources, access, progress)
    samples = sum(pin.samples for pin in pins.values())
    prepared = Prepared(
        event="prepared",
        contract=contract,
        members={
            n: Member(pin=pin, max_epochs=spec.sources[n].max_epochs) for n, pin in pins.items()
        },
        weights=_weights(spec, pins),
        rows=(spec.batch_size,),
        steps_per_epoch=spec.steps_per_epoch or max(1, samples // spec.batch_size),
    )
    events: list[Event] = [prepared]
    roster = prepared.roster()
    for index, change in _schedule(spec):
        with _at(f"schedule.{index}"):
            more = (
                preparer.prepare_more(contract, change.new_data, access, progress)
                if change.new_data
                else {}
            )
            entry = changes.draft(view, change, "schedule", id=len(events), partial=True)
            entry = changes.resolve(entry, change, more, roster, change.step or 0)
            roster = roster.apply(entry.change)
            changes.check_roster(roster, entry.change.step)
        events.append(entry)
    return events


def _weights(spec: JobSpec, pins: Mapping[str, Pin]) -> dict[str, float]:
    given = {name: s.weight for name, s in spec.sources.items() if s.weight is not None}
    return given or by_temperature({n: pin.samples for n, pin in pins.items()}, spec.temperature)


def by_temperature(samples: Mapping[str, int], temperature: float) -> dict[str, float]:
    """Return weights that go by samples^(1 / temperature) and add up to 1."""
    largest = max(samples.values())
    powers = {name: (count / largest) ** (1 / temperature) for name, count in samples.items()}
    # The last digits of a power differ between machines.
    powers = {name: float(f"{power:.12g}") for name, power in powers.items()}
    total = math.fsum(powers.values())
    return {name: power / total for name, power in powers.items()}


def _schedule(spec: JobSpec) -> list[tuple[int, ChangeSpec]]:
    return sorted(enumerate(spec.schedule), key=lambda item: item[1].step or 0)


@contextmanager
def _at(field: str) -> Iterator[None]:
    """Name the field that an error is about."""
    try:
        yield
    except EXPECTED as error:
        kind = Denied if isinstance(as_refusal(error), Denied) else Invalid
        raise kind(f"{field}: {error}") from None
