"""Direct reads: the server tells where a frame's payload lies, and the reader fetches it."""

import ctypes
import mmap
import os
import time
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from feedline._gather import FileId, Gatherer, Region, Slices, advise_random, libc, trusted_until
from feedline._wire import machine_id
from feedline.errors import InvalidError
from feedline.v1 import feedline_pb2 as pb

Direct = bool | str | os.PathLike[str] | None
_MOST_MAPS = 8192
_mapped: "weakref.WeakValueDictionary[FileId, Any]" = weakref.WeakValueDictionary()
"""A process's readers share their maps, as each new map pays a fault for every 64 KB it reads."""


def direct_request(direct: Direct) -> pb.Direct | None:
    """Return what a Loader's `direct` asks of the server."""
    if not isinstance(direct, bool | str | os.PathLike | None) or direct == "":
        raise InvalidError(f"direct must be True, False or the cache's folder, not {direct!r}.")
    can_map = hasattr(mmap, "MAP_SHARED")
    if direct and not can_map:
        raise InvalidError("Direct reads do not work on Windows. Remove `direct`.")
    if direct is False or not can_map:
        return None
    if direct is None:
        return pb.Direct(machine=machine_id())
    return pb.Direct(cache="" if direct is True else os.fspath(Path(direct).absolute()))


class DirectReader:
    """Gathers one stream's payloads, on its prefetch thread.

    A frame is copied out of the files as soon as it arrives, right after a look at whether each is
    still what the server has checked. Of many files, one that was just looked at is trusted.
    """

    def __init__(self) -> None:
        self._gatherer = Gatherer()
        self._maps: dict[tuple[bytes, int, int], tuple[Region, float]] = {}
        """By path, size and time: a map and until when it is trusted, the longest unseen first."""

    def payload(self, places: pb.Places, sent: memoryview) -> memoryview:
        """Return a frame's whole payload. Raises OSError if a file cannot be read here."""
        now = time.monotonic()
        regions = [Region(sent), *(self._region(file, now) for file in places.files)]
        table = np.frombuffer(places.slices, "<i8").reshape(3, -1)
        return memoryview(self._gatherer.gather(Slices(regions, table)))

    def _region(self, named: pb.Places.File, now: float) -> Region:
        region, until = self._maps.get(key := (named.path, named.size, named.mtime_ns), (None, 0))
        if region and now < until:
            return region
        file = FileId(os.fsdecode(named.path), named.size, named.mtime_ns)
        file.check(os.stat(file.path))  # noqa: PTH116
        if not self._maps.pop(key, None) and len(self._maps) >= _MOST_MAPS:
            del self._maps[next(iter(self._maps))]
        if not region:
            mapped = _mapped[file] = _mapped.get(file) or _map(file)
            region = Region(memoryview(mapped).cast("B").toreadonly(), file)
        self._maps[key] = region, trusted_until(len(self._maps))
        return region


def _map(file: FileId) -> Any:
    """A trainer may read more files than it may keep open, so this keeps no descriptor."""
    descriptor = file.open()
    try:
        address = libc().mmap(None, file.size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    finally:
        os.close(descriptor)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.path)
    advise_random(address, file.size)
    mapped = (ctypes.c_ubyte * file.size).from_address(address)
    # Not at exit, when a prefetch thread may still be reading.
    weakref.finalize(mapped, libc().munmap, address, file.size).atexit = False
    return mapped
