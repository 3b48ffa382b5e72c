"""What the formats of token files have in common."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline_server.data.formats.base import InputFile
from feedline_server.data.formats.compression import open_input
from feedline_server.errors import DataError

BLOCK = 1 << 18
"""The documents that are handled at once."""
SCANNED_IDS = 1 << 21
Spans = tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]
"""Some documents that follow each other: their rows, first tokens and lengths."""


@dataclass(frozen=True)
class TokenFile:
    """`count` ids that start `offset` bytes into a file, and the documents that they make."""

    file: InputFile
    dtype: np.dtype[Any]
    offset: int
    count: int
    documents: Iterator[Spans]
    mask: InputFile | None = None
    """A companion with a byte for each id."""

    def ids(self, start: int, count: int) -> NDArray[Any]:
        return read_numbers(self.file, self.dtype, start, count, self.offset)


def read_numbers(
    file: InputFile, dtype: DTypeLike, start: int, count: int, offset: int = 0
) -> NDArray[Any]:
    """Return part of an array that begins `offset` bytes into a file."""
    size = np.dtype(dtype).itemsize
    with open_input(file) as raw:
        raw.seek(offset + start * size)
        content = raw.read(count * size)
    if len(content) < count * size:
        raise DataError(f"{file.name} changed while it was read. Try again once it is whole.")
    return np.frombuffer(content, dtype)


def spans(first_row: int, edges: NDArray[Any]) -> Spans:
    """Return the documents between some rising positions."""
    edges = edges.astype(np.int64)
    return first_row + np.arange(len(edges) - 1), edges[:-1], np.diff(edges)


def damaged(index: InputFile, cause: str) -> DataError:
    return DataError(f"{index.name} is cut short or damaged: {cause}. Copy or write it again.")


def check_size(file: InputFile, expected: int, index: InputFile) -> None:
    """Refuse a file that does not have the size which its index describes."""
    if file.size != expected:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, and {index.name} describes {expected:,}. One is "
            "cut short, or they were not written together. Copy or write both again."
        )
