"""What the demo does, and what it prints.

The replay shares only the text with the run that it checks: it has a new server, store and cache,
one reader in place of two, and the change of weights written into its job file.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rich.padding import Padding
from rich.table import Table

from feedline import FeedlineError, Loader
from feedline_server.cli.demo.corpus import write_corpus
from feedline_server.cli.demo.processes import UNGUARDED, Server, Trainer, training
from feedline_server.cli.demo.rank import Row, next_rows
from feedline_server.cli.terminal import out

Steps = Sequence[Sequence[Row]]

_JOB = {"name": "demo", "batch_size": 16, "mode": "pack", "seq_len": 256, "tokenizer": "bytes"}
_OLD_WEIGHTS = {"code": 3, "prose": 1}
_NEW_WEIGHTS = {"code": 1, "prose": 4}
_RANKS = 2
_STRETCH = 100


def tell(folder: Path) -> None:
    """Run the demo in an empty folder. It raises if the replay differs."""
    files = write_corpus(folder)
    sources = {name: {"path": str(files[name]), "weight": w} for name, w in _OLD_WEIGHTS.items()}
    job = _JOB | {"sources": sources}
    _heading("1. Serve Python's own code and reference prose")
    with Server(folder / "live", job) as server, training(server, _RANKS) as trainer:
        _describe(server)
        _begin(trainer)
        changed = _reweight(server, trainer)
        killed = _crash(server, trainer)
    _show_shares(trainer.steps, changed, killed)
    _heading("6. Replay without interruption: a new server, an empty store, one rank")
    schedule = [{"step": changed, "weights": _NEW_WEIGHTS}]
    with Server(folder / "replay", job | {"schedule": schedule}) as server:
        compare(trainer.steps, _replay(server, len(trainer.steps)))


def compare(trained: Steps, replayed: Steps) -> None:
    """Say that two runs had the same rows in the same order, or raise."""
    for step, (ours, theirs) in enumerate(zip_longest(trained, replayed)):
        if ours != theirs:
            raise FeedlineError(f"The replay differs from what was trained on at step {step}.")
    rows = sum(map(len, trained))
    _say(f"Identical: all {rows:,} rows of {len(trained):,} steps, by SHA-256.", "bold green")


def _describe(server: Server) -> None:
    _say(f"gRPC at {server.address}, REST at {server.url}")
    for name, source in server.control.status(server.job)["sources"].items():
        _say(f"{name:<6}{source['tokens']:>10,} tokens, weight {source['weight']:g}")


def _begin(trainer: Trainer) -> None:
    _heading(f"2. Read from {_RANKS} rank processes")
    trainer.train_until(_STRETCH)
    _say(f"Read {_STRETCH} steps of {_JOB['batch_size']} rows of {_JOB['seq_len']} tokens.")


def _reweight(server: Server, trainer: Trainer) -> int:
    _heading("3. Change the weights over REST")
    body = {"weights": _NEW_WEIGHTS}
    _say(f"PUT /v1/jobs/{server.job}/mixture {json.dumps(body)}")
    step: int = server.control.set_weights(server.job, _NEW_WEIGHTS)["step"]
    _say(f"It applies on every rank at step {step}, the first that none may have prefetched.")
    trainer.train_until(step + _STRETCH)
    return step


def _crash(server: Server, trainer: Trainer) -> int:
    _heading("4. Kill the server, and start it again")
    step = len(trainer.steps)
    server.kill()
    _say(f"SIGKILL at step {step}. The ranks stay up.")
    server.start()
    status = server.control.status(server.job)
    _say(f"Back from its store, with the weights {json.dumps(_weights(status))}.")
    # No step past the horizon was prefetched, so these must come from the new process.
    trainer.train_until(status["horizon"] + _STRETCH)
    _say(f"The ranks reconnected by themselves, and read on to step {len(trainer.steps)}.")
    return step


def _show_shares(steps: Steps, changed: int, killed: int) -> None:
    _heading("5. Count the rows that the ranks received")
    table = Table("", "steps", *(f"{name} (asked)" for name in _OLD_WEIGHTS), box=None)
    for title, start, stop, weights in (
        ("before the change", 0, changed, _OLD_WEIGHTS),
        ("after the change", changed, killed, _NEW_WEIGHTS),
        ("after the crash", killed, len(steps), _NEW_WEIGHTS),
    ):
        seen = _shares(Counter(source for rows in steps[start:stop] for source, _ in rows))
        cells = (f"{seen.get(name, 0):.1%} ({due:.0%})" for name, due in _shares(weights).items())
        table.add_row(title, f"{start}-{stop - 1}", *cells)
    out.print(Padding.indent(table, 2))


def _replay(server: Server, steps: int) -> Steps:
    address, job = server.address, server.job
    with Loader(address, job, rank=0, world_size=1, format="numpy", **UNGUARDED) as loader:
        return [next_rows(loader) for _ in range(steps)]


def _weights(status: Mapping[str, Any]) -> dict[str, float]:
    return {name: source["weight"] for name, source in status["sources"].items()}


def _shares(counts: Mapping[str, int]) -> dict[str, float]:
    return {name: count / sum(counts.values()) for name, count in counts.items()}


def _heading(text: str) -> None:
    out.print(f"\n{text}", style="bold")


def _say(text: str, style: str | None = None) -> None:
    out.print(f"   {text}", style=style)
