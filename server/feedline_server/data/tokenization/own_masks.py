"""The columns beside a record's ids that say which are padding, and which are labelled."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline._wire import IGNORED
from feedline_server.data.formats import Chunk
from feedline_server.data.schema import is_list
from feedline_server.data.tokenization.engines import Ragged

Role = Literal["attention_mask", "labels", "loss_mask"]
Flags = NDArray[np.bool_]

_ADVICE: dict[Role, str] = {
    "attention_mask": "Correct it, or remove the column with a `transform`.",
    "labels": "Correct it, or set `labels: false` to leave the column unused.",
    "loss_mask": "Correct it, or set `loss_mask: false` to leave the column unused.",
}


def apply_masks(
    chunk: Chunk, documents: Ragged, roles: Mapping[str, Role]
) -> tuple[list[int], Ragged, Flags]:
    """Return the indexes of the records kept, their ids without padding, and which are labelled.

    `roles` says what each column is. A record in which one is null does without it.
    """
    ids, lengths = documents
    columns = [(name, role, _lists(chunk, name)) for name, role in roles.items()]
    real, labelled = np.ones(len(ids), bool), np.ones(len(ids), bool)
    sizes = np.zeros(len(lengths), np.int64)
    for index, (start, stop) in enumerate(pairwise([0, *np.cumsum(lengths).tolist()])):
        own = slice(start, stop)
        for name, role, values in columns:
            try:
                if values[index] is not None:
                    numbers = _numbers(values[index], stop - start)
                    flags = real if role == "attention_mask" else labelled
                    flags[own] &= _READERS[role](numbers, ids[own])
            except ValueError as cause:
                chunk.reject(index, f"column {name!r} {cause} {_ADVICE[role]}")
                real[own] = False
                break
        else:
            sizes[index] = np.count_nonzero(real[own])
            chunk.findings.skipped["empty"] += int(not sizes[index])
    return np.flatnonzero(sizes).tolist(), (ids[real], sizes[sizes > 0]), labelled[real]


def hides_any(labelled: Flags, lengths: NDArray[np.int64]) -> bool:
    """Tell whether a mask changes a label. A document's first token never is one."""
    return not np.delete(labelled, np.cumsum(lengths) - lengths).all()


def _lists(chunk: Chunk, name: str) -> Sequence[Any]:
    """Return a column's values. Those of a list of numbers do not become Python objects."""
    column = chunk.columns[name]
    if isinstance(column, pa.Array) and is_list(column.type):
        flat = column.flatten().to_numpy(zero_copy_only=False)
        ends = np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy())
        rows = zip(np.split(flat, ends[:-1]), column.is_valid().to_pylist(), strict=True)
        return [row if is_valid else None for row, is_valid in rows]
    return chunk.values(name)


def _numbers(value: Any, count: int) -> NDArray[Any]:
    numbers = np.empty(())
    with suppress(ValueError):
        numbers = np.asarray(value)
    if numbers.ndim != 1 or numbers.dtype.kind not in "biuf":
        raise ValueError(f"holds {value!r:.60}, and not a number for each id.")
    if len(numbers) != count:
        raise ValueError(f"has {len(numbers)} values for {count} ids.")
    return numbers


def _from_labels(labels: NDArray[Any], ids: NDArray[Any]) -> Flags:
    labelled: Flags = labels != IGNORED
    if (wrong := labelled & (labels != ids)).any():
        place, is_shifted = wrong.argmax(), not (labelled[:-1] & (labels[:-1] != ids[1:])).any()
        hint = " They look shifted by one, which the model does itself." * bool(is_shifted)
        raise ValueError(
            f"has {labels[place]} at position {place}, where the id is {ids[place]}. A label is "
            f"the id at its own position, or {IGNORED}.{hint}"
        )
    return labelled


def _from_mask(mask: NDArray[Any], _: NDArray[Any]) -> Flags:
    flags: Flags = mask == 1
    if (wrong := ~flags & (mask != 0)).any():
        raise ValueError(f"holds {mask[wrong.argmax()]}, and a mask has only 0 and 1.")
    return flags


_READERS: dict[Role, Callable[[NDArray[Any], NDArray[Any]], Flags]] = {
    "attention_mask": _from_mask,
    "labels": _from_labels,
    "loss_mask": _from_mask,
}
