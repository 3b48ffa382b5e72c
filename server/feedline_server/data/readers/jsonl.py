"""JSON Lines, through the standard library: Arrow's reader guesses at dates and caps lines."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline_server.data.errors import DataError

from .chunk import Chunk, InputFile, ReadOptions
from .lines import read_lines


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        twice = next(key for key in record if keys.count(key) > 1)
        raise ValueError(f"the key {twice!r} appears twice")
    return record


_decode = json.JSONDecoder(object_pairs_hook=_object).decode


def read(file: InputFile, options: ReadOptions) -> Iterator[Chunk]:
    row = 0
    for first, lines, done in read_lines(file):
        numbers = [number for number, line in enumerate(lines, first) if not line.isspace()]
        records = [_parse(file, number, lines[number - first]) for number in numbers]
        names = dict.fromkeys(name for record in records for name in record)
        columns = {name: [record.get(name) for record in records] for name in names}
        rows = np.arange(row, row + len(records), dtype=np.int64)
        yield Chunk(file.name, columns, rows, done, numbers)
        row += len(records)


def _parse(file: InputFile, number: int, line: str) -> dict[str, Any]:
    try:
        # Files joined with `cat` keep their byte-order marks.
        record = _decode(line.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        cause = f"not valid JSON ({error.msg}: character {error.pos + 1})"
    except RecursionError:
        cause = "nested too deeply"
    except ValueError as error:
        cause = str(error)
    else:
        if isinstance(record, dict):
            return record
        cause = "not a JSON object"
    if number == 1 and line.lstrip().startswith("["):
        raise DataError(
            f"{file.name}, line 1: the file is a JSON array, not JSON Lines. "
            "Write one object a line, as `jq -c '.[]'` does."
        )
    raise DataError(
        f"{file.name}, line {number}: {cause}. Each line must hold one whole object, "
        'such as {"text": "..."}; correct or remove this one.'
    )
