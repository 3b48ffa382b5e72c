"""A metadata.jsonl or metadata.csv, whose rows name files in or below its folder."""

import posixpath
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from feedline_server.data import formats
from feedline_server.data.files.download import local_copy
from feedline_server.data.formats import Chunk, InputFile, ReadOptions
from feedline_server.errors import DataError
from feedline_server.spec.source import SourceSpec
from feedline_server.util.text import suggest

FILE_NAME = "file_name"
_NAMES = "/metadata.jsonl", "/metadata.csv"
_OUTSIDE = re.compile(r"/|[A-Za-z]:/|\.\.(/|$)")


class Row(NamedTuple):
    place: str
    """The metadata file and the line."""
    file: str | None
    """The full name of the file that it describes, if it names one."""
    values: dict[str, Any]


def is_metadata(name: str) -> bool:
    return name.lower().endswith(_NAMES)


def read_rows(file: InputFile, spec: SourceSpec) -> tuple[list[Row], int]:
    """Return the rows, and how many were skipped as bad."""
    options = ReadOptions(
        delimiter=spec.delimiter,
        encoding=spec.encoding,
        header=spec.header,
        quoting=spec.quoting,
        skip_lines=spec.skip_lines,
        skip_bad=spec.on_bad_record == "skip",
    )
    table = replace(file, format=formats.format_of(Path(file.name)))
    with (
        tempfile.TemporaryDirectory() as scratch,
        local_copy(table, Path(scratch), lambda _: None) as local,
    ):
        chunks = list(formats.read(local, options))
    names = {name: None for chunk in chunks for name in chunk.columns}
    if FILE_NAME not in names:
        raise DataError(
            f"{file.name} has no column {FILE_NAME!r}, which says what file a row describes. "
            f"{suggest(FILE_NAME, names)} Add it, or leave this file out of `path`."
        )
    if taken := names.keys() & {"bytes", "path"}:
        raise DataError(
            f"{file.name} has a column {min(taken)!r}, which the format `files` makes itself. "
            "Rename it."
        )
    rows = [row for chunk in chunks for row in _rows(chunk, list(names))]
    return rows, sum(chunk.skipped.get("bad", 0) for chunk in chunks)


def _rows(chunk: Chunk, names: list[str]) -> Iterator[Row]:
    folder = chunk.file.rpartition("/")[0]
    for line, *cells in zip(chunk.lines or (), *map(chunk.values, names), strict=True):
        place, values = f"{chunk.file}, line {line}", dict(zip(names, cells, strict=True))
        if not (isinstance(given := values[FILE_NAME], str) and given.strip()):
            yield Row(place, None, values)
        elif _OUTSIDE.match(relative := posixpath.normpath(given.strip().replace("\\", "/"))) or (
            "://" in given
        ):
            raise DataError(
                f"{place}: the `{FILE_NAME}` {given!r} leads out of {folder}. Give the path of a "
                "file in or below that folder, starting from there."
            )
        else:
            yield Row(place, f"{folder}/{relative}", values)
