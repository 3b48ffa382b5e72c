"""Telling a reader where a frame's payload lies, in place of sending it."""

import os
from pathlib import Path
from typing import TypeGuard

import numpy as np

from feedline._gather import FileId, Slices
from feedline._wire import machine_id
from feedline.v1 import feedline_pb2 as pb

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
        files: dict[FileId, int] = {}
        numbers = np.array(
            [
                files.setdefault(r.file, len(files) + 1) if self._can_open(r.file) else 0
                for r in payload.regions
            ],
            np.int64,
        )
        regions, starts, stops = payload.table
        is_sent, sizes = numbers[regions] == 0, stops - starts
        if not files or sizes[~is_sent].sum() < _WORTH_A_PLACE * sizes.sum():
            return None
        starts = starts + np.array([region.offset for region in payload.regions])[regions]
        starts[is_sent] = np.cumsum(sizes[is_sent]) - sizes[is_sent]
        places = pb.Places(
            slices=np.array([numbers[regions], starts, starts + sizes], "<i8").tobytes()
        )
        for path, size, mtime_ns in files:
            own = (
                self._mount + path.removeprefix(self._cache)
                if path.startswith(self._cache)
                else path
            )
            places.files.add(path=os.fsencode(own), size=size, mtime_ns=mtime_ns)
        return places, Slices(payload.regions, payload.table[:, is_sent])

    def _can_open(self, file: FileId | None) -> TypeGuard[FileId]:
        """A streamed file may be evicted before the reader gets to it."""
        return file is not None and not file.path.startswith(f"{self._cache}streams{os.sep}")
