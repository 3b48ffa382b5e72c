"""What trainers see of the server: waits, memory, and each other."""

import multiprocessing
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import httpx
import numpy as np
import psutil

from benchmarks.prepare import MB, private_bytes
from benchmarks.throughput.race import own_process, read_for
from benchmarks.throughput.rates import IDS
from benchmarks.throughput.report import Report
from benchmarks.throughput.workloads import PACK, SEQ_LEN, Workloads, submit
from feedline import Loader

STEP_SECONDS = 0.01
READERS, HOSTS = 256, 16
_TIMED_IMPORT = (
    "import time; t = time.perf_counter(); import feedline; print(time.perf_counter() - t)"
)


def paced(work: Workloads, report: Report) -> None:
    """A consumer that takes 10 ms a step: alone, then beside a stalled and a very fast reader."""
    seconds = report.rounds * report.seconds * 2
    with work.server() as server, own_process() as trainer, own_process() as neighbour:
        address, process = server.address, psutil.Process(server.process.pid)
        for size in (64, 8):
            report.heading(f"A step of 10 ms, batch {size}")
            job = submit(server, work.tokens, size, **PACK)
            _waits(report, *trainer.submit(_train, address, job, seconds).result())
        report.heading("The same, beside a stalled reader and a very fast one")
        with Loader(address, job, observe=True, format="numpy") as stalled:
            read_for(stalled, 1)
            before = private_bytes(process)
            racing = neighbour.submit(_sprint, address, job, seconds + 2, observe=True)
            _waits(report, *trainer.submit(_train, address, job, seconds).result())
            racing.result()
            report.figure("Growth of the server", (private_bytes(process) - before) / MB, "MB")


def crowd(work: Workloads, report: Report) -> None:
    """One run of 256 ranks with 8 rows each, 16 to a process."""
    seconds = report.rounds * report.seconds * 2
    report.heading(f"{READERS} readers")
    with (
        work.server() as server,
        own_process(HOSTS) as hosts,
        multiprocessing.get_context("forkserver").Manager() as manager,
        httpx.Client() as operator,
    ):
        process = psutil.Process(server.process.pid)
        single, wide = (submit(server, work.tokens, 8 * n, **PACK) for n in (1, READERS))
        alone = hosts.submit(_sprint, server.address, single, seconds / 2).result()
        before = peak = private_bytes(process)
        joined, answers = manager.Barrier(HOSTS + 1, timeout=120), []
        running = [
            hosts.submit(_in_turn, server.address, wide, host, joined, seconds)
            for host in range(HOSTS)
        ]
        joined.wait()
        start = time.time() + seconds
        while (now := time.time()) < start + seconds:
            peak = max(peak, private_bytes(process))
            if now > start:
                answer = operator.get(f"{server.url}/v1/jobs/{wide}", timeout=60)
                answers.append(answer.elapsed.total_seconds() * 1e3)
            time.sleep(0.2)
        rates = [host.result() for host in running]
    report.figure("Together", sum(rates) * 8 * SEQ_LEN / 1e6, "M tokens/s")
    report.figure("Against one reader", sum(rates) / alone, "x", least=0.5)
    report.figure("The slowest against the fastest", min(rates) / max(rates), "x")
    report.figure("REST, median", statistics.median(answers), "ms", most=100)
    report.figure("REST, 95th percentile", float(np.percentile(answers, 95)), "ms", most=100)
    report.figure("Server memory for each", (peak - before) / READERS / MB, "MB", most=4)


def footprint(work: Workloads, report: Report) -> None:
    """What the client adds to a trainer's process, apart from the files that it maps."""
    report.heading("The trainer's process")
    command = [sys.executable, "-c", _TIMED_IMPORT]
    imports = [float(subprocess.check_output(command)) for _ in range(report.rounds)]
    report.figure("import feedline", statistics.median(imports), "s", most=0.3)
    with work.server() as server:
        job = submit(server, work.documents, 64, tokenizer="bytes", **PACK)
        command = [sys.executable, "-c", _FOOTPRINT, server.address, job]
        report.figure(
            "Private memory above torch's",
            float(subprocess.check_output(command)) / MB,
            "MB",
            most=100,
        )


_FOOTPRINT = """
import sys, time, psutil, torch
process = psutil.Process()
own = lambda: (info := process.memory_info()).rss - info.shared
before = peak = own()
from feedline import Loader
with Loader(*sys.argv[1:]) as loader:
    for step in range(1000):
        batch = next(loader)
        time.sleep(0.002)
        peak = max(peak, own())
print(peak - before)
"""


def _waits(report: Report, calls: list[float], blocked: float) -> None:
    whole = sum(calls) + STEP_SECONDS * len(calls)
    report.figure("Waiting for data", 100 * blocked / whole, "% of the time", most=1)
    report.figure("Inside next(), making the batch too", 100 * sum(calls) / whole, "% of the time")
    report.figure("next(), 99th percentile", float(np.percentile(calls, 99)) * 1e3, "ms", most=1)


def _train(address: str, job: str, seconds: float) -> tuple[list[float], float]:
    """Return how long each `next()` took after the first second, and how long they blocked."""
    with Loader(address, job, fields=IDS) as loader:

        def step() -> float:
            time.sleep(STEP_SECONDS)
            started = time.perf_counter()
            next(loader)
            return time.perf_counter() - started

        for _ in range(round(1 / STEP_SECONDS)):
            step()
        before = loader.waited
        return [step() for _ in range(round(seconds / STEP_SECONDS))], loader.waited - before


def _sprint(address: str, job: str, seconds: float, **options: Any) -> float:
    with Loader(address, job, fields=IDS, **options) as loader:
        read_for(loader, 1)
        return read_for(loader, seconds)


def _in_turn(address: str, job: str, host: int, joined: Any, seconds: float) -> float:
    """Return the batches a second of one host's ranks, once their prefetching has filled up."""
    with ExitStack() as stack, ThreadPoolExecutor(READERS) as threads:
        place = {"world_size": READERS, "start_step": 0, "fields": IDS}
        ranks = range(host, READERS, HOSTS)
        loaders = [stack.enter_context(Loader(address, job, rank=r, **place)) for r in ranks]
        list(threads.map(next, loaders))
        steps = zip(*loaders, strict=True)
        joined.wait()
        read_for(steps, seconds)
        return read_for(steps, seconds) * len(ranks)
