"""Two replicas on one Redis and one cache, and the job that they serve."""

import os
import random
import re
import shlex
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import httpx

from feedline import Loader
from tests.faults.corpus import Corpus, rows_of
from tests.faults.forks import ROOT, ForkServer
from tests.faults.proxy import StoreProxy
from tests.faults.release import has_release, unpack_release
from tests.support import wait_until
from tests.support.redis_server import RedisServer
from tests.support.servers import ServerProcess

PATIENCE = 120
"""Seconds to wait for anything, on a machine that may be saturated."""
JOB = "faults"
JOBS = {
    "fixed": ("append", "exclude"),
    "rows": ("append", "exclude", "batch_size"),
    "pack": ("append", "exclude", "batch_size", "seq_len"),
}
"""The kinds of job, with the changes that each gets beside reweights and swaps. The first is of
rows too, and keeps its shape, as a client of the last release needs."""


def _poll(condition, what):
    """Wait at a pace that leaves the CPU to what is awaited."""
    return wait_until(lambda: condition() or time.sleep(0.15), what, PATIENCE)


@dataclass(frozen=True)
class Setup:
    """Which code the replicas run, and which job."""

    tree: Path = ROOT
    grouped: bool = False
    """Whether runs are stored as groups, as large ones are."""
    released_replica: bool = False
    """Whether the second replica is of the last release."""
    job: str = "fixed"
    """One of `JOBS`."""

    @property
    def new_keys(self):
        """The keys that changes may hold beside those of the last release."""
        return () if self.released_replica else JOBS[self.job]


class _Replica(ServerProcess):
    def __init__(self, forks, module, cluster, store):
        super().__init__(cluster.folder, "--store", store, "--cache", cluster.folder / "cache")
        self._forks, self._module, self._http = forks, module, cluster.http

    def __enter__(self):
        """Spawn it and do not wait, so that the replicas start side by side."""
        self.spawn()
        return self

    def start(self):
        self.spawn()
        self.wait_until_up()

    def wait_until_up(self):
        def answers():
            assert self.process.poll() is None, self.log.read_text()
            with suppress(httpx.TransportError):
                return self._http.get(f"{self.url}/healthz").is_success
            return False

        _poll(answers, "a replica to answer")

    def spawn(self):
        ports = "--grpc-port", self.grpc_port, "--http-port", self.http_port
        self.process = self.run(self.log, "serve", *ports, *self.arguments)

    def run(self, log, *arguments):
        """Start a `feedline` command of this replica's release."""
        with log.open("ab") as output, Path(os.devnull).open("rb") as nothing:
            return self._forks.run(self._module, arguments, self.folder, nothing, output, output)


class Cluster(ExitStack):
    """A context that kills its processes on exit."""

    def __init__(self, folder, setup):
        super().__init__()
        self.folder, self.setup, self.restores = folder, setup, 0
        self.corpus = Corpus(folder, packed=setup.job == "pack")
        # The server closes an idle connection after 5 s, perhaps just as a request is sent on it.
        fresh = httpx.Limits(max_keepalive_connections=0)
        client = httpx.Client(verify=False, trust_env=False, timeout=60, limits=fresh)
        self.http = self.enter_context(client)

    def start(self, seed):
        """Return once the job is ready."""
        self._start_fork_servers()
        self.redis = self.start_redis("redis")
        self.proxy = self.enter_context(StoreProxy(self.redis.port))
        module = "tests.faults.grouped_server" if self.setup.grouped else "feedline_server"
        first = self._servers, module
        second = (self.released, "feedline_server") if self.setup.released_replica else first
        self.replicas = [
            self.enter_context(_Replica(*code, self, self.proxy.url(number)))
            for number, code in enumerate((first, second))
        ]
        for replica in self.replicas:
            replica.wait_until_up()
        self.address = ",".join(replica.address for replica in self.replicas)
        spec = {"name": JOB, "seed": seed} | self.corpus.job()
        self.http.post(f"{self.replicas[0].url}/v1/jobs", json=spec).raise_for_status()
        _poll(lambda: self.get("")["state"] == "ready", "the job's preparation")

    def random_change(self, rng, number, note):
        return self.corpus.random_change(rng, self.setup.new_keys, number) | {"note": note}

    def replay(self, replica, steps):
        """Return the rows of the first steps, as one reader is given them now."""
        options = {"rank": 0, "world_size": 1, "format": "numpy", "observe": True}
        with Loader(replica.address, JOB, start_step=0, timeout=PATIENCE, **options) as loader:
            return [rows_of(batch) for batch in islice(loader, steps)]

    def start_redis(self, name):
        """Start a Redis. No fault here takes the kernel's buffers, so none needs to sync."""
        quick = "--appendfsync", "no", "--repl-diskless-sync-delay", "0"
        return self.enter_context(RedisServer(self.folder / name, *quick))

    def rest(self, method, path, replica=None, **options):
        """Send a request about the job to one replica; by default, either."""
        url = f"{(replica or random.choice(self.replicas)).url}/v1/jobs/{JOB}{path}"
        return self.http.request(method, url, **options)

    def ask(self, path, replica=None):
        """Return the first answer that is not "try again"."""

        def answered():
            answer = self.rest("GET", path, replica)
            return answer.status_code != 503 and answer

        return _poll(answered, f"an answer to GET {path}")

    def get(self, path, replica=None):
        answer = self.ask(path, replica)
        assert answer.is_success, answer.text
        return answer.json()

    def restore(self, error):
        """Run the command that an error about lost changes gives, and return what it printed."""
        command = shlex.split(re.search(r"`feedline (restore [^`]*)`", error)[1])
        replica, log = self.replicas[0], self.folder / f"restore-{self.restores}.log"
        self.restores += 1
        replica.run(log, *command, "--url", replica.url, "--timeout", "60").wait(PATIENCE)
        return log.read_text()

    def mirrored_events(self):
        """Return the numbers of the events that the job's mirror has."""
        return {int(path.stem) for path in self.folder.glob(f"cache/jobs/*/{JOB}/[0-9]*.json")}

    def _start_fork_servers(self):
        client = ["feedline.loader"]
        server = client + [f"feedline_server.{part}" for part in ("api", "cli", "jobs", "store")]
        self.current = self._servers = self.enter_context(ForkServer(self.setup.tree, *server))
        if self.setup.tree != ROOT:
            self.current = self.enter_context(ForkServer(ROOT, *client))
        if has_release():
            tree = unpack_release(self.folder / "release")
            packages = server if self.setup.released_replica else client
            self.released = self.enter_context(ForkServer(tree, *packages))
