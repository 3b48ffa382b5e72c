"""Noticing, when a server opens a job file again, that its data files have changed since."""

from collections.abc import Iterator

from feedline_server.data import PathResolver
from feedline_server.data.cache.manifest import ManifestFile
from feedline_server.data.formats import InputFile
from feedline_server.data.preprocess.build_shard import hash_file
from feedline_server.errors import DataError
from feedline_server.jobs.state.journal import Journal
from feedline_server.jobs.state.warnings import about_source
from feedline_server.spec.source import SourceSpec
from feedline_server.util.text import quote_names

_MOST_HASHED = 1 << 30
"""Bytes. Past that, a file's time is taken at its word, so that a start stays quick."""


def changed_file_warnings(journal: Journal, resolver: PathResolver) -> Iterator[str]:
    """Compare the local files of the job's own sources with those that it was prepared from."""
    members = journal.prepared.members if journal.prepared else {}
    replaced = {name for change in journal.log for name in change.request.get("sources", ())}
    prepared: dict[str, dict[str, ManifestFile]] = {}
    for name, member in members.items():
        files = member.pin.files + (member.pin.eval.files if member.pin.eval else ())
        prepared.setdefault(member.pin.parent or name, {}).update((f.path, f) for f in files)
    for name, known in prepared.items():
        spec = journal.spec.sources[name]
        if name not in replaced and (changed := _changed(_local_files(spec, resolver), known)):
            yield about_source(
                name,
                f"{quote_names(changed)} changed or appeared after this job was made, and the job "
                "goes on with the data as it was. To take it up, swap the source for the same "
                "path, or delete the job or give it a new name.",
            )


def _local_files(spec: SourceSpec, resolver: PathResolver) -> list[InputFile]:
    if spec.hub or spec.streaming or any("://" in path for path in spec.paths):
        return []
    try:
        files = resolver.files(spec) + resolver.eval_files(spec)
    except DataError:  # The job reads the cache, so its files may well be gone.
        return []
    return [file for file in files if not file.is_remote]


def _changed(files: list[InputFile], known: dict[str, ManifestFile]) -> list[str]:
    changed, hashed = [], 0
    for file in files:
        if (earlier := known.get(file.name)) is None:
            changed.append(file.name)
        elif earlier.version not in (None, file.version) and not earlier.in_place:
            hashed += file.size
            if hashed > _MOST_HASHED or not _has_hash(file, earlier.hash):
                changed.append(file.name)
    return changed


def _has_hash(file: InputFile, expected: str | None) -> bool:
    try:
        return hash_file(file, lambda _: None).hash == expected
    except (DataError, OSError):
        return False
