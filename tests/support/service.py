"""One server for many tests, with a job for each, and the ranks of a run in one process."""

import itertools
import json
from contextlib import ExitStack, contextmanager

import httpx

from feedline import Loader
from tests.support import wait_until
from tests.support.servers import ServerProcess, take, write_rows

GATE = """
import os, time

def wait(batch):
    while os.path.exists("shut"):
        time.sleep(0.01)
    return batch
"""
"""A module whose transform holds up preparation while the server's folder has a file `shut`."""

_numbers = itertools.count()


class Service(ServerProcess):
    """A server process, and what an operator and a trainer do with it."""

    def rest(self, method, path, body=None, **options):
        return httpx.request(method, self.url + path, json=body, verify=False, **options)

    def spec(self, sizes=None, **keys):
        """A job under a new name, of rows from sources of these sizes at equal weights."""
        sources = {
            name: {"path": self.rows(name, count), "weight": 1}
            for name, count in (sizes or {"a": 40, "b": 24}).items()
        }
        return {"name": f"job{next(_numbers)}", "batch_size": 8, "sources": sources} | keys

    def rows(self, name, count):
        folder = self.folder / str(count)
        folder.mkdir(exist_ok=True)
        path = folder / f"{name}.jsonl"
        return str(path) if path.exists() else write_rows(folder, name, count)

    def records(self, records):
        path = self.folder / f"records{next(_numbers)}.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return str(path)

    def submit(self, spec):
        """Create a job, and return its status once it is ready or has failed."""
        answer = self.rest("POST", "/v1/jobs", spec)
        assert answer.is_success, answer.text
        wait_until(lambda: self.status(spec["name"])["state"] != "preparing", "the preparation")
        return self.status(spec["name"])

    def job(self, sizes=None, **keys):
        """The name of a new job that is ready."""
        status = self.submit(self.spec(sizes, **keys))
        assert status["state"] == "ready", status
        return status["name"]

    def status(self, job):
        return self.rest("GET", f"/v1/jobs/{job}").json()

    def reweight(self, job, step=None, **weights):
        """Set the weights, and return the step from which they hold."""
        answer = self.rest("PUT", f"/v1/jobs/{job}/mixture", {"weights": weights, "step": step})
        assert answer.is_success, answer.text
        return answer.json()["step"]

    def loader(self, job, **options):
        defaults = {"rank": 0, "world_size": 1, "format": "numpy", "timeout": 60}
        return Loader(self.address, job, **defaults | options)

    @contextmanager
    def ranks(self, job, world_size, **options):
        with ExitStack() as stack:
            yield [
                stack.enter_context(self.loader(job, rank=rank, world_size=world_size, **options))
                for rank in range(world_size)
            ]


def together(ranks, steps):
    """The ids in each of the next global batches, taken by all ranks in step."""
    return [[row for rank in ranks for row in take(rank, 1)[0]] for _ in range(steps)]


def drawn(batches, source):
    """The ids of one source, in the order in which they came."""
    return [row for batch in batches for row in batch if row.startswith(source)]
