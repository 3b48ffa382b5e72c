"""Ledgers kept in the cache, so that opening a job with a long log need not walk all of it."""

import uuid
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from feedline_server.order import Ledger

_ledgers = TypeAdapter(Ledger)


class FolderMemo:
    """A file for each ledger. One that is lost or cannot be written only costs time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, history: str) -> Ledger | None:
        """Return the ledger after these changes, if it is kept."""
        try:
            return _ledgers.validate_json((self._folder / history).read_bytes())
        except (OSError, ValidationError):
            return None

    def __setitem__(self, history: str, ledger: Ledger) -> None:
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            replace_file(self._folder / history, _ledgers.dump_json(ledger))


def replace_file(path: Path, content: bytes) -> None:
    """Write a file so that readers see all of it or none."""
    temporary = path.with_name(f".{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
