"""An entry's meta.json: its description, the size and hash of each file, and a hash of all that.

Release 0.1.0 wrote the description alone, and passes over the rest.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from feedline_server.util.hashing import json_hash

META = "meta.json"
Meta = dict[str, Any]
OnRead = Callable[[int], None]
"""Told the size of each block that has been read."""
_FILES, _OWN = "file_checksums", "checksum"


@dataclass(frozen=True)
class Contents:
    """What a meta.json says."""

    meta: Meta
    files: dict[str, tuple[int | None, str | None]]
    """Each file's size and hash. Of an entry without checksums, what its description tells."""

    @classmethod
    def of(cls, folder: Path, meta: Meta) -> "Contents":
        """Describe a draft."""
        paths = sorted(path for path in folder.iterdir() if path.is_file())
        return cls(meta, {path.name: (path.stat().st_size, file_hash(path)) for path in paths})

    @classmethod
    def decode(cls, encoded: bytes) -> "Contents":
        """Raises ValueError if it is not as it was written."""
        meta = json.loads(encoded)
        if not isinstance(meta, dict):
            raise ValueError("not a description")
        if (_OWN in meta or _FILES in meta) and meta.pop(_OWN, None) != json_hash(meta):
            raise ValueError("wrong checksum")
        stated = {name: (size, None) for name, size in meta.get("sizes", {}).items()}
        if isinstance(parts := meta.get("parts"), list):
            stated = {part_name(number): (None, None) for number in range(len(parts))}
        return cls(meta, meta.pop(_FILES, stated))

    def encode(self) -> bytes:
        plain = json.loads(json.dumps(self.meta | {_FILES: self.files}))
        return json.dumps(plain | {_OWN: json_hash(plain)}).encode()

    @property
    def size(self) -> int:
        return sum(size or 0 for size, _ in self.files.values())

    @property
    def has_checksums(self) -> bool:
        return any(expected for _, expected in self.files.values())

    def fault(self, path: Path, on_read: OnRead | None = None) -> str | None:
        """Say what is wrong with one of the files: by its size and, given `on_read`, its hash."""
        try:
            found = path.stat().st_size
            size, expected = self.files.get(path.name, (None, None))
            if size not in (None, found):
                return f"{path} has {found:,} bytes in place of {size:,}"
            if on_read and expected and file_hash(path, on_read) != expected:
                return f"{path} does not match its checksum"
        except OSError as error:
            return unreadable(path, error)
        return None


def part_name(number: int) -> str:
    return f"{number:06}.arrow"


def unreadable(path: Path, error: OSError) -> str:
    return f"{path} cannot be read ({error.strerror})"


def file_hash(path: Path, on_read: OnRead = lambda _: None) -> str:
    """A read that meets a bad disk or a shortened file raises, where a map would kill."""
    hasher = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            hasher.update(block)
            on_read(len(block))
    return hasher.hexdigest()


def input_hash(
    paths: Iterable[Path], on_read: OnRead, *, start_only: bool = False, index: str = ""
) -> str:
    """Return the hash of a user's file and its companions, which is part of a shard's key."""
    hasher = xxhash.xxh3_128(index.encode())
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(4 << 20):
                hasher.update(block)
                on_read(len(block))
                if start_only:
                    hasher.update(b"start only")
                    break
    return hasher.hexdigest()
