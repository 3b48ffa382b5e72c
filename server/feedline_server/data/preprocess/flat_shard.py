"""The shard of a token file: where its documents are and, unless it is read in place, its ids."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.data.cache.entries import Meta
from feedline_server.data.cache.manifest import RULES, encode_schema
from feedline_server.data.cache.shard_files import (
    FLAT_IDS,
    FLAT_MASK,
    IDS,
    LENGTH,
    MASK,
    START,
    ShardWriter,
)
from feedline_server.data.formats import ReadOptions
from feedline_server.data.formats.token_files import Spans, TokenFile, read_numbers
from feedline_server.data.formats.token_files.base import SCANNED_IDS
from feedline_server.data.progress import OnBytes
from feedline_server.errors import DataError
from feedline_server.spec.source import MAX_ID
from feedline_server.util.arrays import bounds_of

_NEVER_SPLIT = (
    "A file has no id {id} before its end, so `split_on` leaves it one document. If it has "
    "several, correct `split_on` or `dtype`."
)


def write_flat_shard(
    tokens: TokenFile, options: ReadOptions, folder: Path, on_bytes: OnBytes
) -> Meta:
    """Fill an entry's folder, a block at a time."""
    highest, is_sound = _scan(tokens, on_bytes)
    mask = tokens.mask if _hides_any(tokens) else None
    narrow = 2 if highest < 1 << 16 else 4
    dtype = np.dtype(f"<u{tokens.dtype.itemsize if options.in_place else narrow}")
    writer, skipped, total, last_row = ShardWriter(folder), Counter[str](), 0, 0
    for block in tokens.documents:
        is_bad = np.zeros(len(block[0]), np.bool_) if is_sound else _bad(tokens, block, options)
        is_kept, last_row = ~is_bad & (block[2] > 0), block[0][-1]
        skipped.update(bad=int(is_bad.sum()), empty=int((block[2] == 0).sum()))
        rows, starts, lengths = (each[is_kept] for each in block)
        if not options.in_place:
            for start, count in _runs(starts, lengths):
                _append(folder / FLAT_IDS, tokens.ids(start, count).astype(dtype))
                if mask:
                    _append(folder / FLAT_MASK, read_numbers(mask, "u1", start, count))
            starts = total + bounds_of(lengths)[:-1]
        writer.add(rows, {START: pa.array(starts), LENGTH: pa.array(lengths)})
        total += int(lengths.sum())
    fields = [(IDS, pa.large_list(pa.from_numpy_dtype(dtype)))]
    fields += [(MASK, pa.large_list(pa.uint8()))] if mask else []
    is_unsplit = options.split_on is not None and not last_row
    return writer.finish() | {
        "version": 2,
        "schema": encode_schema(pa.schema(fields)),
        "flat": {
            "in_place": options.in_place,
            "dtype": dtype.str,
            "offset": tokens.offset if options.in_place else 0,
            "mask": mask and mask.format,
        },
        "rules": RULES,
        "tokens": total,
        "max_id": highest,
        "skipped": +skipped,
        "absent": {},
        "lacking": [],
        "warnings": [_NEVER_SPLIT.format(id=options.split_on)] if is_unsplit else [],
        "corrections": [],
    }


def _blocks(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((first, min(SCANNED_IDS, stop - first)) for first in range(start, stop, SCANNED_IDS))


def _are_ids(numbers: NDArray[Any]) -> NDArray[np.bool_]:
    return (numbers >= 0) & (numbers <= min(MAX_ID, np.iinfo(numbers.dtype).max))


def _scan(tokens: TokenFile, on_bytes: OnBytes) -> tuple[int, bool]:
    """Return the highest id, and whether all the numbers are ids."""
    highest, is_sound = 0, True
    for start, count in _blocks(0, tokens.count):
        ids = tokens.ids(start, count)
        top = int(ids.max())
        if top > MAX_ID or (ids.dtype.kind == "i" and ids.min() < 0):
            top, is_sound = int(ids[_are_ids(ids)].max(initial=0)), False
        highest = max(highest, top)
        on_bytes((start + count) * tokens.dtype.itemsize)
    return highest, is_sound


def _hides_any(tokens: TokenFile) -> bool:
    hides = False
    if (mask := tokens.mask) is not None:
        for start, count in _blocks(0, tokens.count):
            flags = read_numbers(mask, "u1", start, count)
            if flags.max() > 1:
                raise DataError(
                    f"{mask.name} holds {flags.max()}, and a mask has only 0 and 1. Write it "
                    "again, or remove it to label every token."
                )
            hides |= not flags.min()
    return hides


def _bad(tokens: TokenFile, block: Spans, options: ReadOptions) -> NDArray[np.bool_]:
    """Tell which documents hold a number that is no id. Raises unless those are to be skipped."""
    rows, starts, lengths = block
    is_bad = np.zeros(len(rows), np.bool_)
    for start, count in _blocks(starts[0], starts[-1] + lengths[-1]):
        ids = tokens.ids(start, count)
        places = np.flatnonzero(~_are_ids(ids))
        owners = np.searchsorted(starts, start + places, side="right") - 1
        if len(places) and not options.skip_bad:
            hint = "Correct `dtype`, or" if options.dtype else "Or"
            raise DataError(
                f"{tokens.file.name}, row {rows[owners[0]]}: {ids[places[0]]} is not a token id. "
                f"Ids are integers from 0 to {MAX_ID}. {hint} set `on_bad_record: skip`."
            )
        is_bad[owners] = True
    return is_bad


def _runs(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """Cover some documents with as few reads as memory allows."""
    stops = starts + lengths
    opens = starts != np.append(-1, stops)[:-1]
    for start, stop in zip(starts[opens], stops[np.roll(opens, -1)], strict=True):
        yield from _blocks(start, stop)


def _append(path: Path, values: NDArray[Any]) -> None:
    with path.open("ab") as file:
        file.write(values.data)
