"""Files that are not on this machine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from feedline_server.data.readers import InputFile


@contextmanager
def local_copy(file: InputFile, folder: Path, report: Callable[[int], None]) -> Iterator[InputFile]:
    """The file itself or, while the block runs, a download of it in a folder."""
    yield file
