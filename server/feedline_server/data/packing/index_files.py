"""Writing the files of a layout from its segments, a block at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline_server.data.cache.entries import Meta
from feedline_server.data.cache.sample_files import (
    BLOCK_PIECES,
    BLOCK_TOKENS,
    BOUNDS,
    BY_LENGTH,
    BY_RECORD,
    LENGTH_BOUNDS,
    LENGTH_PLACES,
    RAW_SEGMENT,
    SEGMENT,
    SEGMENTS,
)
from feedline_server.data.packing.segments import BLOCK, Ints, PackingConfig, Segments, arrange
from feedline_server.util.arrays import bounds_of, ranges

_IN_FILE_ORDER = "scratch.bin"


def append(path: Path, values: Any, dtype: DTypeLike = "<i8") -> None:
    with path.open("ab") as file:
        file.write(np.ascontiguousarray(values, dtype).data)


def write_pieces(folder: Path, blocks: Iterable[Segments]) -> Meta:
    """Write the table of `pack` with `repack`."""
    tokens, rest = 0, np.empty(0, np.int64)
    for segments in _written(folder / SEGMENTS, blocks):
        tokens += int(segments["length"].sum())
        lengths = np.concatenate([rest, segments["length"]])
        whole, rest = np.split(lengths, [len(lengths) - len(lengths) % BLOCK_PIECES])
        append(folder / BLOCK_TOKENS, whole.reshape(-1, BLOCK_PIECES).sum(axis=1))
    append(folder / BLOCK_TOKENS, [rest.sum()] if len(rest) else [])
    return {"tokens": tokens}


def write_rows(folder: Path, blocks: Iterable[Segments], packing: PackingConfig) -> Meta:
    """Write the segments in the order of their samples, and where each sample starts."""
    is_binned = packing.mode.shares_rows and not packing.mode.cuts_across_rows
    is_reordered = is_binned or len(packing.limits) > 1
    path = folder / (_IN_FILE_ORDER if is_reordered else SEGMENTS)
    tokens = sum(int(segments["length"].sum()) for segments in _written(path, blocks))
    segments = _mapped(path)
    by_record = _table(folder / BY_RECORD, len(segments)) if is_reordered else None
    buckets, done = [0] * len(packing.limits), 0
    for bucket, numbers, firsts in arrange(segments, packing):
        if by_record is not None:
            append(folder / SEGMENTS, segments.view(RAW_SEGMENT).take(numbers), RAW_SEGMENT)
            by_record[numbers] = done + np.arange(len(numbers))
        append(folder / BOUNDS, done + firsts)
        buckets[bucket] += len(firsts)
        done += len(numbers)
    append(folder / BOUNDS, [done])
    (folder / _IN_FILE_ORDER).unlink(missing_ok=True)
    if packing.repack:
        _write_lengths(folder, _mapped(folder / SEGMENTS)["length"])
    return {"samples": sum(buckets), "buckets": buckets, "tokens": tokens}


def _write_lengths(folder: Path, lengths: NDArray[Any]) -> None:
    """Sort the segments' numbers by length: count each length, then put each in its place."""
    blocks = {first: lengths[first : first + BLOCK] for first in range(0, len(lengths), BLOCK)}
    totals: Counter[int] = Counter()
    for block in blocks.values():
        distinct, counts = np.unique(block, return_counts=True)
        totals.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
    known = np.array(sorted(totals))
    bounds = bounds_of(np.array([totals[length] for length in known.tolist()], np.int64))
    append(folder / LENGTH_BOUNDS, bounds)
    by_length, free = _table(folder / BY_LENGTH, len(lengths)), bounds[:-1]
    for first, block in blocks.items():
        counts = np.bincount(np.searchsorted(known, block), minlength=len(known))
        places = np.empty(len(block), np.int64)
        places[np.argsort(block, kind="stable")] = ranges(free, counts)
        by_length[places] = first + np.arange(len(block))
        append(folder / LENGTH_PLACES, places)
        free = free + counts


def _written(path: Path, blocks: Iterable[Segments]) -> Iterator[Segments]:
    with path.open("wb") as file:
        for segments in blocks:
            file.write(segments.view(RAW_SEGMENT).data)
            yield segments


def _mapped(path: Path) -> Segments:
    if not (path.exists() and path.stat().st_size):
        return np.empty(0, SEGMENT)
    return np.asarray(np.memmap(path, SEGMENT, "r"))


def _table(path: Path, size: int) -> Ints:
    """Map a new file of numbers. It is written first, as a full disk would kill through a map."""
    for first in range(0, size, BLOCK):
        append(path, np.zeros(min(BLOCK, size - first), np.int64))
    return np.asarray(np.memmap(path, "<i8", "r+")) if size else np.empty(0, np.int64)
