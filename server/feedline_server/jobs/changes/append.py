"""Appending files to a source: they are read with its keys, and join the rest of its epoch."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from feedline_server.data import PathResolver, SourceManifest
from feedline_server.data.formats import stem_of
from feedline_server.data.prepare.appended import KnownFiles, prepare_unknown
from feedline_server.data.prepare.source_files import SourceFiles
from feedline_server.errors import Invalid
from feedline_server.jobs.changes.at_step import JobAtStep
from feedline_server.jobs.state.validation import naming_field
from feedline_server.jobs.state.warnings import about_source
from feedline_server.order import Source
from feedline_server.spec.base import as_written
from feedline_server.util.text import quote_names

_Prepare = Callable[[Mapping[str, SourceFiles]], dict[str, SourceManifest]]


@dataclass(frozen=True)
class Append:
    """The prepared files of an append to one source, as its name was written."""

    onto: list[Source]
    """The source, or its parts, as they were found. The files are new only to these."""
    spec: dict[str, Any]
    """The keys that the files were read with."""
    manifests: dict[str, SourceManifest] = field(default_factory=dict)
    """By the source or the part that they join or, for want of one, become."""
    warnings: tuple[str, ...] = ()


def prepare_append(
    at: JobAtStep,
    name: str,
    paths: str | tuple[str, ...],
    prepare: _Prepare,
    resolver: PathResolver,
    own: PathResolver,
) -> Append:
    """Prepare the files that a source lacks. `own` is what the job's own spec may read."""
    with naming_field(f"append.{name}"):
        sources = _targets(at, name)
        spec, is_own = at.plan.journal.source_spec(name, at.step)
        spec = (own if is_own else resolver).pin_lists(spec).with_path(paths)
        found = SourceFiles(resolver.pin_lists(spec), resolver.parts(spec), {})
    manifests = [manifest for source in sources for manifest in at.plan.manifests(source)]
    known, warnings = KnownFiles.of(manifests, with_eval=True), []
    if changed := list(known.changed(found.files)):
        warnings.append(
            f"{quote_names(changed)} changed after the source got it, and is passed over: the job "
            "goes on with the file as it was. Put new records into new files, or swap the source."
        )
    if spec.expand == "file":
        found = _named_by_file(found, known, name, manifests, at.mixture.sources)
    made = prepare_unknown(found, known, lambda files: prepare({name: files}))
    if not made:
        warnings.append("it has every file that the append names, so nothing is added to it.")
    elif new := made.keys() - {source.name for source in sources}:
        if taken := new & at.mixture.sources.keys():
            raise Invalid(
                f"append.{name}: the files have records of {quote_names(taken)}, which has been "
                "swapped and is no part of it any more. Append to each source its own files."
            )
        warnings.append(
            f"the append brings the new part(s) {quote_names(new)}. Unless the change sets their "
            "weights, they share the source's weight with its other parts."
        )
    stored = as_written(spec.model_copy(update={"eval_path": None, "eval_split": None}))
    return Append(sources, stored, made, tuple(about_source(name, line) for line in warnings))


def _targets(at: JobAtStep, name: str) -> list[Source]:
    sources = at.sources(name)
    if not sources:
        raise Invalid(f"there is no such source at step {at.step}.")
    if own := [source for source in sources if source.family == name]:
        return own
    family = sources[0].family
    raise Invalid(
        f"files join a source as it was written, whose keys say which part they belong to. "
        f"Append to {family!r}."
    )


def _named_by_file(
    found: SourceFiles,
    known: KnownFiles,
    name: str,
    manifests: Iterable[SourceManifest],
    taken: Collection[str],
) -> SourceFiles:
    """Name each new file's part as `expand: file` would beside the old ones, which keep theirs."""
    new = {_path(file.name): file for file in found.files if file.name not in known.by_path}
    old = [_path(file.path) for manifest in manifests for file in manifest.files]
    shared = os.path.commonpath([path.parent for path in (*old, *new)])
    parts = {}
    for path, file in new.items():
        choices = stem_of(path).relative_to(shared), path.relative_to(shared), path.relative_to("/")
        free = (n for n in map(str, choices) if n not in parts and f"{name}/{n}" not in taken)
        parts[next(free, str(choices[-1]))] = [file]
    return replace(found, training=parts)


def _path(name: str) -> Path:
    return Path("/", os.path.normpath(name))
