"""Which records of some shards make up one source, or its evaluation set.

A record is held out by a hash of its content, so the choice needs no seed and duplicates stay
together. What is hashed is spelled out here, so that no file format or library version can move it.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from feedline_server.data.cache.shard_files import GROUP, IDS, LENGTH, ShardReader, lengths_of
from feedline_server.data.cache.token_files import TokenFiles, starts_of
from feedline_server.data.schema import is_list

_HASHED_IDS = 1 << 16  # the first entry of a document that spans several has at least as many
_ROWS_AT_ONCE = 256
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


@dataclass(frozen=True)
class Subset:
    """The records of one group, if given, that fall on one side of `eval_fraction`, if given."""

    group: str | None = None
    eval_fraction: float | None = None
    held_out: bool = False


@dataclass(frozen=True)
class Selected:
    """What is chosen from one part."""

    number: int
    part: pa.RecordBatch
    chosen: NDArray[np.bool_]
    entries: NDArray[np.int64]
    """The numbers of the chosen entries, among those of all the parts."""
    opens: NDArray[np.bool_]
    """For each, whether it starts a record. A long stream of ids goes on over many entries."""


def select(parts: ShardReader, tokens: TokenFiles, subset: Subset) -> Iterator[Selected]:
    first, previous, previous_chosen = 0, (-1, -1), False
    for number, (file, rows, part) in enumerate(parts):
        opens = np.append((file, rows[0]) != previous, np.diff(rows) != 0)
        has_ids = not {IDS, LENGTH}.isdisjoint(part.schema.names)
        contents = partial(_documents, tokens, number) if has_ids else _records
        chosen = np.append(previous_chosen, _choose(part, opens, subset, contents))
        chosen = chosen[np.cumsum(opens)]
        yield Selected(number, part, chosen, first + np.flatnonzero(chosen), opens[chosen])
        first, previous, previous_chosen = first + len(rows), (file, rows[-1]), chosen[-1]


def _choose(
    part: pa.RecordBatch,
    opens: NDArray[np.bool_],
    subset: Subset,
    contents: Callable[[pa.RecordBatch, NDArray[np.intp]], Iterator[bytes]],
) -> NDArray[np.bool_]:
    """Whether each record that starts in this part is selected."""
    chosen = opens.copy()
    if subset.group is not None:
        chosen &= pc.equal(part.column(GROUP), subset.group).to_numpy(zero_copy_only=False)
    if subset.eval_fraction is not None:
        entries = np.flatnonzero(chosen)
        digests = map(xxhash.xxh3_64_intdigest, contents(part, entries))
        hashes = np.fromiter(digests, np.uint64, len(entries))
        held_out = hashes < np.uint64(int(subset.eval_fraction * 2**64))
        chosen[entries] = held_out == subset.held_out
    return chosen[opens]


def _documents(
    tokens: TokenFiles, number: int, part: pa.RecordBatch, entries: NDArray[np.intp]
) -> Iterator[bytes]:
    ids, starts = np.asarray(tokens.ids(number)), starts_of(part)[entries]
    stops = starts + np.minimum(lengths_of(part)[entries], _HASHED_IDS)
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        yield ids[start:stop].astype("<u4").tobytes()


def _records(part: pa.RecordBatch, entries: NDArray[np.intp]) -> Iterator[bytes]:
    served = part.select([name for name in part.schema.names if name != GROUP])
    for first in range(0, len(entries), _ROWS_AT_ONCE):
        records = served.take(entries[first : first + _ROWS_AT_ONCE]).to_struct_array()
        for record in _values(records):
            yield json.dumps(record, sort_keys=True, default=_spelled).encode()


def _values(array: pa.Array) -> list[Any]:
    """Values that are equal whatever their width or unit; a null member counts as absent."""
    valid = array.is_valid().to_pylist()
    return [value if ok else None for value, ok in zip(_unmasked(array), valid, strict=True)]


def _unmasked(array: pa.Array) -> list[Any]:
    kind = array.type
    if pa.types.is_struct(kind):
        members = {f.name: _values(child) for f, child in zip(kind, array.flatten(), strict=True)}
        return [
            {name: values[row] for name, values in members.items() if values[row] is not None}
            for row in range(len(array))
        ]
    if is_list(kind):
        items, lengths = _values(array.flatten()), pc.list_value_length(array).fill_null(0)
        return [items[a:b] for a, b in pairwise([0, *np.cumsum(lengths.to_numpy()).tolist()])]
    if hasattr(kind, "unit"):
        ticks = array.view(f"int{kind.bit_width}").fill_null(0).to_pylist()
        return [tick * _NANOSECONDS[kind.unit] for tick in ticks]
    if pa.types.is_floating(kind):
        numbers = array.cast(pa.float64()).fill_null(0).to_pylist()
        return [int(number) if number.is_integer() else number for number in numbers]
    return list(array.to_pylist())


def _spelled(value: object) -> object:
    if isinstance(value, bytes):
        return xxhash.xxh3_128_hexdigest(value)
    return value.as_integer_ratio() if isinstance(value, Decimal) else str(value)
