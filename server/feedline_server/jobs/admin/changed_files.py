"""Noticing, when a server opens a job file again, that its data files have changed since."""

from collections.abc import Iterator

from feedline_server.data import PathResolver, SourceManifest
from feedline_server.data.formats import InputFile
from feedline_server.data.prepare.appended import KnownFiles
from feedline_server.errors import DataError
from feedline_server.jobs.state.journal import Journal
from feedline_server.jobs.state.warnings import about_source
from feedline_server.spec.source import SourceSpec
from feedline_server.util.text import quote_names


def changed_file_warnings(journal: Journal, resolver: PathResolver) -> Iterator[str]:
    """Compare the local files of the job's own sources with those that it was prepared from."""
    members = journal.prepared.members if journal.prepared else {}
    replaced = {name for change in journal.log for name in change.request.get("sources", ())}
    appends = (change.members | change.appended for change in journal.log if change.read_with)
    prepared: dict[str, list[SourceManifest]] = {}
    for name, member in (item for group in (members, *appends) for item in group.items()):
        prepared.setdefault(member.pin.parent or name, []).append(member.pin)
    for name in (name for name in prepared if name not in replaced):
        known = KnownFiles.of(prepared[name], with_eval=True)
        files = _local_files(journal.spec.sources[name], resolver)
        if changed := [
            *known.changed(files),
            *(f.name for f in files if f.name not in known.by_path),
        ]:
            yield about_source(
                name,
                f"{quote_names(changed)} changed or appeared after this job was made, and the job "
                "goes on with the data as it was. To take it up, `append` a new file. For a "
                "changed one, swap the source for the same path, or delete the job or give it a "
                "new name.",
            )


def _local_files(spec: SourceSpec, resolver: PathResolver) -> list[InputFile]:
    if spec.hub or spec.streaming or any("://" in path for path in spec.paths):
        return []
    try:
        files = resolver.files(spec) + resolver.eval_files(spec)
    except DataError:  # The job reads the cache, so its files may well be gone.
        return []
    return [file for file in files if not file.is_remote]
