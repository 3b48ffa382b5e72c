"""NumPy arrays of token ids: 1-D is one document, 2-D is one document a row."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.data.errors import DataError

from .chunk import CHUNK_BYTES, Chunk, InputFile, ReadOptions, rows_per_chunk

COLUMN = "tokens"


def read(file: InputFile, options: ReadOptions) -> Iterator[Chunk]:
    ids = _open(file)
    step = CHUNK_BYTES // ids.itemsize if ids.ndim == 1 else rows_per_chunk(len(ids), ids.nbytes)
    for start in range(0, len(ids), step):
        block = np.atleast_2d(ids[start : start + step])
        rows = np.arange(len(block), dtype=np.int64) + (start if ids.ndim == 2 else 0)
        flat = np.ascontiguousarray(block, ids.dtype.newbyteorder("=")).ravel()
        column = pa.LargeListArray.from_arrays(np.arange(len(block) + 1) * block.shape[1], flat)
        yield Chunk(file.name, {COLUMN: column}, rows, file.size * start // len(ids))


def _open(file: InputFile) -> NDArray[Any]:
    try:
        ids: NDArray[Any] = np.lib.format.open_memmap(file.path, mode="r")
    except ValueError as error:
        raise DataError(
            f"{file.name} is cut short or is not an array of numbers ({error}). "
            "Save integer token ids with numpy.save."
        ) from error
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
        raise DataError(
            f"{file.name} holds {ids.dtype} of shape {ids.shape}. "
            "Token ids must be integers in one or two dimensions."
        )
    return ids
