"""Joining slices of files into a frame's payload: in the server, or in a reader that reads direct.

Slices that are in memory are copied from maps, at the speed of memory. For those that are not, a
map is the worst way: it waits for one page after another, and reads far around each. So those are
read exactly, many at once.
"""

import ctypes
import mmap
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_VIEW_REACH, _INLINE_BYTES = 1 << 30, 12
_MANY_SLICES = 1024
"""Only a very fast reader gets frames of so many. No other has to import Arrow for its tokens."""
_LARGE_SLICE = 32 << 10
"""Slices of this mean size are large rows, whose reader has imported Arrow anyway."""
_OPEN_FILES = 64
_LONGEST_REQUEST = 128 << 10
"""Linux may drop what a request has beyond its disk's read-ahead, which is this by default."""
_PROBES, _PROBES_AFTER_A_MISS = 8, 64
_TRUST_PER_MAP, _LONGEST_TRUST = 5e-4, 0.25


def trusted_until(maps: int) -> float:
    """Return how long a look at a file holds: longer among many, so that looking stays cheap."""
    return time.monotonic() + min(maps * _TRUST_PER_MAP, _LONGEST_TRUST)


class FileId(NamedTuple):
    """A file as it was when the server mapped it."""

    path: str
    size: int
    mtime_ns: int

    def check(self, status: os.stat_result) -> None:
        """Raise OSError unless this is the status of the same file."""
        if (status.st_size, status.st_mtime_ns) != self[1:]:
            raise OSError(f"{self.path} is not the file that the server has opened")

    def open(self) -> int:
        """Return a descriptor, or raise OSError."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            self.check(os.fstat(descriptor))
        except OSError:
            os.close(descriptor)
            raise
        return descriptor


class Region(NamedTuple):
    """Some bytes. If they are a map, the file and where in it they begin."""

    data: memoryview
    file: FileId | None = None
    offset: int = 0


class Slices(NamedTuple):
    """A payload that is yet to be copied together."""

    regions: Sequence[Region]
    table: NDArray[np.int64]
    """Three rows, with a column for each slice: its region, its start and its stop."""

    @classmethod
    def whole(cls, regions: Sequence[Region]) -> "Slices":
        """Return all of each region."""
        sizes = [len(region.data) for region in regions]
        return cls(regions, np.array([range(len(sizes)), [0] * len(sizes), sizes], np.int64))

    @classmethod
    def chain(cls, parts: Sequence["Slices"]) -> "Slices":
        """Return some payloads end to end."""
        regions: list[Region] = []
        tables = [np.empty((3, 0), np.int64)]
        for part in parts:
            tables.append(part.table + np.array([[len(regions)], [0], [0]]))
            regions += part.regions
        return cls(regions, np.concatenate(tables, axis=1))

    @property
    def size(self) -> int:
        """The payload's bytes."""
        return int(self.table[2].sum() - self.table[1].sum())

    def views(self) -> list[memoryview]:
        """Return each slice. Nothing is read yet."""
        data = [region.data for region in self.regions]
        return [data[n][start:stop] for n, start, stop in zip(*self.table.tolist(), strict=True)]


def concatenate(slices: Slices) -> memoryview:
    """Return a copy of some slices, made with no work in Python for each and without the GIL.

    Arrow's binary views are such a list of slices, and casting them to plain binary joins them.
    """
    import pyarrow as pa

    numbers, starts, stops = slices.table
    # A view's offset has 31 bits, so a region is a buffer for each GiB at which a slice may start.
    buffers = [
        [pa.py_buffer(region.data[at:]) for at in range(0, len(region.data) + 1, _VIEW_REACH)]
        for region in slices.regions
    ]
    views = np.zeros((len(numbers), 4), "<i4")
    views[:, 0], views[:, 3] = stops - starts, starts % _VIEW_REACH
    views[:, 2] = np.cumsum([0, *map(len, buffers)])[numbers] + starts // _VIEW_REACH
    if (short := np.flatnonzero(views[:, 0] <= _INLINE_BYTES)).size:
        inline = Slices(slices.regions, slices.table[:, short]).views()
        views.view("S16")[short, 0] = [len(each).to_bytes(4, "little") + each for each in inline]
    parts = [None, pa.py_buffer(views), *chain.from_iterable(buffers)]
    joined = pa.Array.from_buffers(pa.binary_view(), len(views), parts).cast(pa.large_binary())
    return memoryview(joined.buffers()[2]).cast("B")


class NotInMemory(Exception):
    """A thread that must not wait for the disk would have to."""


class Gatherer:
    """Copies one stream's payloads together, each in the way that suits where it lies.

    To tell, it touches a few slices and sees whether that made the kernel read. So it works on any
    file system, and waits for one page at most.
    """

    def __init__(self) -> None:
        self.was_cold = False
        """Whether some of the last payload came from disk."""

    def is_cold(self, slices: Slices, *, may_wait: bool = True) -> bool:
        """Tell whether a payload has to come from disk or, unless it `may_wait`, raise."""
        probes = _PROBES_AFTER_A_MISS if self.was_cold else _PROBES
        self.was_cold, before = False, major_faults()
        for number, start, stop in slices.table.T[:: slices.table.shape[1] // probes + 1].tolist():
            if (region := slices.regions[number]).file and stop > start:
                region.data[(start + stop) // 2]
                if major_faults() > before:
                    self.was_cold = True
                    break
        if self.was_cold and not may_wait:
            raise NotInMemory
        return self.was_cold

    def gather(
        self, slices: Slices, before: bytes = b"", after: bytes = b"", *, may_wait: bool = True
    ) -> bytes | memoryview:
        """Return a payload between two other things. Raises OSError if a file has changed."""
        is_cold, faults = self.is_cold(slices, may_wait=may_wait), major_faults()
        joined: bytes | memoryview
        count, is_bare = slices.table.shape[1], not (before or after)
        if is_cold or count >= _MANY_SLICES or (is_bare and slices.size > count * _LARGE_SLICE):
            joined = read(slices) if is_cold else concatenate(slices)
            joined = joined if is_bare else b"".join([before, joined, after])
        else:
            joined = b"".join([before, *slices.views(), after])
        self.was_cold = is_cold or major_faults() > faults
        return joined


def read(slices: Slices) -> memoryview:
    """Return a payload from the files themselves, with many reads under way at once.

    The kernel is told of all the ranges before the first is waited for. That keeps a disk busier
    than threads do, and unlike a fault in a map, a read lets other threads run while it waits.
    They are taken in the order of the file, in which the disk's queue serves them too: in any
    other, this thread sleeps for one read after another, at half the rate.
    """
    payload, sizes = np.empty(slices.size, np.uint8).data, slices.table[2] - slices.table[1]
    table = np.array([*slices.table, np.cumsum(sizes) - sizes])[:, np.lexsort(slices.table[1::-1])]
    by_file: dict[FileId, list[tuple[memoryview, int]]] = {}
    for number, start, stop, place in zip(*table.tolist(), strict=True):
        data, file, offset = slices.regions[number]
        target = payload[place : place + stop - start]
        if file is None:
            target[:] = data[start:stop]
        elif stop > start:
            by_file.setdefault(file, []).append((target, offset + start))
    files = list(by_file)
    for first in range(0, len(files), _OPEN_FILES):
        with ExitStack() as stack:
            descriptors = {}
            for file in files[first : first + _OPEN_FILES]:
                descriptors[file] = file.open()
                stack.callback(os.close, descriptors[file])
                _ask_for(descriptors[file], by_file[file])
            for file, descriptor in descriptors.items():
                for target, offset in by_file[file]:
                    if os.preadv(descriptor, [target], offset) < len(target):
                        raise OSError(f"{file.path} has been cut short")
    return payload


def _ask_for(descriptor: int, reads: list[tuple[memoryview, int]]) -> None:
    if not hasattr(os, "posix_fadvise"):
        return
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    for target, offset in reads:
        for done in range(0, len(target), _LONGEST_REQUEST):
            size = min(len(target) - done, _LONGEST_REQUEST)
            os.posix_fadvise(descriptor, offset + done, size, os.POSIX_FADV_WILLNEED)


def major_faults() -> int:
    """Count the times that this thread has waited for the disk through a map."""
    import resource  # Windows has none, and the client must load there.

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_majflt


@cache
def libc() -> Any:
    """Return the C library, for what Python's `mmap` does only with a descriptor kept open."""
    library, pointer, size = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t
    library.mmap.argtypes = [pointer, size, *[ctypes.c_int] * 3, ctypes.c_long]
    library.mmap.restype = ctypes.c_ssize_t
    library.munmap.argtypes = [pointer, size]
    library.madvise.argtypes = [pointer, size, ctypes.c_int]
    return library


def advise_random(address: int, size: int) -> None:
    """Have a fault in a map read its own page, and not half a megabyte around it."""
    libc().madvise(address, size, mmap.MADV_RANDOM)
