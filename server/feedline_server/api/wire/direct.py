"""Telling a reader where a frame's payload lies, in place of sending it."""

import os
from functools import lru_cache
from pathlib import Path

import numpy as np

from feedline._gather import FileId, Slices
from feedline._wire import machine_id
from feedline.v1 import feedline_pb2 as pb
from feedline_server.data.cache.maps import MOST_MAPS

_WORTH_A_PLACE = 0.5
"""The least part of a payload that has to lie in files."""


class DirectPaths:
    """The paths by which one reader opens the server's files."""

    def __init__(self, cache: Path, mount: str) -> None:
        self._cache = f"{cache}{os.sep}"
        self._mount = os.path.join(mount or cache, "")  # noqa: PTH118

    @classmethod
    def of(cls, request: pb.Open, cache: Path) -> "DirectPaths | None":
        """Return a reader's paths, if it reads direct."""
        direct = request.direct
        is_near = request.HasField("direct") and direct.machine in ("", machine_id())
        return cls(cache, direct.cache) if is_near else None

    def split(self, payload: Slices) -> tuple[pb.Places, Slices] | None:
        """Return where a payload lies, and what has to be sent of it. None if that is most."""
        files: dict[bytes, int] = {}
        described = [
            r.file and _describe(r.file, self._cache, self._mount) for r in payload.regions
        ]
        numbers = np.array([files.setdefault(d, len(files) + 1) if d else 0 for d in described])
        regions, starts, stops = payload.table
        is_sent, sizes = numbers[regions] == 0, stops - starts
        if not files or sizes[~is_sent].sum() < _WORTH_A_PLACE * sizes.sum():
            return None
        starts = starts + np.array([region.offset for region in payload.regions])[regions]
        starts[is_sent] = np.cumsum(sizes[is_sent]) - sizes[is_sent]
        places = pb.Places.FromString(b"".join(files))
        places.slices = np.array([numbers[regions], starts, starts + sizes], "<i8").tobytes()
        return places, Slices(payload.regions, payload.table[:, is_sent])


@lru_cache(maxsize=MOST_MAPS)
def _describe(file: FileId, cache: str, mount: str) -> bytes:
    """Return Places with this one file, or nothing: a streamed one may be evicted too soon."""
    path, size, mtime_ns = file
    if path.startswith(f"{cache}streams{os.sep}"):
        return b""
    own = mount + path.removeprefix(cache) if path.startswith(cache) else path
    message = pb.Places.File(path=os.fsencode(own), size=size, mtime_ns=mtime_ns)
    return pb.Places(files=[message]).SerializeToString()
