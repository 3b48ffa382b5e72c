"""The ids and masks of a source's shards, wherever they are stored."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.data.cache.checksums import Contents
from feedline_server.data.cache.entries import Cache
from feedline_server.data.cache.in_place import mapped_in_place
from feedline_server.data.cache.manifest import ManifestFile
from feedline_server.data.cache.maps import mapped_file
from feedline_server.data.cache.shard_files import (
    FLAT_IDS,
    FLAT_MASK,
    IDS,
    MASK,
    START,
    ShardReader,
    lengths_of,
    mask_of,
)
from feedline_server.errors import Damaged
from feedline_server.util.arrays import bounds_of
from feedline_server.util.hashing import json_hash

MaskOf = Callable[[int], memoryview | None]
"""Gives the mask of a token file, if it has one."""
_Views = tuple[memoryview, memoryview | None]


class TokenFiles:
    """Gives each shard file's ids as one array, and its mask. Threads may share it.

    A token file has the number of a shard file. The shard files of a flat shard all have the same
    ids. `files` tells where those are that are read in place.
    """

    def __init__(self, cache: Cache, parts: ShardReader, files: Sequence[ManifestFile]) -> None:
        self._cache, self._parts, self._files = cache, parts, files
        self._readers: dict[int, Callable[[], _Views]] = {}

    def ids(self, part: int) -> memoryview:
        return self._views(part)[0]

    def mask(self, part: int) -> memoryview | None:
        return self._views(part)[1]

    def _views(self, part: int) -> _Views:
        return (self._readers.get(part) or self._readers.setdefault(part, self._reader(part)))()

    def _reader(self, part: int) -> Callable[[], _Views]:
        number, shard, _ = self._parts.places[part]
        contents = self._parts.contents[number]
        if (flat := contents.meta.get("flat")) is None:
            expected = self._cache.root, shard, _version(contents)
            return partial(self._parts.columns, part, _columns, *expected)
        if flat["in_place"]:
            ids = mapped_in_place(self._cache, self._files[number])
            mask = flat["mask"] and mapped_in_place(self._cache, self._files[number], flat["mask"])
        else:
            ids = mapped_file(self._cache, "shards", shard, FLAT_IDS)
            mask = flat["mask"] and mapped_file(self._cache, "shards", shard, FLAT_MASK)
        form = flat["dtype"], flat["offset"]
        return lambda: (ids.read(_flat_view, *form), mask.read(_flat_view, "u1") if mask else None)


def _flat_view(buffer: pa.Buffer, dtype: str, offset: int = 0) -> memoryview:
    return np.frombuffer(buffer, dtype, offset=offset).data


def _columns(part: pa.RecordBatch, root: Path, shard: str, version: str) -> _Views:
    """This runs for each new map, and so notices a shard that was built again in another form."""
    if _version((cache := Cache(root)).contents("shards", shard)) != version:
        raise cache.lost("shards", shard, "it has been built again")
    mask = mask_of(part).data if MASK in part.schema.names else None
    return part[IDS].flatten().to_numpy().data, mask


def starts_of(part: pa.RecordBatch) -> NDArray[np.int64]:
    """Return where each record of a shard file starts in its token file."""
    if START in part.schema.names:
        return np.asarray(part[START])
    return bounds_of(lengths_of(part))[:-1]


def count_labelled(segments: NDArray[Any], mask_of: MaskOf | None) -> NDArray[Any]:
    """Nothing predicts a segment's first token, so that one is never labelled."""
    counts: NDArray[Any] = segments["length"] - 1
    if mask_of is None:
        return counts
    views = {file: mask_of(file) for file in np.unique(segments["file"]).tolist()}
    masks = {file: np.asarray(view) for file, view in views.items() if view is not None}
    for place, (file, start, length) in enumerate(segments[["file", "start", "length"]].tolist()):
        if file in masks:
            counts[place] = np.count_nonzero(masks[file][start + 1 : start + length])
    return counts


def _version(shard: Contents) -> str:
    return json_hash([shard.meta["parts"], shard.files])


def shards_version(shards: Sequence[Contents]) -> str:
    """Return a hash of the very files that a layout points into.

    A shard that is built again may differ under the same key: through a correction, a `transform`
    that is not deterministic, or another form on disk. Its layouts must then be built again too.
    """
    return json_hash(list(map(_version, shards)))


def touch_layout(cache: Cache, key: str, shards: Sequence[str]) -> bool:
    """Mark a layout as just used, and tell whether it exists and fits its shards as they are."""
    try:
        if not cache.touch("layouts", key):
            return False
        if (version := cache.meta("layouts", key).get("shards")) is None:
            return True
        return bool(version == shards_version([cache.contents("shards", each) for each in shards]))
    except Damaged:
        return False
