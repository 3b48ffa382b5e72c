"""Segments as people read them."""

from collections.abc import Sequence

import numpy as np

from feedline_server.data.cache.shard_files import LABEL, TARGET
from feedline_server.data.datasets.records import PREVIEW_CHARACTERS, answer_text, shorten
from feedline_server.data.datasets.segments import Segments
from feedline_server.data.datasets.tokens import TokenDataset
from feedline_server.data.tokenization.tokenizer import decode


def text_of(data: TokenDataset, segment: Segments) -> tuple[str, list[tuple[int, int]]]:
    """Return one segment's text, and the start and stop of each labelled part of that."""
    ((file, start, length),), ids = segment[["file", "start", "length"]].tolist(), data.ids(segment)
    mask = data.mask_view(file)
    is_labelled = (
        np.ones(length, bool) if mask is None else np.array(mask[start : start + length], bool)
    )
    is_labelled[0] = False
    edges = np.flatnonzero(np.diff(is_labelled, prepend=False, append=False)).tolist()
    places = [len(_decode(data, ids[:edge])) for edge in edges]
    return _decode(data, ids), list(zip(places[::2], places[1::2], strict=True))


def answer_of(data: TokenDataset, segment: Segments) -> str | None:
    """Return the `target` or `label` of one segment's record, if it has any."""
    schema = data._batch_schema
    if not (names := [name for name in schema.required if name in (TARGET, LABEL)]):
        return None
    record = data._records.take(segment["record"][:1], names).to_pylist()[0]
    return answer_text(data._home, schema, record)


def preview_of(row: Sequence[tuple[TokenDataset, Segments]]) -> str:
    """Return the start of a row's text, and its target or label."""
    ids: list[int] = []
    for data, segment in row:
        start = segment.copy()
        start["length"] = np.minimum(start["length"], PREVIEW_CHARACTERS + 1 - len(ids))
        ids += data.ids(start)
    text, answer = shorten(_decode(row[0][0], ids)), answer_of(*row[0])
    return text if answer is None else f"{text} → {shorten(answer)}"


def _decode(data: TokenDataset, ids: Sequence[int]) -> str:
    return decode(data._home, data._batch_schema.tokenizer_key, ids)
