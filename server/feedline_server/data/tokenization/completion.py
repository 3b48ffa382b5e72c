"""Prompts and their completions, as text or as messages, with the ids and labels of trl."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.data.cache.entries import Cache
from feedline_server.data.formats import Chunk
from feedline_server.data.formats.findings import Findings
from feedline_server.data.tokenization.base import Columns, Encoder, Selection
from feedline_server.data.tokenization.chat import messages as reading
from feedline_server.data.tokenization.chat.encoder import Document, masked_columns
from feedline_server.data.tokenization.chat.labeller import Labelled, open_labeller
from feedline_server.data.tokenization.engines import Ragged, ragged
from feedline_server.data.tokenization.text import texts
from feedline_server.data.tokenization.tokenizer import BYTES, CachedTokenizer, open_cached
from feedline_server.errors import DataError
from feedline_server.spec.text_template import Template

_Ids = NDArray[np.uint32]
_PROMPT_CHANGES = (
    "Some prompts have other ids alone than before their completion, so labels begin where the two "
    "differ, as in trl. Move white space from the end of a prompt to the start of its completion, "
    "or set `template_args` so that the generation prompt is how the answers begin."
)
_HALF_A_CHAT = (
    "Some records have messages as JSON text on one side and plain text on the other, so the JSON "
    "itself is trained on. Make both `prompt` and `completion` messages, or both text."
)


@dataclass(frozen=True)
class CompletionEncoder(Encoder):
    """Joins a prompt to its completion, and labels only the completion.

    Tokens can merge across the seam, and a template may write a prompt differently once it is
    answered. So the whole is tokenized at once, and the labels begin at the first id that differs
    from those of the prompt alone.
    """

    prompt: str
    completion: str
    tokenizer: str
    eos_id: int | None = None
    tools: str | bool | None = None
    system: str | bool | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        named = reading.column_names(self.tools, self.system)[0]
        pair = Template(self.prompt).columns + Template(self.completion).columns
        return tuple(dict.fromkeys((*pair, *named)))

    @property
    def optional_columns(self) -> tuple[str, ...]:
        return tuple(reading.column_names(self.tools, self.system)[1])

    def select(self, cache: Cache, chunk: Chunk) -> Selection:
        chats, others = self._select_chats(cache, chunk)
        pairs = self._select_texts(chunk, others)
        kept = sorted(chats.keys() | pairs.keys())

        def columns() -> Columns:
            encoded = [
                *self._encode_chats(cache, list(chats.values()), chunk.findings),
                *self._encode_texts(cache, list(pairs.values()), chunk.findings),
            ]
            documents = {}
            for index, (prompt, (ids, mask)) in zip([*chats, *pairs], encoded, strict=True):
                start = _shared_ids(prompt, ids)
                if start < len(prompt):
                    chunk.findings.warnings.add(_PROMPT_CHANGES)
                mask[:start] = 0
                documents[index] = ids, mask
            return masked_columns([documents[index] for index in kept])

        return kept, columns

    def _select_chats(
        self, cache: Cache, chunk: Chunk
    ) -> tuple[dict[int, tuple[str, Labelled]], list[int]]:
        """Return the prompt and the whole of each record of messages, and the other indexes."""
        if not (Template(self.prompt).is_column and Template(self.completion).is_column):
            return {}, list(range(len(chunk.rows)))
        chats, others = {}, []
        sides = [reading.stored_values(chunk, name) for name in (self.prompt, self.completion)]
        contexts = reading.contexts(chunk, self.tools, self.system)
        for index, (*pair, context) in enumerate(zip(*sides, contexts, strict=True)):
            has_list = any(isinstance(side, list) for side in pair)
            if not (has_list or all(map(reading.holds_messages, pair))):
                if any(map(reading.holds_messages, pair)):
                    chunk.findings.warnings.add(_HALF_A_CHAT)
                others.append(index)
            elif None in pair or [] in pair:
                chunk.findings.skipped["null" if None in pair else "empty"] += 1
            else:
                try:
                    chats[index] = self._label(cache, pair, context)
                except reading.BadChat as cause:
                    where = f"columns {self.prompt!r} and {self.completion!r}"
                    chunk.reject(index, f"the chat in {where} {cause}")
                else:
                    chunk.findings.warnings.update(chats[index][1].warnings)
        return chats, others

    def _label(
        self, cache: Cache, pair: Sequence[Any], context: tuple[Any, ...]
    ) -> tuple[str, Labelled]:
        prompt, completion = map(reading.read_messages, pair)
        if all(message["role"] != "assistant" for message in completion):
            raise reading.BadChat("has no turn by 'assistant' in its completion. Add one.")
        chat = reading.read_chat(prompt + completion, *context)
        labeller = open_labeller(cache.root, self.tokenizer, has_tools=bool(chat.tools))
        return labeller.label_completion(chat, len(chat.messages) - len(completion))

    def _select_texts(self, chunk: Chunk, indexes: list[int]) -> dict[int, tuple[str, str]]:
        """Return the prompt and the completion of each of these records that has both."""
        if not indexes:
            return {}
        sides = []
        for side in (self.prompt, self.completion):
            kept, found = texts(chunk.take(indexes), Template(side))
            indexes = [indexes[index] for index in kept]
            sides.append(dict(zip(indexes, found, strict=True)))
        self._check_unused(chunk, indexes)
        return {index: (sides[0][index], sides[1][index]) for index in indexes}

    def _check_unused(self, chunk: Chunk, indexes: list[int]) -> None:
        """Only a chat template knows where tools and a system prompt go."""
        used = [column.removesuffix("?") for column in self.columns]
        for key, column in (("tools", self.tools), ("system", self.system)):
            if isinstance(column, str):
                raise DataError(
                    f"`{key}` needs a prompt and a completion of messages, and {chunk.file} holds "
                    f"text. Write {{{column}}} into the `prompt` template instead."
                )
            values = chunk.values(key) if column is None and key not in used else None
            if values and any(values[index] for index in indexes):
                chunk.findings.warnings.add(
                    f"The column {key!r} is not part of a prompt that is plain text. Write "
                    f"{{{key}}} into the `prompt` template, or set `{key}: false`."
                )

    def _encode_chats(
        self, cache: Cache, chats: list[tuple[str, Labelled]], findings: Findings
    ) -> Iterator[tuple[_Ids, Document]]:
        if not chats:
            return
        tokenizer = open_cached(cache.root, self.tokenizer)
        prompts = [prompt for prompt, _ in chats]
        alone = _split(tokenizer.ids(prompts, findings, add_special_tokens=False))
        located = tokenizer.locate([chat.text for _, chat in chats])
        for prompt, (_, chat), (ids, places) in zip(alone, chats, located, strict=True):
            yield prompt, (ids, chat.mask(places))

    def _encode_texts(
        self, cache: Cache, pairs: list[tuple[str, str]], findings: Findings
    ) -> Iterator[tuple[_Ids, Document]]:
        if not pairs:
            return
        if self.eos_id is None:
            raise DataError("the tokenizer names no end-of-document token. Set the job's `eos_id`.")
        if self.tokenizer == BYTES:
            prompts = ragged([prompt.encode() for prompt, _ in pairs])
            wholes = ragged([[*"".join(pair).encode(), self.eos_id] for pair in pairs])
        else:
            tokenizer = open_cached(cache.root, self.tokenizer)
            prompts = tokenizer.ids([prompt for prompt, _ in pairs], findings)
            wholes = _with_end(tokenizer, ["".join(pair) for pair in pairs], self.eos_id, findings)
        for prompt, whole in zip(_split(prompts), _split(wholes), strict=True):
            yield prompt, (whole, np.ones(len(whole), np.uint8))


def _with_end(
    tokenizer: CachedTokenizer, wholes: list[str], eos_id: int, findings: Findings
) -> Ragged:
    """trl writes the end token into the text. One that the tokenizer would not find goes by id."""
    token = tokenizer.backend.get_added_tokens_decoder().get(eos_id)
    if token is None or tokenizer.backend.encode_special_tokens:
        ids, lengths = tokenizer.ids(wholes, findings)
        return np.insert(ids, np.cumsum(lengths), eos_id), lengths + 1
    ended = [whole.removesuffix(token.content) + token.content for whole in wholes]
    return tokenizer.ids(ended, findings)


def _split(documents: Ragged) -> list[_Ids]:
    ids, lengths = documents
    return np.split(ids, np.cumsum(lengths)[:-1])


def _shared_ids(prompt: _Ids, ids: _Ids) -> int:
    length = min(len(prompt), len(ids))
    differing = np.flatnonzero(ids[:length] != prompt[:length])
    return int(differing[0]) if len(differing) else length
