"""Files that are one run of token ids: Megatron's, datatrove's, bare ones and 1-D `.npy`.

They are not parsed into records. `open_tokens` tells where the ids and the documents are, so that
a shard can point at them. Each format's module checks that its files belong together.
"""

from collections.abc import Callable

import numpy as np

from feedline_server.data.formats.base import Chunk, InputFile, ReadOptions
from feedline_server.data.formats.npy import COLUMN
from feedline_server.data.formats.token_files import bare, datatrove, megatron
from feedline_server.data.formats.token_files.base import Spans, TokenFile, read_numbers

__all__ = ["IN_PLACE", "Spans", "TokenFile", "open_tokens", "read_numbers", "read_start"]

IN_PLACE = "megatron", "datatrove", "bin"
"""The formats whose local files can be read where they are."""
_OPENERS: dict[str, Callable[[InputFile, ReadOptions], TokenFile | None]] = {
    "megatron": megatron.open_tokens,
    "datatrove": datatrove.open_tokens,
    "bin": bare.open_bin,
    "npy": bare.open_npy,
}
_START_DOCUMENTS, _START_IDS = 16, 1 << 16


def open_tokens(file: InputFile, options: ReadOptions) -> TokenFile | None:
    """Return None if the file is to be read as records."""
    opener = _OPENERS.get(file.format)
    return opener(file, options) if opener and file.size else None


def read_start(tokens: TokenFile) -> Chunk:
    """Return the start of the first few documents as records, for a dry run."""
    file, none = tokens.file, np.empty(0, np.int64)
    rows, starts, lengths = (a[:_START_DOCUMENTS] for a in next(tokens.documents, [none] * 3))
    spans = list(zip(starts.tolist(), np.minimum(lengths, _START_IDS).tolist(), strict=True))
    columns = {COLUMN: [tokens.ids(*span).tolist() for span in spans]}
    if mask := tokens.mask:
        columns["completion_mask"] = [read_numbers(mask, "u1", *span).tolist() for span in spans]
    return Chunk(file.name, columns, rows, file.size)
