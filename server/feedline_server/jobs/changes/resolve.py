"""From a change as it was asked for to the event that is stored, with nothing left to work out."""

from collections.abc import Iterator

from feedline_server.jobs.changes import exclude, swaps
from feedline_server.jobs.changes.at_step import JobAtStep
from feedline_server.jobs.changes.epochs import follow_data
from feedline_server.jobs.changes.new_data import NewData
from feedline_server.jobs.state.journal import ChangeEvent, MixtureSource, mixture_sources
from feedline_server.jobs.state.weights import parts_of
from feedline_server.spec.job import ChangeSpec
from feedline_server.spec.source import SourceSpec
from feedline_server.util.hashing import json_hash


def resolve(change: ChangeEvent, spec: ChangeSpec, data: NewData, at: JobAtStep) -> ChangeEvent:
    """Return a change as it is stored at a step."""
    present = at.mixture.sources
    new_parts = {name: each for name, each in data.appended.items() if name not in present}
    resolver = at.weight_resolver(for_trainer=change.origin == "trainer")
    resolver, shared = resolver.with_parts(parts_of(new_parts))
    weights, removed = resolver.resolve(spec, parts_of(data.sources), partial=change.partial)
    weights = shared | weights
    read_with = {name: append.spec for name, append in data.appends.items() if append.manifests}
    specs = spec.new_data | {n: SourceSpec.model_validate(keys) for n, keys in read_with.items()}
    members = mixture_sources({**data.sources, **new_parts}, specs, at.job)
    if members:
        members = swaps.keeping_places(members, removed, at.mixture)
    is_ramping = at.mixture.next_move(at.step) is not None
    swapped = {name: members[name] for name in data.sources}
    change = change.revised(
        state="scheduled",
        step=at.step,
        request={key: value for key, value in change.brief.items() if key != "weights"},
        weights=weights,
        members=members,
        added=sorted(members.keys() - present.keys()),
        removed=sorted(removed),
        keeps_ramp=bool(is_ramping and members and not (weights or removed)),
        appended={n: MixtureSource(pin=pin) for n, pin in data.appended.items() if n in present},
        read_with=read_with,
        warnings=(*change.warnings, *data.warnings, *swaps.swap_warnings(swapped, at)),
    )
    change = exclude.with_exclusions(change, spec.exclude, at)
    stale = swaps.later_append_warnings(spec.new_data, at) if spec.new_data else ()
    dropped = swaps.namesake_warnings(spec.new_data, removed, at)
    warnings = (*change.warnings, *stale, *dropped, *_ramp_warnings(change, at))
    change = change.revised(digest=_digest(change), warnings=warnings)
    exclude.check_some_left(change, at)
    return follow_data(change, at)


def _ramp_warnings(change: ChangeEvent, at: JobAtStep) -> Iterator[str]:
    ramp = at.mixture.ramp
    if ramp and change.ends_ramp and at.step < ramp.step + ramp.length:
        yield (
            f"Change {change.id} ends the ramp that began at step {ramp.step}, after "
            f"{at.step - ramp.step:,} of its {ramp.length:,} steps. Weights that it does not set "
            "stay where they have got to. To ramp on, set the weights with a new ramp."
        )


def _digest(change: ChangeEvent) -> str | None:
    """Hash what a change does to the batches. What the first release lacked enters only if set."""
    order = change.order_change
    newer = {
        "keeps_ramp": order.keeps_ramp,
        "batch_size": order.batch_size,
        "seq_len": order.seq_len,
        "appended": {name: more.fingerprint for name, more in order.appended.items()},
        "excluded": {
            family: sorted((each.hash or each.shard, each.rows) for each in files)
            for family, files in change.excluded.items()
        },
    }
    newer = {key: value for key, value in newer.items() if value}
    if not (change.weights or change.members or change.removed or order.skip_steps or newer):
        return None
    sources = {name: member.as_source(name).describe() for name, member in change.members.items()}
    effect = order.step, change.weights, sources, change.added, change.removed
    return json_hash([*effect, order.ramp_steps, order.skip_steps, *([newer] if newer else [])])
