"""A user's token files that are read where they are, for as long as they are what was hashed.

A file whose stamp is not the one in the manifest is not read. It may only have been touched, or
put back, so `confirm` hashes it. If it is the same, a note in the cache vouches for its new stamp.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from feedline_server.data.cache.checksums import OnRead, input_hash, unreadable
from feedline_server.data.cache.entries import Cache, cache_key
from feedline_server.data.cache.manifest import ManifestFile
from feedline_server.data.cache.maps import MappedFile, map_unread, shared
from feedline_server.errors import Damaged, file_changed_error

Stamp = tuple[int, int, int]
_FOLDER = "confirmed"
_COMPANIONS_TRUSTED = 0.25
"""Seconds for which a look at a file's companions holds."""
_verdicts: dict[str, bool] = {}
"""Whether the files that this process has hashed were the same, by the name of their note."""


def stamp_of(path: Path | str) -> Stamp:
    """Return what any write changes. A file's time can be set back, but not its ctime."""
    status = os.stat(path)  # noqa: PTH116
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _path(file: ManifestFile, suffix: str) -> Path:
    return Path(file.path).with_suffix(suffix) if suffix else Path(file.path)


def _stamps(file: ManifestFile) -> dict[str, Stamp]:
    return {suffix: stamp_of(_path(file, suffix)) for suffix in file.in_place}


def _note(cache: Cache, file: ManifestFile, stamps: dict[str, Stamp]) -> Path:
    return cache.root / _FOLDER / cache_key(file.path, file.hash, stamps)


def _suspects(cache: Cache, file: ManifestFile, stamps: dict[str, Stamp]) -> list[Path]:
    """Return those of a file and its companions that nothing vouches for."""
    if stamps == file.in_place:
        return []
    note = _note(cache, file, stamps)
    if _verdicts.get(note.name) or note.exists():
        return []
    resized = [s for s, stamp in stamps.items() if stamp[0] != file.in_place[s][0]]
    return [_path(file, s) for s in resized or stamps if stamps[s] != file.in_place[s]]


def doubt(cache: Cache, file: ManifestFile) -> str | None:
    """Say why a file may not be read now, as far as shows without reading it."""
    try:
        suspects = _suspects(cache, file, _stamps(file))
    except OSError as error:
        return unreadable(error.filename, error)
    return f"{suspects[0]}, which is read in place, has been modified" if suspects else None


def confirm(
    cache: Cache, file: ManifestFile, on_read: OnRead = lambda _: None, *, whole: bool = False
) -> None:
    """Raise unless a file is what was hashed. It is read if there is doubt, or if `whole`."""
    try:
        stamps = _stamps(file)
        suspects, note = _suspects(cache, file, stamps), _note(cache, file, stamps)
        if not (suspects or whole):
            return
        has_size = all(stamp[0] == file.in_place[suffix][0] for suffix, stamp in stamps.items())
        if has_size and (whole or note.name not in _verdicts):
            found = input_hash((_path(file, suffix) for suffix in sorted(stamps)), on_read)
            _verdicts[note.name] = found == file.hash and _stamps(file) == stamps
    except OSError as error:
        how = f"has become unreadable ({error.strerror})"
        is_gone = isinstance(error, FileNotFoundError)
        raise file_changed_error(str(error.filename), "has vanished" if is_gone else how) from None
    if not _verdicts.get(note.name):
        raise file_changed_error(" or ".join(map(str, suspects)) or file.path)
    if suspects:
        with suppress(OSError):
            note.parent.mkdir(exist_ok=True)
            note.touch()


def mapped_in_place(cache: Cache, file: ManifestFile, suffix: str = "") -> MappedFile:
    """Return a handle on a user's file or, given its suffix, on a companion."""
    return shared(_UsersFile(cache, file, suffix))


class _UsersFile(MappedFile):
    """Anyone may write to it at any time, so it is looked at before every read."""

    def __init__(self, cache: Cache, file: ManifestFile, suffix: str) -> None:
        path = str(_path(file, suffix))
        super().__init__(path, cache_key(path, file.hash, file.in_place))
        self._doubt: Callable[[], str | None] = lambda: doubt(cache, file)
        self._stamp: Stamp | None = None
        self._trusted_until = 0.0

    def _look(self) -> None:
        try:
            stamp = stamp_of(self.path)
        except OSError as error:
            raise self._damaged(unreadable(Path(self.path), error)) from error
        if stamp != self._stamp:
            self._stamp, self._views = None, {}
        elif time.monotonic() <= self._trusted_until:
            return
        if fault := self._doubt():
            raise self._damaged(fault)
        self._stamp, self._trusted_until = stamp, time.monotonic() + _COMPANIONS_TRUSTED

    def _open(self) -> pa.Buffer:
        try:
            return map_unread(self.path)
        except OSError as error:
            raise self._damaged(f"{self.path} cannot be mapped ({error})") from error

    def _damaged(self, fault: str) -> Damaged:
        self._stamp, self._views = None, {}
        return Damaged(f"{fault}. Put it back as it was, or swap the source.", fault)
