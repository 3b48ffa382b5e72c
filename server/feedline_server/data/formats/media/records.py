"""Gathering records that hold whole files into chunks."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from feedline_server.data.formats.base import CHUNK_BYTES, CHUNK_ROWS, Chunk, InputFile

_CHUNK_CELLS = 1 << 20


class Record(NamedTuple):
    row: int
    values: dict[str, Any]
    size: int
    done: int
    """About how many bytes of the input lie behind."""


def in_chunks(file: InputFile, records: Iterable[Record]) -> Iterator[Chunk]:
    """A column that a record lacks is null in it."""
    held: list[Record] = []
    names: dict[str, None] = {}
    size = 0
    for record in chain(records, [None]):
        if record:
            held.append(record)
            names |= dict.fromkeys(record.values)
            size += record.size
        is_full = len(held) >= CHUNK_ROWS or len(held) * len(names) >= _CHUNK_CELLS
        if held and (not record or is_full or size >= CHUNK_BYTES):
            columns = {name: [each.values.get(name) for each in held] for name in names}
            rows = np.array([each.row for each in held], np.int64)
            yield Chunk(file.name, columns, rows, held[-1].done)
            held, names, size = [], {}, 0


def left_out(file: InputFile, bad: int) -> Chunk:
    """Return a chunk that only counts bad records."""
    return Chunk(file.name, {}, np.empty(0, np.int64), 0, skipped={"bad": bad})
