"""A source's tokens in sample order, so that serving a sample is one slice of one map.

A piece is the run of one document inside one sample. A mode only decides where pieces and samples
start; their lengths and the index follow from that. Padding is not stored.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .cache import Cache, Meta, digest
from .parts import Parts
from .pins import decode_schema
from .shards import Report
from .shaping import Shaping

SAMPLE = np.dtype(
    [
        ("start", "<i8"),
        ("first_piece", "<i8"),
        ("length", "<i4"),
        ("pieces", "<i4"),
        ("labelled", "<i4"),
    ],
    align=True,
)
TOKENS, INDEX = "tokens.bin", "index.bin"
PIECE_LENGTHS, PIECE_DOCUMENTS = "piece_lengths.bin", "piece_documents.bin"
_PIECE_STARTS = "piece_starts.bin"
_BLOCK = 1 << 20


def layout_key(shaping: Shaping, shards: Sequence[str]) -> str:
    return digest(shaping.mode, shaping.seq_len, list(shards))


def token_type(metas: Sequence[Meta]) -> np.dtype[Any]:
    """The width of the widest shard."""
    bits = (decode_schema(m["schema"])[0].type.value_type.bit_width for m in metas if m["parts"])
    return np.dtype(f"<u{max(bits) // 8}")


def build_layout(
    cache: Cache, key: str, shards: Sequence[str], seq_len: int, report: Report
) -> None:
    def write(folder: Path) -> Meta:
        dtype = token_type([cache.meta("shards", shard) for shard in shards])
        tokens = _write_pieces(folder, Parts(cache, shards), dtype, seq_len, report)
        starts = np.memmap(folder / _PIECE_STARTS, "<i8", "r")
        with (folder / PIECE_LENGTHS).open("wb") as file:
            for first in range(0, len(starts) - 1, _BLOCK):
                file.write(np.diff(starts[first : first + _BLOCK + 1]).astype("<i4").data)
        with (folder / INDEX).open("wb") as file:
            file.writelines(block.tobytes() for block in _index(starts, tokens, seq_len))
        (folder / _PIECE_STARTS).unlink()
        sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
        return {"dtype": dtype.str, "samples": -(-tokens // seq_len), "sizes": sizes}

    cache.build("layouts", key, write)


def _write_pieces(
    folder: Path, parts: Parts, dtype: np.dtype[Any], seq_len: int, report: Report
) -> int:
    """Join the documents, and cut wherever one starts and at every multiple of `seq_len`."""
    position = entry = 0
    previous = (-1, -1)
    with (
        (folder / TOKENS).open("wb") as tokens,
        (folder / _PIECE_STARTS).open("wb") as piece_starts,
        (folder / PIECE_DOCUMENTS).open("wb") as piece_documents,
    ):
        for file, rows, batch in parts:
            ids = batch.column(0).flatten().to_numpy()
            starts = position + _starts(batch.column(0))
            # An entry with the row of the one before it continues that document.
            is_new = np.append((file, rows[0]) != previous, np.diff(rows) != 0)
            windows = np.arange(position + -position % seq_len, position + len(ids), seq_len)
            cuts = np.union1d(starts[is_new], windows).astype("<i8")
            owners = entry + np.searchsorted(starts, cuts, side="right") - 1
            tokens.write(ids.astype(dtype, copy=False).data)
            piece_starts.write(cuts.data)
            piece_documents.write(owners.astype("<i8").data)
            position, entry, previous = position + len(ids), entry + len(rows), (file, rows[-1])
            report(position * dtype.itemsize)
        piece_starts.write(position.to_bytes(8, "little"))
    return position


def _starts(documents: pa.Array) -> NDArray[np.int64]:
    lengths: NDArray[np.int64] = pc.list_value_length(documents).to_numpy().astype(np.int64)
    return np.cumsum(lengths) - lengths


def _index(piece_starts: NDArray[np.int64], tokens: int, seq_len: int) -> Iterator[NDArray[Any]]:
    samples = -(-tokens // seq_len)
    for first in range(0, samples, _BLOCK):
        edges = np.minimum(np.arange(first, min(first + _BLOCK, samples) + 1) * seq_len, tokens)
        pieces = np.searchsorted(piece_starts, edges)
        block = np.zeros(len(edges) - 1, SAMPLE)
        block["start"], block["first_piece"] = edges[:-1], pieces[:-1]
        block["length"], block["pieces"] = np.diff(edges), np.diff(pieces)
        block["labelled"] = block["length"] - block["pieces"]
        yield block
