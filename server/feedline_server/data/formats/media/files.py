"""A record for each file. `data/files/media/` has made groups of them, and found their columns."""

import json
from collections.abc import Iterator

from feedline_server.data.formats.base import Chunk, InputFile, ReadOptions
from feedline_server.data.formats.compression import open_input, refuse_pointer
from feedline_server.data.formats.media.records import Record, in_chunks, left_out
from feedline_server.errors import file_changed_error

SUFFIXES = frozenset(
    {
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".gif", ".bmp", ".webp", ".avif"),
        *(".tif", ".tiff", ".heic", ".heif", ".jp2", ".jxl", ".ppm", ".pgm", ".pbm", ".pnm"),
        *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff"),
        *(".au", ".sph", ".wma", ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    }
)


def read(group: InputFile, options: ReadOptions) -> Iterator[Chunk]:
    index = json.loads(group.index)
    yield left_out(group, index["bad"])
    yield from in_chunks(group, _records(group, index["records"]))


def _records(group: InputFile, columns: list[dict[str, object]]) -> Iterator[Record]:
    done = 0
    for row, (file, values) in enumerate(zip(group.members, columns, strict=False)):
        refuse_pointer(file)
        with open_input(file) as raw:
            content = raw.read(file.size + 1)
        if len(content) != file.size:
            raise file_changed_error(file.name)
        yield Record(row, {"bytes": content, **values}, file.size, done := done + file.size)
