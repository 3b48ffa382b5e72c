"""A content-addressed store of folders, each of which is whole or absent."""

import fcntl
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, Literal, TypeVar, get_args

import pyarrow as pa
import xxhash

from feedline_server.data.cache.checksums import META, Contents, OnRead, unreadable
from feedline_server.data.cache.checksums import Meta as Meta
from feedline_server.data.cache.locks import is_at, locked, remove
from feedline_server.data.cache.locks import staging as staging
from feedline_server.errors import Damaged, DataError
from feedline_server.util.files import write_atomically

FORMAT_VERSION = 2
"""The highest version of an entry. Each stores its own, which selects the code that reads it.

An entry is written as version 1 unless it states a later one, so that an earlier release refuses
only what it would misread.
"""
_KEY_SALT = 1
"""Keys are in fingerprints and so in checkpoints. This stays when the format's version rises."""

Kind = Literal["shards", "layouts", "tokenizers", "streams"]
Entry = tuple[Kind, str]
KEY = re.compile("[0-9a-f]{32}")
SMALL_ENTRY = 16 << 20
"""Bytes up to which an entry's files are hashed when they are opened."""
_FOLDER = re.compile(rf"{KEY.pattern}((\.\w+)?\.tmp)?")
_Reader = TypeVar("_Reader")
_unwritten_marks: dict[str, str] = {}
"""The marks of damage that this process could not write, as on a read-only cache."""


def cache_key(*parts: object) -> str:
    """The key of whatever these JSON values determine."""
    return xxhash.xxh3_128_hexdigest(json.dumps([_KEY_SALT, *parts], sort_keys=True).encode())


@lru_cache(maxsize=64)
def _folder(root: Path, kind: Kind, key: str) -> Path:
    """Opening an entry asks for this a dozen times, and paths are slow to join."""
    return root.joinpath(kind, key)


class Cache:
    """The folder of prepared data. An entry is a folder, named by a hash of its inputs.

    Many processes fill one cache, and any may be killed while it writes. So an entry is built under
    a lock in a draft folder, synced, then renamed, and readers find it whole or not at all. Whoever
    finds one damaged marks it, and every process then takes it for missing. A cache holds nothing
    but its path: any thread may use it, and it is sent to workers.
    """

    def __init__(self, root: Path) -> None:
        self.root = Path(root).absolute()

    def folder(self, kind: Kind, key: str) -> Path:
        return _folder(self.root, kind, key)

    def has(self, kind: Kind, key: str) -> bool:
        """Tell whether an entry exists, and is whole as far as the sizes of its files tell."""
        return self.fault(kind, key) is None

    def touch(self, kind: Kind, key: str) -> bool:
        """Mark an entry as just used, so that pruning spares it, and tell whether it exists."""
        with suppress(OSError):
            os.utime(self.folder(kind, key))
        return self.has(kind, key)

    def build(
        self,
        kind: Kind,
        key: str,
        write: Callable[[Path], Meta],
        waiting: Callable[[], None] = lambda: None,
    ) -> None:
        """Make the entry unless it exists. `write` fills a folder and returns its description.

        `waiting` is called now and then while another process is making it.
        """
        with staging(self.folder(kind, key), waiting) as draft:
            if not self.touch(kind, key):
                self.publish(kind, key, draft, write(draft))

    def publish(self, kind: Kind, key: str, draft: Path, meta: Meta) -> None:
        """Make a draft from `staging` an entry, and durable."""
        final = self.folder(kind, key)
        (draft / META).write_bytes(Contents.of(draft, {"version": 1, **meta}).encode())
        for path in (*draft.iterdir(), draft):
            _sync(path)
        if self.has(kind, key):  # Another process took over while this one was frozen.
            return
        self.discard(kind, key)
        try:
            draft.rename(final)
        except OSError:
            if not self.has(kind, key):
                raise
        _sync(final.parent)

    def discard(self, kind: Kind, key: str) -> None:
        """Remove an entry that is of no use, even if some process holds it."""
        folder = self.folder(kind, key)
        with suppress(FileNotFoundError):
            remove(folder.rename(folder.with_suffix(f".{uuid.uuid4().hex}.tmp")))
        for marker in [marker for marker in _unwritten_marks.copy() if str(folder) in marker]:
            _unwritten_marks.pop(marker, None)

    def annotate(self, kind: Kind, key: str, notes: Meta) -> None:
        """Add to the description of an entry, under its lock. Its files stay as they are."""
        contents = self.contents(kind, key)
        annotated = replace(contents, meta=contents.meta | notes)
        write_atomically(self.folder(kind, key) / META, annotated.encode())

    def meta(self, kind: Kind, key: str) -> Meta:
        return self.contents(kind, key).meta

    def contents(self, kind: Kind, key: str) -> Contents:
        path = self.folder(kind, key) / META
        try:
            contents = Contents.decode(path.read_bytes())
        except OSError as error:
            raise self.lost(kind, key, unreadable(path, error)) from error
        except ValueError as error:
            raise self.lost(kind, key, f"{path} is not as it was written") from error
        if (version := contents.meta.get("version")) not in range(1, FORMAT_VERSION + 1):
            raise DataError(
                f"Cache entry {self.folder(kind, key)} has format version {version}, "
                f"and this release reads up to {FORMAT_VERSION}. Use the release that wrote it."
            )
        return contents

    def fault(self, kind: Kind, key: str) -> str | None:
        """Say what is wrong with an entry, as far as shows without reading its data."""
        return self._mark(kind, key) or self._first_fault(kind, key, None)

    def verify(self, kind: Kind, key: str, on_read: OnRead = lambda _: None) -> str | None:
        """Read a whole entry and say what is wrong with it. Sets or lifts its mark."""
        if fault := self._first_fault(kind, key, None):
            return fault
        if fault := self._first_fault(kind, key, on_read):
            self.condemn(kind, key, fault)
        elif self._mark(kind, key):
            if not self.contents(kind, key).has_checksums:
                return self._mark(kind, key)  # Nothing can show that it is whole.
            _unwritten_marks.pop(str(self.marker(kind, key)), None)
            with suppress(OSError):
                self.marker(kind, key).unlink()
        return fault

    def check_file(self, kind: Kind, key: str, name: str, *, whole: bool = False) -> None:
        """Raise unless a file may be used. It is hashed if its entry is small, or if `whole`."""
        if mark := self._mark(kind, key):
            raise self.lost(kind, key, mark)
        contents = self.contents(kind, key)
        if contents.files and name not in contents.files:
            raise KeyError(name)  # The record that names it is at fault, and not the entry.
        on_read = (lambda _: None) if whole or contents.size <= SMALL_ENTRY else None
        if fault := contents.fault(self.folder(kind, key) / name, on_read):
            raise self.condemn(kind, key, fault)

    def condemn(self, kind: Kind, key: str, fault: str) -> Damaged:
        """Mark an entry as damaged, for every process, and return the error that says so."""
        marker = self.marker(kind, key)
        try:
            if self.has(kind, key):  # What anyone can see needs no mark.
                marker.write_text(fault)
        except FileNotFoundError:
            pass
        except OSError:
            _unwritten_marks[str(marker)] = fault
        return self.lost(kind, key, fault)

    def marker(self, kind: Kind, key: str) -> Path:
        return self.folder(kind, key) / "damaged"

    @staticmethod
    def is_marked(marker: str) -> bool:
        return marker in _unwritten_marks or os.access(marker, os.F_OK)

    def _mark(self, kind: Kind, key: str) -> str | None:
        marker = self.marker(kind, key)
        with suppress(OSError):
            return marker.read_text(errors="replace") or f"{marker} says so"
        return _unwritten_marks.get(str(marker))

    def _first_fault(self, kind: Kind, key: str, on_read: OnRead | None) -> str | None:
        folder = self.folder(kind, key)
        try:
            contents = self.contents(kind, key)
        except Damaged as error:
            return error.fault
        faults = [contents.fault(folder / name, on_read) for name in contents.files]
        if kind == "streams" and (pin := contents.meta.get("pin")):
            inner: list[Entry] = [("shards", pin["files"][0]["shard"]), ("layouts", pin["layout"])]
            own = Cache(folder)
            faults += [own._mark(*e) or own._first_fault(*e, on_read) for e in inner if e[1]]
        return next(filter(None, faults), None)

    def reader(self, kind: Kind, key: str, by_version: Mapping[int, _Reader]) -> _Reader:
        """Choose the code that reads an entry: the last one whose version the entry has reached."""
        version = self.meta(kind, key)["version"]
        return by_version[max(first for first in by_version if first <= version)]

    def map(self, kind: Kind, key: str, name: str) -> pa.Buffer:
        """Map one file of an entry. The map outlives its descriptor, so none stays open."""
        path = self.folder(kind, key) / name
        try:
            with pa.memory_map(str(path)) as file:
                return file.read_buffer()
        except FileNotFoundError as error:
            raise self.lost(kind, key, unreadable(path, error)) from error

    def hold(self, kind: Kind, key: str) -> BinaryIO | None:
        """If an entry exists, keep every process from evicting it until the result is closed."""
        path = self.folder(kind, key) / META
        with ExitStack() as stack, suppress(FileNotFoundError):
            file = stack.enter_context(path.open("rb"))
            fcntl.flock(file, fcntl.LOCK_SH)
            if self.touch(kind, key) and is_at(file.fileno(), path):
                stack.pop_all()
                return file
        return None

    def entries(self, *kinds: Kind) -> Iterator[Path]:
        """The folder of each entry, and of each draft: one being written, or left by a crash."""
        for kind in kinds or get_args(Kind):
            yield from _entry_folders(self.root / kind)

    def keys(self) -> Iterator[Entry]:
        """The kind and key of each entry."""
        for kind in get_args(Kind):
            yield from ((kind, folder.name) for folder in self.entries(kind) if not folder.suffix)

    def evict(self, folder: Path, unused_since: float, *, dry_run: bool) -> bool:
        """Remove one of `entries`, unless it is locked or held, or has been used since a time."""
        draft = folder.with_suffix(".tmp")
        with suppress(FileNotFoundError, BlockingIOError), locked(folder.with_suffix(".lock")):
            # It is closed before it is removed, or NFS would keep it as .nfsXXXX.
            with ExitStack() as stack:
                if (meta := folder / META).exists():
                    held = stack.enter_context(meta.open("r+b"))
                    fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if folder.stat().st_mtime > unused_since:
                    return False
                if dry_run:
                    return True
                if folder != draft:
                    remove(draft)
                folder.rename(draft)  # Nobody finds half an entry, even if this process is killed.
                if draft.stat().st_mtime > unused_since:  # `touch` takes no lock.
                    draft.rename(folder)
                    return False
            remove(draft)
            return True
        return False

    def remove_idle_locks(self) -> None:
        """Remove the lock files that killed processes and earlier releases have left."""
        for path in self.root.glob("*/*.lock"):
            if KEY.match(path.name):
                with suppress(BlockingIOError), locked(path):
                    pass

    def lost(self, kind: Kind, key: str, fault: str = "it is gone") -> Damaged:
        return Damaged(
            f"Cache entry {self.folder(kind, key)} is missing or damaged: {fault}. Use the --cache "
            "that the job was prepared in, or build it again with `feedline prepare --job NAME`.",
            fault,
        )


def _entry_folders(parent: Path) -> list[Path]:
    with suppress(FileNotFoundError), os.scandir(parent) as members:
        folders = (member.name for member in members if member.is_dir(follow_symlinks=False))
        return [parent / n for n in sorted(folders) if _FOLDER.fullmatch(n)]
    return []


def size_of(folder: Path) -> int:
    """The bytes in an entry, or none if it has just been renamed."""
    with suppress(FileNotFoundError):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return 0


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
