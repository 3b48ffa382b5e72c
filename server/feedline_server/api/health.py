"""Whether the store takes writes: for gRPC's health service, the metrics and the log."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from feedline._wire import SERVICE
from feedline_server.errors import StoreError, StoreUnavailable
from feedline_server.jobs.state.registry import Registry
from feedline_server.jobs.state.run import HEARTBEAT
from feedline_server.util.aio import wait

_log = logging.getLogger(__name__)
_Status = health_pb2.HealthCheckResponse


class Health:
    """Asks the store at each heartbeat, so that no probe or scrape has to wait for it.

    The same beat has the registry let go of jobs that are no longer in the store.
    """

    def __init__(self, registry: Registry) -> None:
        self.store_is_up = True
        self._registry, self._servicer = registry, health.aio.HealthServicer()
        self._due, self._stopping = asyncio.Event(), False

    async def add_to(self, server: grpc.aio.Server) -> None:
        """Give a server the standard health and reflection services. They need no token."""
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)
        names = SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME
        reflection.enable_server_reflection(names, server)
        await self._publish()

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Follow the store while the block runs, and then be NOT_SERVING for good."""
        task = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            await self._servicer.enter_graceful_shutdown()
            self._stopping = True
            self._due.set()
            await task  # Not cancelled: its thread must be done before the store closes.

    async def _watch(self) -> None:
        last_fault = None
        while not self._stopping:
            self._due.clear()
            try:
                await asyncio.to_thread(self._ask)
            except (StoreUnavailable, StoreError) as error:
                if self.store_is_up:
                    _log.error("%s", error, extra={"facts": {"event": "store_lost"}})
                self.store_is_up = False
            except Exception as error:
                if repr(error) != last_fault:
                    _log.exception("Checking the store failed")
                last_fault = repr(error)
            else:
                if not self.store_is_up:
                    _log.info("The store is back.", extra={"facts": {"event": "store_back"}})
                self.store_is_up = True
            await self._publish()
            await wait(self._due, HEARTBEAT)

    def _ask(self) -> None:
        self._registry.ping()
        self._registry.release_deleted()
        self._registry.store.check_writable()
        if not self.store_is_up:
            self._registry.find_mirrors()

    async def _publish(self) -> None:
        status = _Status.SERVING if self.store_is_up else _Status.NOT_SERVING
        for name in (health.OVERALL_HEALTH, SERVICE):
            await self._servicer.set(name, status)
