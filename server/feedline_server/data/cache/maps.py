"""The process's memory maps: one for a file however many sources read it, and only so many."""

import mmap
import os
import threading
import time
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import pyarrow as pa

from feedline._gather import FileId, Region, advise_random, libc, trusted_until
from feedline_server.data.cache.checksums import unreadable
from feedline_server.data.cache.entries import Cache, Kind
from feedline_server.errors import Damaged

MOST_MAPS = 16_384
"""Linux allows a process 65,530."""

_T = TypeVar("_T")
_lock = threading.Lock()
_files: "WeakValueDictionary[str, MappedFile]" = WeakValueDictionary()
_mapped: "WeakValueDictionary[str, MappedFile]" = WeakValueDictionary()
"""Those that have a map, the oldest first."""
_by_address: "WeakValueDictionary[int, MappedFile]" = WeakValueDictionary()
_addresses: list[int] = []
"""Where maps begin, in order. Some of those have ended."""


def mapped_file(cache: Cache, kind: Kind, key: str, name: str) -> "MappedFile":
    """Return the process's one handle on a file of an entry."""
    return shared(_EntryFile(cache, kind, key, name))


def shared(file: "MappedFile") -> "MappedFile":
    """Return the process's one handle like this one. Its map ends when nothing refers to it."""
    with _lock:
        return _files.setdefault(file.identity, file)


def region_of(data: memoryview | pa.Buffer) -> Region:
    """Return some bytes and, if they lie in a map, where they are in its file."""
    buffer = data if isinstance(data, pa.Buffer) else pa.py_buffer(data)
    view, address = memoryview(buffer).cast("B"), buffer.address
    with _lock:
        place = bisect_right(_addresses, address)
        file = _by_address.get(_addresses[place - 1]) if place else None
    return (file and file.locate(view, address)) or Region(view)


def map_unread(path: str) -> pa.Buffer:
    """Map a file, and keep no descriptor. Asked for all of it, Arrow would read megabytes ahead."""
    with pa.memory_map(path) as file:
        first = file.read_buffer(1)
        return pa.foreign_buffer(first.address, file.size(), first) if first.size else first


def unmap_removed() -> None:
    """End the maps of removed files, as each keeps its file's space on the disk."""
    with _lock:
        files = list(_mapped.values())
    for file in files:
        if not os.access(file.path, os.F_OK):
            with _lock:
                _mapped.pop(file.identity, None)
                file.unmap()


class MappedFile(ABC):
    """A file that is mapped when it is read. Any thread may use it.

    To touch a map past the end of a shortened file kills the process. So readers keep no view for
    longer than a frame, and each read first looks whether the file is still what was mapped. One
    that has been built again is mapped again, and one that is damaged raises.
    """

    def __init__(self, path: str, identity: str) -> None:
        self.path, self.identity = path, identity
        self._views: dict[Hashable, Any] = {}

    def read(self, parse: Callable[..., _T], *arguments: Hashable) -> _T:
        """Return `parse(buffer, *arguments)`, which is worked out once for each map."""
        self._look()
        views = self._views
        if (view := views.get((parse, arguments))) is None:
            if (buffer := views.get(None)) is None:
                views[FileId], buffer = self._map()
                views[None] = buffer
            advise_random(buffer.address, buffer.size)  # A header or a footer is only a page.
            try:
                view = views[parse, arguments] = parse(buffer, *arguments)
            except (pa.ArrowInvalid, OSError) as error:
                raise self._damaged(f"{self.path} cannot be parsed") from error
            if advise_random not in views:
                libc().madvise(buffer.address, buffer.size, mmap.MADV_NORMAL)
        return view

    def locate(self, view: memoryview, address: int) -> Region | None:
        """Return the region of some bytes, if its map has them. They will be read at random."""
        views = self._views
        buffer, file = views.get(None), views.get(FileId)
        if buffer is None or not 0 <= address - buffer.address <= buffer.size - len(view):
            return None
        if advise_random not in views:
            views[advise_random] = True
            advise_random(buffer.address, buffer.size)
        return Region(view, file, address - buffer.address)

    def unmap(self) -> None:
        """Let the map end with the last view that is in use."""
        self._views = {}

    def _map(self) -> tuple[FileId | None, pa.Buffer]:
        file = None
        with suppress(OSError):  # Then opening it fails too, and says why.
            status = os.stat(self.path)  # noqa: PTH116
            file = FileId(self.path, status.st_size, status.st_mtime_ns)
        buffer = self._open()
        with _lock:
            ended = (bisect_left(_addresses, buffer.address + n) for n in (0, buffer.size or 1))
            _addresses[slice(*ended)], _by_address[buffer.address] = [buffer.address], self
            _mapped.pop(self.identity, None)
            while len(_mapped) >= MOST_MAPS:
                if oldest := _mapped.pop(next(iter(_mapped), ""), None):
                    oldest.unmap()
            _mapped[self.identity] = self
        return file, buffer

    @abstractmethod
    def _look(self) -> None:
        """Unmap the file if it has been replaced, and raise if it may not be read."""

    @abstractmethod
    def _open(self) -> pa.Buffer: ...

    @abstractmethod
    def _damaged(self, fault: str) -> Damaged: ...


class _EntryFile(MappedFile):
    def __init__(self, cache: Cache, kind: Kind, key: str, name: str) -> None:
        path = str(cache.folder(kind, key) / name)
        super().__init__(path, path)
        self._cache, self._kind, self._key, self._name = cache, kind, key, name
        self._marker = str(cache.marker(kind, key))
        self._stamp: tuple[int, int, int] | None = None
        self._trusted_until = 0.0

    def _look(self) -> None:
        if time.monotonic() <= self._trusted_until:
            return
        stamp = None
        with suppress(OSError):
            status = os.stat(self.path)  # noqa: PTH116
            stamp = status.st_ino, status.st_size, status.st_mtime_ns
        if stamp is None or stamp != self._stamp or self._cache.is_marked(self._marker):
            earlier, self._stamp, self._views = self._stamp, None, {}
            if stamp and earlier and stamp[:2] == earlier[:2] and stamp != earlier:
                # It may be too large to hash while a frame waits. `verify` lifts the mark.
                raise self._damaged(f"{self.path} was written to")
            self._cache.check_file(self._kind, self._key, self._name)
            self._stamp = stamp
        self._trusted_until = trusted_until(len(_mapped))

    def _open(self) -> pa.Buffer:
        try:
            return map_unread(self.path)
        except FileNotFoundError as error:
            fault = unreadable(Path(self.path), error)
            raise self._cache.lost(self._kind, self._key, fault) from error

    def _damaged(self, fault: str) -> Damaged:
        return self._cache.condemn(self._kind, self._key, fault)
