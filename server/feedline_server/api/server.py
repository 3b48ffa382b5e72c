"""One process that serves gRPC and HTTP on an event loop each, so that neither waits."""

import asyncio
import logging
import socket
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import grpc
import uvicorn

from feedline_server.api import rpc
from feedline_server.api.auth import Tokens
from feedline_server.api.health import Health
from feedline_server.api.metrics import Metrics
from feedline_server.api.process_limits import ProcessLimits
from feedline_server.api.settings import Settings
from feedline_server.data import Preparer
from feedline_server.errors import Conflict, StoreUnavailable
from feedline_server.jobs.admin.operations import Operations
from feedline_server.jobs.admin.upkeep import Upkeep
from feedline_server.jobs.batches.shard_prefetch import ShardPrefetcher
from feedline_server.jobs.changes.background import PreparationLoop
from feedline_server.jobs.serving.service import ReaderService
from feedline_server.jobs.state.registry import Registry
from feedline_server.spec.base import size_in_bytes

if TYPE_CHECKING:
    from fastapi import FastAPI

_log = logging.getLogger(__name__)
STORE_TIMEOUT = 15.0


@dataclass(frozen=True)
class Server:
    """A server that is listening."""

    address: str
    url: str
    operations: Operations


class _Http(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave the signals to whoever runs the server."""
        yield


@asynccontextmanager
async def serving(settings: Settings, jobs: Iterable[str] = ()) -> AsyncIterator[Server]:
    """Serve while the block runs, then shut down so that readers can go on elsewhere.

    `jobs` are about to be launched, so their readers are told to wait.
    """
    loop, limits = asyncio.get_running_loop(), ProcessLimits()
    loop.set_default_executor(limits.executor())
    loop.set_exception_handler(partial(_log_unhandled, limits))
    tokens, credentials = Tokens(settings.token, settings.reader_token), settings.credentials()
    settings.check_folders()
    async with AsyncExitStack() as stack:
        # Ports first: a second server must not touch the store of the first.
        listener = stack.enter_context(_listen(settings.host, settings.http_port, "--http-port"))
        settings.check_access(listener.getsockname()[0])
        _listen(settings.host, settings.grpc_port, "--grpc-port").close()
        cache_size = size_in_bytes("--cache-size", settings.cache_size)
        registry = await asyncio.to_thread(settings.open_registry)
        stack.callback(registry.store.close)
        registry.expected.update(jobs)
        await _check_store(registry, fresh=settings.fresh)

        preparer = Preparer(
            registry.cache,
            cached_only=settings.no_prepare,
            cache_size=cache_size,
            dask=settings.dask,
            in_process_below=settings.in_process_below,
        )
        preparations, prefetcher = (
            PreparationLoop(registry, preparer),
            ShardPrefetcher(registry, preparer),
        )
        stack.push_async_callback(asyncio.to_thread, preparations.close)
        stack.callback(prefetcher.close)
        upkeep = Upkeep(registry, preparer)
        stack.push_async_callback(asyncio.to_thread, upkeep.close)
        operations = Operations(registry, preparations, prefetcher)
        health = Health(registry)
        metrics = Metrics(registry, health)
        service = ReaderService(
            registry, preparations, prefetcher, settings.max_readers, metrics.note_frame
        )
        metrics.count_readers(lambda: service.readers)

        handler = rpc.FeedService(service, tokens, limits).handler()
        feed = grpc.aio.server(handlers=[handler], options=rpc.OPTIONS)
        await health.add_to(feed)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        address = f"{host}:{settings.grpc_port}"
        if credentials:
            grpc_port = feed.add_secure_port(address, credentials)
        else:
            grpc_port = feed.add_insecure_port(address)
        await feed.start()
        stack.callback(service.close)
        stack.push_async_callback(feed.stop, None)
        stack.push_async_callback(service.store_progress)

        @cache
        def app() -> "FastAPI":
            from feedline_server.api.app import make_app

            hosts = [settings.host, *settings.allow_host]
            return make_app(operations, metrics, tokens, hosts, loop)

        async def answer(scope: Any, receive: Any, send: Any) -> None:
            await app()(scope, receive, send)

        config = uvicorn.Config(
            answer if settings.rest_on_demand else app(),
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=2,
        )
        http_port = listener.getsockname()[1]
        await stack.enter_async_context(_serving_http(config, listener, limits))
        await stack.enter_async_context(health.watching())
        preparations.start()
        upkeep.start()
        scheme = "https" if credentials else "http"
        yield Server(f"{host}:{grpc_port}", f"{scheme}://{host}:{http_port}", operations)


def _log_unhandled(
    limits: ProcessLimits, loop: asyncio.AbstractEventLoop, context: dict[str, Any]
) -> None:
    """At the limit of open files, asyncio would log a traceback for each connection that waits."""
    if not limits.explain(context.get("exception")):
        loop.default_exception_handler(context)


def _listen(host: str, port: int, option: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise Conflict(
            f"Cannot listen on {host}, port {port}: {str(error.strerror).partition(' (')[0]}. "
            f"Stop the server that has it, or choose another --host or {option}."
        ) from None
    # Connections inherit this. Without it, each answer's body waits 40 ms behind its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _check_store(registry: Registry, *, fresh: bool) -> None:
    """Wait for the store, and make sure that it holds what it once did."""
    loop = asyncio.get_running_loop()
    deadline, told = loop.time() + STORE_TIMEOUT, False
    while True:
        try:
            await asyncio.to_thread(registry.store.ping)
            break
        except StoreUnavailable as error:
            if loop.time() > deadline:
                raise
            if not told:
                _log.warning("%s Trying again for %d s.", error, STORE_TIMEOUT)
            told = True
            await asyncio.sleep(0.1)
    for warning in registry.store.warnings():
        _log.warning("%s", warning)
    if fresh:
        for name in registry.lost():
            registry.forget(name)
    registry.check_none_lost()


@asynccontextmanager
async def _serving_http(
    config: uvicorn.Config, listener: socket.socket, limits: ProcessLimits
) -> AsyncIterator[None]:
    http = _Http(config)

    async def serve() -> None:
        asyncio.get_running_loop().set_exception_handler(partial(_log_unhandled, limits))
        await http.serve([listener])

    # A daemon, or a program that never leaves `embedded` could not exit.
    thread = threading.Thread(target=asyncio.run, args=(serve(),), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        http.should_exit = True
        await asyncio.to_thread(thread.join)
