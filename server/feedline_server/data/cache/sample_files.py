"""The files of a layout entry.

Version 2 is an index of segments into the token files of its shards. Version 1 holds a copy of the
tokens in sample order. In mode `rows`, a layout lists records, and has no other version than 1.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

RECORDS = "entries.bin"

SEGMENT = np.dtype(
    [("start", "<i8"), ("record", "<i8"), ("file", "<i4"), ("length", "<i4"), ("labelled", "<i4")],
    align=True,
)
"""The part of one document in one row: `length` tokens from `start` on, in token file `file`."""
RAW_SEGMENT = np.dtype((np.void, SEGMENT.itemsize))
"""A segment as plain bytes, which NumPy moves whole, with its padding, and not field by field."""
SEGMENTS = "segments.bin"
"""All segments in the order of their samples; in `pack` with `repack`, the pieces in file order."""
BOUNDS = "bounds.bin"
"""Where each sample starts among the segments, and where the last ends."""
BY_RECORD = "by_record.bin"
"""The segments' numbers in file order, if that is not their own."""
BY_LENGTH, LENGTH_PLACES, LENGTH_BOUNDS = "by_length.bin", "length_places.bin", "length_bounds.bin"
"""For `binpack` with `repack`: the segments' numbers by length, its inverse, and where in it each
length starts."""
BLOCK_TOKENS, BLOCK_PIECES = "block_tokens.bin", 256
"""For `pack` with `repack`: the tokens in each block of so many pieces."""


def take_segments(segments: NDArray[Any], places: NDArray[np.int64]) -> NDArray[Any]:
    """Return `segments[places]`, several times as fast."""
    return segments.view(RAW_SEGMENT).take(places).view(SEGMENT)


def joined_name(file: int) -> str:
    """Name a layout's own copy of a shard in which release 0.1.0 spread a document over files."""
    return f"joined-{file}.bin"


# Version 1.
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
"""A sample's first token and segment, the count of each, and its labelled tokens."""
TOKENS, MASKS, INDEX = "tokens.bin", "mask.bin", "index.bin"
SEGMENT_LENGTHS, SEGMENT_RECORDS = "piece_lengths.bin", "piece_documents.bin"
