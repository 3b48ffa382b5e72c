"""The files of a shard. Each is one Arrow record batch: row numbers, then the columns kept.

A flat shard (version 2) has its ids in one file apart, its own or the user's, and its record
batches say where each document is in that. `token_files.py` reads the ids of both kinds.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline_server.data.cache.checksums import part_name
from feedline_server.data.cache.entries import Cache, Meta
from feedline_server.data.cache.manifest import encode_schema
from feedline_server.data.cache.maps import MappedFile, mapped_file
from feedline_server.data.schema import conform, describe, unify
from feedline_server.util.arrays import bounds_of, find_runs, ranges

IDS = "feedline:ids"
"""In token modes, the first column: each document's ids."""
MASK = "feedline:mask"
"""Beside each id: 1 if it is labelled. A record without one is labelled throughout."""
TARGET = "feedline:target"
"""The ids of the record's `target`."""
LABEL = "feedline:label"
"""The record's `label`, as a number."""
TYPES = "feedline:types"
"""For a `text_pair`, beside each id: its token type."""
TRUNCATED = "feedline:truncated"
"""Whether the record was shortened as it was tokenized. Only those never split have it."""
SERVED_AS = {TARGET: "labels", LABEL: "labels", TYPES: "token_type_ids"}
"""The field of a batch that each of these columns becomes."""
GROUP = "feedline:group"
"""The record's value of the `expand` column, as a string. It is never served."""
START, LENGTH = "feedline:start", "feedline:length"
"""In a flat shard, in place of the ids: where they are in its token file."""
FLAT_IDS, FLAT_MASK = "ids.bin", "mask.bin"

_RowsAndColumns = tuple[NDArray[np.int64], pa.RecordBatch]

PART_BYTES = 32 << 20
_T = TypeVar("_T")


class ShardWriter:
    """Gathers chunks into shard files, and learns the tightest schema that holds them all."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._schema: pa.Schema | None = None
        self._rows: list[NDArray[np.int64]] = []
        self._batches: list[pa.RecordBatch] = []
        self._bytes = 0
        self._sizes: list[int] = []

    def add(self, rows: NDArray[np.int64], columns: dict[str, pa.Array]) -> None:
        if not len(rows):
            return
        schema = pa.schema([describe(name, array) for name, array in columns.items()])
        self._schema = schema if self._schema is None else unify([self._schema, schema])
        batch = pa.record_batch(columns) if columns else no_columns(len(rows))
        self._rows.append(rows)
        self._batches.append(batch)
        self._bytes += batch.nbytes + rows.nbytes
        if self._bytes >= PART_BYTES:
            self._flush()

    def finish(self) -> Meta:
        self._flush()
        served = pa.schema([field for field in self._schema or () if field.name != GROUP])
        return {"parts": self._sizes, "schema": encode_schema(served)}

    def _flush(self) -> None:
        if self._schema is None or not self._batches:
            return
        batch = concatenate([conform(batch, self._schema) for batch in self._batches])
        if MASK in batch.schema.names and batch[MASK].null_count:
            filled = pa.LargeListArray.from_arrays(bounds_of(lengths_of(batch)), mask_of(batch))
            batch = batch.set_column(batch.schema.get_field_index(MASK), MASK, filled)
        columns = [pa.array(np.concatenate(self._rows)), *batch.columns]
        part = pa.RecordBatch.from_arrays(columns, ["row", *self._schema.names])
        with (
            (self._folder / part_name(len(self._sizes))).open("wb") as file,
            pa.ipc.new_file(file, part.schema) as writer,
        ):
            writer.write_batch(part)
        self._sizes.append(len(part))
        self._rows, self._batches, self._bytes = [], [], 0


def lengths_of(part: pa.RecordBatch) -> NDArray[np.int64]:
    """Return the number of ids in each record."""
    lengths = part[LENGTH] if LENGTH in part.schema.names else pc.list_value_length(part[IDS])
    return np.asarray(lengths, np.int64)


def mask_of(part: pa.RecordBatch) -> NDArray[np.uint8]:
    """Return a byte for each id of a part that has a mask, if only for some of its records."""
    stored: NDArray[np.uint8] = part[MASK].flatten().to_numpy()
    if not part[MASK].null_count:
        return stored
    has_own = np.repeat(part[MASK].is_valid().to_numpy(zero_copy_only=False), lengths_of(part))
    mask = np.ones(len(has_own), np.uint8)
    mask[has_own] = stored
    return mask


def no_columns(rows: int) -> pa.RecordBatch:
    return pa.record_batch({"rows": pa.nulls(rows)}).select([])


def concatenate(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    columns = zip(*(batch.columns for batch in batches), strict=True)
    return pa.RecordBatch.from_arrays(
        [pa.concat_arrays(arrays) for arrays in columns], schema=batches[0].schema
    )


def _read_arrow(buffer: pa.Buffer) -> _RowsAndColumns:
    part = pa.ipc.open_file(buffer).get_batch(0)
    return part.column(0).to_numpy(), part.select(range(1, part.num_columns))


_Parser = Callable[[pa.Buffer], _RowsAndColumns]
_PARSERS: dict[int, _Parser] = {1: _read_arrow}
"""By the format version of the shard."""


def _from_columns(
    buffer: pa.Buffer, parse: _Parser, then: Callable[..., _T], *more: Hashable
) -> _T:
    return then(parse(buffer)[1], *more)


class ShardReader:
    """The records of some shards, indexed from 0 in order.

    A source may have more shard files than a process may map, so each is mapped when it is first
    asked for. Threads may share it.
    """

    def __init__(self, cache: Cache, shards: Sequence[str]) -> None:
        self._cache = cache
        self.places: list[tuple[int, str, int]] = []
        """For each shard file: its input file's number, its shard, and its number in that."""
        self._opened: dict[int, tuple[MappedFile, _Parser]] = {}
        sizes = [0]
        self.contents = [cache.contents("shards", shard) for shard in shards]
        for file, shard in enumerate(shards):
            counts = self.contents[file].meta["parts"]
            self.places += [(file, shard, number) for number in range(len(counts))]
            sizes += counts
        self.starts = np.cumsum(sizes)

    def __iter__(self) -> Iterator[tuple[int, NDArray[np.int64], pa.RecordBatch]]:
        """Yield each shard file's input number, row numbers and columns, mapping one at a time.

        Each is hashed first, or what is made of it would hold its damage under a good checksum.
        """
        for part, (file, shard, number) in enumerate(self.places):
            self._cache.check_file("shards", shard, part_name(number), whole=True)
            mapped, parse = self._open(part)
            yield file, *mapped.read(parse)

    def columns(self, part: int, then: Callable[..., _T], *arguments: Hashable) -> _T:
        """Return `then(columns, *arguments)` of a shard file, worked out once for each map."""
        mapped, parse = self._kept(part)
        made: _T = mapped.read(_from_columns, parse, then, *arguments)
        return made

    def row_numbers(self, part: int) -> NDArray[np.int64]:
        """Return the row of its input file that each record of a shard file came from."""
        mapped, parse = self._kept(part)
        return mapped.read(parse)[0]

    def _kept(self, part: int) -> tuple[MappedFile, _Parser]:
        return self._opened.get(part) or self._opened.setdefault(part, self._open(part))

    def _open(self, part: int) -> tuple[MappedFile, _Parser]:
        _, shard, number = self.places[part]
        parse = self._cache.reader("shards", shard, _PARSERS)
        return mapped_file(self._cache, "shards", shard, part_name(number)), parse

    def locate(self, indexes: NDArray[np.int64]) -> NDArray[np.intp]:
        """Return the shard file that holds each record."""
        return np.searchsorted(self.starts, indexes, side="right") - 1

    def origin(self, index: int) -> tuple[int, int]:
        """The file number and the row that a record came from."""
        part = int(self.locate(np.array([index]))[0])
        return self.places[part][0], int(self.row_numbers(part)[index - self.starts[part]])

    def records_at(self, file: int, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the records that came from some rows of an input file, in ascending order."""
        wanted, found = np.sort(np.asarray(rows, np.int64)), [np.empty(0, np.int64)]
        wanted = wanted[np.diff(wanted, prepend=wanted[:1] - 1) > 0]
        first, stop = (bisect_left(self.places, (number,)) for number in (file, file + 1))
        for part in range(first, stop):
            stored = self.row_numbers(part)
            within = wanted[slice(*np.searchsorted(wanted, [stored[0], stored[-1] + 1]))]
            if "flat" in self.contents[file].meta and stored[-1] - stored[0] == len(stored) - 1:
                found.append(self.starts[part] + within - stored[0])  # None was skipped.
            else:
                found.append(self.starts[part] + ranges(*find_runs(stored, within)))
        return np.concatenate(found)
