"""One module a format. Each turns a file into chunks of records, in bounded memory."""

from collections.abc import Callable, Iterator
from pathlib import Path

from feedline_server.data.errors import DataError

from . import jsonl, npy, parquet, saved, text
from .chunk import Chunk, InputFile, ReadOptions

__all__ = ["Chunk", "InputFile", "ReadOptions", "format_of", "read"]

_READERS: dict[str, Callable[[InputFile, ReadOptions], Iterator[Chunk]]] = {
    "arrow": saved.read,
    "jsonl": jsonl.read,
    "npy": npy.read,
    "parquet": parquet.read,
    "text": text.read,
}
_SUFFIXES = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".npy": "npy",
    ".arrow": "arrow",
}


def format_of(path: Path) -> str:
    if found := _SUFFIXES.get(path.suffix.lower()):
        return found
    raise DataError(
        f"{path} is not of a known format ({', '.join(_SUFFIXES)}). Convert or rename it, or "
        "leave it out by giving `path` a glob such as folder/*.jsonl."
    )


def read(file: InputFile, options: ReadOptions) -> Iterator[Chunk]:
    return _READERS[file.format](file, options)
