"""The promises, checked against what was trained on and what was acknowledged.

The replay comes from the servers under test, so it cannot be the only witness. The shapes, the
mixture and the epochs are also checked against the requests alone.
"""

import errno
import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import chain, pairwise

from tests.faults.corpus import BATCH_SIZE, SEQ_LEN, SIZES, SOURCES, file_of, items_in
from tests.support.model import Passes

_MOST_DEBT = 3
DISK_FULL = os.strerror(errno.EFBIG)
"""What a write fails with while the trial has the disk full."""


class BrokenPromise(AssertionError):
    """A failure, under the name of the promise that it breaks."""

    def __init__(self, promise, evidence):
        super().__init__(f'Broken promise "{promise}": {evidence}')


@dataclass(frozen=True)
class Receipt:
    """A request and its acknowledgement. `step` is None if its data was still being prepared."""

    request: dict
    id: int
    step: int | None


def check_durable_change(receipts, log):
    """The log holds each acknowledged change once, at its step, and no other.

    One that was given no step may have failed instead, if it says that the disk was full.
    """
    entries = {entry["id"]: entry for entry in log}
    failed = {entry["id"] for entry in log if DISK_FULL in (entry.get("error") or "")}
    for receipt in receipts:
        entry = entries.get(receipt.id, {})
        state = "failed" if receipt.id in failed else "scheduled"
        kept = (entry.get("state"), entry.get("note")) == (state, receipt.request["note"])
        if not kept or receipt.step not in (None, entry["step"]):
            raise BrokenPromise("Durable change", f"{receipt} is logged as {entry or 'nothing'}.")
    if extra := entries.keys() - failed - {receipt.id for receipt in receipts}:
        raise BrokenPromise("Durable change", f"{entries[min(extra)]} is a repeat, or nobody's.")


def check_deterministic(trained, replayed):
    """What was trained on, at whatever world size, is what one reader is given afterwards."""
    for step, (rows, again) in enumerate(zip(trained, replayed, strict=True)):
        if rows != again:
            raise BrokenPromise("Deterministic", f"step {step} was {rows}, and replays as {again}.")


def requests_by_step(receipts, log):
    """Return the requests that are in force, as they were sent."""
    requests, by_step = {receipt.id: receipt.request for receipt in receipts}, defaultdict(list)
    for entry in log:
        if entry["state"] == "scheduled":
            by_step[entry["step"]].append(requests[entry["id"]])
    return dict(by_step)


def check_atomic_change(trained, requests):
    """Each step has the shape that was last asked for."""
    shape = {"batch_size": BATCH_SIZE, "seq_len": SEQ_LEN}
    for step, rows in enumerate(trained):
        for request in requests.get(step, ()):
            shape = {key: request.get(key, value) for key, value in shape.items()}
        lengths = {len(row) for row in rows if not isinstance(row, str)}
        if len(rows) != shape["batch_size"] or lengths - {shape["seq_len"]}:
            evidence = f"step {step} had {len(rows)} rows of {lengths or 'records'}, under {shape}."
            raise BrokenPromise("Atomic change", evidence)


def check_exact_mixture(trained, requests):
    """From each change to the next, the rows come from the data and in the shares asked for."""
    weights, files = dict.fromkeys(SOURCES, 1), dict(SOURCES)
    for start, stop in pairwise(sorted({0, *requests, len(trained)})):
        for request in requests.get(start, ()):
            weights |= request.get("weights", {})
            files |= {name: source["path"] for name, source in request.get("sources", {}).items()}
        drawn = Counter(_dataset(items_in(row)[0]) for rows in trained[start:stop] for row in rows)
        scale = drawn.total() / sum(weights.values())
        due = {_dataset(files[name]): weight * scale for name, weight in weights.items() if weight}
        evidence = f"steps {start} to {stop - 1} drew {dict(drawn)} in place of {due}."
        if drawn.keys() - due.keys():
            raise BrokenPromise("Atomic change", evidence)
        # A source may be owed samples at one end of the stretch, and be ahead at the other.
        if any(abs(drawn[dataset] - count) > 2 * _MOST_DEBT for dataset, count in due.items()):
            raise BrokenPromise("Exact mixture", evidence)


def check_once_per_epoch(trained, requests, corpus):
    """The plain model accepts each step, with what has been appended and excluded by then."""
    models = {_dataset(file): Passes(corpus.items(file)) for file in SIZES}
    for step, rows in enumerate(trained):
        for request in requests.get(step, ()):
            for place in chain(*request.get("exclude", {}).values()):
                file = file_of(place["file"])
                models[_dataset(file)].exclude(corpus.items(file, [place["row"]]))
            for path in request.get("append", {}).values():
                models[_dataset(path)].append(corpus.items(file_of(path)))
        items = [item for row in rows for item in items_in(row)]
        for dataset, model in models.items():
            _serve(model, [item for item in items if _dataset(item) == dataset], step)


def _serve(model, items, step):
    if strays := [item for item in items if item not in model.times]:
        why = "excluded" if strays[0] in model.excluded else "not yet appended"
        raise BrokenPromise("Atomic change", f"step {step} had {strays[0]}, which was {why}.")
    try:
        model.serve(items)
    except AssertionError as error:
        times = model.times
        ends = {
            item: times[item] for item in (min(times, key=times.get), max(times, key=times.get))
        }
        raise BrokenPromise("Once per epoch", f"by step {step}, {error}: {ends}.") from None


def _dataset(item_or_file):
    return item_or_file[0]
