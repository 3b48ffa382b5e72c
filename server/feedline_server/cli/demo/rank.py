"""A stand-in for one rank of a trainer: `python -m ... ADDRESS JOB RANK WORLD_SIZE`.

Each line of its input is a step to train up to. It answers with a line of JSON: for each step, the
source and the hash of each row.
"""

import hashlib
import json
import sys
import time

from feedline import Loader

Row = tuple[str, str]

_STEP_SECONDS = 0.005


def next_rows(loader: Loader) -> list[Row]:
    """Take a batch, and return each row's source with a hash of all its fields."""
    batch = next(loader)
    assert loader.last is not None
    return [
        (source, hashlib.sha256(b"".join(field.tobytes() for field in fields)).hexdigest())
        for source, *fields in zip(loader.last.sources, *batch.values(), strict=True)
    ]


def _train(address: str, job: str, rank: int, world_size: int) -> None:
    with Loader(address, job, rank=rank, world_size=world_size, format="numpy", timeout=60) as data:
        for line in sys.stdin:
            steps = []
            while data.step < int(line):
                steps.append(next_rows(data))
                time.sleep(_STEP_SECONDS)  # A model would work here.
            print(json.dumps(steps), flush=True)


if __name__ == "__main__":
    _train(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
