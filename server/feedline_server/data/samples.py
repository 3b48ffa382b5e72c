"""Prepared samples, read from memory maps: opening copies nothing, and threads may share one."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from . import layout
from .cache import Cache
from .parts import Parts, concatenate, no_columns
from .pins import Contract, Pin
from .schema import conform
from .tokenizing import open_tokenizer

_PREVIEW_CHARACTERS = 200


def _shorten(text: str) -> str:
    return text if len(text) <= _PREVIEW_CHARACTERS else text[: _PREVIEW_CHARACTERS - 1] + "…"


def _origin(pin: Pin, parts: Parts, entry: int) -> tuple[str, int]:
    file, row = parts.origin(entry)
    return pin.files[file].path, row


class TokenSamples:
    """Sample `s` is `tokens[start : start + length]`, with `index[s]` giving both."""

    def __init__(self, cache: Cache, contract: Contract, pin: Pin, key: str) -> None:
        self._cache, self._pin, self._tokenizer_key = cache, pin, contract.tokenizer_key
        meta = cache.meta("layouts", key)

        def mapped(name: str, dtype: DTypeLike) -> NDArray[Any]:
            buffer = cache.map("layouts", key, name)
            if buffer.size != meta["sizes"][name]:
                raise cache.lost("layouts", key)
            return np.frombuffer(buffer, dtype)

        self.tokens = mapped(layout.TOKENS, meta["dtype"])
        self.index = mapped(layout.INDEX, layout.SAMPLE)
        self.piece_lengths: NDArray[np.int32] = mapped(layout.PIECE_LENGTHS, "<i4")
        self._piece_documents = mapped(layout.PIECE_DOCUMENTS, "<i8")

    @cached_property
    def _parts(self) -> Parts:
        return Parts(self._cache, [file.shard for file in self._pin.files])

    def records(self, sample: int) -> list[tuple[str, int]]:
        """The file and row of each piece."""
        first, count = (int(self.index[sample][name]) for name in ("first_piece", "pieces"))
        entries = self._piece_documents[first : first + count].tolist()
        return [_origin(self._pin, self._parts, entry) for entry in entries]

    def preview(self, sample: int) -> str:
        start, length = (int(self.index[sample][name]) for name in ("start", "length"))
        ids = self.tokens[start : start + min(length, _PREVIEW_CHARACTERS + 1)].tolist()
        if self._tokenizer_key is None:
            return _shorten(" ".join(map(str, ids)))
        return _shorten(open_tokenizer(self._cache, self._tokenizer_key).decode(ids))


class RowSamples:
    """Records, gathered from the parts that hold them."""

    def __init__(self, cache: Cache, contract: Contract, pin: Pin) -> None:
        self._pin, self._schema = pin, contract.arrow_schema()
        self._parts = Parts(cache, [file.shard for file in pin.files])

    def take(self, samples: NDArray[np.int64], columns: Sequence[str]) -> pa.RecordBatch:
        """These samples in this order, in the contract's types.

        Arrow's take on a chunked table first joins the chunks, which would copy the whole source.
        So each part gives its own rows, and only those are joined and put back in order.
        """
        if not columns:
            return no_columns(len(samples))
        schema = pa.schema([self._schema.field(name) for name in columns])
        if not len(samples):
            return conform(no_columns(0), schema)
        parts = self._parts.locate(samples)
        order = np.argsort(parts, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(parts[order])) + 1)
        taken = [self._take(int(parts[group[0]]), samples[group], schema) for group in groups]
        return taken[0] if len(taken) == 1 else concatenate(taken).take(np.argsort(order))

    def _take(self, part: int, samples: NDArray[np.int64], schema: pa.Schema) -> pa.RecordBatch:
        _, batch = self._parts.mapped(part)
        stored = batch.schema.names
        if stored != schema.names:
            batch = batch.select([name for name in schema.names if name in stored])
        if not batch.num_columns:
            return conform(no_columns(len(samples)), schema)
        return conform(batch.take(samples - self._parts.starts[part]), schema)

    def records(self, sample: int) -> list[tuple[str, int]]:
        return [_origin(self._pin, self._parts, sample)]

    def preview(self, sample: int) -> str:
        batch = self.take(np.array([sample], np.int64), self._schema.names)
        record = batch.to_pylist()[0]
        return _shorten(str(record["text"] if list(record) == ["text"] else record))


def open_samples(cache: Cache, contract: Contract, pin: Pin) -> TokenSamples | RowSamples:
    if pin.layout is None:
        return RowSamples(cache, contract, pin)
    return TokenSamples(cache, contract, pin, pin.layout)
