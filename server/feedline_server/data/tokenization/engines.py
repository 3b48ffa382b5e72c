"""The two engines that turn text into ids.

`tokenizers` is the reference: its ids are the right ones. `fastokens` is tens of times as fast, and
is trusted only as far as it is seen to agree. So which one ran is in no key or fingerprint.
"""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.util.arrays import bounds_of

Ragged = tuple[NDArray[Any], NDArray[np.int64]]
"""The ids of some documents end to end, and each document's length."""

_log = logging.getLogger(__name__)
_COMPARE_EVERY = 256
"""One document in so many. At this rate the reference takes a third as long as the fast engine."""
_EXCERPT = 2048
_HARD_STRINGS = (
    *("", " ", "a", " a", "a ", "\n", "\r\n\r\n", " \n \n  x", "a  b   c\t\td \t\n", "\0\1\x7f"),
    "I'm sure they'LL say it's 'Ve, he'D don't; it\u2019s \u017f'\u017f '\u212a",
    "1 12 123 1234 12345678 3.14 1,000 x2 \u00b2\u00bd \u0661\u0662\u0663\u0664 \u2167",
    "def f(x):\n\treturn {'a': [x**2]}  # ok?!\n\n\n</p>/\n/ HTTPServer camelCase snake_case",
    "a\x85b\xa0c\u1680d\u180ee\u2003f\u200bg\u2028h\u3000i\ufeffj\x0bk\x0cl\x1cm \xa0 \u2581n",
    "caf\xe9 cafe\u0301 a\u0323\u0301 a\u0301\u0323 \u0301 \u212b \ufb01 \uff21 \u0130\u0131 \xdf",
    "Привет ΟΔΟΣ 你好。こんにちは カタカナ 한국어 \u1112\u1161\u11ab مرحبا שלום नमस्ते สวัสดี",
    "\U0001f469\u200d\U0001f4bb\U0001f1e9\U0001f1ea \u2764\ufe0f \ufffd\ue000\u0378\U0010ffff",
    *(run * 300 + "x" for run in ("a", "ab", " ", "\n", " \n", "7", "=", "你", "\U0001f642")),
)
_AROUND_A_TOKEN = "{0}", "a{0}b", "a {0} b", " \n{0}\n ", "{0}{0}", "{1}{0}", "{2}"


class EnginesDiffer(Exception):
    """The fast engine gave other ids than the reference, so none of its results can be kept."""


def ragged(documents: Sequence[Sequence[int]]) -> Ragged:
    lengths = np.fromiter(map(len, documents), np.int64, len(documents))
    return np.fromiter(chain.from_iterable(documents), np.uint32, lengths.sum()), lengths


def reference_ids(backend: Any, texts: list[str], add_special_tokens: bool) -> Ragged:
    encodings = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    return ragged([encoding.ids for encoding in encodings])


class FastEngine:
    """`fastokens`, compared with the reference on hard strings first and on each batch after."""

    def __init__(self, definition: str, reference: Any) -> None:
        import fastokens

        self._engine, self._reference = fastokens.Tokenizer.from_json_str(definition), reference

    @classmethod
    def if_faithful(cls, definition: str, reference: Any) -> "FastEngine | None":
        """Return it if it is installed, takes this tokenizer and passes the probe."""
        try:
            engine = cls(definition, reference)
            probe = list(_probe(reference))
            for texts, add_special_tokens in ((probe, True), (probe[:8], False)):
                found = engine._encode(texts, add_special_tokens)
                engine._compare(texts, found, range(len(texts)), add_special_tokens)
        except Exception as error:  # It has no exception class of its own.
            _log.debug("The fast engine is not used for this tokenizer: %r", error)
            return None
        return engine

    def ids(self, texts: list[str], add_special_tokens: bool) -> Ragged:
        """Return the ids of some texts. Raises EnginesDiffer if a sample of them is wrong."""
        try:
            found = self._encode(texts, add_special_tokens)
            # Even a batch of a few huge documents, of which none may be drawn, is looked at.
            excerpt = [texts[len(found[0]) % len(texts)][:_EXCERPT]]
            of_excerpt = self._encode(excerpt, add_special_tokens)
        except ValueError:  # Its regular expressions have limits that the reference's lack.
            return reference_ids(self._reference, texts, add_special_tokens)
        drawn = range(len(found[0]) % _COMPARE_EVERY, len(texts), _COMPARE_EVERY)
        self._compare(texts, found, drawn, add_special_tokens)
        self._compare(excerpt, of_excerpt, [0], add_special_tokens)
        return found

    def _encode(self, texts: list[str], add_special_tokens: bool) -> Ragged:
        ids, bounds = self._engine.encode_batch_flat(
            texts, add_special_tokens, self._reference.encode_special_tokens
        )
        return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(bounds, "<i8"))

    def _compare(
        self, texts: list[str], found: Ragged, indexes: Sequence[int], add_special_tokens: bool
    ) -> None:
        ids, bounds = found[0], bounds_of(found[1])
        sample = [texts[index] for index in indexes]
        expected = self._reference.encode_batch_fast(sample, add_special_tokens=add_special_tokens)
        for index, encoding in zip(indexes, expected, strict=True):
            if ids[bounds[index] : bounds[index + 1]].tolist() != encoding.ids:
                raise EnginesDiffer(f"{texts[index]!r:.60}")


def _probe(reference: Any) -> Iterator[str]:
    """Yield hard strings, then every added token in the places where its flags would matter."""
    yield from _HARD_STRINGS
    yield "".join(_HARD_STRINGS)
    kinds = set()
    for _, token in sorted(reference.get_added_tokens_decoder().items()):
        text = token.content
        flags = token.special, token.normalized, token.lstrip, token.rstrip, token.single_word
        kind = *flags, text[:1].isalnum(), text[-1:].isalnum(), text.isspace(), text.isascii()
        for form in ("a {0} b{0}",) if kind in kinds else _AROUND_A_TOKEN:
            yield form.format(text, text[:-1], text.swapcase())
        kinds.add(kind)
