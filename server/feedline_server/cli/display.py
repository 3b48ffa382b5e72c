"""The server's answers, as tables and sentences or as JSON."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich.table import Column, Table
from rich.text import Text

from feedline import Control, FeedlineError
from feedline.control import Json
from feedline_server.cli.progress import Bars
from feedline_server.cli.terminal import out, plain

_MOST_RECORDS = 3


def show(answer: Any, render: Callable[[Any], None], as_json: bool) -> None:
    """Print an answer."""
    if as_json:
        print(json.dumps(answer, indent=2))
    else:
        render(answer)


def conclude(answer: Json, render: Callable[[Json], None], as_json: bool) -> None:
    """Print the job or change that a verb made, and raise if it has failed."""
    failed = answer["state"] == "failed"
    if as_json or not failed:
        show(answer, render, as_json)
    if failed:
        raise FeedlineError(answer["error"])


def wait(control: Control, job: str, change: int | None = None) -> Json:
    """Wait for a job or a change to be prepared, and show how far it has come."""
    with Bars() as bars:

        def draw(sources: Json) -> None:
            bars.show({name: (s["stage"], s["done"], s["total"]) for name, s in sources.items()})

        return control.wait(job, change, progress=draw)


def jobs(statuses: Sequence[Json]) -> None:
    """Print a line for each job."""
    rows = [
        (s["name"], s["state"], s["cursor"], s["horizon"], s["steps"], len(s["sources"]))
        for s in statuses
    ]
    table(("job", "state", "cursor", "horizon", "end", "sources"), rows, "There are no jobs.")


def job(status: Json) -> None:
    """Print a job and its sources."""
    end = "" if status["steps"] is None else f", end {status['steps']}"
    where = f"at step {status['cursor']} (horizon {status['horizon']}{end})"
    say(f"The job {status['name']!r} is {status['state']} {where}.")
    if status["error"]:
        say(status["error"])
    if run := status["run"]:
        live = run.get("live_ranks", sum(reader["live"] for reader in run["readers"]))
        say(f"Its latest run has world size {run['world_size']} and {live} live rank(s).")
        if absent := run.get("absent_ranks"):
            say(f"Among the ranks that have not joined: {', '.join(map(str, absent))}.")
    for name, work in status["preparing"].items():
        say(f"Preparing {name}: {work['stage']}, {work['done']:,} of {work['total']:,} bytes.")
    headings = "source", "weight", "share", "samples", "drawn", "epochs", "skipped"
    table(headings, [_source_row(name, source) for name, source in status["sources"].items()])
    warnings(status)


def change(report: Json) -> None:
    """Print what became of a change."""
    at = f" at step {report['step']}" if report["state"] == "scheduled" else ""
    say(f"Change {report['id']} is {report['state']}{at}.")
    shares = report["shares"] or {}
    table(("source", "share"), [(name, f"{share:.1%}") for name, share in shares.items()])
    warnings(report)
    if report["later"]:
        say("These later changes still apply:")
        history(report["later"])


def history(changes: Sequence[Json]) -> None:
    """Print a line for each change."""
    rows = [(c["id"], c["step"], c["state"], c["origin"], _effect(c), c["note"]) for c in changes]
    table(("id", "step", "state", "by", "change", "note"), rows, "There are no changes.")


def warnings(answer: Json) -> None:
    """Print the warnings of a job or a change."""
    for warning in answer.get("warnings", ()):
        say(f"Warning: {warning}")


def step(report: Json) -> None:
    """Print where each row of a step came from."""
    for number, row in enumerate(report["rows"], report.get("offset", 0)):
        places = [f"{record['file']} record {record['row']}" for record in row["records"]]
        if len(places) > _MOST_RECORDS:
            places[_MOST_RECORDS:] = [f"{len(places) - _MOST_RECORDS} more"]
        say(f"row {number}: {row['source']}, epoch {row['epoch']}, from {', '.join(places)}")
        whole = [record for record in row["records"] if "text" in record]
        for record in whole:
            answer = "" if record.get("answer") is None else f" → {record['answer']}"
            say(f"  {record['file']}:{record['row']}, labelled at {record['labelled']}")
            say(f"    {one_line(record['text'] + answer)}")
        if not whole:
            say(f"    {one_line(row['preview'])}")
    if (shown := report.get("offset", 0) + len(report["rows"])) < report.get("total_rows", 0):
        say(f"The step has {report['total_rows']:,} rows. Go on with --offset {shown}.")


def found(report: Json) -> None:
    """Print the places of a record."""
    rows = [(place["step"], place["row"], place["epoch"]) for place in report["served"]]
    table(("step", "row", "epoch"), rows, "It has not been served.")
    if report["served_earlier"]:
        say("It was also served before these.")
    if place := report["next"]:
        row = "" if place["row"] is None else f", row {place['row']}"
        say(f"It comes next at step {place['step']}{row}.")
    else:
        say("It does not come again.")


def say(text: str) -> None:
    """Print a sentence."""
    out.print(plain(text))


def _source_row(name: str, source: Json) -> tuple[object, ...]:
    return (
        name,
        f"{source['weight']:g}",
        f"{source['share']:.1%}",
        None if source["samples"] is None else f"{source['samples']:,}",
        f"{source['drawn']:,}",
        None if source["epochs"] is None else f"{source['epochs']:.2f}",
        ", ".join(f"{reason} {count:,}" for reason, count in source["skipped"].items()),
    )


def _effect(change: Json) -> str:
    parts = [
        f"remove {name}" if spec is None else f"{name} from {spec.get('path') or spec.get('hub')}"
        for name, spec in change["sources"].items()
    ]
    parts += [f"{name}={weight:g}" for name, weight in (change["weights"] or {}).items()]
    parts += [f"append to {name}" for name in change.get("append", ())]
    parts += [f"exclude {n:,} of {name}" for name, n in change.get("exclude", {}).items()]
    times = "ramp_steps", "ramp_stopped_at", "steps", "steps_per_epoch", "skip_steps"
    keys = "batch_size", "seq_len", *times
    parts += [f"{key} {change[key]}" for key in keys if change.get(key)]
    return ", ".join(parts) + (f": {change['error']}" if change["error"] else "")


def table(headings: Iterable[str], rows: Sequence[Sequence[object]], empty: str = "") -> None:
    """Print rows under their headings, or a sentence if there are none."""
    grid = Table(*(Column(name, overflow="fold") for name in headings), box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text("" if cell is None else one_line(cell)) for cell in row))
    if rows:
        out.print(grid)
    elif empty:
        say(empty)


def one_line(value: object) -> str:
    """Return a value as plain text, with its line breaks spelled out."""
    return plain(value).replace("\n", "\\n")
