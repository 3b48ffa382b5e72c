"""Records that are token ids already."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline_server.data.cache.entries import Cache
from feedline_server.data.cache.shard_files import IDS, MASK
from feedline_server.data.formats import Chunk
from feedline_server.data.schema import is_list
from feedline_server.data.tokenization.base import Encoder, Selection, id_column
from feedline_server.data.tokenization.engines import Ragged
from feedline_server.data.tokenization.own_masks import Role, apply_masks, hides_any
from feedline_server.errors import DataError
from feedline_server.spec.source import MAX_ID

_USUAL_NAMES: dict[Role, tuple[str, ...]] = {
    "labels": ("labels",),
    "loss_mask": ("completion_mask", "assistant_masks"),
}
_UNUSED_MASK = (
    "The records have a column `loss_mask`, which is used only if it is named. Set "
    "`loss_mask: loss_mask` to label only its 1s, or `loss_mask: false` to leave it unused."
)


@dataclass(frozen=True)
class IdsEncoder(Encoder):
    """Serves a column of ids, without its padding and with the labels that the record asks for."""

    tokens: str
    labels: str | bool | None = None
    loss_mask: str | bool | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        named = self.tokens, self.labels, self.loss_mask
        return tuple(name for name in named if isinstance(name, str))

    @property
    def optional_columns(self) -> tuple[str, ...]:
        return (*self._roles, "loss_mask")

    @property
    def _roles(self) -> dict[str, Role]:
        roles: dict[str, Role] = {"attention_mask": "attention_mask"}
        for role, usual in _USUAL_NAMES.items():
            if (name := getattr(self, role)) is None:
                roles |= {each: role for each in usual if each not in self.columns}
            elif name:
                roles[name] = role
        return roles

    def select(self, cache: Cache, chunk: Chunk) -> Selection:
        kept, ids = token_ids(chunk, self.tokens, chunk.findings.skipped)
        if self.loss_mask is None and "loss_mask" in chunk.columns:
            chunk.findings.warnings.add(_UNUSED_MASK)
        roles = {name: role for name, role in self._roles.items() if name in chunk.columns}
        if not (roles and kept):
            return kept, partial(id_column, ids)
        sound, real, labelled = apply_masks(chunk.take(kept), ids, roles)
        columns = id_column(real)
        if hides_any(labelled, real[1]):
            columns[MASK] = pa.LargeListArray.from_arrays(columns[IDS].offsets, labelled.view("u1"))
        if MASK in columns or len(real[0]) < len(ids[0]):
            chunk.findings.corrections.add("a record's own labels and masks are used")
        return [kept[index] for index in sound], columns.copy


def token_ids(chunk: Chunk, column: str, skipped: Counter[str]) -> tuple[list[int], Ragged]:
    """The indexes of the records kept, and their ids. A null or an empty list is counted."""
    sound = np.arange(len(chunk.rows))
    if (array := _all_ids(chunk, column)) is None:
        values = [_listed(value) for value in chunk.values(column)]
        sound = sound[[_are_ids(chunk, index, value) for index, value in enumerate(values)]]
        array = pa.array([values[index] for index in sound], pa.large_list(pa.int64()))
    lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
    skipped["null"] += array.null_count
    skipped["empty"] += int((lengths == 0).sum()) - array.null_count
    ids = array.flatten().to_numpy(zero_copy_only=False)
    return sound[lengths > 0].tolist(), (ids, lengths[lengths > 0])


def _all_ids(chunk: Chunk, column: str) -> pa.Array | None:
    """The column, if a quick look shows that it holds nothing but ids."""
    try:
        array = chunk.array(column)
    except DataError:
        return None
    if not is_list(array.type):
        return None
    ids = array.flatten().to_numpy(zero_copy_only=False)
    sound = ids.dtype.kind in "iu" and ids.min(initial=0) >= 0 and int(ids.max(initial=0)) <= MAX_ID
    return array if sound else None


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _are_ids(chunk: Chunk, index: int, value: Any) -> bool:
    advice = f"`tokens` needs lists of integers from 0 to {MAX_ID}."
    if not isinstance(value, list | None):
        chunk.reject(index, f"{value!r:.60} is of type {type(value).__name__}. {advice}")
        return False
    for id_ in value or ():
        if type(id_) is not int or not 0 <= id_ <= MAX_ID:
            chunk.reject(index, f"{id_!r:.60} is not a token id. {advice}")
            return False
    return True
