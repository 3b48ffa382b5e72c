"""Prometheus metrics. Those of jobs are read from the store at each scrape, and so never linger."""

import collections
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.registry import Collector

from feedline_server import errors
from feedline_server.api.health import Health
from feedline_server.jobs.state.job import Job
from feedline_server.jobs.state.registry import Registry
from feedline_server.jobs.status import reports
from feedline_server.jobs.status.ranks import ReaderStatus
from feedline_server.jobs.status.reports import ChangeSummary, JobStatus

_FRAME_SECONDS = 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5
_JOB_STATES = *get_args(JobStatus.model_fields["state"].annotation), "unreadable"
_CHANGE_STATES = get_args(ChangeSummary.model_fields["state"].annotation)
_FAMILIES = {
    "job_state": "1 for the state that the job is in.",
    "job_cursor": "The first step that some rank has not finished.",
    "job_horizon": "The first step that no reader may have been sent.",
    "job_changes": "The job's changes, by state.",
    "job_world_size": "The ranks of the job's latest run.",
    "job_live_ranks": "Those of them that have a live reader.",
    "job_stragglers": "Those of them that hold up the others.",
    "source_share": "The source's share of the mixture at the cursor.",
    "source_drawn_samples": "The samples drawn from the source below the cursor.",
    "source_epochs": "The passes over the source below the cursor.",
    "source_skipped": "The records or samples that are not served, by reason.",
    "rank_step": "The first step that the rank has not finished.",
    "rank_waited_seconds_total": "The time that the rank has waited for data in this run.",
}

_Sample = tuple[str, dict[str, str], float]


class Metrics:
    """One server's metrics. It has a registry of its own, since servers may share a process."""

    def __init__(self, jobs: Registry, health: Health) -> None:
        registry = self._registry = CollectorRegistry()
        self._frames = Counter("feedline_frames", "Frames sent.", registry=registry)
        self._bytes = Counter("feedline_sent_bytes", "Bytes of frames sent.", registry=registry)
        self._seconds = Histogram(
            "feedline_frame_seconds",
            "The time to make a frame.",
            buckets=_FRAME_SECONDS,
            registry=registry,
        )
        up = Gauge("feedline_store_up", "1 if the store takes writes.", registry=registry)
        up.set_function(lambda: health.store_is_up)
        build = Info("feedline_build", "The server's release.", registry=registry)
        build.info({"version": version("feedline")})
        ProcessCollector(registry=registry)
        registry.register(_Jobs(jobs, health))

    def count_readers(self, readers: Callable[[], int]) -> None:
        """Say where the number of open streams comes from."""
        gauge = Gauge("feedline_readers", "Open streams of readers.", registry=self._registry)
        gauge.set_function(readers)

    def note_frame(self, size: int, seconds: float) -> None:
        """Count a frame, on any thread."""
        self._frames.inc()
        self._bytes.inc(size)
        self._seconds.observe(seconds)

    def scrape(self) -> bytes:
        """Return all metrics in Prometheus's text format. This blocks."""
        return generate_latest(self._registry)


class _Jobs(Collector):
    def __init__(self, jobs: Registry, health: Health) -> None:
        self._jobs, self._health = jobs, health

    def collect(self) -> list[Metric]:
        """Describe every job or, while the store is down, none."""
        if not self._health.store_is_up:
            return []
        families = {key: _family(f"feedline_{key}", text) for key, text in _FAMILIES.items()}
        try:
            for name in self._jobs.store.names():
                for key, labels, value in self._samples(name):
                    # Prometheus keeps the label `job` for what it scrapes.
                    families[key].add_sample(f"feedline_{key}", {"job_name": name, **labels}, value)
        except errors.ServerError:
            return []
        return list(families.values())

    def _samples(self, name: str) -> list[_Sample]:
        try:
            return list(_of_job(self._jobs.get(name)))
        except errors.NotFound:
            return []
        except errors.ServerError as error:
            if isinstance(errors.as_request_error(error), errors.Unavailable):
                raise
            return list(_of_state("unreadable"))


def _family(name: str, text: str) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    return Metric(name.removesuffix("_total"), text, kind)


def _of_state(current: str) -> Iterator[_Sample]:
    return (("job_state", {"state": state}, state == current) for state in _JOB_STATES)


def _of_job(job: Job) -> Iterator[_Sample]:
    snapshot, status = job.snapshot, reports.job_status(job)
    yield from _of_state(status.state)
    yield "job_cursor", {}, status.cursor
    yield "job_horizon", {}, status.horizon
    changes = collections.Counter(change.state for change in snapshot.journal.changes.values())
    for state in _CHANGE_STATES:
        yield "job_changes", {"state": state}, changes[state]
    for name, source in status.sources.items():
        yield "source_share", {"source": name}, source.share
        yield "source_drawn_samples", {"source": name}, source.drawn
        if source.epochs is not None:
            yield "source_epochs", {"source": name}, source.epochs
        for reason, count in source.skipped.items():
            yield "source_skipped", {"source": name, "reason": reason}, count
    yield "job_world_size", {}, status.run.world_size if status.run else 0
    yield "job_live_ranks", {}, status.run.live_ranks if status.run else 0
    yield "job_stragglers", {}, status.run.stragglers if status.run else 0
    yield from _of_ranks(status.run.readers if status.run else [])


def _of_ranks(readers: Sequence[ReaderStatus]) -> Iterator[_Sample]:
    """Several processes may read as one rank, which is as slow as the slowest of them."""
    ranks: dict[int, list[ReaderStatus]] = {}
    for reader in readers:
        ranks.setdefault(reader.rank, []).append(reader)
    for rank, peers in ranks.items():
        yield "rank_step", {"rank": str(rank)}, min(peer.step for peer in peers)
        yield "rank_waited_seconds_total", {"rank": str(rank)}, max(peer.waited for peer in peers)
