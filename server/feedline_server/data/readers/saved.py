"""Folders written by `save_to_disk` of Hugging Face datasets: Arrow streams and a list of them."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from feedline_server.data.errors import DataError
from feedline_server.data.spec import suggest

from .chunk import Chunk, InputFile, ReadOptions, from_batches

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    )


def data_files(folder: Path, split: str | None, confine: Callable[[Path], Path]) -> list[Path]:
    """The files of a Dataset, or of one split of a DatasetDict, without `map`'s leftovers."""

    def load(path: Path) -> Any:
        return json.loads(confine(path).read_bytes())

    try:
        if (folder / "dataset_dict.json").is_file():
            folder /= _choose(folder, split, load(folder / "dataset_dict.json")["splits"])
        elif split is not None:
            raise DataError(f"{folder} is a single Dataset, which has no splits. Remove `split`.")
        return [folder / entry["filename"] for entry in load(folder / "state.json")["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{folder} has a damaged list of files. Save the dataset again.") from error


def _choose(folder: Path, split: str | None, splits: list[str]) -> str:
    if split is None and len(splits) == 1:
        return splits[0]
    if split is None:
        raise DataError(f"{folder} has the splits {', '.join(splits)}. Choose one with `split`.")
    if split not in splits:
        raise DataError(f"{folder} has no split {split!r}. {suggest(split, splits)}")
    return split


def read(file: InputFile, options: ReadOptions) -> Iterator[Chunk]:
    try:
        with pa.memory_map(str(file.path)) as stream:
            # Arrow reads a stream that was cut between two batches as a shorter one.
            if stream.read_at(8, max(file.size - 8, 0)) != _END_OF_STREAM:
                raise pa.ArrowInvalid("its end marker is missing")
            yield from from_batches(file, _batches(stream))
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"{file.name} is not a whole Arrow stream ({error}). Copy or save the dataset again."
        ) from error


def _batches(stream: pa.NativeFile) -> Iterator[tuple[pa.RecordBatch, int]]:
    for batch in pa.ipc.open_stream(stream):
        batch.validate(full=True)
        yield batch, stream.tell()
