"""One local worker process, and how many of them fit into memory."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "true",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_PROCESS_BYTES = 512 << 20
"""What is set aside for each worker, and for the server."""
_POLL_SECONDS = 0.2
_GC_THRESHOLD = 100_000
"""Imports and parsing make many objects and few cycles, so frequent collections only cost time."""
_KILLED = "killed, or out of memory. Try again; finished files are kept."
_EXIT_SECONDS = 2.0
_PROGRAM = "import sys; sys.path[:] = {path!r}; from {module} import _serve; _serve{arguments!r}"


class WorkersDied(BrokenExecutor):
    """A task was given up for the workers that it took with it. The message says which."""

    def __init__(self, workers: str, how: str = _KILLED) -> None:
        super().__init__(workers)
        self.how = how


class Worker:
    """A process that runs one call at a time, and ends with its parent.

    It is a new interpreter. With multiprocessing it would import the user's script, which would
    then need a main guard, and a resource tracker would outlive it. It shares only a pipe with its
    parent: when either is killed, no lock or semaphore is left behind.
    """

    def __init__(self, *, torch: bool) -> None:
        self.torch = torch
        """Whether it may import PyTorch."""
        self._pipe, theirs = Pipe()
        with theirs:
            path, arguments = [*map(str, sys.path)], (theirs.fileno(), os.getpid(), torch)
            program = _PROGRAM.format(path=path, module=__name__, arguments=arguments)
            self._process = subprocess.Popen(
                [sys.executable, "-c", program],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | ENVIRONMENT,
            )

    @property
    def is_alive(self) -> bool:
        """Whether it is still there. The kernel may kill even an idle one."""
        return self._process.poll() is None

    def run(self, call: Callable[[], Any]) -> Any:
        """Return what the call returns in the process, or raise what it raises."""
        try:
            self._pipe.send(call)
            while not self._pipe.poll(_POLL_SECONDS):
                if not self.is_alive:  # A child of its own may be holding the pipe open.
                    raise EOFError
            result, error = self._pipe.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)  # Or we would see our own signal as the cause.
            how = _how_it_ended(self._process.returncode)
            self.close()
            raise WorkersDied("a worker process", how) from None
        if error is not None:
            raise error
        return result

    def kill(self) -> None:
        """Kill it and whatever it has started, from any thread."""
        with suppress(psutil.NoSuchProcess):
            if self.is_alive:
                process = psutil.Process(self._process.pid)
                for each in (*process.children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
        self._process.wait()

    def close(self) -> None:
        """Kill it, on the thread that uses it."""
        self.kill()
        self._pipe.close()


def _how_it_ended(code: int | None) -> str:
    """Linux ends a process with SIGKILL for want of memory, and in no other way."""
    if code is None or code == -signal.SIGKILL:
        return _KILLED
    ending = f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
    return f"it ended with {ending}. What it last wrote, if anything, is in the log."


def workers_that_fit(root: Path = Path("/")) -> int:
    """Count the workers that the machine's memory, and the container's, has room for."""
    memory: int = min([psutil.virtual_memory().total, *_cgroup_limits(root)])
    return max(1, memory // _PROCESS_BYTES - 1)


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the limits of this process's control group and of those above it, in v2 or v1."""
    files = {"": "memory.max", "memory": "memory.limit_in_bytes"}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            group, mount = Path(name.lstrip("/")), root / "sys/fs/cgroup" / controller
            for folder in (group, *group.parents) if controller in files else ():
                with suppress(OSError, ValueError):  # No limit is written as "max".
                    yield int((mount / folder / files[controller]).read_text())


def _serve(descriptor: int, parent: int, torch: bool) -> None:
    pipe = Connection(descriptor)
    # A signal to the whole group is for the parent, which would take our death for a failure.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    with suppress(OSError):  # When memory runs out, Linux is to kill this before the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    if not torch:
        sys.modules["torch"] = None  # type: ignore[assignment]  # as if it were not installed
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(_outcome(pipe.recv_bytes()))


def _outcome(call: bytes) -> tuple[Any, Exception | None]:
    try:
        return pickle.loads(call)(), None  # Loading imports modules, which may fail too.
    except Exception as error:
        return None, error


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)
