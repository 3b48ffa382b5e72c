"""Tokenizers, pinned into the cache so that a job outlives the Hub and later edits."""

import json
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline._wire import hash_vocabulary
from feedline_server.data.cache.entries import Cache, Meta, cache_key
from feedline_server.data.cache.manifest import BatchSchema, TokenizerConventions
from feedline_server.data.formats.findings import Findings
from feedline_server.data.tokenization.engines import FastEngine, Ragged, reference_ids
from feedline_server.errors import DataError
from feedline_server.util.arrays import ranges

BYTES = "bytes"
BYTES_EOS, BYTES_PAD = 256, 257
_LEAST_FOR_FAST = 1 << 16
"""Characters. The reference is through with fewer before the fast engine has loaded."""

_Loaded = tuple[Meta, Meta, TokenizerConventions]
"""A tokenizer's definition, the settings that are hashed with it, and those that are not."""


class PinnedTokenizer(NamedTuple):
    """A tokenizer in the cache, and what a job stores of it beside that."""

    key: str
    conventions: TokenizerConventions
    """Not part of the key, which is in every fingerprint: only some jobs depend on them."""


PINNED_BYTES = PinnedTokenizer(BYTES, TokenizerConventions(target_suffix=(BYTES_EOS,)))


class Tokenizer(Protocol):
    def encode(self, texts: list[str], eos_id: int, findings: Findings) -> Ragged:
        """Return documents that each end in one `eos_id`."""

    def decode(self, ids: Sequence[int]) -> str: ...


class _Bytes:
    def encode(self, texts: list[str], eos_id: int, findings: Findings) -> Ragged:
        encoded = [text.encode() for text in texts]
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        ids = np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint32)
        return np.insert(ids, np.cumsum(lengths), eos_id), lengths + 1

    def decode(self, ids: Sequence[int]) -> str:
        pieces = (bytes([id_]) if id_ < BYTES_EOS else b"<%d>" % id_ for id_ in ids)
        return b"".join(pieces).decode(errors="replace")


class CachedTokenizer:
    """The Rust backend that `AutoTokenizer` built, and a faster engine for the same ids."""

    def __init__(self, cache: Cache, key: str) -> None:
        import tokenizers

        self._cache, self._key, self._loading = cache, key, threading.Lock()
        meta = cache.meta("tokenizers", key)
        self.backend = tokenizers.Tokenizer.from_buffer(self._definition())
        self.backend.encode_special_tokens = meta["split_special_tokens"]
        probe = self.backend.encode("a")
        added = [
            id_ if mask else None
            for id_, mask in zip(probe.ids, probe.special_tokens_mask, strict=True)
        ] or [None]
        self._added_first, self._added_last = added[0], added[-1]

    def _definition(self) -> bytes:
        self._cache.check_file("tokenizers", self._key, "tokenizer.json", whole=True)
        return bytes(self._cache.map("tokenizers", self._key, "tokenizer.json"))

    @cached_property
    def _fast(self) -> FastEngine | None:
        return FastEngine.if_faithful(self._definition().decode(), self.backend)

    def ids(self, texts: list[str], findings: Findings, add_special_tokens: bool = True) -> Ragged:
        """Return each text's ids, from the fastest engine that the file may use."""
        if findings.fast_tokenizer and sum(map(len, texts)) >= _LEAST_FOR_FAST:
            with self._loading:
                fast = self._fast
            if fast:
                return fast.ids(texts, add_special_tokens)
        return reference_ids(self.backend, texts, add_special_tokens)

    def encode(self, texts: list[str], eos_id: int, findings: Findings) -> Ragged:
        ids, lengths = self._trimmed(*self.ids(texts, findings), eos_id)
        ends, is_open = np.cumsum(lengths), np.ones(len(lengths), bool)
        if eos_id in self.backend.get_added_tokens_decoder():
            is_open[lengths > 0] = ids[ends[lengths > 0] - 1] != eos_id
        if not is_open.all():
            findings.corrections.add("a text that ends in the end token gets no second one")
        return np.insert(ids, ends[is_open], eos_id), lengths + is_open

    def _trimmed(self, ids: NDArray[Any], lengths: NDArray[np.int64], eos_id: int) -> Ragged:
        """Leave out an added end token, and an added start token that the text has already."""
        starts, doubled = np.cumsum(lengths) - lengths, np.zeros(len(lengths), bool)
        if (first := self._added_first) is not None:
            at = starts[lengths > 1]
            doubled[lengths > 1] = (ids[at] == first) & (ids[at + 1] == first)
        kept = lengths - doubled - (self._added_last == eos_id)
        return ids if kept.sum() == len(ids) else ids[ranges(starts + doubled, kept)], kept

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def locate(self, texts: list[str]) -> Iterator[tuple[NDArray[np.uint32], NDArray[np.int64]]]:
        """Each text's ids with none added, and the characters at which each starts and ends."""
        for encoding in self.backend.encode_batch(texts, add_special_tokens=False):
            places = np.fromiter(chain.from_iterable(encoding.offsets), np.int64)
            yield np.array(encoding.ids, np.uint32), places.reshape(-1, 2)

    def added_tokens(self) -> list[str]:
        return [token.content for token in self.backend.get_added_tokens_decoder().values()]


def vocabulary_hash(cache: Cache, key: str) -> str:
    """Return the hash by which a trainer can tell that its tokenizer has the job's ids."""
    return "" if key == BYTES else _vocabulary_hash(cache.root, key)


@lru_cache(maxsize=64)
def _vocabulary_hash(root: Path, key: str) -> str:
    return hash_vocabulary(open_cached(root, key).backend.get_vocab())


def vocabulary_size(cache: Cache, batch_schema: BatchSchema) -> int | None:
    """Return one more than the highest id of a job's tokenizer, or None if it has none."""
    if (key := batch_schema.tokenizer_key) is None:
        return None
    return BYTES_PAD + 1 if key == BYTES else _vocabulary_size(cache.root, key)


@lru_cache(maxsize=64)
def _vocabulary_size(root: Path, key: str) -> int:
    return int(max(open_cached(root, key).backend.get_vocab().values())) + 1


def open_tokenizer(cache: Cache, key: str) -> Tokenizer:
    return _Bytes() if key == BYTES else open_cached(cache.root, key)


def decode(cache: Cache, key: str | None, ids: Sequence[int]) -> str:
    """Return the text of some ids, or their numbers if the job has no tokenizer."""
    return " ".join(map(str, ids)) if key is None else open_tokenizer(cache, key).decode(ids)


@lru_cache(maxsize=4)
def open_cached(root: Path, key: str) -> CachedTokenizer:
    return CachedTokenizer(Cache(root), key)


def open_backend(cache: Cache, key: str) -> Any:
    """Return a `tokenizers.Tokenizer`, which can also join a pair of texts."""
    return _bytes_backend() if key == BYTES else open_cached(cache.root, key).backend


def _bytes_backend() -> Any:
    from tokenizers import Tokenizer, models, processors

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(BYTES_EOS)}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.post_processor = processors.TemplateProcessing(
        "$A end", "$A end $B end", [("end", BYTES_EOS)]
    )
    return backend


def pin_tokenizer(
    cache: Cache, origin: Path | str, overrides: Meta | None = None
) -> PinnedTokenizer:
    """Copy a tokenizer into the cache, under the key of its content.

    `overrides` are the job's `chat_template`, as text, and its `template_args`, where it has them.
    """
    try:
        is_file = isinstance(origin, Path) and origin.is_file()
        definition, meta, conventions = (_load_file if is_file else _load_pretrained)(str(origin))
    except Exception as error:  # the two libraries raise every kind, bare Exception included
        cause = str(error).strip().partition("\n")[0]
        raise DataError(
            f"Cannot load tokenizer {str(origin)!r}: {cause} Give `bytes`, a tokenizer.json, a "
            "folder or a Hub name (with HF_TOKEN set on the server if it is gated)."
        ) from error
    meta |= overrides or {}
    definition |= {"truncation": None, "padding": None}
    if definition["model"].get("dropout"):
        definition["model"]["dropout"] = None

    def write(folder: Path) -> Meta:
        (folder / "tokenizer.json").write_text(json.dumps(definition))
        return meta

    key = cache_key(definition, meta)
    cache.verify("tokenizers", key)
    cache.build("tokenizers", key, write)
    return PinnedTokenizer(key, conventions)


def _load_file(path: str) -> _Loaded:
    import tokenizers

    meta: Meta = {"eos_id": None, "pad_id": None, "chat_template": None, "special_tokens": {}}
    backend = tokenizers.Tokenizer.from_file(path)
    definition, side = json.loads(backend.to_str()), (backend.truncation or {}).get("direction")
    backend.no_padding()
    backend.no_truncation()
    probe = _probe(backend)
    conventions = TokenizerConventions(
        token_types=bool(backend.post_processor) and any(backend.encode(probe, probe).type_ids),
        truncation_side=side or "right",
        **_affixes(backend, backend.encode(probe).ids),
    )
    return definition, meta | {"split_special_tokens": False}, conventions


def _load_pretrained(name: str) -> _Loaded:
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not hasattr(loaded, "backend_tokenizer"):
        raise ValueError("it has no tokenizer.json form.")
    if loaded.backend_tokenizer.get_vocab_size() <= len(loaded.all_special_ids):
        raise ValueError("its vocabulary files are missing.")
    backend = loaded.backend_tokenizer
    definition = json.loads(backend.to_str())  # Before any call, which may alter the backend.
    meta = {
        "eos_id": loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id,
        "pad_id": loaded.pad_token_id,
        "chat_template": loaded.chat_template,
        "special_tokens": loaded.special_tokens_map,
        "split_special_tokens": loaded.split_special_tokens,
    }
    try:
        target = loaded(text_target=_probe(backend))["input_ids"]
    except Exception:  # One that takes no targets, as LayoutLM's, still serves other jobs.
        target = backend.encode(_probe(backend)).ids
    conventions = TokenizerConventions(
        token_types="token_type_ids" in loaded.model_input_names,
        truncation_side=loaded.truncation_side,
        **_affixes(backend, target),
    )
    return definition, meta, conventions


def _probe(backend: Any) -> str:
    """Return a text that the tokenizer can encode, even with no token for unknown words."""
    last = backend.get_vocab_size(with_added_tokens=False) - 1
    return "a" if backend.token_to_id("a") is not None else backend.id_to_token(last) or "a"


def _affixes(backend: Any, target: list[int]) -> Meta:
    """Return the ids that were put before and after the probe, to make a target of it."""
    bare = backend.encode(_probe(backend), add_special_tokens=False).ids
    start = next((n for n in range(len(target)) if target[n : n + len(bare)] == bare), 0)
    return {"target_prefix": target[:start], "target_suffix": target[start + len(bare) :]}
