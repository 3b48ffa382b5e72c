"""The files of a layout entry: a source's tokens in sample order, and their index."""

import numpy as np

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
TOKENS, MASKS, INDEX, RECORDS = "tokens.bin", "mask.bin", "index.bin", "entries.bin"
SEGMENT_LENGTHS, SEGMENT_RECORDS = "piece_lengths.bin", "piece_documents.bin"

SEGMENT = np.dtype(
    [("start", "<i8"), ("record", "<i8"), ("file", "<i4"), ("length", "<i4"), ("labelled", "<i4")],
    align=True,
)
"""The part of one document in one row: `length` tokens from `start` on, in token file `file`."""
