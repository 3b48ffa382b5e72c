"""The limits that the system sets on a process's threads and open files.

A server at one of them is busy, not broken: readers are told to try again, and the log says once
which limit to raise.
"""

import errno
import logging
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from feedline_server.errors import Unavailable

_log = logging.getLogger(__name__)
_BLOCKING_CALLS = 64
_OTHER_THREADS = 32
"""For gRPC, frames, REST and preparation."""
_OTHER_FILES = 256
"""For the store, the cache, REST and preparation."""
_RAISE_FILES = "Raise `ulimit -n`, or `ulimits: nofile` in Docker."
_RAISE_THREADS = "Raise `ulimit -u`, or the container's limit on pids."


def raise_open_files(max_readers: int) -> None:
    """Raise the soft limit on open files, and warn if the hard one leaves too few for readers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, 1 << 16, 2 * max_readers)  # Readers of a failed replica come on top.
    with suppress(ValueError, OSError):  # macOS has a limit below the hard one.
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    if (room := _room_for_readers()) < max_readers:
        _log.warning(
            "This process may open %d files, which is enough for %d readers, not the %d of "
            "--max-readers. %s",
            *(_open_files(), room, max_readers, _RAISE_FILES),
        )


class ProcessLimits:
    """Keeps a server within its limits, and explains the failures that they cause all the same.

    The event loops call it.
    """

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def executor(self) -> ThreadPoolExecutor:
        """Return the pool for blocking calls, small enough to leave threads for all the rest."""
        spare = _count_spare_threads(_BLOCKING_CALLS + _OTHER_THREADS)
        size = max(spare - _OTHER_THREADS, spare // 4, 2)
        if size < _BLOCKING_CALLS:
            _log.warning(
                "This process may start only %d more threads, so requests may wait. %s",
                *(spare, _RAISE_THREADS),
            )
        return ThreadPoolExecutor(size)

    def has_room(self, readers: int) -> bool:
        """Tell whether a further reader's connection would leave enough files."""
        return readers < _room_for_readers()

    def admit(self, readers: int) -> None:
        """Turn a further reader away for now, if its connection would take the last files."""
        if not self.has_room(readers):
            raise self._out_of_files()

    def explain(self, error: BaseException | None) -> Unavailable | None:
        """Return what to tell the caller, if a limit is at the root of an error."""
        while error is not None:
            if isinstance(error, OSError) and error.errno == errno.EMFILE:
                return self._out_of_files()
            if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
                return self._reached(f"This server is at its limit of threads. {_RAISE_THREADS}")
            error = error.__context__
        return None

    def _out_of_files(self) -> Unavailable:
        return self._reached(
            f"This server is at its limit of {_open_files():,} open files. {_RAISE_FILES}"
        )

    def _reached(self, message: str) -> Unavailable:
        if message not in self._logged:
            self._logged.add(message)
            _log.error("%s", message, extra={"facts": {"event": "limit_reached"}})
        return Unavailable(message)


def _open_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _room_for_readers() -> int:
    return max(_open_files() - _OTHER_FILES, _open_files() // 4)


def _count_spare_threads(most: int) -> int:
    """Count by starting them, since a user's limit, a container's and memory all bear on it."""
    done, started = threading.Event(), []
    with suppress(RuntimeError):
        for _ in range(most):
            (thread := threading.Thread(target=done.wait, daemon=True)).start()
            started.append(thread)
    done.set()
    for thread in started:
        thread.join()
    return len(started)
