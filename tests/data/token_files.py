"""Writing token files as Megatron and datatrove do."""

import struct

import numpy as np

MEGATRON_TYPES = {"u1": 1, "i1": 2, "i2": 3, "i4": 4, "i8": 5, "u2": 8}


def write_megatron(prefix, documents, dtype="u2", longest_sequence=3):
    """Each document is written as sequences of at most so many ids."""
    split = [
        [min(longest_sequence, len(ids) - first) for first in range(0, len(ids), longest_sequence)]
        for ids in documents
    ]
    lengths = np.array([length for each in split for length in each], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    marks = np.cumsum([0, *map(len, split)], dtype="<i8")
    header = struct.pack("<QBQQ", 1, MEGATRON_TYPES[dtype], len(lengths), len(marks))
    body = b"".join(each.tobytes() for each in (lengths, offsets, marks))
    prefix.with_name(f"{prefix.name}.idx").write_bytes(b"MMIDIDX\0\0" + header + body)
    return write_bin(prefix.with_name(f"{prefix.name}.bin"), documents, dtype)


def write_datatrove(prefix, documents, dtype="u2", loss=None):
    path = write_bin(prefix.with_name(f"{prefix.name}.ds"), documents, dtype)
    np.cumsum(list(map(len, documents)), dtype="<u8").tofile(f"{path}.index")
    path.with_suffix(".ds.metadata").write_text(f"gpt2|{np.dtype(dtype).itemsize}\n9\n9 T")
    if loss is not None:
        write_bin(path.with_suffix(".ds.loss"), loss, "u1")
    return path


def write_bin(path, documents, dtype="u2", header=b""):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(header + np.array([i for ids in documents for i in ids], dtype).tobytes())
    return path
