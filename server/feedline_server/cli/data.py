"""The verbs that work on data and the cache, with no server."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.filesize import decimal
from typer import Argument, Option

from feedline import InvalidError
from feedline.control import Json
from feedline_server.cli import display, options
from feedline_server.cli.progress import Bars

if TYPE_CHECKING:
    from feedline_server.data import PathResolver, Progress

File = Annotated[Path, Argument(help="The job file.")]
_DAY = 24 * 60 * 60


def check(
    file: File,
    allow_import: options.AllowImport = None,
    as_json: options.AsJson = False,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 on any warning.")] = False,
) -> None:
    """Try a job on the first records of its files, and show what it would train on."""
    from feedline_server.jobs.admin.offline import check_job
    from feedline_server.spec.jobfile import read_job

    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    findings = check_job(read_job(file), _resolver(file, allow_import))
    display.show([finding.model_dump() for finding in findings], _show_findings, as_json)
    if failed := sum(finding.problem is not None for finding in findings):
        raise InvalidError(f"Found a problem in {failed} of {len(findings)} source(s).")
    if strict and (warnings := sum(len(finding.warnings) for finding in findings)):
        raise InvalidError(f"Found {warnings} warning(s), which --strict does not allow.")


def prepare(
    file: Annotated[Path | None, Argument(help="The job file.")] = None,
    job: Annotated[
        str | None,
        Option(help="In place of a file, a job in --store, with every source that it has had."),
    ] = None,
    store: options.Store = options.DEFAULT_STORE,
    cache: options.Cache = options.DEFAULT_CACHE,
    dask: options.Dask = None,
    no_fast_tokenizer: options.NoFastTokenizer = False,
    allow_import: options.AllowImport = None,
    as_json: options.AsJson = False,
) -> None:
    """Fill the cache for a job, and show how much each source holds and how often it repeats."""
    from feedline_server.data import Cache
    from feedline_server.jobs.admin.offline import prepare_job, prepare_stored_job
    from feedline_server.spec.jobfile import read_job

    if (file is None) == (job is None):
        raise InvalidError("Give a job file, or --job with the name of a job in the store.")
    options.choose_engine(no_fast_tokenizer)
    stages: dict[str, tuple[str, int, int]] = {}
    with Bars() as bars:

        def draw(progress: "Progress") -> None:
            stages[progress.source] = progress.stage, progress.done, progress.total
            bars.show(stages)

        resolver = _resolver(file or Path("job"), allow_import)
        if file:
            summary = prepare_job(read_job(file), Cache(cache), resolver, draw, dask)
        else:
            summary = prepare_stored_job(job or "", store, Cache(cache), resolver, draw, dask)
    display.show(summary.model_dump(), _show_summary, as_json)


def verify(
    store: options.Store = options.DEFAULT_STORE,
    cache: options.Cache = options.DEFAULT_CACHE,
    as_json: options.AsJson = False,
) -> None:
    """Check the cache against its checksums, and name the jobs that any damage affects."""
    from feedline_server.data import Cache
    from feedline_server.jobs.admin.pins import verify

    report = verify(Cache(cache), store)
    display.show(report.model_dump(), _show_verification, as_json)
    if report.damaged:
        raise InvalidError(
            f"{len(report.damaged):,} of {report.entries:,} entries are missing or damaged. "
            "Run `feedline prepare --job NAME` for each job named. Entries of no job do no harm."
        )


def prune(
    delete: Annotated[bool, Option("--delete", help="Delete. Without it, only report.")] = False,
    min_days: Annotated[
        float,
        Option(envvar="FEEDLINE_MIN_DAYS", min=0, help="Spare what was used within so many days."),
    ] = 7,
    store: options.Store = options.DEFAULT_STORE,
    cache: options.Cache = options.DEFAULT_CACHE,
    as_json: options.AsJson = False,
) -> None:
    """Find the cache entries that no job uses, and delete them if told to."""
    from feedline_server.data import Cache
    from feedline_server.jobs.admin.prune import prune

    if not min_days >= 0:
        raise InvalidError(f"--min-days is {min_days}. Give a number of days.")
    report = prune(Cache(cache), store, min_age=min_days * _DAY, delete=delete)
    display.show(report.model_dump(), _show_pruning, as_json)


def _resolver(file: Path, modules: list[str] | None) -> "PathResolver":
    from feedline_server.data import PathResolver

    return PathResolver(file.absolute().parent, modules=tuple(modules or ()))


def _show_findings(findings: list[Json]) -> None:
    for found in findings:
        display.say(f"{found['source']}: {found['files']:,} file(s), {decimal(found['bytes'])}")
        details = {
            "columns": ", ".join(f"{name} ({kind})" for name, kind in found["columns"].items()),
            "classes": ", ".join(found["classes"]),
            "sample": found["sample"],
            "labelled": found["labelled"],
            "skipped": _counts(found["skipped"]),
            "problem": found["problem"],
        }
        for label, detail in [*details.items(), *(("warning", w) for w in found["warnings"])]:
            if detail:
                display.say(f"  {label + ':':9} {display.one_line(detail)}")
    if not any(found["problem"] for found in findings):
        warnings = sum(len(found["warnings"]) for found in findings)
        verdict = f"{warnings} warning(s), but no error," if warnings else "No problem"
        display.say(f"{verdict} in the first records. `feedline prepare` reads them all.")


def _show_summary(job: Json) -> None:
    steps, epoch = job["steps"], job["steps_per_epoch"]
    end = "no end" if steps is None else f"{steps:,} steps in all"
    epochs = "no epochs" if epoch is None else f"{epoch:,} steps an epoch"
    display.say(f"The job {job['name']!r} is prepared: {epochs}, and {end}.")
    rows = [
        (
            source["name"] + (f" (from step {source['step']:,})" if source["step"] else ""),
            "streamed" if source["samples"] is None else f"{source['samples']:,}",
            f"{source['tokens']:,}" if source["tokens"] else None,
            f"{source['eval_samples']:,}" if source["eval_samples"] else None,
            f"{source['share']:.1%}",
            None if source["epochs"] is None else f"{source['epochs']:,.2f}",
            _counts(source["skipped"]),
        )
        for source in job["sources"]
    ]
    display.table(("source", "samples", "tokens", "eval", "share", "passes", "skipped"), rows)
    span = "in the first epoch" if steps is None else "by the job's end"
    if any(source["epochs"] is not None for source in job["sources"]):
        display.say(f"Passes are how often a source is gone through {span}.")
    display.warnings(job)


def _show_verification(report: Json) -> None:
    for damage in report["damaged"]:
        display.say(f"damaged: {damage['fault']}")
        display.say(f"  jobs:  {', '.join(damage['jobs']) or 'none'}")
    whole = report["entries"] - len(report["damaged"])
    display.say(f"Read {decimal(report['bytes'])}. Whole entries: {whole:,}.")
    if unchecked := report["without_checksums"]:
        display.say(f"{unchecked:,} of those have no checksums, as an earlier release wrote them.")


def _show_pruning(report: Json) -> None:
    labels = {
        "pinned": "pinned by a job",
        "spared": "recent or being written",
        "unused": "deleted" if report["deleted"] else "unused",
    }
    rows = [(labels[k], f"{report[k]['entries']:,}", decimal(report[k]["bytes"])) for k in labels]
    display.table(("", "entries", "size"), rows)
    if report["unused"]["entries"] and not report["deleted"]:
        display.say("Nothing was deleted. Run it again with --delete to remove what is unused.")


def _counts(skipped: dict[str, int]) -> str:
    return ", ".join(f"{reason} {count:,}" for reason, count in skipped.items())
