"""`feedline serve`."""

import asyncio
import gc
import logging
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from feedline_server.cli import logs, options
from feedline_server.cli.environment import is_typed, unused_variables
from feedline_server.cli.progress import Bars
from feedline_server.cli.stopping import run_until_signalled
from feedline_server.cli.terminal import err
from feedline_server.limits import DEFAULT_MAX_READERS

if TYPE_CHECKING:
    from feedline_server.api.settings import Settings

_log = logging.getLogger(__name__)
_SWITCH_SECONDS = 0.0005
"""How long a thread waits for a busy event loop. A request waits for it some twenty times."""
_GC_THRESHOLDS = 2000, 10, 200
"""Full collections are rare, since one stops a server of 4,096 readers for half a second."""


def serve(
    context: Context,
    jobs: Annotated[
        list[Path] | None,
        Argument(
            envvar="FEEDLINE_JOBS", readable=False, help="Job files to create, or to continue."
        ),
    ] = None,
    host: Annotated[str, Option(envvar="FEEDLINE_HOST", help="Where to listen.")] = "127.0.0.1",
    grpc_port: Annotated[
        int, Option(envvar="FEEDLINE_GRPC_PORT", min=0, max=65535, help="The port for readers.")
    ] = 7470,
    http_port: Annotated[
        int, Option(envvar="FEEDLINE_HTTP_PORT", min=0, max=65535, help="The port for REST.")
    ] = 7471,
    store: options.Store = options.DEFAULT_STORE,
    cache: Annotated[  # The server's own check says more than Typer's.
        Path, Option(envvar="FEEDLINE_CACHE", readable=False, help=options.CACHE_HELP)
    ] = options.DEFAULT_CACHE,
    cache_size: options.CacheSize = options.DEFAULT_CACHE_SIZE,
    data_root: Annotated[
        list[str] | None,
        Option(
            envvar="FEEDLINE_DATA_ROOT",
            help="A folder or URL prefix that sources sent over the network may read. "
            "Default: this folder.",
        ),
    ] = None,
    dask: options.Dask = None,
    no_fast_tokenizer: options.NoFastTokenizer = False,
    allow_import: options.AllowImport = None,
    no_prepare: Annotated[
        bool,
        Option("--no-prepare", envvar="FEEDLINE_NO_PREPARE", help="Refuse uncached data."),
    ] = False,
    fresh: Annotated[
        bool, Option("--fresh", envvar="FEEDLINE_FRESH", help="Give up jobs that the store lost.")
    ] = False,
    max_readers: Annotated[
        int, Option(envvar="FEEDLINE_MAX_READERS", min=1, help="Refuse readers beyond so many.")
    ] = DEFAULT_MAX_READERS,
    token: Annotated[
        str | None, Option(envvar="FEEDLINE_TOKEN", help="The token that may do everything.")
    ] = None,
    reader_token: Annotated[
        str | None,
        Option(envvar="FEEDLINE_READER_TOKEN", help="A token that may train, and change no job."),
    ] = None,
    tls_cert: Annotated[
        Path | None, Option(envvar="FEEDLINE_TLS_CERT", help="A PEM certificate, for both ports.")
    ] = None,
    tls_key: Annotated[Path | None, Option(envvar="FEEDLINE_TLS_KEY", help="Its key.")] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(envvar="FEEDLINE_ALLOW_HOST", help="A DNS name to answer to without a token."),
    ] = None,
    insecure: Annotated[
        bool,
        Option("--insecure", envvar="FEEDLINE_INSECURE", help="Let anyone on the network in."),
    ] = False,
    published_on: Annotated[
        str | None,
        Option(
            envvar="FEEDLINE_PUBLISHED_ON",
            metavar="ADDRESS",
            help="In a container, the host's address for its ports. Only loopback needs no token.",
        ),
    ] = None,
    log_format: Annotated[
        logs.Format, Option(envvar="FEEDLINE_LOG_FORMAT", help="With json, an object a line.")
    ] = logs.Format.text,
    log_level: Annotated[
        logs.Level,
        Option(envvar="FEEDLINE_LOG_LEVEL", case_sensitive=False, help="The least that is logged."),
    ] = logs.Level.info,
) -> None:
    """Serve jobs over gRPC and REST until stopped."""
    from feedline_server.api.settings import Settings
    from feedline_server.errors import ServerError

    settings = Settings(
        host=host,
        grpc_port=grpc_port,
        http_port=http_port,
        store=store,
        cache=cache,
        cache_size=cache_size,
        data_roots=tuple(data_root or ["."]),
        dask=dask,
        allow_import=allow_import or (),
        no_prepare=no_prepare,
        fresh=fresh,
        max_readers=max_readers,
        token=token,
        reader_token=reader_token,
        tls_cert=tls_cert,
        tls_key=tls_key,
        allow_host=allow_host or (),
        insecure=insecure,
        published_on=published_on,
    )
    options.choose_engine(no_fast_tokenizer)
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.set_threshold(*_GC_THRESHOLDS)
    with logs.logging_as(log_format, log_level):
        release = version("feedline")
        facts = {"event": "start", "version": release}
        _log.info("Feedline %s is starting.", release, extra={"facts": facts})
        for warning in unused_variables(context):
            _log.warning("%s", warning)
        try:
            run_until_signalled(_serve(settings, jobs or [], are_typed=is_typed(context, "jobs")))
        except Exception as error:
            if log_format is logs.Format.text:
                raise
            is_bug = not isinstance(error, ServerError)
            _log.critical("%s", error, exc_info=is_bug, extra={"facts": {"event": "fatal"}})
            raise Exit(1) from None


async def _serve(settings: "Settings", files: Sequence[Path], *, are_typed: bool) -> None:
    """Files that are typed must all start. The others are read at restarts that nobody attends."""
    from feedline_server.api.process_limits import raise_open_files
    from feedline_server.api.server import serving
    from feedline_server.errors import ServerError
    from feedline_server.jobs.admin.startup import launch, launch_each
    from feedline_server.spec.jobfile import read_job

    specs, unread = [], []
    for file in files:
        try:
            specs.append((read_job(file), file.parent))
        except ServerError as fault:
            if are_typed:
                raise
            unread.append(fault)
    raise_open_files(settings.max_readers)
    async with serving(settings, [spec.name for spec, _ in specs]) as server:
        gc.freeze()  # Or each full collection would stop the server to go through its modules.
        _log.info("Readers connect to %s; REST is at %s", server.address, server.url)
        with Bars() as bars:
            watch = bars.show if err.is_terminal else logs.ProgressLog().show
            if are_typed:
                statuses = await launch(server.operations, specs, watch)
            else:
                statuses = await launch_each(server.operations, specs, unread, watch)
            for status in statuses:
                _log.info("The job %r is %s at step %d.", status.name, status.state, status.cursor)
        await asyncio.Event().wait()
