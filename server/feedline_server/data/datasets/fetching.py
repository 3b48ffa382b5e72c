"""Bringing into memory just those pages of a map that are about to be read, many at once.

That is for what NumPy and Arrow read themselves: an index, masks, and small rows.
"""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline._gather import Gatherer, Slices, major_faults, read
from feedline_server.data.cache.maps import region_of
from feedline_server.data.cache.token_files import MaskOf
from feedline_server.data.datasets.segments import Ints, Segments
from feedline_server.order.arrays import distinct, groups

Extents = Iterator[list[Slices]]
"""Where some values lie, level by level. To find one level, the one before it has to be read."""

_SMALL_TABLE = 512 << 10
"""The kernel reads about so much around a fault, which suits a table that is no larger."""
_FIRST_LOT, _LOT_GROWTH = 8, 8
_NEAR_PAGES = 4
"""A disk gives the few pages between two sooner than it answers a second request."""


def as_table(buffer: pa.Buffer, dtype: Any) -> NDArray[Any]:
    """Return a map as an array whose `take` does not wait for one page after another."""
    array = np.frombuffer(buffer, dtype)
    return array.view(_Table) if array.nbytes > _SMALL_TABLE else array


class _Table(np.ndarray[Any, Any]):
    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]  # What comes out of it is a plain array.

    def take(self, places: Any) -> Any:  # type: ignore[override]
        """Take ever larger lots, and fetch the rest as soon as one has had to wait."""
        array = np.asarray(self)
        region, faults = region_of(array.view(np.uint8).data), major_faults()
        lots, done, size = [array[:0]], 0, _FIRST_LOT
        while done < len(places):
            if major_faults() > faults:
                pages = distinct(places[done:] * array.itemsize // mmap.PAGESIZE)
                is_first = np.r_[True, np.diff(pages) > _NEAR_PAGES, True]
                starts, stops = pages[is_first[:-1]], pages[is_first[1:]] + 1
                table = np.array([0 * starts, starts, stops]) * mmap.PAGESIZE
                _fetch(Slices([region], table.clip(max=array.nbytes)))
                size = len(places)
            lots.append(array.take(places[done : done + size]))
            done, size = done + size, size * _LOT_GROWTH
        return np.concatenate(lots)


def fetch_masks(segments: Segments, mask_of: MaskOf) -> None:
    """Fetch the masks of some segments, if they are not in memory."""
    starts, stops = segments["start"], segments["start"] + segments["length"]
    masks = Slices.chain(
        [
            _slices(mask, starts[places], stops[places])
            for file, places in groups(segments["file"].astype(np.int64))
            if (mask := mask_of(file)) is not None
        ]
    )
    _fetch_if_cold(masks)


def fetch_rows(columns: Sequence[Extents]) -> None:
    """Fetch what is not in memory of some columns' values."""
    for level in _side_by_side(columns):
        _fetch_if_cold(Slices.chain(level))


def extents_of(array: pa.Array, starts: Ints, stops: Ints) -> Extents:
    """Tell where some ranges of an array lie. What is left out is read when it is touched."""
    kind, types, buffers = array.type, pa.types, array.buffers()
    firsts, ends = starts + array.offset, stops + array.offset
    own = [_slices(buffers[0], firsts // 8, -(-ends // 8))] if buffers[0] else []
    is_large = kind in (pa.large_string(), pa.large_binary()) or types.is_large_list(kind)
    if is_large or kind in (pa.string(), pa.binary()) or types.is_list(kind):
        size = 8 if is_large else 4
        yield [*own, _slices(buffers[1], firsts * size, (ends + 1) * size)]
        offsets = np.frombuffer(buffers[1], f"<i{size}", array.offset + len(array) + 1)
        starts, stops = offsets.take([firsts, ends]).astype(np.int64)
        if kind.num_fields:
            yield from extents_of(array.values, starts, stops)
        elif buffers[2]:
            yield [_slices(buffers[2], starts, stops)]
    elif types.is_fixed_size_list(kind):
        yield own
        yield from extents_of(array.values, firsts * kind.list_size, ends * kind.list_size)
    elif types.is_struct(kind):
        yield own
        fields = map(array.field, range(kind.num_fields))
        yield from _side_by_side([extents_of(field, starts, stops) for field in fields])
    elif types.is_primitive(kind) and not types.is_null(kind) and buffers[1]:
        bits = kind.bit_width
        yield [*own, _slices(buffers[1], firsts * bits // 8, -(-ends * bits // 8))]


def _side_by_side(columns: Sequence[Extents]) -> Extents:
    return (list(chain(*level)) for level in zip_longest(*columns, fillvalue=list[Slices]()))


def _slices(data: memoryview | pa.Buffer, starts: Ints, stops: Ints) -> Slices:
    return Slices([region_of(data)], np.array([0 * starts, starts, stops], np.int64))


def _fetch_if_cold(slices: Slices) -> None:
    disk = Gatherer()
    disk.was_cold = True  # So it looks closely.
    if disk.is_cold(slices):
        _fetch(slices)


def _fetch(slices: Slices) -> None:
    with suppress(OSError):  # The map is what counts, and the next look at its file tells.
        read(slices)
