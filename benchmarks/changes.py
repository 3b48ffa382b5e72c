"""What changes and failures cost, on real servers and Redis: `python -m benchmarks.changes`."""

import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from feedline import Loader
from feedline_server.api.settings import Settings
from feedline_server.jobs.changes import schedule
from feedline_server.jobs.changes.at_step import JobAtStep
from feedline_server.jobs.changes.new_data import NO_DATA
from feedline_server.jobs.changes.resolve import resolve
from feedline_server.jobs.state.job import JobSnapshot
from feedline_server.spec.job import ChangeSpec
from tests.support import wait_until
from tests.support.redis_server import RedisServer
from tests.support.service import Service


def train(loader: Loader, pace: float, seconds: float) -> None:
    """Take steps at a pace, or as fast as they come if it is 0."""
    started, steps = time.perf_counter(), 0
    while (now := time.perf_counter()) < started + seconds:
        next(loader)
        steps += 1
        if pace:
            time.sleep(max(0, started + steps / pace - now))


def landing(server: Service, pace: float) -> str:
    """Reweight now and then, and see how far ahead of the trainer each change lands."""
    job, leads = server.job(), []
    with server.loader(job) as loader:
        train(loader, pace, 3)
        for weight in range(1, 9):
            train(loader, pace, 0.7)
            leads.append(server.reweight(job, a=weight, b=1) - loader.step)
    return f"at most {max(leads)} steps, or {max(leads) / pace:.1f} s, ahead"


def store_load(server: Service, redis: RedisServer, pace: float) -> str:
    """Count the scripts that Redis runs while a trainer reads."""

    def calls() -> int:
        stats = redis.command("INFO", "commandstats")
        return sum(stats[name]["calls"] for name in stats if name.startswith("cmdstat_eval"))

    job, seconds = server.job(), 6
    with server.loader(job) as loader:
        train(loader, pace, 3)
        first, before = loader.step, calls()
        train(loader, pace, seconds)
        rate, load = (loader.step - first) / seconds, (calls() - before) / seconds
    server.rest("DELETE", f"/v1/jobs/{job}")
    return f"{load:.1f} a second at {rate:,.0f} steps a second"


def failover(doomed: Service, other: Service, fault: Callable[[], None]) -> str:
    """Time the longest wait for a batch around the failure of the replica in use."""
    job, longest = doomed.job(), 0.0
    other.kill()
    with Loader(f"{doomed.address},{other.address}", job, format="numpy") as loader:
        next(loader)
        other.start()
        fault()
        resumed = other.status(job)["horizon"] + 1000
        while loader.step < resumed:
            started = time.perf_counter()
            next(loader)
            longest = max(longest, time.perf_counter() - started)
    doomed.kill()
    doomed.start()
    doomed.rest("DELETE", f"/v1/jobs/{job}")
    return f"{longest:.2f} s"


def long_log(server: Service, store: str) -> str:
    """Time a first batch from a restarted server, of 100 sources after 10,000 changes."""
    names, chance = [f"s{number}" for number in range(100)], random.Random(0)
    job = server.job(dict.fromkeys(names, 20))
    server.kill()
    # In one transaction and not by 10,000 requests, which would take minutes.
    stored = Settings(store=store, cache=server.folder / ".feedline/cache").open_registry().get(job)

    def reweight(snapshot: JobSnapshot) -> None:
        start = JobAtStep.of(snapshot, 0)
        specs = [ChangeSpec(weights={n: chance.random() for n in names}) for _ in range(10_000)]
        drafts = [
            schedule.draft(snapshot, spec, "operator", id=n + 1) for n, spec in enumerate(specs)
        ]
        snapshot.append(
            *(
                resolve(d, specs[n], NO_DATA, replace(start, step=n * 10))
                for n, d in enumerate(drafts)
            )
        )

    stored.transact(reweight)
    stored.snapshot.plan.end_by(10**5)  # Each request would have walked the log this far.
    server.spawn()
    wait_until(lambda: "Readers connect" in server.log.read_text().splitlines()[-1], "a restart")
    times = []
    for step in (99_995, 50_155):
        started = time.perf_counter()
        with server.loader(job, start_step=step) as loader:
            next(loader)
            times.append(time.perf_counter() - started)
    return f"{times[0]:.2f} s to open and seek, {times[1]:.2f} s to seek again"


def main() -> None:
    """Print each measure."""
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as redis:
        replica = partial(Service, folder, "--store", redis.url)
        with replica() as server:
            for pace in (1, 100, 0):
                print("Store operations:", store_load(server, redis, pace))
            for pace in (1, 100):
                print(f"A reweight at {pace} steps a second lands", landing(server, pace))
            with replica() as other:
                print("Wait after a replica is killed:", failover(server, other, server.kill))
                print("Wait after a replica freezes:", failover(server, other, server.pause))
            print("A long log:", long_log(server, redis.url))


if __name__ == "__main__":
    main()
