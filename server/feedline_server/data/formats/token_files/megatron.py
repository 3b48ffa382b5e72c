"""Megatron's indexed dataset: ids in a `.bin`, and in an `.idx` their sequences and documents."""

import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from feedline_server.data.formats.base import InputFile, ReadOptions
from feedline_server.data.formats.compression import open_input
from feedline_server.data.formats.token_files.base import (
    BLOCK,
    Spans,
    TokenFile,
    check_size,
    damaged,
    read_numbers,
    spans,
)
from feedline_server.errors import DataError

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def open_tokens(file: InputFile, options: ReadOptions) -> TokenFile:
    index = _Index(file.companions[0])
    check_size(file, index.end, index.file)
    return TokenFile(file, index.dtype, 0, index.end // index.dtype.itemsize, index.documents())


class _Index:
    """After its header: each sequence's length and byte offset, and each document's first one."""

    def __init__(self, file: InputFile) -> None:
        self.file = file
        with open_input(file) as raw:
            header = raw.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise damaged(file, "it does not start as Megatron's index does")
        _, version, kind, self._sequences, self._marks = _HEADER.unpack(header)
        if version != 1 or kind not in _TYPES:
            raise DataError(
                f"{file.name} has version {version} and type {kind}, and Feedline reads version 1 "
                "with integer ids. Write it again with Megatron's preprocess_data.py."
            )
        self.dtype = np.dtype(_TYPES[kind])
        self._offsets_at = _HEADER.size + 4 * self._sequences
        self._marks_at = self._offsets_at + 8 * self._sequences
        size = self._marks_at + 8 * self._marks
        if file.size not in (size, size + self._sequences):  # A multimodal one has a byte more.
            raise damaged(file, f"it has {file.size:,} bytes, and its header describes {size:,}")
        self.end = int(self._edges(self._sequences - 1, 1)[1]) if self._sequences else 0

    def _edges(self, first: int, count: int) -> NDArray[np.int64]:
        """Return the byte at which each of some sequences starts, and the last one ends."""
        lengths = read_numbers(self.file, "<i4", first, count, _HEADER.size).astype(np.int64)
        starts = read_numbers(self.file, "<i8", first, count, self._offsets_at)
        edges = np.append(starts[0], starts + lengths * self.dtype.itemsize)
        if lengths.min() < 0 or (edges[:-1] != starts).any():
            raise damaged(self.file, "its sequences do not follow each other")
        return edges

    def documents(self) -> Iterator[Spans]:
        sequence = position = 0
        for row in range(0, self._marks - 1, BLOCK):
            count = min(BLOCK + 1, self._marks - row)
            marks = read_numbers(self.file, "<i8", row, count, self._marks_at)
            if marks[0] != sequence or marks[-1] > self._sequences or (np.diff(marks) < 0).any():
                raise damaged(self.file, "its documents are out of order")
            starts, sequence = np.full(count, position), int(marks[-1])
            for first in range(marks[0], sequence, BLOCK):
                edges = self._edges(first, min(BLOCK, sequence - first))
                if edges[0] != position:
                    raise damaged(self.file, "its sequences do not follow each other")
                within = slice(*np.searchsorted(marks, [first, first + len(edges)]))
                starts[within], position = edges[marks[within] - first], int(edges[-1])
            yield spans(row, starts // self.dtype.itemsize)
        if sequence != self._sequences:
            raise damaged(self.file, "its documents leave out some sequences")
