"""Files that are not on this machine. They are downloaded, then read as any other."""

import math
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count, starmap
from pathlib import Path

from feedline_server.data.files import hub
from feedline_server.data.files.backend import BadRange, Missing, Reader
from feedline_server.data.files.backends import backend_for
from feedline_server.data.files.retry import Transient, retrying
from feedline_server.data.files.urls import parse
from feedline_server.data.formats import InputFile
from feedline_server.errors import file_changed_error

START_BYTES = 32 << 20
"""How much is downloaded for a dry run, of a format whose start can be read alone."""
_AT_ONCE = 8


@contextmanager
def local_copy(
    file: InputFile, folder: Path, on_bytes: Callable[[int], None]
) -> Iterator[InputFile]:
    """The file itself or, while the block runs, a download of it in a folder."""
    if not file.is_remote:
        yield file
        return
    with tempfile.TemporaryDirectory(prefix="download-", dir=folder) as own:

        def fetch(number: int, member: InputFile) -> InputFile:
            target = Path(own) / str(number)
            report = on_bytes if member is file else lambda _: None
            retrying(_Download(member, target, report).attempt, member.name)
            return replace(member, path=target)

        if file.index:
            yield replace(file, companions=tuple(_fetch_group(file, fetch, on_bytes)))
        else:
            first, *others = starmap(fetch, enumerate(file.members))
            yield replace(first, companions=tuple(others))


def _fetch_group(
    group: InputFile, fetch: Callable[[int, InputFile], InputFile], on_bytes: Callable[[int], None]
) -> Iterator[InputFile]:
    """Small files are fetched several at once, since each takes a round trip."""
    threads, done = ThreadPoolExecutor(_AT_ONCE), 0
    try:
        for copy in threads.map(fetch, count(), group.members):
            on_bytes(done := done + copy.size)
            yield copy
    finally:
        threads.shutdown(cancel_futures=True)


class _Download:
    """One file's way to the disk, over as many connections as it takes.

    Bytes of two versions must never meet in one file. So each attempt asks for the rest of the
    version that was listed, and writes from the offset that the answer states. A server that has
    once ignored or garbled a range is asked only for the whole file. The disk is written here, so
    that no driver takes its faults for the network's. Called by one thread, of a worker.
    """

    def __init__(self, file: InputFile, target: Path, on_bytes: Callable[[int], None]) -> None:
        self._file, self._target, self._on_bytes = file, target, on_bytes
        self._read = _reader(file)
        start_will_do = file.start_only and file.format in ("jsonl", "text", "webdataset")
        self._enough = START_BYTES if start_will_do else math.inf
        self._done = 0
        self._takes_ranges = True

    def attempt(self) -> None:
        # An answer can break after its last byte, and a range cannot be empty.
        asked = max(0, min(self._done, self._file.size - 1)) if self._takes_ranges else 0
        before = self._done
        try:
            self._copy(asked)
        except Missing:
            raise file_changed_error(self._file.name, "has vanished") from None
        except Transient as fault:
            self._takes_ranges &= not isinstance(fault, BadRange)
            fault.progressed = self._takes_ranges and self._done > before
            raise

    def _copy(self, asked: int) -> None:
        size = self._file.size
        with self._read(asked) as body, self._target.open("ab") as copy:
            self._takes_ranges &= body.start == asked
            self._done = copy.truncate(body.start)
            for block in body.blocks:
                if self._done + len(block) > size:
                    raise file_changed_error(self._file.name)
                self._done += copy.write(block)
                self._on_bytes(self._done)
                if self._done >= self._enough:
                    return
        if self._done < size:
            raise Transient(f"the download ended after {self._done:,} of {size:,} bytes")


def _reader(file: InputFile) -> Reader:
    if file.name.startswith(hub.PREFIX):
        return hub.reader(file)
    url = parse(file.name)
    return partial(backend_for(url).read, url, file)
