"""Timing loaders against each other. Each has a process of its own, and they take turns."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

_WARM_UP = 0.3
"""The part of a turn's length that goes before it untimed, so that what was prefetched is used."""
_batches: list[Iterator[Any]] = []


@dataclass(frozen=True)
class Entrant:
    """How to start a loader, what a batch of it counts for, and the process id of its server."""

    start: Callable[[], Iterator[Any]]
    units: float
    server: int | None = None


@dataclass
class Result:
    """Units a second in each turn, and the CPU seconds that each such second took."""

    rates: list[float] = field(default_factory=list)
    trainer_cpu: list[float] = field(default_factory=list)
    server_cpu: list[float] = field(default_factory=list)
    missing: str | None = None

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def __str__(self) -> str:
        if self.missing:
            return f"missing: {self.missing}"
        trainer, server = map(statistics.median, (self.trainer_cpu, self.server_cpu))
        spread = f"({min(self.rates):.0f}-{max(self.rates):.0f})"
        return f"{self.rate:6.0f} {spread:12} CPU s/s: trainer {trainer:.2f}, server {server:.2f}"


def own_process(count: int = 1) -> ProcessPoolExecutor:
    """Return new processes that have imported torch, as a trainer has."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    return ProcessPoolExecutor(count, context)


def race(entrants: Mapping[str, Entrant], rounds: int, seconds: float) -> dict[str, Result]:
    """Run the entrants in turn. One that cannot be imported is missing, and has no figure."""
    results = {name: Result() for name in entrants}
    with ExitStack() as stack:
        processes = {}
        for name, entrant in entrants.items():
            process = stack.enter_context(own_process())
            stack.callback(process.submit, _stop)
            try:
                process.submit(_start, entrant).result()
                processes[name] = process
            except ImportError as error:
                results[name].missing = str(error)
        for number in range(rounds + 1):
            for name, process in processes.items():
                rate, trainer, server = process.submit(_turn, entrants[name], seconds).result()
                if number:  # The first round fills the caches.
                    results[name].rates.append(rate)
                    results[name].trainer_cpu.append(trainer)
                    results[name].server_cpu.append(server)
    return results


def cpu_seconds(pid: int | None) -> float:
    """Return the CPU time of a process and its workers."""
    total = 0.0
    if pid is not None:
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:2])
    return total


def read_for(batches: Iterator[Any], seconds: float) -> float:
    """Read for some time, and return the batches a second."""
    started = time.perf_counter()
    for count, _ in enumerate(batches, 1):
        if (elapsed := time.perf_counter() - started) >= seconds:
            return count / elapsed
    raise RuntimeError("The loader ended.")


def _start(entrant: Entrant) -> None:
    _batches.append(entrant.start())
    next(_batches[0])


def _stop() -> None:
    with suppress(AttributeError, IndexError):
        _batches.pop().close()  # type: ignore[attr-defined]


def _turn(entrant: Entrant, seconds: float) -> tuple[float, float, float]:
    pids = psutil.Process().pid, entrant.server
    read_for(_batches[0], seconds * _WARM_UP)
    before = [cpu_seconds(pid) for pid in pids]
    rate = read_for(_batches[0], seconds) * entrant.units
    trainer, server = (cpu_seconds(pid) - cpu for pid, cpu in zip(pids, before, strict=True))
    return rate, trainer / seconds, server / seconds
