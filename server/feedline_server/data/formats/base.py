"""What every reader takes and gives."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.data.formats.findings import Findings
from feedline_server.data.formats.limits import MAX_DEPTH, MAX_RECORD, TOO_DEEP, too_large
from feedline_server.data.schema import cast, plain
from feedline_server.errors import DataError
from feedline_server.spec.source import TextUnit

CHUNK_BYTES = 2 << 20
CHUNK_ROWS = 16_384
_START_FILES = 16


@dataclass(frozen=True)
class InputFile:
    name: str
    """The path as the user knows it."""
    path: Path
    """The path with its links resolved. A remote file can be read only in its `local_copy`."""
    format: str
    size: int
    version: str = ""
    """What changes when the file does, as far as a listing tells: a time, an ETag or a commit."""
    start_only: bool = False
    """Whether only its first chunk of records is read, for a dry run."""
    roots: tuple[str, ...] | None = None
    """The URL prefixes to which its server may redirect (None: any)."""
    pattern: str = field(default="", compare=False)
    """The item of `path` that named it."""
    companions: tuple["InputFile", ...] = ()
    """The files that describe a token file, sorted by `format`, which for them is their suffix.

    In the format `files`, an input is a group: it is no file itself, and these are its files.
    """
    index: str = ""
    """Of a group, as JSON: its files' sizes and columns, and how many were left out as bad."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """What its listing gave cause for."""
    classes: tuple[str, ...] = field(default=(), compare=False)
    """The names that `label` has in all the groups of its listing."""

    @property
    def is_remote(self) -> bool:
        return "://" in self.name

    @property
    def members(self) -> tuple["InputFile", ...]:
        """The file and its companions, or the files of a group."""
        if self.index:
            return self.companions[: _START_FILES if self.start_only else None]
        return self, *self.companions


@dataclass(frozen=True)
class ReadOptions:
    columns: tuple[str, ...] | None = None
    """Those that will be used (None: all). A reader may leave out the others."""
    text_unit: TextUnit = "line"
    delimiter: str | None = None
    encoding: str | None = None
    header: bool | tuple[str, ...] | None = None
    quoting: bool | None = None
    skip_lines: int = 0
    skip_bad: bool = False
    dtype: str | None = None
    header_bytes: int = 0
    split_on: int | None = None
    in_place: bool = False

    @property
    def has_header(self) -> bool:
        return self.header is None or self.header is True

    def uses(self, column: str) -> bool:
        """Whether one of `columns` is this column of the file, or lies in it."""
        return any(reaches(name, column) for name in self.columns or ())


def reaches(name: str, column: str) -> bool:
    """Whether a name, such as `a`, `a?` or `a.b`, may stand for a column or a part of it."""
    return name in (column, f"{column}?") or name.startswith(f"{column}.")


@dataclass(frozen=True)
class Chunk:
    """A run of one file's records.

    A column stays as its reader made it, a list or an Arrow array, so that JSON values reach a
    template without being forced into one type.
    """

    file: str
    columns: Mapping[str, Any]
    rows: NDArray[np.int64]
    """Each record's number in the file. A record too long for one chunk repeats its number."""
    done: int
    """About how many bytes of the file lie behind."""
    lines: Sequence[int] | None = None
    skipped: Mapping[str, int] = field(default_factory=dict)
    """What the reader left out since the chunk before, by reason."""
    findings: Findings = field(default_factory=Findings)
    """Those of the whole file, once the chunk is in the pipeline. Until then, the reader's own."""
    unread: Sequence[str] = ()
    """The file's other columns, to offer in place of a misspelt one."""
    stored_types: Mapping[str, pa.DataType] = field(default_factory=dict)
    """The types in a Parquet or Arrow file, which alone say that a string is JSON text."""

    def reject(self, index: int, cause: str) -> None:
        """Count a bad record, which the caller then leaves out, or raise."""
        if not self.findings.skip_bad:
            raise self.error(index, f"{cause} Or set `on_bad_record: skip`.")
        self.findings.skipped["bad"] += 1

    def take(self, kept: Sequence[int]) -> "Chunk":
        """The records at these rising indexes."""
        if len(kept) == len(self.rows):
            return self
        indexes = np.array(kept, np.int64)
        columns = {
            name: [held[i] for i in kept] if isinstance(held, list) else held.take(indexes)
            for name, held in self.columns.items()
        }
        lines = self.lines and [self.lines[index] for index in kept]
        return replace(self, columns=columns, rows=self.rows[indexes], lines=lines)

    def error(self, index: int, cause: str) -> DataError:
        place = f"row {self.rows[index]}" if self.lines is None else f"line {self.lines[index]}"
        return DataError(f"{self.file}, {place}: {cause}")

    def values(self, name: str) -> list[Any]:
        column = self.columns.get(name, [None] * len(self.rows))
        return column if isinstance(column, list) else list(column.to_pylist())

    def array(self, name: str) -> pa.Array:
        column = self.columns.get(name, [None] * len(self.rows))
        if not isinstance(column, list):
            return column
        if (array := _to_arrow(column)) is not None:
            return array
        index = bisect_left(
            range(len(column)), True, key=lambda last: _to_arrow(column[: last + 1]) is None
        )
        earlier = next((value for value in column[:index] if value is not None), None)
        beside = "" if earlier is None else f", after values such as {earlier!r:.60}"
        raise self.error(
            index,
            f"column {name!r} holds {column[index]!r:.60}{beside}. A column needs one type "
            "(null for a missing value), valid Unicode and integers within 64 bits. "
            "Correct it, or cast the column with `columns`.",
        )


def _to_arrow(values: list[Any]) -> pa.Array | None:
    try:
        array = pa.array(values)
    except OverflowError:
        unsigned = all(v is None or (type(v) is int and 0 <= v < 2**64) for v in values)
        return pa.array(values, pa.uint64()) if unsigned else None
    except (pa.ArrowException, UnicodeError):
        return None
    return None if _retyped(values, array.type) else array


def _retyped(values: list[Any], kind: pa.DataType) -> bool:
    """Arrow turns true into 1.0 beside floats, and a string into its letters beside lists."""
    if pa.types.is_floating(kind):
        return bool in set(map(type, values))
    if pa.types.is_list(kind):
        return str in set(map(type, values)) or _retyped(
            [item for value in values if value for item in value], kind.value_type
        )
    if pa.types.is_struct(kind):
        return any(_retyped([v.get(f.name) for v in values if v], f.type) for f in kind)
    return False


def from_batches(file: InputFile, batches: Iterable[tuple[pa.RecordBatch, int]]) -> Iterator[Chunk]:
    """Chunks from record batches of any size, each given with the bytes read so far."""
    row = 0
    for batch, done in batches:
        if len(set(batch.schema.names)) < batch.num_columns:
            raise DataError(f"{file.name} has two columns of one name. Rename one.")
        if _depth(pa.struct(batch.schema)) > MAX_DEPTH:
            raise DataError(f"{file.name}: {TOO_DEEP}")
        if batch.num_rows and batch.nbytes > batch.num_rows * MAX_RECORD:
            raise too_large(f"{file.name}, from row {row} on")
        step = rows_per_chunk(batch.num_rows, batch.nbytes)
        for start in range(0, batch.num_rows, step):
            part = batch.slice(start, step)
            columns = dict(zip(part.schema.names, map(_decoded, part.columns), strict=True))
            rows = np.arange(row, row + len(part), dtype=np.int64)
            types = {each.name: each.type for each in part.schema}
            yield Chunk(file.name, columns, rows, done, stored_types=types)
            row += len(part)


def _depth(kind: pa.DataType) -> int:
    return max((1 + _depth(kind.field(i).type) for i in range(kind.num_fields)), default=0)


def _decoded(array: pa.Array) -> pa.Array:
    return cast(array, plain(array.type))


def rows_per_chunk(rows: int, size: int) -> int:
    return max(1, min(CHUNK_ROWS, rows * CHUNK_BYTES // max(size, 1)))
