"""The verbs that move a job in time, or export it."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from feedline import Control, InvalidError
from feedline_server.cli import display, options


def rewind(
    job: options.Job,
    step: Annotated[int, Argument(min=0, help="The step to go on from.")],
    drop_changes: Annotated[
        bool, Option("--drop-changes", help="Drop the changes from there on, or they replay.")
    ] = False,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Move a job's cursor, while nothing trains on it."""
    answer = Control(url, timeout=timeout).rewind(job, step, drop_changes=drop_changes)
    display.show(answer, display.job, as_json)


def fork(
    job: options.Job,
    name: Annotated[str, Argument(help="The new job's name.")],
    step: Annotated[int | None, Option(min=0, help="Where they part. Default: the cursor.")] = None,
    keep_later: Annotated[
        bool, Option("--keep-later", help="Keep the parent's changes from there on.")
    ] = False,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Make a job that equals another below a step."""
    answer = Control(url, timeout=timeout).fork(job, name, step, keep_later=keep_later)
    display.show(answer, display.job, as_json)


def export(
    job: options.Job,
    file: Annotated[Path | None, Argument(help="Where to write. Default: standard output.")] = None,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Save a job's whole record as JSON."""
    from feedline_server.util.files import write_atomically

    text = json.dumps(Control(url, timeout=timeout).export(job))
    if file is None:
        print(text)
        return
    try:
        write_atomically(file, f"{text}\n".encode())
    except OSError as error:
        raise InvalidError(f"Cannot write {file}: {error.strerror}.") from None
    display.show({"file": str(file)}, lambda _: display.say(f"Wrote {file}."), as_json)
