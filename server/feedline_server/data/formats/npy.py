"""NumPy arrays of token ids: 1-D is one document, 2-D is one document a row."""

import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from feedline_server.data.formats.base import (
    CHUNK_BYTES,
    Chunk,
    InputFile,
    ReadOptions,
    rows_per_chunk,
)
from feedline_server.data.formats.compression import open_input
from feedline_server.errors import DataError

COLUMN = "tokens"


def read(file: InputFile, options: ReadOptions) -> Iterator[Chunk]:
    with open_input(file) as raw:
        ids = Array(file, raw)
        length, is_stream = ids.shape[0], len(ids.shape) == 1
        step = CHUNK_BYTES // ids.kind.itemsize if is_stream else rows_per_chunk(length, file.size)
        for start in range(0, length, step):
            block = ids.rows(start, min(step, length - start))
            rows = np.arange(len(block), dtype=np.int64) + (0 if is_stream else start)
            flat = np.ascontiguousarray(block, ids.kind.newbyteorder("=")).ravel()
            column = pa.LargeListArray.from_arrays(np.arange(len(block) + 1) * block.shape[1], flat)
            yield Chunk(file.name, {COLUMN: column}, rows, file.size * start // length)


class Array:
    """An array's header, and its ids."""

    def __init__(self, file: InputFile, raw: BinaryIO) -> None:
        try:
            old = npy_format.read_magic(raw) == (1, 0)
            header = npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0
            self.shape, self._by_column, self.kind = header(raw)
            self._raw, self.offset = raw, raw.tell()
            if self.offset + math.prod(self.shape) * self.kind.itemsize != file.size:
                raise ValueError("its size is not the one in its header")
        except ValueError as error:
            raise DataError(
                f"{file.name} is cut short or is not an array of numbers ({error}). "
                "Save integer token ids with numpy.save. For ids without a header, set "
                "`format: bin` and `dtype`."
            ) from error
        if self.kind.kind not in "iu" or len(self.shape) not in (1, 2):
            raise DataError(
                f"{file.name} holds {self.kind} of shape {self.shape}. "
                "Token ids must be integers in one or two dimensions."
            )

    def rows(self, start: int, count: int) -> NDArray[Any]:
        """Part of the first axis, in two dimensions."""
        if len(self.shape) == 1:
            return self._run(start, count)[None]
        length, width = self.shape
        if self._by_column:
            return np.stack([self._run(at * length + start, count) for at in range(width)], 1)
        return self._run(start * width, count * width).reshape(count, width)

    def _run(self, start: int, count: int) -> NDArray[Any]:
        self._raw.seek(self.offset + start * self.kind.itemsize)
        return np.frombuffer(self._raw.read(count * self.kind.itemsize), self.kind)
