"""How `serve` ends on a signal: in order if it can, and in time whatever it waits for."""

import asyncio
import atexit
import logging
import os
import signal
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

_log = logging.getLogger(__name__)
_GRACE_SECONDS = 3.5
"""Ending without order loses no more than a crash does, which is nothing that was acknowledged."""


def run_until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Run a coroutine, and cancel it on SIGTERM or SIGINT. The process then ends with code 0."""
    from feedline_server.errors import ServerError

    deadline = threading.Timer(_GRACE_SECONDS, _end_now)
    deadline.daemon = True
    is_stopping, handlers = False, {}

    async def run() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(work)

        def stop(*_: object) -> None:
            nonlocal is_stopping
            if not is_stopping:
                is_stopping = True
                for action in (lambda: loop.call_soon_threadsafe(task.cancel), deadline.start):
                    with suppress(RuntimeError):  # The loop has ended, or there is no thread left.
                        action()

        # A handler of the loop's would wait for an import, or for a call that blocks.
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers[number] = signal.signal(number, stop)
        with suppress(asyncio.CancelledError):
            await task

    try:
        asyncio.run(run())
    except ServerError as error:
        if not is_stopping:
            raise
        _log.warning("%s", error)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_IGN if is_stopping else handler)
    _log.info("Stopped.")
    if is_stopping:  # Unloading modules takes seconds on a busy machine, and no timer runs then.
        atexit.register(os._exit, 0)


def _end_now() -> None:
    _log.warning("Stopped, without waiting longer for the store or for work under way.")
    os._exit(0)
