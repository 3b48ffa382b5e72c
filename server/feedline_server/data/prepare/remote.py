"""Preparing a remote file whole.

A shard is keyed by content, and a listing does not tell that. So one task downloads, hashes and
builds, and notes the hash under the file's URL and version, which spares the next job the download.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from feedline_server.data.cache.entries import Cache, cache_key, staging
from feedline_server.data.cache.locks import locked, remove
from feedline_server.data.executors.runner import Task
from feedline_server.data.files.download import local_copy
from feedline_server.data.formats import InputFile
from feedline_server.data.preprocess.build_shard import FileHash, build_shard, find_shard, hash_file
from feedline_server.data.preprocess.config import ShardConfig
from feedline_server.data.progress import OnBytes

_FOLDER = "downloads"


def missing(cache: Cache, inputs: Iterable[tuple[str, InputFile, ShardConfig]]) -> list[Task[None]]:
    """One task for each remote file that the cache lacks, however many sources read it."""
    _sweep(cache)
    uses: dict[InputFile, tuple[str, list[ShardConfig]]] = {}
    for source, file, config in inputs:
        if file.is_remote:
            uses.setdefault(file, (source, []))[1].append(config)
    return [
        Task(source, file.name, file.size, partial(_prepare, cache, file, configs))
        for file, (source, configs) in uses.items()
        if not _is_prepared(cache, file, configs)
    ]


def noted(cache: Cache, file: InputFile) -> FileHash:
    """The hash of a file that has been prepared."""
    return FileHash(_note(cache, file).read_text(), ())


def _prepare(
    cache: Cache, file: InputFile, configs: Sequence[ShardConfig], on_bytes: OnBytes
) -> None:
    """Build a file's shard for each config. Replicas take turns, so only one downloads it."""
    note = _note(cache, file)
    with staging(note) as draft:
        if _is_prepared(cache, file, configs):
            return
        with local_copy(file, draft, lambda done: on_bytes(done // 2)) as local:
            content = hash_file(local, lambda _: None)
            for config in configs:
                build_shard(cache, local, content, config, lambda n: on_bytes((file.size + n) // 2))
        (draft / "hash").write_text(content.hash)
        (draft / "hash").replace(note)


def _is_prepared(cache: Cache, file: InputFile, configs: Sequence[ShardConfig]) -> bool:
    """Without a version, nothing tells that the file is still what was noted."""
    if not (file.version and _note(cache, file).exists()):
        return False
    content = noted(cache, file)
    return all(find_shard(cache, content, config) for config in configs)


def drafts(cache: Cache) -> list[Path]:
    """The folders of downloads that are under way, or whose worker was killed."""
    return sorted((cache.root / _FOLDER).glob("*.tmp"))


def _sweep(cache: Cache) -> None:
    """Remove what killed workers left of their downloads."""
    for draft in drafts(cache):
        with suppress(OSError), locked(draft.with_suffix(".lock")):
            remove(draft)


def _note(cache: Cache, file: InputFile) -> Path:
    listing = [fact for each in file.members for fact in (each.name, each.size, each.version)]
    return cache.root / _FOLDER / cache_key(*listing, *filter(None, [file.index]))
