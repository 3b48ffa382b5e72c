"""Two replicas on one Redis and one cache, and the job that they serve."""

import random
from contextlib import ExitStack

import httpx

from tests.support import wait_until
from tests.support.redis_server import RedisServer
from tests.support.servers import ServerProcess, write_rows

JOB = "faults"
BATCH_SIZE = 12
SIZES = {"a-": 211, "b-": 97, "c-": 53, "x-": 71, "y-": 130}
"""The rows in each dataset. A row's id is its dataset's name and a number."""
SOURCES = {"a": "a-", "b": "b-", "c": "c-"}
"""The dataset that each source begins with, at equal weights."""
_SWAPS = {"b": ["b-", "x-"], "c": ["c-", "y-"]}


def random_change(rng, note):
    """A change that is valid at any step: `a` always keeps some weight."""
    if rng.random() < 0.1:
        name = rng.choice(list(_SWAPS))
        return {"sources": {name: {"path": f"{rng.choice(_SWAPS[name])}.jsonl"}}, "note": note}
    weights = {"a": rng.randint(1, 4), "b": rng.randint(0, 4), "c": rng.randint(0, 4)}
    return {"weights": weights, "note": note}


class Cluster(ExitStack):
    """A context that kills its processes on exit."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.redis = folder, RedisServer(folder / "redis")
        self.replicas = [ServerProcess(folder, "--store", self.redis.url) for _ in range(2)]
        self.address = ",".join(replica.address for replica in self.replicas)
        self.http = self.enter_context(httpx.Client(verify=False, trust_env=False, timeout=30))

    def start(self, seed):
        """Return once the job is ready."""
        for process in self.redis, *self.replicas:
            self.enter_context(process)
        for dataset, size in SIZES.items():
            write_rows(self.folder, dataset, size)
        sources = {name: {"path": f"{data}.jsonl", "weight": 1} for name, data in SOURCES.items()}
        spec = {"name": JOB, "batch_size": BATCH_SIZE, "seed": seed, "sources": sources}
        self.http.post(f"{self.replicas[0].url}/v1/jobs", json=spec).raise_for_status()
        wait_until(lambda: self.get("")["state"] == "ready", "the job's preparation", timeout=60)

    def rest(self, method, path, **options):
        """Send a request about the job to either replica."""
        url = f"{random.choice(self.replicas).url}/v1/jobs/{JOB}{path}"
        return self.http.request(method, url, **options)

    def get(self, path):
        answer = self.rest("GET", path)
        assert answer.is_success, answer.text
        return answer.json()
