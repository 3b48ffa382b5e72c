"""A real Dask scheduler and workers, each a process of its own, on loopback."""

import os
import socket
import subprocess
import sys

from tests.support import free_port, wait_until


class DaskCluster:
    """Runs in `folder`, which is also on the workers' path. Keeps its address across restarts."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.address = f"tcp://127.0.0.1:{self.port}"
        self.scheduler, self.workers = None, []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def grow_to(self, count):
        """Start whatever is not running. The workers may take a moment more to join."""
        if self.scheduler is None:
            self.scheduler = self._spawn("scheduler", "--port", str(self.port))
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        options = "--no-nanny", "--nthreads", "1", "--local-directory", str(self.folder)
        while len(self.workers) < count:
            self.workers.append(self._spawn("worker", self.address, *options))
        wait_until(self._listens, "the Dask scheduler to listen", timeout=60)

    def kill(self):
        for process in filter(None, [self.scheduler, *self.workers]):
            process.kill()
            process.wait()
        self.scheduler, self.workers = None, []

    def _spawn(self, role, *arguments):
        # Without a host, Dask looks for an outward address, and its HTTP server listens on all.
        local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *arguments, *local]
        env = os.environ | {
            "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1",
            "PYTHONPATH": str(self.folder),
        }
        with (self.folder / "dask.log").open("ab") as log:
            return subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, env=env)

    def _listens(self):
        assert self.scheduler.poll() is None, (self.folder / "dask.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
