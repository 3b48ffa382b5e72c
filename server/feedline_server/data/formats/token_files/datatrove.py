"""datatrove's files: ids in a `.ds`, and each document's end in a `.ds.index`.

A `.ds.metadata` may state the bytes in an id, and a `.ds.loss` has a byte for each id.
"""

import re
from collections.abc import Iterator

import numpy as np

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


def open_tokens(file: InputFile, options: ReadOptions) -> TokenFile:
    beside = {each.format: each for each in file.companions}
    index, mask = beside[".ds.index"], beside.get(".ds.loss")
    if not index.size or index.size % 8:
        raise damaged(index, f"its {index.size:,} bytes are no whole number of documents")
    count = int(read_numbers(index, "<u8", index.size // 8 - 1, 1)[0])
    id_bytes = _stated_id_bytes(beside.get(".ds.metadata")) or (4 if file.size == 4 * count else 2)
    check_size(file, count * id_bytes, index)
    if mask:
        check_size(mask, count, index)
    return TokenFile(file, np.dtype(f"<u{id_bytes}"), 0, count, _documents(index, count), mask)


def _stated_id_bytes(metadata: InputFile | None) -> int | None:
    if metadata is None:
        return None
    with open_input(metadata) as raw:
        stated = re.search(rb"\|([24])\s*$", raw.readline(1 << 16))
    return int(stated[1]) if stated else None


def _documents(index: InputFile, count: int) -> Iterator[Spans]:
    documents, position = index.size // 8, 0
    for row in range(0, documents, BLOCK):
        edges = np.append(position, read_numbers(index, "<i8", row, min(BLOCK, documents - row)))
        if edges[-1] > count or (edges[1:] < edges[:-1]).any():
            raise damaged(index, "its documents are out of order")
        position = int(edges[-1])
        yield spans(row, edges)
