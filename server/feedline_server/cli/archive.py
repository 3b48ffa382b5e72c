"""The verbs that move a job in time, or between stores."""

import json
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from feedline import Control, InvalidError
from feedline.control import Json
from feedline_server.cli import display, options

if TYPE_CHECKING:
    from feedline_server.jobs.admin.export_restore import Export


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


def restore(
    context: Context,
    path: Annotated[Path, Argument(help="An export, or a job's mirror folder in the cache.")],
    name: Annotated[str | None, Option(help="The job's name. Default: the one it had.")] = None,
    replace: Annotated[
        bool, Option("--replace", help="Overwrite the job of that name, even if it is newer.")
    ] = False,
    store: Annotated[
        str | None,
        Option(envvar="FEEDLINE_STORE", help="Write straight to this store, with no server."),
    ] = None,
    cache: options.Cache = options.DEFAULT_CACHE,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Bring a job back from an export, or from its mirror."""
    from feedline_server.jobs.admin.export_restore import read_export

    if _typed(context, "url"):
        if _typed(context, "store"):
            raise InvalidError("--url and --store both say where to restore. Keep one of them.")
        store = None
    if store is None and _typed(context, "cache"):
        raise InvalidError("--cache goes with --store. Give both, as `feedline serve` has them.")
    saved = read_export(path)
    name = saved.name if name is None else name
    if store is None:
        answer = Control(url, timeout=timeout).restore(saved.model_dump(), name, replace=replace)
    else:
        answer = _restore_to_store(saved, name, store, cache, replace=replace)
    display.show(answer, display.job, as_json)


def _restore_to_store(
    saved: "Export", name: str, store: str, cache: Path, *, replace: bool
) -> Json:
    from feedline_server.data import Cache, PathResolver
    from feedline_server.jobs.admin import export_restore
    from feedline_server.jobs.state.registry import Registry
    from feedline_server.jobs.status import reports

    registry = Registry(store, Cache(cache), PathResolver(Path.cwd()))
    with closing(registry.store):
        job = export_restore.restore(registry, name, saved, replace=replace, trusted=True)
        return reports.job_status(job).model_dump(mode="json")


def _typed(context: Context, option: str) -> bool:
    source = context.get_parameter_source(option)
    return source is not None and source.name == "COMMANDLINE"
