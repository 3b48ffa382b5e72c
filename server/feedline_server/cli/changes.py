"""The verbs that change a job while it is trained on."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from feedline import ConflictError, Control, InvalidError, NotFoundError
from feedline.control import Json
from feedline_server.cli import display, options
from feedline_server.cli.paths import anchor_change, anchor_source

Name = Annotated[str, Argument(help="The source's name.")]
DataPath = Annotated[str, Argument(help="A file, a folder, a quoted glob, a URL or hub=NAME.")]
Keys = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Source keys, as in a job file.")
]
Weight = Annotated[float | None, Option(help="The source's weight.")]
Step = Annotated[int | None, Option(min=0, help="Where it lands. Default: the horizon.")]
Note = Annotated[str | None, Option(help="Kept in the log.")]


def weights(
    job: options.Job,
    pairs: Annotated[list[str], Argument(metavar="NAME=WEIGHT...", help="Relative weights.")],
    step: Step = None,
    ramp_steps: Annotated[int, Option(min=0, help="Get there over this many steps.")] = 0,
    note: Note = None,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Set the weights of some sources, and keep the others."""
    given = _once_each(map(_weight, pairs))
    control = Control(url, timeout=timeout)
    answer = control.update_weights(job, given, step=step, ramp_steps=ramp_steps, note=note)
    display.conclude(answer, display.change, as_json)


def add(
    job: options.Job,
    name: Name,
    path: DataPath,
    keys: Keys = None,
    weight: Weight = None,
    step: Step = None,
    note: Note = None,
    no_wait: options.NoWait = False,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Add a source, which needs a weight."""
    control, spec = Control(url, timeout=timeout), _source(path, keys or [], weight)
    if name in _sources_at(control, job, step):
        raise ConflictError(
            f"The job has a source {name!r}. Choose another name, or use `feedline swap`."
        )
    answer = control.put_source(job, name, spec, step=step, note=note)
    answer = answer if no_wait else display.wait(control, job, answer["id"])
    display.conclude(answer, display.change, as_json)


def swap(
    job: options.Job,
    name: Name,
    path: DataPath,
    keys: Keys = None,
    weight: Weight = None,
    step: Step = None,
    note: Note = None,
    no_wait: options.NoWait = False,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Give a source other data. It keeps its weight unless one is given."""
    control, spec = Control(url, timeout=timeout), _source(path, keys or [], weight)
    if name not in (present := _sources_at(control, job, step)):
        raise NotFoundError(
            f"The job has no source {name!r}. Name one of {sorted(present)[:30]}, "
            "or use `feedline add`."
        )
    answer = control.put_source(job, name, spec, step=step, note=note)
    answer = answer if no_wait else display.wait(control, job, answer["id"])
    display.conclude(answer, display.change, as_json)


def remove(
    job: options.Job,
    name: Name,
    step: Step = None,
    note: Note = None,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Remove a source."""
    answer = Control(url, timeout=timeout).remove_source(job, name, step=step, note=note)
    display.conclude(answer, display.change, as_json)


def append(
    job: options.Job,
    name: Name,
    paths: Annotated[list[str], Argument(help="Files, folders, quoted globs or URLs.")],
    step: Step = None,
    note: Note = None,
    no_wait: options.NoWait = False,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Add files to the unread rest of a source's epoch. Those that it has are passed over."""
    parts = {"append": {name: paths}, "step": step, "note": note}
    _send(Control(url, timeout=timeout), job, parts, no_wait, as_json)


def exclude(
    job: options.Job,
    name: Name,
    records: Annotated[
        list[str] | None, Argument(metavar="[FILE:ROW]...", help="Records, as inspect shows them.")
    ] = None,
    listed: Annotated[
        Path | None, Option("--from", help="A file with one FILE:ROW a line, or - for stdin.")
    ] = None,
    step: Step = None,
    note: Note = None,
    no_wait: options.NoWait = False,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Never serve some records again. No other is lost or repeated."""
    if not (places := [*map(_place, [*(records or ()), *(_lines(listed) if listed else ())])]):
        raise InvalidError("No record is named. Give FILE:ROW, or a list of them with --from.")
    parts = {"exclude": {name: places}, "step": step, "note": note}
    _send(Control(url, timeout=timeout), job, parts, no_wait, as_json)


def change(
    job: options.Job,
    pairs: Annotated[
        list[str], Argument(metavar="KEY=VALUE...", help="A change's keys, such as batch_size=512.")
    ],
    step: Step = None,
    note: Note = None,
    no_wait: options.NoWait = False,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Make any change. A value is JSON, or else text."""
    flags = [(key, value) for key, value in (("step", step), ("note", note)) if value is not None]
    parts = _once_each([*map(_key, pairs), *flags])
    if reserved := parts.keys() & {"self", "job", "key"}:
        raise InvalidError(f"{min(reserved)!r} is no key of a change. Remove it.")
    _send(Control(url, timeout=timeout), job, parts, no_wait, as_json)


def history(
    job: options.Job,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """List a job's changes."""
    display.show(Control(url, timeout=timeout).changes(job), display.history, as_json)


def cancel(
    job: options.Job,
    change: Annotated[int, Argument(help="The change's id, as history shows it.")],
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Cancel a change that no reader has met."""
    display.show(Control(url, timeout=timeout).cancel(job, change), display.change, as_json)


def _send(control: Control, job: str, parts: Json, no_wait: bool, as_json: bool) -> None:
    answer = control.change(job, **anchor_change(parts, Path.cwd()))
    answer = answer if no_wait else display.wait(control, job, answer["id"])
    display.conclude(answer, display.change, as_json)


def _lines(path: Path) -> list[str]:
    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        return [line for line in map(str.strip, content.decode("utf-8-sig").split("\n")) if line]
    except OSError as error:
        raise InvalidError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidError(f"{path} is not text in UTF-8. Save it as that.") from None


def _place(written: str) -> Json:
    file, _, row = written.rpartition(":")
    if not (file and row.isdecimal() and len(row) < 20):
        raise InvalidError(f"{written[:200]!r} is not FILE:ROW. Write it like web/03.jsonl:1742.")
    return {"file": file, "row": int(row)}


def _sources_at(control: Control, job: str, step: int | None) -> set[str]:
    """Return the sources that a new change would meet. The status has those of the cursor."""
    status = control.status(job)
    if not (names := set(status["sources"])):
        raise ConflictError(f"The job {job!r} is not ready. See `feedline status {job}`.")
    last = max(step or 0, status["horizon"])
    for change in control.changes(job):
        lands = status["horizon"] if change["step"] is None else change["step"]
        if change["state"] != "failed" and status["cursor"] <= lands <= last:
            names |= change["sources"].keys()
            names -= {name for name, spec in change["sources"].items() if spec is None}
    return names


def _source(path: str, keys: Iterable[str], weight: float | None) -> Json:
    first = _key(path) if path.startswith("hub=") else ("path", path)
    pairs: list[tuple[str, Any]] = [first, *map(_key, keys)]
    if weight is not None:
        pairs.append(("weight", weight))
    return anchor_source(_once_each(pairs), Path.cwd())


def _key(pair: str) -> tuple[str, Any]:
    key, equals, value = pair.partition("=")
    if not equals:
        raise InvalidError(f"{pair!r} is not KEY=VALUE. If the path is a glob, put it in quotes.")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def _weight(pair: str) -> tuple[str, float]:
    try:
        name, value = pair.rsplit("=", 1)
        return name, float(value)
    except ValueError:
        raise InvalidError(f"{pair!r} is not NAME=WEIGHT. Write it like web=0.5.") from None


def _once_each(pairs: Iterable[tuple[str, Any]]) -> Json:
    found: Json = {}
    for key, value in pairs:
        if key in found:
            raise InvalidError(f"{key!r} is given twice. Keep one of them.")
        found[key] = value
    return found
