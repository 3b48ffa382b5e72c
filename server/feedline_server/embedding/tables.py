"""Writing data that is in memory to Arrow files, which are then prepared like any others.

A file's bytes name its entry in the cache, and so they are in checkpoints. Equal rows therefore
give equal files, however they happen to be chunked, sliced or indexed in memory.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from feedline_server.data import schema
from feedline_server.errors import Invalid

_BATCH_ROWS = 1024
_FILE_BYTES = 64 << 20
"""Files are prepared in parallel, so a large table makes several."""

_Batches = tuple[Iterator[pa.Table], int]
"""Rows in batches of `_BATCH_ROWS`, and how many rows there are."""


def write_table(data: Any, parent: Path, progress: Callable[[int, int], None]) -> Path:
    """Write the rows into a folder that is named by their hash, and return it.

    `progress` gets the bytes written, and an estimate of all.
    """
    draft, digest = Path(tempfile.mkdtemp(dir=parent)), xxhash.xxh3_128()
    try:
        for file in _write_files(*_batches(data), draft, progress):
            with pa.memory_map(str(file)) as mapped:
                digest.update(mapped.read_buffer())
        folder = parent / digest.hexdigest()
        with suppress(OSError):  # Another rank has written the same.
            draft.rename(folder)
        return folder
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        cause = " ".join(map(str, error.args))[:300]
        raise Invalid(
            f"the data does not form a table ({cause}). Give each column a name of its own and "
            "one type: numbers, text, bytes, or lists and dicts of those."
        ) from None
    except OSError as error:
        raise Invalid(
            f"cannot copy the data to {parent} ({error}). Set TMPDIR to a folder with room for it, "
            "or give the path of its files."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_files(
    batches: Iterator[pa.Table], rows: int, folder: Path, progress: Callable[[int, int], None]
) -> Iterator[Path]:
    if not rows:
        raise Invalid("the data has no rows.")
    rows_done = bytes_done = 0
    batches = map(_compacted, batches)
    for number, first in enumerate(batches):
        file = folder / f"{number:06}.arrow"
        with pa.OSFile(str(file), "wb") as sink, pa.ipc.new_stream(sink, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_table(batch)
                rows_done, bytes_done = rows_done + len(batch), bytes_done + batch.nbytes
                progress(bytes_done, bytes_done * rows // rows_done)
                if sink.tell() >= _FILE_BYTES:
                    break
        yield file


def _compacted(batch: pa.Table) -> pa.Table:
    """Copy the rows out of buffers that hold others too, and drop how they were encoded there."""
    columns = []
    for name, column in zip(batch.column_names, batch.columns, strict=True):
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        if getattr(kind, "extension_name", "").startswith("pandas."):
            raise Invalid(
                f"column {name!r} is a {kind.extension_name}, which would be served as bare "
                "numbers. Convert it, such as with astype(str)."
            )
        kind = schema.plain(column.type)
        columns.append(pa.chunked_array([schema.cast(part, kind) for part in column.chunks], kind))
    return pa.table(columns, names=batch.column_names).take(np.arange(len(batch)))


def _batches(data: Any) -> _Batches:
    if _is_a(data, "datasets", "Dataset"):
        return _dataset_batches(data), len(data)
    table = _as_table(data)
    return (table.slice(n, _BATCH_ROWS) for n in range(0, len(table), _BATCH_ROWS)), len(table)


def _dataset_batches(dataset: Any) -> Iterator[pa.Table]:
    from datasets.table import embed_table_storage

    shown = dataset.format
    if shown["type"] == "custom":
        raise Invalid(
            "the Dataset has a function from `set_transform` or `with_transform`, which would be "
            "passed over. Apply it with `map`, or give `dataset.with_format(None)` and pass the "
            "function as `transform`."
        )
    if not shown["output_all_columns"]:
        dataset = dataset.select_columns(shown["columns"])
    # An image or a sound may be only the path of a file, until its bytes are embedded.
    return map(embed_table_storage, dataset.with_format("arrow").iter(_BATCH_ROWS))


def _as_table(data: Any) -> pa.Table:
    if _is_a(data, "pandas", "DataFrame"):
        named = [name for name in data.index.names if name not in (None, *data.columns)]
        return pa.Table.from_pandas(
            data.reset_index(named) if named else data, preserve_index=False
        )
    if hasattr(data, "__arrow_c_stream__") or isinstance(data, pa.RecordBatch):
        return pa.table(data)
    if _is_a(data, "datasets", "IterableDataset"):
        raise Invalid(
            "an IterableDataset can only be read from its start, so it could not be resumed. Give "
            "its `hub` name or `path` with `streaming`, such as "
            "{'hub': 'owner/name', 'streaming': True}."
        )
    if not isinstance(data, list | tuple):
        raise Invalid(
            f"the data is of type {type(data).__name__}. Give a datasets.Dataset, an Arrow table, "
            "a DataFrame, a list of dicts, a path, a source spec, or a dict of these by name."
        )
    return _from_rows(data)


def _from_rows(rows: Sequence[Any]) -> pa.Table:
    """Arrow's own `from_pylist` would keep only the columns of the first row."""
    for number, row in enumerate(rows):
        if not (isinstance(row, Mapping) and all(isinstance(key, str) for key in row)):
            raise Invalid(
                f"item {number} of the list is {row!r:.80}, which is neither a file nor a row. A "
                "row is a dict by column name, such as {'text': 'Hello'}. For a dict of columns, "
                "give pyarrow.table(columns)."
            )
    names = dict.fromkeys(chain.from_iterable(rows))
    return pa.table({name: _column(name, rows) for name in names})


def _column(name: str, rows: Sequence[Mapping[str, Any]]) -> pa.Array:
    values = [row.get(name) for row in rows]
    if any(hasattr(kind, "__array__") for kind in set(map(type, values))):
        values = [*map(_for_arrow, values)]
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError) as error:
        raise ValueError(f"column {name!r}: {error}") from None


def _for_arrow(value: Any) -> Any:
    """Of tensors and arrays, Arrow takes only NumPy's, and only in one dimension."""
    if not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    return [*map(_for_arrow, array)] if array.ndim > 1 else array[()]


def _is_a(data: Any, module: str, kind: str) -> bool:
    """The library is slow to import, and whoever has one of its objects has done that."""
    return module in sys.modules and isinstance(data, getattr(sys.modules[module], kind))
