"""Checking, before a server listens, that its user may use its folders."""

import logging
import os
import stat
from pathlib import Path

from feedline_server.errors import Invalid

_log = logging.getLogger(__name__)


def check_data_root(root: Path) -> None:
    """Refuse a folder in which no file can be opened. One that is missing is refused later."""
    if (nearest := _nearest(root)).is_dir() and not os.access(nearest, os.X_OK):
        raise _denied(f"The data root {root.absolute()} cannot be read", nearest)


def check_cache(cache: Path, *, no_prepare: bool) -> None:
    """Refuse a cache that cannot be written, unless it is evidently meant only to be read."""
    nearest = _nearest(cache)
    is_readable = os.access(cache, os.R_OK | os.X_OK) and cache.is_dir()
    inside = sorted(nearest.iterdir()) if is_readable else []
    folders = [nearest, *(p for p in inside if p.is_dir() and p.name != "lost+found")]
    if not (closed := next((folder for folder in folders if not _is_open(folder)), None)):
        return
    if not (is_readable and (no_prepare or (inside and _is_mounted_read_only(closed)))):
        raise _unwritable(f"The cache {cache.absolute()}", closed)
    _log.warning("The cache %s is read-only, so only prepared data can be served.", nearest)


def check_sqlite(file: Path) -> None:
    """Refuse a store that cannot be written. SQLite also makes files beside it."""
    store = f"The store at {file.absolute()}"
    if not _is_open(folder := _nearest(file.parent)):
        raise _unwritable(store, folder)
    if file.is_file() and not os.access(file, os.R_OK | os.W_OK):
        raise _unwritable(store, file.absolute())


def _nearest(path: Path) -> Path:
    """Return a path or, if it is missing or hidden from us, the nearest above it that is not."""
    path = path.absolute()
    return next(place for place in (path, *path.parents) if os.access(place, os.F_OK))


def _is_open(folder: Path) -> bool:
    """It asks and does not try, because a server is to start on a full disk."""
    return folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)


def _is_mounted_read_only(path: Path) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def _unwritable(subject: str, place: Path) -> Invalid:
    problem = f"{subject} cannot be written"
    if _is_mounted_read_only(place):
        return Invalid(f"{problem}: {place} is mounted read-only. Mount a writable volume there.")
    return _denied(problem, place)


def _denied(problem: str, place: Path) -> Invalid:
    found = place.stat()
    return Invalid(
        f"{problem} by user id {os.getuid()}: {place} is {stat.filemode(found.st_mode)}, with "
        f"owner {found.st_uid} and group {found.st_gid}. Give another path, change its mode or "
        "owner, or run the server in a group that has access: in Compose, "
        f'`group_add: ["{found.st_gid}"]`.'
    )
