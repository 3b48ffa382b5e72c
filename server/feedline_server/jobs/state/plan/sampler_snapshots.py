"""Sampler states kept in the cache, so that a job with a long log opens without walking it."""

from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from feedline_server.order import SamplerState
from feedline_server.util.files import write_atomically

SNAPSHOT_FORMAT = 2
"""Part of their folder's name, so that no release reads the states of another."""
_ledgers = TypeAdapter(SamplerState)


class SamplerSnapshots:
    """A file for each state. One that is lost or cannot be written only costs time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, history: str) -> SamplerState | None:
        """Return the state after these changes, if it is kept."""
        try:
            return _ledgers.validate_json((self._folder / history).read_bytes())
        except (OSError, ValidationError):
            return None

    def __setitem__(self, history: str, state: SamplerState) -> None:
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder / history, _ledgers.dump_json(state))
