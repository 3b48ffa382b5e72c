"""From Arrow columns to arrays and lists.

A column's type decides which it becomes, never the values at hand, so all batches of a job agree.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

Slicer = Callable[[int, int], Any]


def read_columns(stream: memoryview) -> dict[str, Slicer]:
    """Return, for each column, a function that gives the values of a range of rows."""
    batch = pa.ipc.open_stream(pa.py_buffer(stream)).read_next_batch()
    return {
        f.name: _slicer(f, column) for f, column in zip(batch.schema, batch.columns, strict=True)
    }


def _slicer(field: pa.Field, column: pa.Array) -> Slicer:
    shape, values = [len(column)], column
    while pa.types.is_fixed_size_list(values.type):
        shape.append(values.type.list_size)
        values = values.flatten()
    if field.nullable or not _is_number(values.type) or values.null_count:
        return lambda start, stop: column[start:stop].to_pylist()
    array = np.reshape(values.to_numpy(zero_copy_only=False), shape)
    return lambda start, stop: array[start:stop].copy()


def _is_number(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )
