"""Ids without an index, in a `bin` or a 1-D `.npy`: one document, or what `split_on` cuts."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from feedline_server.data.formats.base import CHUNK_BYTES, InputFile, ReadOptions
from feedline_server.data.formats.compression import COMPRESSED, open_input
from feedline_server.data.formats.npy import Array
from feedline_server.data.formats.token_files.base import SCANNED_IDS, Spans, TokenFile, spans
from feedline_server.errors import DataError

_LONGEST_RECORD = 1 << 22
"""A longer array might not fit one file of a shard, if it were read as a record."""
_NPY_MAGIC = b"\x93NUMPY"


def open_bin(file: InputFile, options: ReadOptions) -> TokenFile:
    dtype, offset = np.dtype(options.dtype).newbyteorder("<"), options.header_bytes
    count, rest = divmod(file.size - offset, dtype.itemsize)
    if count < 0 or rest:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, which is not a header of {offset:,} and then "
            f"ids of {options.dtype}. It is cut short, or `dtype` or `header_bytes` is wrong."
        )
    if file.name.lower().endswith(COMPRESSED):
        raise DataError(f"{file.name} is compressed, so its ids cannot be read. Unpack it.")
    with open_input(file) as raw:
        if not offset and raw.read(len(_NPY_MAGIC)) == _NPY_MAGIC:
            raise DataError(f"{file.name} starts with NumPy's header. Set `format: npy`.")
    whole = TokenFile(file, dtype, offset, count, iter([spans(0, np.array([0, count]))]))
    return _split(whole, options.split_on)


def open_npy(file: InputFile, options: ReadOptions) -> TokenFile | None:
    with open_input(file) as raw:
        array = Array(file, raw)
    if len(array.shape) == 2 and options.split_on is not None:
        raise DataError(f"{file.name} has a document in each row already. Remove `split_on`.")
    count = array.shape[0]
    if len(array.shape) == 2 or (options.split_on is None and count <= _LONGEST_RECORD):
        return None
    # As many entries of row 0 as records would make, since stored layouts count them.
    _, starts, lengths = spans(0, np.append(np.arange(0, count, _entry(array)), count))
    entries = iter([(np.zeros_like(starts), starts, lengths)])
    return _split(TokenFile(file, array.kind, array.offset, count, entries), options.split_on)


def _entry(array: Array) -> int:
    return CHUNK_BYTES // array.kind.itemsize


def _split(tokens: TokenFile, end_id: int | None) -> TokenFile:
    return tokens if end_id is None else replace(tokens, documents=_cut_after(tokens, end_id))


def _cut_after(tokens: TokenFile, end_id: int) -> Iterator[Spans]:
    count = min(tokens.count, SCANNED_IDS) if tokens.file.start_only else tokens.count
    row = position = 0
    for first in range(0, count, SCANNED_IDS):
        ids = tokens.ids(first, min(SCANNED_IDS, count - first))
        if len(ends := first + 1 + np.flatnonzero(ids == end_id)):
            yield spans(row, np.append(position, ends))
            row, position = row + len(ends), int(ends[-1])
    if position < count:
        yield spans(row, np.array([position, count]))
