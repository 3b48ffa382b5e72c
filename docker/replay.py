"""Compare a trainer's record, on standard input, with a replay: replay.py JOB_FILE CHANGE_AS_JSON

The replay shares only the text with the run that it checks. It has a new server, store and cache,
and the change is in its schedule, so a change that the run's store lost shows as a difference.
"""

import hashlib
import json
import sys
import tempfile
from itertools import islice
from pathlib import Path

import yaml

from feedline import Loader
from feedline_server import embedded


def replay(file: Path, changes: list[dict], steps: int) -> list[list[str]]:
    job = yaml.safe_load(file.read_text()) | {"schedule": changes}
    for source in job["sources"].values():
        source["path"] = str(file.parent / source["path"])
    with (
        tempfile.TemporaryDirectory() as cache,
        embedded(job, store=None, cache=cache, data_roots=[file.parent]) as server,
        Loader(server.address, job["name"], format="numpy") as loader,
    ):
        return [
            [hashlib.sha256(row.tobytes()).hexdigest() for row in batch["input_ids"]]
            for batch in islice(loader, steps)
        ]


def main() -> None:
    file, change = Path(sys.argv[1]), json.loads(sys.argv[2])
    # The steps after a checkpoint are there twice if the trainer was killed.
    trained = [json.loads(line) for line in sys.stdin]
    steps = {entry["step"] for entry in trained}
    if change["step"] not in steps:
        sys.exit(f"The trainer did not reach the change at step {change['step']}.")
    if missing := set(range(max(steps))) - steps:
        sys.exit(f"The trainer left out step {min(missing)}.")
    replayed = replay(file, [change], len(steps))
    for entry in trained:
        if entry["rows"] != replayed[entry["step"]]:
            sys.exit(f"The replay differs from what was trained on at step {entry['step']}.")
    print(f"Identical: every row of {len(steps):,} steps, by SHA-256.")


if __name__ == "__main__":
    main()
