"""From a file to chunks of records, in bounded memory, with one module for each format.

Start with `read` below, and `Chunk` in `base.py`. A reader never guesses silently: where a file can
be read in two ways, its error names the key that decides.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from feedline_server.data.formats import arrow, csv, jsonl, npy, parquet, text, token_files
from feedline_server.data.formats.base import Chunk, InputFile, ReadOptions
from feedline_server.data.formats.compression import COMPRESSED, open_input
from feedline_server.data.formats.token_files.companions import COMPANIONS
from feedline_server.errors import DataError

__all__ = [
    "Chunk",
    "InputFile",
    "ReadOptions",
    "format_of",
    "open_input",
    "read",
    "refuse_pointer",
    "stem_of",
]

_READERS: dict[str, Callable[[InputFile, ReadOptions], Iterator[Chunk]]] = {
    "arrow": arrow.read,
    "csv": csv.read,
    "json": jsonl.read,
    "jsonl": jsonl.read,
    "npy": npy.read,
    "parquet": parquet.read,
    "text": text.read,
    "tsv": csv.read,
}
_LFS_POINTER = re.compile(rb"(\xef\xbb\xbf)?version https://git-lfs\S+\s+(ext-.*\s+)*oid sha256:")
_LARGEST_POINTER = 1024
_SUFFIXES = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".npy": "npy",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
    ".bin": "megatron",
    ".idx": "megatron",
    ".ds": "datatrove",
}


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED else path


def stem_of(path: Path) -> Path:
    """The path without the suffixes of its format and compression."""
    path = _uncompressed(path)
    return path.with_suffix("") if path.suffix.lower() in _SUFFIXES else path


def format_of(path: Path) -> str:
    if path.name.endswith(COMPANIONS["datatrove"]):
        return "datatrove"
    if found := _SUFFIXES.get(_uncompressed(path).suffix.lower()):
        return found
    raise DataError(
        f"{path} is not of a known format ({', '.join(_SUFFIXES)}). Set `format`, or "
        "leave it out by giving `path` a glob such as folder/*.jsonl."
    )


def refuse_pointer(file: InputFile) -> None:
    """Raise if a file is the few lines that a clone holds in place of the data."""
    if file.size > _LARGEST_POINTER:
        return
    with open_input(file) as raw:
        if _LFS_POINTER.match(raw.read(_LARGEST_POINTER)):
            raise DataError(
                f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull` in its "
                "repository, or download the file itself."
            )


def read(file: InputFile, options: ReadOptions) -> Iterator[Chunk]:
    refuse_pointer(file)
    if not file.path.stat().st_size:
        if not options.skip_bad:
            raise DataError(
                f"{file.name} is empty. Fill it, or leave it out of `path`. "
                "Or set `on_bad_record: skip`."
            )
        yield Chunk(file.name, {}, np.empty(0, np.int64), 0, skipped={"bad": 1})
        return
    if file.start_only and (tokens := token_files.open_tokens(file, options)):
        yield token_files.read_start(tokens)
        return
    for chunk in _READERS[file.format](file, options):
        yield chunk
        if file.start_only and len(chunk.rows):
            return
