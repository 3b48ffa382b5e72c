"""JSON, through the standard library: Arrow's reader guesses at dates and caps lines.

The content, not the name, tells objects on one line each from an array or indented objects.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from feedline_server.data.formats.base import CHUNK_BYTES, Chunk, InputFile, ReadOptions
from feedline_server.data.formats.encoding import ParsedLine, TextFile, is_unicode, open_text
from feedline_server.data.formats.limits import (
    MAX_DEPTH,
    MAX_RECORD,
    MAX_VALUES,
    TOO_DEEP,
    too_large,
)
from feedline_server.errors import DataError

_SPACE = re.compile(r"[ \t\n\ufeff]*")
_SPANS_LINES = re.compile(r"\s*(\[|\{\s*\n\s*\"|\{[^\n]*[,\[{]\s*\n\s+[\"{])")
_LONE_SURROGATE = re.compile(
    r"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F])"
)
_MESSAGE_KEYS = [{"role", "content"}, {"role", "parts"}, {"from", "value"}]
_LONGEST_TOKEN = len("-Infinity")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        twice = next(a for (a, _), b in zip(pairs, [*record, None], strict=False) if a != b)
        raise ValueError(f"the key {twice!r} appears twice")
    return record


_decode = json.JSONDecoder(object_pairs_hook=_object).decode
_measure = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode


def read(file: InputFile, options: ReadOptions) -> Iterator[Chunk]:
    with open_text(file, options) as text:
        head = "" if options.skip_lines else text.stream.read(4096)
    with open_text(file, options) as text:
        if _SPANS_LINES.match(head):
            sources = _Scanner(text).values()
        else:
            # Files joined with `cat` keep their byte-order marks.
            sources = ((n, s.removeprefix("\ufeff")) for n, s in text.lines() if not s.isspace())
        entries = ((n, len(source), _parse(text, n, source)) for n, source in sources)
        if file.format == "json" and not head.lstrip().startswith("["):
            yield from text.chunks(_unless_wrapped(file, options, entries))
        else:
            yield from text.chunks(entries)


def _unless_wrapped(
    file: InputFile, options: ReadOptions, entries: Iterator[ParsedLine]
) -> Iterator[ParsedLine]:
    """A file of one object may be one record, or a whole dataset under some key."""
    first = list(islice(entries, 2))
    record = first[0][2] if len(first) == 1 else None
    if record and not any(map(options.uses, record)):
        for key, value in record.items():
            if isinstance(value, list) and value and isinstance(value[0], dict | list):
                raise DataError(
                    f"{file.name} is one object, and its records seem to lie under {key!r}. Write "
                    f"them out with `jq -c '.{key}[]'`, or set `format: jsonl` if it is one record."
                )
        if all(isinstance(value, dict | list) for value in record.values()):
            raise DataError(
                f"{file.name} is one object that seems to hold a whole table. Save it as an array "
                "of records (orient='records' in pandas), or set `format: jsonl` if it is one."
            )
    yield from first
    yield from entries


def _parse(text: TextFile, line: int, source: str) -> dict[str, Any] | None:
    _check_size(text, line, source)
    if not text.decoded(line, source):
        return None
    try:
        record = _decode(source)
    except json.JSONDecodeError as error:
        cause: str | None = (
            f"not valid JSON ({error.msg}: character {error.pos + 1}). Each line must hold one "
            'whole object, such as {"text": "..."}; correct this one.'
        )
    except RecursionError:
        cause = TOO_DEEP
    except ValueError as error:
        cause = f"{error}. Correct the record."
    else:
        cause = _fault(record, source)
    if cause is None:
        return dict(record)
    text.reject(line, cause)
    return None


def _check_size(text: TextFile, line: int, source: str) -> None:
    if len(source) > MAX_VALUES and sum(map(source.count, ",[{")) > MAX_VALUES:
        raise too_large(text.place(line))


def _fault(record: object, source: str) -> str | None:
    """The source shows cheaply that most records need no closer look."""
    if not isinstance(record, dict):
        return 'not a JSON object. Write each record as one, such as {"text": "..."}.'
    nests = any(isinstance(value, list | dict) for value in record.values())
    if nests and source.count("[") + source.count("{") > MAX_DEPTH and too_deep(record):
        return TOO_DEEP
    if _LONE_SURROGATE.search(source) and not is_unicode(json.dumps(record, ensure_ascii=False)):
        return "the record holds a lone surrogate, half of a character. Remove it."
    return None


def too_deep(record: dict[str, Any]) -> bool:
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in members for value in values if isinstance(value, list | dict)]
    return bool(level)


class _Scanner:
    """Cuts arrays, or objects over many lines, into records while holding about one of them."""

    def __init__(self, text: TextFile) -> None:
        self._text = text
        self._buffer, self._at, self._line = "", 0, 1

    def values(self) -> Iterator[tuple[int, str]]:
        follows = False
        while self._peek():
            if not self._accept("["):
                yield self._value()
            elif not self._accept("]"):
                first = self._value()
                if follows:
                    self._check_further_array(*first)
                yield first
                while self._accept(","):
                    yield self._value()
                if not self._accept("]"):
                    raise self._broken(self._at, "Expecting ',' or ']'")
            follows = True

    def _check_further_array(self, line: int, first: str) -> None:
        """Arrays end to end may be files that were joined, or each may be meant as one record."""
        record = _measure(first)[0]
        if isinstance(record, dict) and any(keys <= record.keys() for keys in _MESSAGE_KEYS):
            raise DataError(
                f"{self._text.place(line)}: each chat is a bare list of messages, so each message "
                'would be a record. Write a chat as an object, {"messages": [...]}, as '
                "`jq -c '{messages: .}'` does."
            )
        self._text.findings.warnings.add(
            "A JSON file holds several arrays, and each item of each is read as a record. If an "
            "array is one record, make it an object, as `jq -c '{items: .}'` does."
        )

    def _peek(self) -> str:
        while True:
            if space := _SPACE.match(self._buffer, self._at):
                self._advance(space.end())
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _accept(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _value(self) -> tuple[int, str]:
        self._peek()
        while True:
            try:
                end = _measure(self._buffer, self._at)[1]
            except json.JSONDecodeError as error:
                near_end = error.pos >= len(self._buffer) - _LONGEST_TOKEN
                if not ((near_end or "Unterminated" in error.msg) and self._read_more()):
                    raise self._broken(error.pos, error.msg) from None
            except RecursionError:
                raise DataError(f"{self._text.place(self._line)}: {TOO_DEEP}") from None
            else:
                found = self._line, self._buffer[self._at : end]
                self._advance(end)
                return found

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """What is held of a record doubles, so that scanning it again stays linear."""
        held = len(self._buffer) - self._at
        if held >= MAX_RECORD:
            raise too_large(self._text.place(self._line))
        if more := self._text.stream.read(min(max(held, CHUNK_BYTES), MAX_RECORD - held)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
            _check_size(self._text, self._line, self._buffer)
        return bool(more)

    def _broken(self, position: int, cause: str) -> DataError:
        self._advance(position)
        return DataError(
            f"{self._text.place(self._line)}: not valid JSON ({cause}). The file is cut short or "
            "broken here, and the next record cannot be found. Correct it, or copy it again."
        )
