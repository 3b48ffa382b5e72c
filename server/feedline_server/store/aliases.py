"""Which folders of mirrors are one store's, though it was opened under several names.

A store that has lost its data has also lost any id that was kept in it. So it is known by what
outlasts that, its aliases: the spellings of its address, and the id of Redis's process. Each name
has a folder, named for its hash, and beside that a record of the aliases that it last had.
"""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import BaseModel

from feedline_server.store.protocol import Store
from feedline_server.util.files import write_atomically
from feedline_server.util.hashing import json_hash

_log = logging.getLogger(__name__)
_SUFFIX = ".aliases"


class _Record(BaseModel):
    aliases: set[str]
    """Hashed as the names of folders are."""
    same: set[str] = set()
    """Folders that have been found to be this store's. They stay so when its aliases change."""


def folders_of(store: Store, url_or_path: str, root: Path) -> list[Path]:
    """Return the store's folders under `root`, that of this name first, and record its aliases."""
    own, aliases = _hash(_location(url_or_path)), {*map(_hash, store.aliases())}
    records = {name: _read(root, name) for name in {own, *(path.stem for path in root.glob("*"))}}
    same = set(records[own].same)
    for name, record in records.items():
        if record.aliases & aliases:
            same |= {name, *record.same}
    record = _Record(aliases=aliases, same=same - {own})
    if record != records[own]:
        try:
            root.mkdir(parents=True, exist_ok=True)
            write_atomically(root / f"{own}{_SUFFIX}", record.model_dump_json().encode())
        except OSError as error:  # A cache may be read-only.
            _log.debug("Cannot record the store's aliases in %s: %s", root, error.strerror)
    return [root / name for name in (own, *sorted(record.same))]


def remove_folder(url_or_path: str, root: Path) -> None:
    """Remove what `root` holds under one name of a store."""
    own = _hash(_location(url_or_path))
    shutil.rmtree(root / own, ignore_errors=True)
    with suppress(OSError):
        (root / f"{own}{_SUFFIX}").unlink()


def _read(root: Path, name: str) -> _Record:
    """A folder without a record, as release 0.1.0 made them, is known by its own name alone."""
    with suppress(OSError, ValueError):
        return _Record.model_validate_json((root / f"{name}{_SUFFIX}").read_bytes())
    return _Record(aliases={name})


def _hash(location: str) -> str:
    return json_hash(location, 6)


def _location(store: str) -> str:
    """Leave out the password, which may change."""
    if "://" not in store:
        return str(Path(store).resolve())
    url = urlsplit(store)
    return url.netloc.rpartition("@")[2] + url.path
