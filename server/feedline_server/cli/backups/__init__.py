"""`feedline backup` and `feedline restore`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from feedline import Control, InvalidError
from feedline.control import Json
from feedline_server.cli import display, options
from feedline_server.cli.terminal import complain

if TYPE_CHECKING:
    from feedline_server.jobs.admin.backup.access import Jobs

_Store = Annotated[
    str | None, Option(envvar="FEEDLINE_STORE", help="Go straight to this store, with no server.")
]


def backup(
    context: Context,
    folder: Annotated[Path, Argument(help="Where to keep it. It may hold earlier backups.")],
    store: _Store = None,
    cache: options.Cache = options.DEFAULT_CACHE,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Save the records of all jobs, while they train."""
    from feedline_server.jobs.admin.backup.take import take_backup

    store = _chosen(context, store)
    if store is not None and "://" not in store and not Path(store).expanduser().exists():
        raise InvalidError(f"There is no store at {store}. Give --store as the server has it.")
    with _jobs(store, cache, url, timeout) as jobs:
        report = take_backup(jobs, folder).model_dump(mode="json")
    display.show(report, _show_backup, as_json)
    _fail_on_errors(report, "was not saved")


def restore(
    context: Context,
    path: Annotated[
        Path, Argument(help="A backup, the cache's mirrors, or one job's export or mirror.")
    ],
    job: Annotated[
        list[str] | None, Option(help="Only this job of a folder of many. May be repeated.")
    ] = None,
    name: Annotated[str | None, Option(help="One job's name. Default: the one it had.")] = None,
    replace: Annotated[
        bool, Option("--replace", help="Overwrite jobs of the same names, even if they are newer.")
    ] = False,
    store: _Store = None,
    cache: options.Cache = options.DEFAULT_CACHE,
    url: options.Url = options.DEFAULT_URL,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Bring jobs back from a backup, from the cache's mirrors or from an export."""
    from feedline_server.jobs.admin.backup.restore import find_saved, restore_all
    from feedline_server.jobs.admin.export_restore import read_export

    with _jobs(_chosen(context, store), cache, url, timeout) as jobs:
        if (saved := find_saved(path, jobs)) is not None:
            saved = saved.only(job) if job else saved
            if name is None:
                report = restore_all(jobs, saved, replace=replace, with_lost=not job)
                display.show(answer := report.model_dump(mode="json"), _show_restore, as_json)
                _fail_on_errors(answer, "was left as it is")
                return
            if len(saved.paths) != 1:
                raise InvalidError("--name renames one job. Choose it with --job.")
            (path,) = saved.paths.values()
        elif job:
            raise InvalidError(f"--job chooses among many jobs, and {path} is no folder of them.")
        export = read_export(path)
        status = jobs.restore(export.name if name is None else name, export, replace=replace)
    display.show(status, display.job, as_json)


def _chosen(context: Context, store: str | None) -> str | None:
    """Return the store to open, or None to ask a server."""
    if _typed(context, "url"):
        if _typed(context, "store"):
            raise InvalidError("--url and --store both say where the jobs are. Keep one of them.")
        store = None
    if store is None and _typed(context, "cache"):
        raise InvalidError("--cache goes with --store. Give both, as `feedline serve` has them.")
    return store


def _typed(context: Context, option: str) -> bool:
    source = context.get_parameter_source(option)
    return source is not None and source.name == "COMMANDLINE"


@contextmanager
def _jobs(store: str | None, cache: Path, url: str, timeout: float) -> Iterator["Jobs"]:
    from feedline_server.cli.backups.on_server import OnServer
    from feedline_server.data import Cache, PathResolver
    from feedline_server.jobs.admin.backup.access import InStore
    from feedline_server.jobs.state.registry import Registry

    if store is None:
        yield OnServer(Control(url, timeout=timeout))
        return
    registry = Registry(store, Cache(cache), PathResolver(Path.cwd()))
    with closing(registry.store):
        yield InStore(registry)


def _show_backup(report: Json) -> None:
    display.table(("job", "cursor"), [*report["cursors"].items()])
    display.say(f"Saved {len(report['cursors']):,} job(s) in {report['folder']}.")
    display.warnings(report)


def _show_restore(report: Json) -> None:
    for name, job in report["jobs"].items():
        if job["action"] == "kept":
            display.say(f"Kept {name!r} at step {job['cursor']}: it has all the saved changes.")
        else:
            display.say(f"Restored {name!r} at step {job['cursor']} from {job['origin']}.")
    if any(job["action"] == "restored" for job in report["jobs"].values()):
        display.say("Servers now build what the cache lacks. `feedline status` shows how far.")
    elif not (report["jobs"] or report["errors"]):
        display.say("The backup holds no job.")
    display.warnings(report)


def _fail_on_errors(report: Json, consequence: str) -> None:
    for name, error in report["errors"].items():
        complain(f"The job {name!r} {consequence}. {error}")
    if report["errors"]:
        raise Exit(1)
