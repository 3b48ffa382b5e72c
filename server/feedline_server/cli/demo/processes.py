"""The demo's server and ranks. They are real processes, whose logs are shown only if they fail."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from feedline import Control, FeedlineError
from feedline_server.cli.demo import rank
from feedline_server.cli.demo.rank import Row

_PATIENCE_SECONDS = 120
UNGUARDED: dict[str, Any] = {"token": "", "tls": False}
"""The user's FEEDLINE_TOKEN and FEEDLINE_TLS are meant for other servers than the demo's."""


class Child:
    """A Python module run in a folder, and deaf to the user's FEEDLINE_* settings."""

    def __init__(self, name: str, folder: Path, *command: object) -> None:
        self._name, self._log = name, folder / f"{name}.log"
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *map(str, command)],
                cwd=folder,
                env={k: v for k, v in os.environ.items() if not k.startswith("FEEDLINE_")},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )

    def ask(self, line: object) -> None:
        """Write a line. If the process has died, `answer` says so."""
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):
            self.process.stdin.write(f"{line}\n".encode())

    def answer(self) -> Any:
        """Read a line of JSON."""
        assert self.process.stdout is not None
        if line := self.process.stdout.readline():
            return json.loads(line)
        raise self.failure("stopped")

    def failure(self, what: str) -> FeedlineError:
        """Return an error that quotes the log."""
        log = self._log.read_text(errors="replace")
        return FeedlineError(f"The demo's {self._name} {what}. Its log:\n{log}")

    def kill(self) -> None:
        """Send SIGKILL, and wait until the process and those that share its output are gone."""
        self.process.kill()
        if self.process.stdout and not self.process.stdout.closed:
            self.process.communicate()


class Server:
    """`feedline serve` with one job, its own store and cache, and ports that it keeps."""

    def __init__(self, folder: Path, job: Mapping[str, Any]) -> None:
        folder.mkdir()
        (folder / "job.yaml").write_text(json.dumps(job, ensure_ascii=False), encoding="utf-8")
        self.folder, self.job = folder, job["name"]
        self._grpc_port, self._http_port = _free_ports()
        self.address = f"127.0.0.1:{self._grpc_port}"
        self.url = f"http://127.0.0.1:{self._http_port}"
        self.control = Control(self.url, **UNGUARDED, timeout=_PATIENCE_SECONDS)

    def start(self) -> None:
        """Start, and return once the job is ready."""
        ports = "--grpc-port", self._grpc_port, "--http-port", self._http_port
        self._child = Child("server", self.folder, "feedline_server", "serve", "job.yaml", *ports)
        try:
            self._wait_until_ready()
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        """Send SIGKILL."""
        self._child.kill()

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        impatient = Control(self.url, **UNGUARDED, timeout=1)
        while self._child.process.poll() is None and time.monotonic() < deadline:
            with suppress(FeedlineError):
                if impatient.status(self.job)["state"] == "ready":
                    return
            time.sleep(0.05)
        raise self._child.failure("did not start")


class Trainer:
    """The ranks of one run. `steps` holds the global batches that they have trained on."""

    def __init__(self, ranks: list[Child]) -> None:
        self._ranks = ranks
        self.steps: list[list[Row]] = []

    def train_until(self, step: int) -> None:
        """Let every rank go on up to a step, and wait for them."""
        for child in self._ranks:
            child.ask(step)
        for slices in zip(*(child.answer() for child in self._ranks), strict=True):
            self.steps.append([(source, digest) for rows in slices for source, digest in rows])


@contextmanager
def training(server: Server, world_size: int) -> Iterator[Trainer]:
    """Run a process for each rank while the block runs."""
    with ExitStack() as stack:
        ranks = []
        for number in range(world_size):
            command = rank.__name__, server.address, server.job, number, world_size
            ranks.append(Child(f"rank {number}", server.folder, *command))
            stack.callback(ranks[-1].kill)
        yield Trainer(ranks)


def _free_ports() -> tuple[int, int]:
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        return first.getsockname()[1], second.getsockname()[1]
