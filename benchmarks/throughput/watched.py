"""What an open dashboard and a Prometheus scrape cost a reader."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from benchmarks.throughput.race import read_for
from benchmarks.throughput.report import Report
from benchmarks.throughput.workloads import PACK, Workloads, submit
from feedline import Loader

_TURNS = 3
"""In a round, for each side. They alternate, so that a machine's noise falls on both alike."""


def watched(work: Workloads, report: Report) -> None:
    """Workload T, with and without the page's requests and a scrape each second."""
    rates = {False: 0.0, True: 0.0}
    with work.server() as server, httpx.Client(base_url=server.url) as http:
        job = submit(server, work.tokens, 8, **PACK)
        paces = {f"/v1/jobs/{job}/overview": 2, f"/v1/jobs/{job}/shares": 6, "/metrics": 1}
        due = dict.fromkeys(paces, 0.0)
        with Loader(server.address, job, fields=["input_ids"]) as loader:
            read_for(loader, report.seconds)
            for is_watched in (False, True, True, False) * (_TURNS * report.rounds):
                with _asking(http, paces if is_watched else {}, due, report.seconds):
                    rates[is_watched] += read_for(loader, report.seconds)
    report.heading("With the dashboard open and metrics scraped, batch 8")
    report.figure("Against nobody watching", rates[True] / rates[False], "x", least=0.95)


@contextmanager
def _asking(
    http: httpx.Client, paces: dict[str, int], due: dict[str, float], seconds: float
) -> Iterator[None]:
    """Make the requests that fall in one turn. `due` carries each one's wait over to the next."""
    ended = threading.Event()

    def ask(path: str) -> None:
        waited = 0.0
        while due[path] < seconds:
            ended.wait(due[path] - waited)
            http.get(path).raise_for_status()
            waited, due[path] = due[path], due[path] + paces[path]
        due[path] -= seconds

    with ThreadPoolExecutor() as pool:
        askers = pool.map(ask, paces)
        yield
        ended.set()
        list(askers)
