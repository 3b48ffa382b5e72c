"""What every kind of record has in common: an encoder, which makes the columns to train on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa

from feedline_server.data.cache.entries import Cache
from feedline_server.data.cache.shard_files import IDS
from feedline_server.data.formats import Chunk
from feedline_server.data.tokenization.engines import Ragged

Columns = dict[str, pa.Array]
Selection = tuple[Sequence[int], Callable[[], Columns]]
"""The indexes of the records that are kept, and the slow step that makes their columns."""


@dataclass(frozen=True)
class Encoder:
    """Turns records into a shard's columns. This one adds none, so records are served as they are.

    There are two steps. `select` runs on the thread that reads the file, so a bad record is met in
    file order. What it returns runs on another, while the next chunk is read. The fields of an
    encoder that differ from their defaults are hashed by name into the shard's key.
    """

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that it needs in every file."""
        return ()

    @property
    def optional_columns(self) -> tuple[str, ...]:
        """The columns that it uses by their names, where a file has them."""
        return ()

    def settings(self) -> dict[str, Any]:
        """Return its part of the shard's key."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return {each.name: value for each, value in values if value != each.default}

    def select(self, cache: Cache, chunk: Chunk) -> Selection:
        """Pick the records that hold something to train on, and count or reject the others."""
        return range(len(chunk.rows)), dict


def id_column(documents: Ragged, name: str = IDS) -> Columns:
    """Return a column of ids, at the least width that holds them."""
    ids, lengths = documents
    narrow = ids.astype(np.uint32 if len(ids) and int(ids.max()) >= 2**16 else np.uint16)
    return {name: pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), narrow)}
