"""The verbs that make, show and delete jobs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from feedline import Control
from feedline_server.cli import display, options
from feedline_server.cli.paths import anchor_job


def submit(
    file: Annotated[Path, Argument(help="The job file.")],
    no_wait: options.NoWait = False,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Create a job on a running server."""
    from feedline_server.spec.base import as_written
    from feedline_server.spec.jobfile import read_job

    control = Control(url, timeout=timeout)
    answer = control.submit(anchor_job(as_written(read_job(file)), file.parent))
    if not no_wait:
        answer = display.wait(control, answer["name"])
    display.conclude(answer, display.job, as_json)


def status(
    job: Annotated[str | None, Argument(help="The job's name. Default: all jobs.")] = None,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Show all jobs, or one job and its sources."""
    control = Control(url, timeout=timeout)
    if job is None:
        display.show(control.jobs(), display.jobs, as_json)
    else:
        display.show(control.status(job), display.job, as_json)


def inspect(
    job: options.Job,
    step: Annotated[int, Argument(min=0, help="The step to show.")],
    full: Annotated[bool, Option("--full", help="Show each record's whole text.")] = False,
    offset: Annotated[int, Option(min=0, help="The first row to show.")] = 0,
    limit: Annotated[int | None, Option(min=1, help="The most rows to show.")] = None,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Show what is in a step, down to file and record."""
    report = Control(url, timeout=timeout).inspect(job, step, full=full, offset=offset, limit=limit)
    display.show(report, display.step, as_json)


def find(
    job: options.Job,
    source: Annotated[str, Argument(help="The source's name.")],
    file: Annotated[str, Argument(help="The file, as inspect shows it.")],
    row: Annotated[int, Argument(min=0, help="The record's row in it, from 0.")],
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Show where a record has been served, and where it comes next."""
    display.show(Control(url, timeout=timeout).find(job, source, file, row), display.found, as_json)


def delete(
    job: options.Job,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Delete a job. Its data stays in the cache."""
    Control(url, timeout=timeout).delete(job)
    display.show({"deleted": job}, lambda _: display.say(f"Deleted the job {job!r}."), as_json)
