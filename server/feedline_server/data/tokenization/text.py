"""Plain text: a column or a template, served as text or as one document of ids."""

from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

import pyarrow as pa

from feedline_server.data.cache.entries import Cache
from feedline_server.data.formats import Chunk
from feedline_server.data.formats.encoding import is_unicode
from feedline_server.data.tokenization.base import Encoder, Selection, id_column
from feedline_server.data.tokenization.tokenizer import open_tokenizer
from feedline_server.spec.text_template import Template


@dataclass(frozen=True)
class TextEncoder(Encoder):
    """Without a tokenizer, the text is served as the column `text`."""

    text: str
    tokenizer: str | None = None
    eos_id: int | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return Template(self.text).columns

    def select(self, cache: Cache, chunk: Chunk) -> Selection:
        kept, found = texts(chunk, Template(self.text))
        if self.tokenizer is None or (eos_id := self.eos_id) is None:
            return kept, lambda: {"text": pa.array(found, pa.string())}
        tokenizer = open_tokenizer(cache, self.tokenizer)
        return kept, lambda: id_column(tokenizer.encode(found, eos_id, chunk.findings))


def texts(chunk: Chunk, template: Template) -> tuple[list[int], list[str]]:
    """The indexes of the records kept, and their texts. An empty or null one is counted."""
    columns = [chunk.values(name) for name in template.columns]
    if template.is_column and _is_all_text(columns[0]):
        return list(range(len(chunk.rows))), list(columns[0])
    kept, found, skipped = [], [], chunk.findings.skipped
    for index, values in enumerate(zip(*columns, strict=True)):
        if None in values:
            skipped["null"] += 1
            continue
        try:
            text = _render(template, values)
        except ValueError as cause:
            chunk.reject(index, str(cause))
            continue
        if text:
            kept.append(index)
            found.append(text)
        else:
            skipped["empty"] += 1
    return kept, found


def _is_all_text(values: list[Any]) -> bool:
    """Most chunks are, and need no look at each record."""
    are_strings = set(map(type, values)) == {str} and all(values)
    return are_strings and all(map(is_unicode, filterfalse(str.isascii, values)))


def _render(template: Template, values: tuple[Any, ...]) -> str:
    text = values[0]
    if not (template.is_column and isinstance(text, str)):
        record = dict(zip(template.columns, values, strict=True))
        for name, value in record.items():
            if template.is_column or isinstance(value, list | dict | bytes):
                raise ValueError(
                    f"column {name!r} holds {value!r:.60}, which is not text. Point `text` at "
                    "strings, use a {column} template for numbers, or use `tokens` for ids."
                )
        text = template.render(record)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            cause = f"the text holds a lone surrogate, {text[error.start]!r}. Remove it."
            raise ValueError(cause) from None
    return str(text)
