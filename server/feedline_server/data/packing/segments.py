"""Where documents are cut, and which of the resulting segments share a row.

A segment is the run of one document inside one sample. Only positions are handled here, a block at
a time, so memory does not grow with the source.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.data.cache.sample_files import SEGMENT, take_segments
from feedline_server.data.cache.token_files import MaskOf, count_labelled
from feedline_server.data.packing.binpack import bin_lengths
from feedline_server.spec.modes import Mode
from feedline_server.spec.samples import Overlong

BLOCK = 1 << 18
"""`binpack` bins this many segments at a time, so the number is part of the cache's format."""

Segments = NDArray[Any]
Ints = NDArray[np.int64]
DOCUMENT = np.dtype(
    [
        *(("start", "<i8"), ("record", "<i8"), ("length", "<i8"), ("file", "<i4")),
        *(("labelled", "<i4"), ("truncated", "i1")),
    ],
    align=True,
)
"""`labelled` is the number of its labels, if those are apart from its tokens, and `truncated` tells
whether it was shortened as it was tokenized. Each is `UNSTATED` where that does not apply."""
UNSTATED = -1


@dataclass(frozen=True)
class PackingConfig:
    """All that decides how a source's documents become samples."""

    mode: Mode
    limits: tuple[int, ...]
    """The length limit of each bucket, ascending. Other modes have one: `seq_len`."""
    overlong: Overlong | None = None
    repack: bool = False
    max_piece: int | None = None
    """In `pack` with `repack`. The layout is then a table of pieces, and ignores `limits`."""

    @property
    def without_repack(self) -> "PackingConfig":
        """How an evaluation set is laid out."""
        return replace(self, repack=False, max_piece=None)


def cut(
    blocks: Iterable[NDArray[Any]],
    packing: PackingConfig,
    mask_of: MaskOf | None,
    skipped: Counter[str],
) -> Iterator[Segments]:
    """The segments of some documents that are served, in file order. The rest is counted."""
    width, position = packing.max_piece or packing.limits[-1], 0
    is_stream = packing.mode.cuts_across_rows and not packing.max_piece
    for documents in blocks:
        lengths = documents["length"]
        columns = np.zeros(len(documents), np.int64)  # where in its first row each starts
        if is_stream:
            columns = (position + np.cumsum(lengths) - lengths) % width
            position += int(lengths.sum())
        counts = -(-(columns + lengths) // width)
        overlong = counts > 1
        if documents["truncated"][0] != UNSTATED:
            overlong = (documents["truncated"] == 1) & (counts > 0)
            skipped["empty"] += int((counts == 0).sum())
        if packing.overlong == "drop":
            skipped["overlong"] += int(overlong.sum())
        if packing.overlong in ("drop", "truncate"):
            counts[overlong] = packing.overlong == "truncate"
        has_answers = documents["labelled"][0] != UNSTATED
        for owners, nth in _enumerate(counts):
            grid = nth * width - columns[owners]
            segments = _parts(documents, owners, grid, grid + width)
            segments["labelled"] = (
                documents["labelled"][owners] if has_answers else count_labelled(segments, mask_of)
            )
            is_truncated = overlong[owners]
            if (mask_of or has_answers) and not packing.mode.cuts_across_rows:
                kept = np.flatnonzero(segments["labelled"] > 0)
                reason = "unlabelled_piece" if packing.overlong == "split" else "unlabelled"
                skipped[reason] += len(segments) - len(kept)
                segments, is_truncated = take_segments(segments, kept), is_truncated[kept]
            if packing.overlong == "truncate":
                skipped["truncated"] += int(is_truncated.sum())
            yield segments


def _enumerate(counts: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Each segment's document and its place in it, in blocks: one document may have any number."""
    ends = np.cumsum(counts)
    for first in range(0, ends[-1], BLOCK):
        numbers = np.arange(first, min(first + BLOCK, ends[-1]))
        owners = np.searchsorted(ends, numbers, side="right")
        yield owners, numbers - ends[owners] + counts[owners]


def _parts(documents: NDArray[Any], owners: Ints, starts: Ints, stops: Ints) -> Segments:
    """Return as much of each document as lies between two offsets in it."""
    segments, starts = np.zeros(len(owners), SEGMENT), np.maximum(starts, 0)
    segments["start"] = documents["start"][owners] + starts
    segments["length"] = np.minimum(stops, documents["length"][owners]) - starts
    segments["file"], segments["record"] = documents["file"][owners], documents["record"][owners]
    return segments


def arrange(segments: Segments, packing: PackingConfig) -> Iterator[tuple[int, Ints, Ints]]:
    """Yield the samples in the order of their numbers, a block of segments at a time.

    Each item has a bucket, the numbers of some segments, and where samples start among those.
    """
    limits, position = packing.limits, 0
    for bucket in range(len(limits)):
        for first in range(0, len(segments), BLOCK):
            block = segments[first : first + BLOCK]
            lengths, order = block["length"].astype(np.int64), np.arange(len(block))
            if packing.mode.cuts_across_rows:
                firsts = np.flatnonzero((position + np.cumsum(lengths) - lengths) % limits[0] == 0)
                position += int(lengths.sum())
            elif packing.mode.shares_rows:
                order, firsts = bin_lengths(lengths, limits[0])
            else:  # Only a target can have more labels than its input has tokens.
                longer = np.maximum(lengths, block["labelled"])
                order = order[np.searchsorted(limits[:-1], longer) == bucket]
                firsts = np.arange(len(order))
            yield bucket, first + order, firsts
