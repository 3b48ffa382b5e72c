"""Real `feedline serve` processes on loopback, and the data that they serve."""

import json
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path

import httpx
import psutil

from feedline import Loader
from tests.support import free_port, wait_until


def write_rows(folder, name, count):
    """A JSONL file of the records {"id": "<name>0"}, {"id": "<name>1"}, ..., and its path."""
    path = Path(folder) / f"{name}.jsonl"
    path.write_text("".join(json.dumps({"id": f"{name}{n}"}) + "\n" for n in range(count)))
    return str(path)


def take(loader, steps):
    """The ids in each of the next steps."""
    return [batch["id"] for batch in islice(loader, steps)]


def replay(address, job, steps, start=0):
    """The ids in some global batches, as the job's log gives them now."""
    options = {"rank": 0, "world_size": 1, "format": "numpy", "observe": True}
    with Loader(address, job, start_step=start, **options) as loader:
        return take(loader, steps)


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class ServerProcess:
    """Runs in `folder`, and keeps its ports across restarts."""

    def __init__(self, folder, *arguments, env=None):
        self.folder, self.arguments, self.env = Path(folder), [*map(str, arguments)], env
        self.grpc_port, self.http_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self.grpc_port}"
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.log = self.folder / f"server-{self.http_port}.log"
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def spawn(self):
        """Start, without waiting."""
        ports = "--grpc-port", str(self.grpc_port), "--http-port", str(self.http_port)
        command = [sys.executable, "-m", "feedline_server", "serve", *ports, *self.arguments]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, stdout=log, stderr=log, env=self.env
            )

    def start(self):
        """Start, and return once it answers."""
        self.spawn()
        try:
            wait_until(self._answers, "the server to answer", timeout=60)
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self.process.kill()
        self.process.wait()

    def kill_all(self):
        """Kill it, and wait for its workers to follow."""
        self.pause()
        workers = psutil.Process(self.process.pid).children()
        self.kill()
        wait_until(lambda: all(map(_has_ended, workers)), "its workers to end")

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return httpx.get(f"{self.url}/healthz", verify=False).is_success
        except httpx.TransportError:
            return False
