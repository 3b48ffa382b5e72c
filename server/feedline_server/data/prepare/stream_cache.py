"""Evicting the shards of streamed sources, so that they stay within `--cache-size`."""

import logging
import math
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from feedline_server.data.cache.entries import Cache, size_of
from feedline_server.data.cache.manifest import (
    BatchSchema,
    FileStats,
    SourceManifest,
    decode_schema,
)
from feedline_server.data.datasets import Dataset, open_dataset
from feedline_server.data.prepare.batch_schema import check_columns, check_values
from feedline_server.errors import DataError

DEFAULT_LIMIT = 100 * 10**9
_log = logging.getLogger(__name__)


class HeldShard:
    """A streamed file's entry, which no process evicts while this object lives."""

    def __init__(self, cache: Cache, key: str) -> None:
        if (hold := cache.hold("streams", key)) is None:
            raise FileNotFoundError(key)
        weakref.finalize(self, hold.close)
        meta = cache.meta("streams", key)
        self.stats = FileStats.model_validate(meta["count"])
        self.manifest = SourceManifest.model_validate(meta["pin"]) if self.stats.samples else None
        self.size: int = meta["size"]
        self._shared = cache
        self.cache = Cache(cache.folder("streams", key))
        """The entry is a small cache of its own, with the file's shard and layout."""

    def open(self, batch_schema: BatchSchema) -> Dataset | None:
        """Return its samples, if it has any, provided that they fit the job."""
        if self.manifest is None:
            return None
        (file,) = self.manifest.files
        try:
            check_columns(batch_schema, decode_schema(self.manifest.row_schema))
        except DataError as error:
            raise DataError(f"{file.path}: {error}") from error
        if batch_schema.row_schema:
            check_values(self.cache, file.path, file.shard, batch_schema, lambda _: None)
        return open_dataset(self.cache, batch_schema, self.manifest, self._shared)


class StreamCache:
    """Keeps the shards of streamed files within a size, by evicting the least recently used.

    Several replicas share the folder, so one that reads a shard holds a file lock on it, and no
    shard that is held or being written is evicted. The prefetcher's threads share it.
    """

    def __init__(self, cache: Cache, limit: int) -> None:
        self._cache, self.limit = cache, limit
        self._lock = threading.Lock()
        self._coming: list[Mapping[str, int]] = []
        self._sizes: dict[str, int] = {}
        self._largest, self._warned = 0, False

    def find(self, key: str) -> HeldShard | None:
        """Return an entry, if it is there and whole."""
        if self._cache.verify("streams", key):
            return None
        try:
            shard = HeldShard(self._cache, key)
        except FileNotFoundError:
            return None
        self._largest = max(self._largest, shard.size)
        return shard

    @contextmanager
    def room_for(self, downloads: Mapping[str, int]) -> Iterator[None]:
        """Keep room for some entries, given by key and input size, while they are made."""
        with self._lock:
            self._coming.append(downloads)
            self._shrink()
        try:
            yield
        finally:
            with self._lock:
                self._coming.remove(downloads)

    def _shrink(self) -> None:
        coming = {key: size for each in self._coming for key, size in each.items()}
        folders = {
            f: _used_at(f) for f in self._cache.entries("streams") if f.name[:32] not in coming
        }
        sizes = {f.name: self._sizes.get(f.name) or size_of(f) for f in folders}
        self._sizes = {name: size for name, size in sizes.items() if not name.endswith(".tmp")}
        # While an entry is made, the download lies beside it, and scratch files may.
        excess = sum(sizes.values()) - self.limit
        excess += sum(size + self._largest * 3 // 2 for size in coming.values())
        for folder in sorted(folders, key=folders.__getitem__):
            if excess > 0 and self._cache.evict(folder, math.inf, dry_run=False):
                excess -= sizes[folder.name]
        if excess > 0 and not self._warned:
            self._warned = True
            _log.warning(
                "The streamed shards in use need %s bytes more than --cache-size. Raise it.",
                f"{excess:,}",
            )


def _used_at(folder: Path) -> float:
    try:
        return folder.stat().st_mtime
    except FileNotFoundError:
        return 0
