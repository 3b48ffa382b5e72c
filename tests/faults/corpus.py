"""The job's data, in which each sample or token tells where it is from, and random changes to it.

A file is named by a letter for its dataset and, if it was appended, a number. An item is a sample
or, in a packed job, a token: `a7-3` is row 3 of the file `a7-`, and `a7-3:0` is its first token.
"""

import json
from dataclasses import dataclass
from pathlib import Path

BATCH_SIZE, SEQ_LEN = 12, 8
SIZES = {"a-": 211, "b-": 97, "c-": 53, "x-": 71, "y-": 130, "z-": 9}
"""The rows in each dataset's first file."""
SOURCES = {"a": "a-", "b": "b-", "c": "c-"}
"""The file that each source begins with, at equal weights."""
_SWAPS = {"b": ["b-", "x-"], "c": ["c-", "y-"]}
_FIRST_FILES = list(SIZES)
_MOST_ROWS, _MOST_TOKENS = 256, 16


def random_weights(rng):
    """Weights that are valid at any step: `a` always keeps some."""
    return {"a": rng.randint(1, 4), "b": rng.randint(0, 4), "c": rng.randint(0, 4)}


def rows_of(batch):
    """A batch's rows as JSON: each is a sample's id, or token ids."""
    return batch["id"] if "id" in batch else batch["input_ids"].tolist()


def items_in(row):
    if isinstance(row, str):
        return [row]
    places = (divmod(token - 1, _MOST_ROWS * _MOST_TOKENS) for token in row if token)
    return ["{}{}:{}".format(_file(n), *divmod(place, _MOST_TOKENS)) for n, place in places]


def file_of(path):
    return path.removesuffix(".jsonl")


def _file(number):
    return _FIRST_FILES[number] if number < len(SIZES) else f"a{number}-"


def _number(file):
    return _FIRST_FILES.index(file) if file in SIZES else int(file[1:-1])


def _rows_in(file):
    return range(SIZES.get(file) or 1 + _number(file) % 23)


def _tokens(file, row):
    first = 1 + (_number(file) * _MOST_ROWS + row) * _MOST_TOKENS
    return list(range(first, first + 1 + (row * 7 + _number(file)) % 13))


@dataclass(frozen=True)
class Corpus:
    """Writes the files, and the requests that name them."""

    folder: Path
    packed: bool = False

    def items(self, file, rows=None):
        """Return the items in a file, or in some of its rows."""
        rows = _rows_in(file) if rows is None else rows
        written = (_tokens(file, row) if self.packed else f"{file}{row}" for row in rows)
        return [item for row in written for item in items_in(row)]

    def write(self, file):
        """Return a file's path. It is written once, as a job notices a new time."""
        if not (path := self.folder / f"{file}.jsonl").exists():
            records = (
                {"ids": _tokens(file, row)} if self.packed else {"id": f"{file}{row}"}
                for row in _rows_in(file)
            )
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path.name

    def source(self, file):
        return {"path": self.write(file)} | ({"tokens": "ids"} if self.packed else {})

    def job(self):
        """Return the keys of the job that concern its data."""
        for file in SIZES:
            self.write(file)
        sources = {name: self.source(file) | {"weight": 1} for name, file in SOURCES.items()}
        packing = {"mode": "pack", "repack": True, "seq_len": SEQ_LEN, "pad_id": 0}
        return {"batch_size": BATCH_SIZE, "sources": sources} | (packing if self.packed else {})

    def random_change(self, rng, keys, number):
        """Return a change that is valid at any step, and holds no newer keys than these.

        No two changes of a trial have one `number`, which names the file that it may append.
        """
        change = {}
        if rng.random() < 0.08:
            name = rng.choice(list(_SWAPS))
            change["sources"] = {name: self.source(file := rng.choice(_SWAPS[name]))}
            if "exclude" in keys and rng.random() < 0.5:
                change["exclude"] = {name: self._some_records(rng, file)}
        elif "exclude" in keys and rng.random() < 0.15:
            change["exclude"] = {"a": self._some_records(rng, "a-")}
        if "append" in keys and rng.random() < 0.08:
            change["append"] = {"a": self.write(_file(len(SIZES) + number))}
        if "batch_size" in keys and rng.random() < 0.15:
            change["batch_size"] = BATCH_SIZE * rng.randint(1, 3)
        if "seq_len" in keys and rng.random() < 0.15:
            change["seq_len"] = rng.choice([3, SEQ_LEN, 20])
        if not change or rng.random() < 0.2:
            change["weights"] = random_weights(rng)
        return change

    def _some_records(self, rng, file):
        """Only even rows, so that something is always left."""
        return [{"file": self.write(file), "row": n} for n in rng.sample(_rows_in(file)[::2], 2)]
