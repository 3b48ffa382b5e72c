"""What a swap does to the positions of sources: which go on, and which start over."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count

from feedline_server.data.prepare.appended import KnownFiles
from feedline_server.jobs.changes.at_step import JobAtStep
from feedline_server.jobs.state.journal import MixtureSource
from feedline_server.jobs.state.warnings import about_source
from feedline_server.order import MixtureSpec, Source
from feedline_server.util.text import quote_names


def keeping_places(
    members: Mapping[str, MixtureSource], removed: set[str], mixture: MixtureSpec
) -> dict[str, MixtureSource]:
    """Give a part that `expand` has renamed the name that its position is kept under."""
    sources, first_names = mixture.sources, dict[str, str]()
    leaving: dict[tuple[str | None, str], list[str]] = {}
    for name, source in sources.items():
        if name in members and members[name].pin.fingerprint == source.fingerprint:
            first_names[name] = source.shuffle_name
        elif source.parent and (name in removed or name in members):
            leaving.setdefault((source.parent, source.fingerprint), []).append(source.shuffle_name)
    for name, member in members.items():
        before = leaving.get((member.pin.parent, member.pin.fingerprint))
        if before and name not in first_names:
            first_names[name] = before.pop(0)
    # Two sources under one key would share a position, and each lose what the other has drawn.
    taken = {(members[name].pin.fingerprint, first) for name, first in first_names.items()}
    taken |= {
        (source.fingerprint, source.shuffle_name)
        for name, source in sources.items()
        if name not in removed and name not in members
    }
    for name in members.keys() - first_names.keys():
        choices = (f"{name}#{number}" if number else name for number in count())
        first_names[name] = next(
            n for n in choices if (members[name].pin.fingerprint, n) not in taken
        )
    return {
        name: member.model_copy(update={"first_name": first_names[name]})
        if first_names[name] != name
        else member
        for name, member in members.items()
    }


def swap_warnings(members: Mapping[str, MixtureSource], at: JobAtStep) -> Iterator[str]:
    """Tell of files that have been read and start over, and of appended ones that stay."""
    families: dict[str, dict[str, MixtureSource]] = {}
    for name, member in members.items():
        families.setdefault(member.pin.parent or name, {})[member.as_source(name).key] = member
    if not (families and at.step):
        return
    read = _read_before(families, at)
    for family, new in families.items():
        old = {source.key: source for source in at.sources(family)}
        if shared := _starting_over(new, old, at) | _starting_over(new, read[family] | old, at):
            yield about_source(
                family,
                f"the new data shares {quote_names(shared, 3)} with the old, and a swap starts it "
                "over, so records that have been trained on come again. To add files use `append`, "
                "and to take records out use `exclude`: both go on where the source was.",
            )
        grown = at.mixture.left.keys() | {key for key, source in old.items() if source.grown}
        if any((old.get(key) or at.mixture.left[key]).grown for key in new.keys() & grown):
            yield about_source(
                family,
                "this data has been in the job before, and goes on where it was, together with the "
                "files that were appended to it. To be rid of those, `exclude` their records, or "
                "add the data under another name.",
            )


def _read_before(families: Iterable[str], at: JobAtStep) -> dict[str, dict[str, Source]]:
    """Return, by family and key, all the data that has been drawn from, even if it has left."""
    read: dict[str, dict[str, Source]] = {family: {} for family in families}
    drawn = at.plan.timeline.state_at(at.step).drawn
    for group in (at.plan.prepared.members, *(change.members for change in at.earlier)):
        for source in (member.as_source(name) for name, member in group.items()):
            if source.family in read and any(drawn.get(source.key, ())):
                read[source.family][source.key] = at.mixture.left.get(source.key, source)
    return read


def _starting_over(
    new: Mapping[str, MixtureSource], old: Mapping[str, Source], at: JobAtStep
) -> set[str]:
    """Return the files of some old data that come again in data with no position of its own."""
    known = KnownFiles.of(each for source in old.values() for each in at.plan.manifests(source))
    return {path for key in new.keys() - old.keys() for path in known.shared_with(new[key].pin)}


def namesake_warnings(swapped: Iterable[str], removed: set[str], at: JobAtStep) -> Iterator[str]:
    """Tell of sources that a swap removes only because they are named like its parts."""
    for name in swapped:
        own = {each.name for each in at.sources(name) if each.parent is None} & removed - {name}
        if own:
            yield about_source(
                name,
                f"it replaces {quote_names(own, 3)}, as a name stands for all that begin with it "
                "and a slash. To have both, give the new data another name.",
            )


def later_append_warnings(swapped: Iterable[str], at: JobAtStep) -> Iterator[str]:
    """Tell of appends further on, which were prepared for the data that a swap replaces."""
    later = at.plan.journal.log[len(at.earlier) :]
    for name in swapped:
        for change in (change for change in later if name in change.read_with):
            yield about_source(
                name,
                f"change {change.id} appends files to it at step {change.step}, which were read "
                "with the keys from before the swap. To read them with the new keys, `cancel` "
                "that change and send it again.",
            )
