"""Records whose input and answer are apart: sequence to sequence, and classification."""

from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.data.cache.entries import Cache
from feedline_server.data.cache.manifest import BatchSchema
from feedline_server.data.cache.shard_files import IDS, LABEL, TARGET, TRUNCATED, TYPES
from feedline_server.data.formats import Chunk
from feedline_server.data.tokenization.base import Columns, Encoder, Selection, id_column
from feedline_server.data.tokenization.class_labels import class_labels
from feedline_server.data.tokenization.engines import ragged
from feedline_server.data.tokenization.text import texts
from feedline_server.data.tokenization.tokenizer import open_backend
from feedline_server.errors import DataError
from feedline_server.spec.source import SourceSpec
from feedline_server.spec.text_template import Template

_Encoded = tuple[Columns, NDArray[np.bool_]]
"""Some columns, and which of the records were truncated in them."""


@dataclass(frozen=True)
class SupervisedEncoder(Encoder):
    """Tokenizes a text, or a pair of them, beside its `target` or `label`.

    Cutting ids afterwards would lose the closing special tokens, or all of a pair's second text. So
    records are truncated here, and the limits are part of the shard's key. A truncated record is
    only marked: the layout counts it or drops it, as `overlong` says.
    """

    text: str
    tokenizer: str
    seq_len: int
    truncation_side: str = "right"
    text_pair: str | None = None
    token_types: bool = False
    target: str | None = None
    target_len: int = 0
    target_prefix: tuple[int, ...] = ()
    target_suffix: tuple[int, ...] = ()
    label: str | None = None
    classes: tuple[str | int, ...] | None = None

    @classmethod
    def of(cls, batch_schema: BatchSchema, spec: SourceSpec, tokenizer: str) -> "SupervisedEncoder":
        """Return the encoder of a source that has `target`, `label` or `text_pair`."""
        job, conventions = batch_schema.shaping, batch_schema.conventions
        if job.overlong == "split":
            raise DataError(
                "a record with `target`, `label` or `text_pair` is never split, since no piece "
                "has the whole answer. Set `overlong` to truncate or drop, or remove it."
            )
        settings: dict[str, Any] = {"truncation_side": conventions.truncation_side}
        if spec.text_pair:
            settings |= {"text_pair": spec.text_pair, "token_types": conventions.token_types}
        if spec.target:
            settings |= {"target": spec.target, "target_len": job.target_len or job.width}
            settings |= conventions.model_dump(include={"target_prefix", "target_suffix"})
        if spec.label:
            settings |= {"label": spec.label, "classes": job.classes}
        return cls(spec.text or "text", tokenizer, job.width, **settings)

    @property
    def columns(self) -> tuple[str, ...]:
        named = [name for each in self._templates.values() for name in each.columns]
        return tuple(dict.fromkeys(named + ([self.label] if self.label else [])))

    @property
    def _templates(self) -> dict[str, Template]:
        given = {"text": self.text, "text_pair": self.text_pair, "target": self.target}
        return {key: Template(text) for key, text in given.items() if text}

    def select(self, cache: Cache, chunk: Chunk) -> Selection:
        readers: dict[str, Any] = {
            key: partial(texts, template=template) for key, template in self._templates.items()
        }
        if self.label:
            readers["label"] = partial(class_labels, column=self.label, classes=self.classes)
        # Each reader sees only what the last one kept, so a record is counted once.
        found: dict[str, list[Any]] = {"index": list(range(len(chunk.rows)))}
        for key, read in readers.items():
            kept, values = read(chunk)
            found = {name: [held[n] for n in kept] for name, held in found.items()} | {key: values}
            chunk = chunk.take(kept)
        return found["index"], partial(self._encode, cache, found)

    def _encode(self, cache: Cache, found: dict[str, list[Any]]) -> Columns:
        inputs = found["text"]
        if self.text_pair:
            inputs = list(zip(inputs, found["text_pair"], strict=True))
        columns, truncated = self._inputs(cache, inputs)
        if self.target:
            targets, shortened = self._targets(cache, found["target"])
            columns, truncated = columns | targets, truncated | shortened
        if self.label:
            columns[LABEL] = pa.array(np.array(found["label"]))
        return columns | {TRUNCATED: pa.array(truncated)}

    def _inputs(self, cache: Cache, inputs: list[Any]) -> _Encoded:
        backend, is_pair = open_backend(cache, self.tokenizer), bool(self.text_pair)
        special = backend.num_special_tokens_to_add(is_pair)
        _check_room("seq_len", self.seq_len, special, is_pair)
        encodings = backend.encode_batch_fast(inputs)
        found = {IDS: [encoding.ids for encoding in encodings]}
        if self.token_types:
            found[TYPES] = [encoding.type_ids for encoding in encodings]
        truncated = np.array([len(encoding) > self.seq_len for encoding in encodings])
        for row in np.flatnonzero(truncated).tolist():
            kept = _kept(encodings[row].sequence_ids, self.seq_len - special, self.truncation_side)
            for rows in found.values():
                rows[row] = list(compress(rows[row], kept))
        columns = {name: id_column(ragged(rows))[IDS] for name, rows in found.items()}
        return columns, truncated

    def _targets(self, cache: Cache, targets: list[str]) -> _Encoded:
        prefix, suffix = self.target_prefix, self.target_suffix
        _check_room("target_len", self.target_len, len(prefix + suffix), is_pair=False)
        room = self.target_len - len(prefix + suffix)
        kept = slice(room) if self.truncation_side == "right" else slice(-room, None)
        backend = open_backend(cache, self.tokenizer)
        bare = [each.ids for each in backend.encode_batch_fast(targets, add_special_tokens=False)]
        whole = ragged([[*prefix, *ids[kept], *suffix] for ids in bare])
        return id_column(whole, TARGET), np.array([len(ids) > room for ids in bare])


def _kept(owners: list[int | None], room: int, side: str) -> list[bool]:
    """Tell which tokens stay, given the text that each is from: 0, 1, or None if it was added.

    This is the tokenizer's `longest_first`. Its own truncation also builds every combination of
    the pieces that it cuts off, which for two long texts takes seconds and gigabytes.
    """
    shorter, longer = sorted((np.flatnonzero(np.array(owners) == text) for text in (0, 1)), key=len)
    share = min(len(shorter), room // 2)
    kept = np.ones(len(owners), bool)
    for places, count in ((shorter, share), (longer, room - share)):
        kept[(places if side == "right" else places[::-1])[count:]] = False
    return list(kept)


def _check_room(key: str, limit: int, special: int, is_pair: bool) -> None:
    if limit < (least := special + 1 + is_pair):
        raise DataError(
            f"a `{key}` of {limit} leaves no room for text beside the tokenizer's {special} "
            f"special token(s). Make it {least} or more."
        )
