"""The unit of preparation: one input file becomes one cache entry, wherever the task runs."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.data import formats
from feedline_server.data.cache.checksums import input_hash
from feedline_server.data.cache.entries import Cache, Meta, cache_key, staging
from feedline_server.data.cache.in_place import Stamp, stamp_of
from feedline_server.data.cache.manifest import RULES, ManifestFile
from feedline_server.data.cache.shard_files import (
    GROUP,
    IDS,
    MASK,
    SERVED_AS,
    TARGET,
    TRUNCATED,
    ShardWriter,
)
from feedline_server.data.formats import Chunk, InputFile
from feedline_server.data.formats.token_files import open_tokens
from feedline_server.data.preprocess.config import ShardConfig
from feedline_server.data.preprocess.flat_shard import write_flat_shard
from feedline_server.data.preprocess.pipeline import RecordPipeline
from feedline_server.data.progress import OnBytes
from feedline_server.data.tokenization.base import Columns
from feedline_server.data.tokenization.engines import EnginesDiffer
from feedline_server.errors import DataError

MAX_GROUPS = 10_000
_ENCODERS = 2  # one batch is in the tokenizer's threads while another's ids are collected
_CHUNKS_AHEAD = 8  # so that reading goes on while the fast engine loads
_REDONE = (
    "The fast tokenizer engine gave other ids than `tokenizers` for some text, so that file was "
    "tokenized again without it. Other files were compared only in part: to be sure of them, "
    "prepare into an empty cache with --no-fast-tokenizer."
)


@dataclass(frozen=True)
class FileHash:
    """A file's hash, and the stamp by which a write since then is noticed."""

    hash: str
    stamp: tuple[Stamp, ...]

    def key(self, config: ShardConfig, *, corrected: bool = False) -> str:
        """Return the key of the file's shard. Only one that a correction touches gets a new key."""
        return cache_key(self.hash, config.describe(), *([{"rules": RULES}] if corrected else []))


def _stamps(file: InputFile) -> tuple[Stamp, ...]:
    return tuple(stamp_of(member.path) for member in file.members)


def hash_file(file: InputFile, on_bytes: OnBytes) -> FileHash:
    stamps, done = _stamps(file), 0

    def on_read(size: int) -> None:
        nonlocal done
        before, done = done, done + size
        if before >> 20 != done >> 20:  # A group has many small files, and a report takes a write.
            on_bytes(min(done, file.size))

    paths = [member.path for member in file.members]
    content = input_hash(paths, on_read, start_only=file.start_only, index=file.index)
    return FileHash(content, stamps)


def manifest_file(
    file: InputFile, content: FileHash, config: ShardConfig, shard: str
) -> ManifestFile:
    """Return what a job stores about a file and its shard."""
    suffixes = "", *(companion.format for companion in file.companions)
    in_place = dict(zip(suffixes, content.stamp, strict=True)) if config.options.in_place else {}
    return ManifestFile(
        path=file.name, shard=shard, hash=content.hash, version=file.version, in_place=in_place
    )


def find_shard(cache: Cache, content: FileHash, config: ShardConfig) -> str | None:
    """Return the key of a file's shard, if the cache has one that follows today's rules."""
    for key in (content.key(config), content.key(config, corrected=True)):
        if cache.touch("shards", key) and cache.meta("shards", key).get("rules") == RULES:
            return key
    if config.folders and (anywhere := find_shard(cache, content, config.without_folders)):
        return None if _needs_folders(config, cache.meta("shards", anywhere)) else anywhere
    return None


def _needs_folders(config: ShardConfig, meta: Meta) -> bool:
    return any(name in config.folders for name in meta.get("lacking", config.folders))


def build_shard(
    cache: Cache, file: InputFile, content: FileHash, config: ShardConfig, on_bytes: OnBytes
) -> str:
    """Make a file's shard unless the cache has it, and return its key.

    Only reading the file tells whether a shard from an earlier release holds a wrong result. One
    that does is left to the jobs that have it, and one that does not is marked as checked.
    """
    with staging(cache.folder("shards", content.key(config.without_folders))) as draft:
        if key := find_shard(cache, content, config):
            return key
        meta = write_shard(cache, file, content, config, on_bytes, draft)
        config = config if _needs_folders(config, meta) else config.without_folders
        key = content.key(config, corrected=bool(meta["corrections"]))
        if cache.has("shards", key):
            notes = "rules", "warnings", "lacking", "max_id"
            cache.annotate("shards", key, {name: meta[name] for name in notes})
        else:
            cache.publish("shards", key, draft, meta)
        return key


def write_shard(
    cache: Cache,
    file: InputFile,
    content: FileHash,
    config: ShardConfig,
    on_bytes: OnBytes,
    folder: Path,
) -> Meta:
    """Fill an entry's folder. Of the cache, only the tokenizer is used."""
    if not file.start_only and (tokens := open_tokens(file, config.options)):
        meta = write_flat_shard(tokens, config.options, folder, on_bytes)
    else:
        meta = _write_checked(cache, file, config, folder, on_bytes)
    if _stamps(file) != content.stamp:
        raise DataError(f"{file.name} changed while it was read. Try again once it is whole.")
    return meta


def _write_checked(
    cache: Cache, file: InputFile, config: ShardConfig, folder: Path, on_bytes: OnBytes
) -> Meta:
    """Start again with the reference engine if the fast one is seen to differ from it."""
    with suppress(EnginesDiffer):
        return _write(cache, file, config, folder, on_bytes)
    for part in list(folder.glob("*.arrow")):
        part.unlink()
    meta = _write(cache, file, replace(config, fast_tokenizer=False), folder, on_bytes)
    return meta | {"warnings": sorted([*meta["warnings"], _REDONE])}


def _write(
    cache: Cache, file: InputFile, config: ShardConfig, folder: Path, on_bytes: OnBytes
) -> Meta:
    writer, records, tokens = ShardWriter(folder), RecordPipeline(file.name, config), 0
    groups: Counter[str] = Counter()
    highest: set[int] = set()
    chunks = records.select(formats.read(file, config.read_options), on_bytes)
    for rows, columns in _encode(cache, chunks, config):
        try:
            writer.add(rows, columns)
        except DataError as error:
            raise DataError(f"{file.name}, from row {rows[0]} on: {error}") from error
        if IDS in columns:
            tokens += len(columns[IDS].values)
        highest.update(_highest(columns[name]) for name in (IDS, TARGET) if name in columns)
        if config.group:
            groups.update(columns[GROUP].to_pylist())
        if len(groups) > MAX_GROUPS:
            raise DataError(
                f"column {config.group!r} of {file.name} has more values than the limit of "
                f"{MAX_GROUPS} for `expand`. Name another column, or keep some with `where`."
            )
    meta = {
        "rules": RULES,
        "tokens": tokens,
        "max_id": max(highest, default=None),
        "skipped": +records.skipped,
        "absent": records.absent,
        "lacking": sorted(records.columns.lacking),
        "warnings": sorted(records.findings.warnings),
        "corrections": sorted(records.findings.corrections),
    }
    return writer.finish() | meta | ({"groups": groups} if config.group else {})


def _highest(ids: pa.Array) -> int:
    return int(ids.values.to_numpy().max(initial=0))


def check_absent(metas: Sequence[Meta]) -> None:
    """A column that a source names may be missing from some of its files, but not from all."""
    for name in metas[0]["absent"]:
        causes = [meta["absent"].get(name) for meta in metas]
        if None not in causes and any(causes):
            raise DataError(next(filter(None, causes)))


def _encode(
    cache: Cache, chunks: Iterator[Chunk], config: ShardConfig
) -> Iterator[tuple[NDArray[np.int64], Columns]]:
    """Tokenize in the background, so that the cores stay busy while this thread reads."""
    pending: deque[tuple[NDArray[np.int64], Future[Columns], Columns]] = deque()
    ahead = _CHUNKS_AHEAD if "tokenizer" in config.encoder.settings() else 0
    with ThreadPoolExecutor(_ENCODERS) as threads:
        for chunk in chunks:
            indexes, encode = config.encoder.select(cache, chunk)
            if len(indexes):
                kept = chunk.take(indexes)
                pending.append((kept.rows, threads.submit(encode), _beside(kept, config)))
            if len(pending) > ahead:
                rows, future, beside = pending.popleft()
                yield rows, future.result() | beside
        for rows, future, beside in pending:
            yield rows, future.result() | beside


def _beside(chunk: Chunk, config: ShardConfig) -> Columns:
    """The group, and the columns that are served as they are."""
    served = config.casts if config.casts or config.encoder.columns else chunk.columns
    own = {IDS, MASK, TRUNCATED, *SERVED_AS, *([] if config.group else [GROUP])}
    if reserved := own.intersection(served):
        raise chunk.error(0, f"the column name {min(reserved)!r} is reserved. Rename the column.")
    return {name: chunk.array(name) for name in ([GROUP] if config.group else []) + [*served]}
