"""Running a server in a thread of the program that trains."""

import asyncio
import json
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from feedline import FeedlineError
from feedline._wire import to_json
from feedline_server.api.server import Server, serving
from feedline_server.api.settings import Settings
from feedline_server.embedding.temporary import STORE, temporary_folder
from feedline_server.errors import ServerError
from feedline_server.jobs.admin.startup import Watcher, launch
from feedline_server.spec.base import parse
from feedline_server.spec.job import JobSpec
from feedline_server.spec.jobfile import read_job

PathLike = str | os.PathLike[str]


@contextmanager
def embedded(
    *jobs: PathLike | Mapping[str, Any],
    store: PathLike | None = Settings.store,
    cache: PathLike = Settings.cache,
    data_roots: Sequence[PathLike] = (".",),
    **options: Any,
) -> Iterator[Server]:
    """Serve jobs, given as files or as dicts, on free loopback ports while the block runs.

    The block starts once the jobs are prepared, and gets a server with `.address` for a Loader and
    `.url` for REST. The keywords are the options of `feedline serve`, with the same defaults, so a
    job goes on where it was. With `store=None` nothing outlives the block but the cache.
    """
    options = {"grpc_port": 0, "http_port": 0} | options
    with ExitStack() as stack:
        if store is None:
            store = stack.enter_context(temporary_folder(Path(cache))) / STORE
        settings = Settings(
            store=os.fspath(store),
            cache=Path(cache).absolute(),
            data_roots=tuple(os.fspath(root) for root in data_roots),
            **options,
        )
        try:
            server = stack.enter_context(in_a_thread(settings, [*map(read_spec, jobs)]))
        except ServerError as error:
            raise FeedlineError(str(error)) from None
        yield server


def read_spec(job: PathLike | Mapping[str, Any]) -> tuple[JobSpec, Path]:
    """Return a job's spec, and the folder where its relative paths start."""
    if isinstance(job, Mapping):
        return parse(JobSpec, json.loads(to_json(job))), Path.cwd()
    return read_job(Path(job)), Path(job).parent


@contextmanager
def in_a_thread(
    settings: Settings, specs: Sequence[tuple[JobSpec, Path]], watch: Watcher = lambda _: None
) -> Iterator[Server]:
    """Serve while the block runs, which starts once the jobs are prepared."""
    started: Future[Server] = Future()
    stopped: Future[None] = Future()

    async def serve() -> None:
        async with serving(settings, [spec.name for spec, _ in specs]) as server:
            launching: asyncio.Future[Any] = asyncio.create_task(
                launch(server.operations, specs, watch)
            )
            stopping = asyncio.wrap_future(stopped)
            await asyncio.wait([launching, stopping], return_when=asyncio.FIRST_COMPLETED)
            if launching.done():
                launching.result()
                started.set_result(server)
                await stopping

    def run() -> None:
        try:
            asyncio.run(serve())
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    thread = threading.Thread(target=run, name="feedline-server", daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        if not (started.done() and started.exception()):  # Or there is no loop left to tell.
            stopped.set_result(None)
        thread.join()
