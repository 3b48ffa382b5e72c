"""From a file to chunks of records, in bounded memory, with one module for each format.

Start with `read` below, and `Chunk` in `base.py`. A reader never guesses silently: where a file can
be read in two ways, its error names the key that decides.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from feedline_server.data.formats import arrow, csv, jsonl, npy, parquet, text, token_files
from feedline_server.data.formats.base import Chunk, InputFile, ReadOptions
from feedline_server.data.formats.compression import COMPRESSED, open_input, refuse_pointer
from feedline_server.data.formats.media import files, webdataset
from feedline_server.data.formats.token_files.companions import COMPANIONS
from feedline_server.errors import DataError

__all__ = [
    "Chunk",
    "InputFile",
    "ReadOptions",
    "format_of",
    "is_media",
    "open_input",
    "read",
    "refuse_pointer",
    "stem_of",
]

_READERS: dict[str, Callable[[InputFile, ReadOptions], Iterator[Chunk]]] = {
    "arrow": arrow.read,
    "csv": csv.read,
    "files": files.read,
    "json": jsonl.read,
    "jsonl": jsonl.read,
    "npy": npy.read,
    "parquet": parquet.read,
    "text": text.read,
    "tsv": csv.read,
    "webdataset": webdataset.read,
}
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
    ".tar": "webdataset",
    ".tgz": "webdataset",
}


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED else path


def stem_of(path: Path) -> Path:
    """The path without the suffixes of its format and compression."""
    path = _uncompressed(path)
    return path.with_suffix("") if path.suffix.lower() in _SUFFIXES else path


def is_media(name: str) -> bool:
    """Whether a file's suffix is that of an image, a recording or a video."""
    return name[name.rfind(".") :].lower() in files.SUFFIXES


def format_of(path: Path) -> str:
    if is_media(path.name):
        return "files"
    if path.name.endswith(COMPANIONS["datatrove"]):
        return "datatrove"
    if found := _SUFFIXES.get(_uncompressed(path).suffix.lower()):
        return found
    raise DataError(
        f"{path} is not of a known format ({', '.join(_SUFFIXES)}, or an image, audio or video). "
        "Set `format`, or leave it out by giving `path` a glob such as folder/*.jsonl. Among "
        "media files, `format: files` passes over it."
    )


def read(file: InputFile, options: ReadOptions) -> Iterator[Chunk]:
    if not file.index:
        refuse_pointer(file)
    if not (file.index or file.path.stat().st_size):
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
