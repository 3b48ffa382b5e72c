"""Records as they are stored in shards: all of mode `rows`, and the columns beside tokens."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline_server.data.cache import sample_files
from feedline_server.data.cache.entries import Cache
from feedline_server.data.cache.manifest import BatchSchema, SourceManifest, decode_schema
from feedline_server.data.cache.maps import mapped_file
from feedline_server.data.cache.shard_files import (
    LABEL,
    TARGET,
    ShardReader,
    concatenate,
    no_columns,
)
from feedline_server.data.datasets.fetching import Extents, as_table, extents_of
from feedline_server.data.datasets.segments import Ints
from feedline_server.data.schema import conform
from feedline_server.data.tokenization.tokenizer import decode
from feedline_server.order.arrays import groups

PREVIEW_CHARACTERS = 200
_OFFSET_TYPES = {
    **dict.fromkeys((pa.binary(), pa.string()), "<i4"),
    **dict.fromkeys((pa.large_binary(), pa.large_string()), "<i8"),
}


def shorten(text: str) -> str:
    return text if len(text) <= PREVIEW_CHARACTERS else text[: PREVIEW_CHARACTERS - 1] + "…"


class _Size(int):
    def __repr__(self) -> str:
        return f"<{int(self):,} bytes>"


def record_text(record: Any) -> str:
    """Return a record as people read it, with the size of any bytes in their place."""
    return str(_without_bytes(record))


def _without_bytes(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_bytes(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_without_bytes, value))
    return _Size(len(value)) if isinstance(value, bytes) else value


@lru_cache(maxsize=256)
def _narrowed(row_schema: str | None, columns: tuple[str, ...]) -> pa.Schema:
    schema = decode_schema(row_schema)
    return pa.schema([schema.field(name) for name in columns])


def _select(batch: pa.RecordBatch, row_schema: str | None, names: tuple[str, ...]) -> Any:
    """Those of some columns that a shard file has: as they are served, unless that takes a cast."""
    schema = _narrowed(row_schema, names)
    batch = batch.select([name for name in names if name in batch.schema.names])
    return conform(batch, schema) if batch.schema.types == schema.types else batch


class ByteRanges(NamedTuple):
    """Some values in one buffer, and their places among those that were asked for."""

    places: Ints
    data: pa.Buffer
    starts: Ints
    stops: Ints


class Records:
    """The records of a source's shards, gathered from the shard files that hold them."""

    def __init__(self, cache: Cache, batch_schema: BatchSchema, manifest: SourceManifest) -> None:
        self._files, self._schema = manifest.files, batch_schema.row_schema
        self.shards = ShardReader(cache, [file.shard for file in manifest.files])

    def _shard_file(self, number: int, names: tuple[str, ...]) -> pa.RecordBatch:
        return self.shards.columns(number, _select, self._schema, names)

    def take(self, indexes: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        """These records in this order, in the job's types.

        Arrow's take on a chunked table first joins the chunks, which would copy the whole source.
        So each file gives its own rows, and only those are joined and put back in order.
        """
        if not columns:
            return no_columns(len(indexes))
        schema = _narrowed(self._schema, tuple(columns))
        if not len(indexes):
            return conform(no_columns(0), schema)
        shard_files = self.shards.locate(indexes)
        order = np.argsort(shard_files, kind="stable")
        lots = np.split(order, np.flatnonzero(np.diff(shard_files[order])) + 1)
        taken = [self._take(int(shard_files[lot[0]]), indexes[lot], schema) for lot in lots]
        return taken[0] if len(taken) == 1 else concatenate(taken).take(np.argsort(order))

    def each(self, indexes: Ints, columns: Sequence[str]) -> list[pa.RecordBatch]:
        """These records one by one, left where they are unless their type has to change."""
        names, shard_files = tuple(columns), self.shards.locate(indexes)
        schema = _narrowed(self._schema, names)
        places = zip(
            shard_files.tolist(),
            (indexes - self.shards.starts[shard_files]).tolist(),
            strict=True,
        )
        return [
            conform(self._shard_file(shard_file, names).slice(row, 1), schema)
            for shard_file, row in places
        ]

    def extents(self, indexes: Ints, columns: Sequence[str]) -> list[Extents]:
        """Where these records lie, for each column of each shard file."""
        return [
            extents_of(column, rows, rows + 1)
            for shard_file, places in groups(self.shards.locate(indexes))
            for rows in [indexes[places] - self.shards.starts[shard_file]]
            for column in self._shard_file(shard_file, tuple(columns)).columns
        ]

    def values(self, indexes: Ints, column: str) -> list[ByteRanges] | None:
        """Where these records' bytes or text lie. None unless all are stored as they are served."""
        kind, found = _narrowed(self._schema, (column,))[0].type, []
        if kind not in _OFFSET_TYPES:
            return None
        for shard_file, places in groups(self.shards.locate(indexes)):
            batch = self._shard_file(shard_file, (column,))
            if batch.schema.types != [kind] or (array := batch.column(0)).null_count:
                return None
            _, offsets, data = array.buffers()
            rows = indexes[places] - self.shards.starts[shard_file] + array.offset
            edges = np.frombuffer(offsets, _OFFSET_TYPES[kind], array.offset + len(array) + 1)
            found.append(ByteRanges(places, data, edges[rows], edges[rows + 1]))
        return found

    def _take(self, shard_file: int, indexes: Ints, schema: pa.Schema) -> pa.RecordBatch:
        batch = self._shard_file(shard_file, tuple(schema.names))
        if not batch.num_columns:
            return conform(no_columns(len(indexes)), schema)
        return conform(batch.take(indexes - self.shards.starts[shard_file]), schema)

    def origin(self, index: int) -> tuple[str, int]:
        file, row = self.shards.origin(index)
        return self._files[file].path, row


def answer_text(cache: Cache, batch_schema: BatchSchema, record: Mapping[str, Any]) -> str:
    """Return a stored record's target or label, as people read it."""
    if TARGET in record:
        return decode(cache, batch_schema.tokenizer_key, record[TARGET])
    label, classes = record[LABEL], batch_schema.shaping.classes
    return f"{classes[label]} (class {label})" if classes else str(label)


class RowDataset:
    """Records as they are: all those of a source's shards, or those that its layout lists."""

    is_outdated = False
    """Its files are built again in the same form, so it never has to be opened anew."""

    def __init__(self, cache: Cache, batch_schema: BatchSchema, manifest: SourceManifest) -> None:
        self._records, self._fields = Records(cache, batch_schema, manifest), batch_schema.fields
        self._listed = None
        if manifest.layout:
            self._listed = mapped_file(cache, "layouts", manifest.layout, sample_files.RECORDS)
            self._listed.read(len)

    def take(self, samples: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        """These samples in this order, in the job's types."""
        return self._records.take(self._indexes(samples), columns)

    def each(self, samples: Ints, columns: Sequence[str]) -> list[pa.RecordBatch]:
        """The same, as a batch for each sample."""
        return self._records.each(self._indexes(samples), columns)

    def values(self, samples: Ints, column: str) -> list[ByteRanges] | None:
        """Where these samples' bytes or text lie, if they are stored as they are served."""
        return self._records.values(self._indexes(samples), column)

    def extents(self, samples: Ints, columns: Sequence[str]) -> list[Extents]:
        """Where the same lie in their files."""
        return self._records.extents(self._indexes(samples), columns)

    def _indexes(self, samples: Ints) -> Ints:
        if self._listed is None:
            return samples
        listed: Ints = self._listed.read(as_table, "<i8")
        return listed.take(samples)

    def records_at(self, file: int, rows: Ints) -> Ints:
        """Return the records that came from some rows of the manifest's file of this number."""
        return self._records.shards.records_at(file, rows)

    def origin(self, record: int) -> tuple[str, int]:
        """Return the file and the row that a record came from."""
        return self._records.origin(record)

    def samples_of(self, records: Ints) -> tuple[Ints, Ints]:
        """Return those of some records that it serves, and the sample of each."""
        if self._listed is None:
            return records, records
        listed: Ints = self._listed.read(np.frombuffer, "<i8")
        samples = np.searchsorted(listed, records)
        is_listed = listed.take(samples, mode="clip") == records
        return records[is_listed], samples[is_listed]

    def records(self, sample: int) -> list[tuple[str, int]]:
        return [self._records.origin(int(self._indexes(np.array([sample]))[0]))]

    def preview(self, sample: int) -> str:
        record = self.take(np.array([sample], np.int64), self._fields).to_pylist()[0]
        return shorten(record_text(record["text"] if list(record) == ["text"] else record))
