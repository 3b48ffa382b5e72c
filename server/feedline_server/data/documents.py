"""What is kept of a chunk of records: its columns, its text, or its token ids."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .parts import IDS
from .readers import Chunk
from .schema import cast, is_list, plain
from .spec import MAX_ID
from .template import Template
from .tokenizing import Ragged

Rows = NDArray[np.int64]


def all_columns(chunk: Chunk) -> dict[str, pa.Array]:
    arrays = {name: chunk.array(name) for name in chunk.columns}
    return {name: cast(array, plain(array.type)) for name, array in arrays.items()}


def texts(chunk: Chunk, template: Template, skipped: Counter[str]) -> tuple[Rows, list[str]]:
    """Each record's text. One that is empty, or lacks a column of the template, is counted."""
    kept, found = [], []
    for index, values in enumerate(zip(*map(chunk.values, template.columns), strict=True)):
        if None in values:
            skipped["null"] += 1
        elif text := _render(chunk, index, template, values):
            kept.append(index)
            found.append(text)
        else:
            skipped["empty"] += 1
    return chunk.rows[kept], found


def _render(chunk: Chunk, index: int, template: Template, values: tuple[Any, ...]) -> str:
    text = values[0]
    if not (template.is_column and isinstance(text, str)):
        record = dict(zip(template.columns, values, strict=True))
        for name, value in record.items():
            if template.is_column or isinstance(value, list | dict | bytes):
                raise chunk.error(
                    index,
                    f"column {name!r} holds {value!r:.60}, which is not text. Point `text` at "
                    "strings, use a {column} template for numbers, or use `tokens` for ids.",
                )
        text = template.render(record)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            cause = f"the text holds a lone surrogate, {text[error.start]!r}. Remove it."
            raise chunk.error(index, cause) from None
    return str(text)


def token_ids(chunk: Chunk, column: str, skipped: Counter[str]) -> tuple[Rows, Ragged]:
    """Each record's ids, unchanged. A null or an empty list is counted."""
    array = chunk.array(column)
    if pa.types.is_null(array.type):
        array = pa.nulls(len(array), pa.list_(pa.int64()))
    advice = f"`tokens` needs lists of integers from 0 to {MAX_ID}."
    if not is_list(array.type):
        index = pc.index(array.is_valid(), True).as_py()
        raise chunk.error(index, f"column {column!r} is of type {array.type}. {advice}")
    lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
    flat = array.flatten()
    ids = flat.to_numpy(zero_copy_only=False)
    if len(ids) and (ids.dtype.kind not in "iu" or ids.min() < 0 or int(ids.max()) > MAX_ID):
        index, bad = next(
            (index, id_)
            for index, document in enumerate(chunk.values(column))
            for id_ in document or ()
            if type(id_) is not int or not 0 <= id_ <= MAX_ID
        )
        raise chunk.error(index, f"{bad!r:.60} is not a token id. {advice}")
    skipped["null"] += array.null_count
    skipped["empty"] += int((lengths == 0).sum()) - array.null_count
    return chunk.rows[lengths > 0], (ids, lengths[lengths > 0])


def id_column(documents: Ragged) -> dict[str, pa.Array]:
    """The ids at the least width that holds them."""
    ids, lengths = documents
    narrow = ids.astype(np.uint32 if len(ids) and int(ids.max()) >= 2**16 else np.uint16)
    return {IDS: pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), narrow)}
