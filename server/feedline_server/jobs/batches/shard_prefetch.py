"""Fetching the windows of streamed sources, and storing what they are found to hold."""

import logging
import threading
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

from feedline_server.data import Dataset, FileStats, HeldShard, Preparer
from feedline_server.data.progress import ProgressBySource
from feedline_server.errors import DataError, Unavailable, Unreachable, file_changed_error
from feedline_server.jobs.state.event_logging import log_warnings
from feedline_server.jobs.state.job import Job, JobSnapshot
from feedline_server.jobs.state.journal import Counted
from feedline_server.jobs.state.plan import PartitionFile, Plan
from feedline_server.jobs.state.registry import Registry
from feedline_server.order import Source

_log = logging.getLogger(__name__)
_AT_ONCE = 16

Opened = dict[int, tuple[HeldShard, Dataset | None]]


@dataclass(eq=False)
class Fetch:
    """Some files of a source, being fetched or on disk. None is evicted while this lives."""

    about: str
    progress: ProgressBySource
    opened: Future[Opened]
    needed: bool = False
    """Whether a step has asked for it, or it is only fetched ahead."""

    @property
    def has_failed(self) -> bool:
        """Whether it has ended with an error."""
        return self.opened.done() and self.opened.exception() is not None


class ShardPrefetcher:
    """Fetches each window of a streamed source once for all of a replica's readers.

    It refers to its fetches weakly, so a window can be evicted as soon as no block needs it. A
    file's size is unknown until it is read, so the first fetch stores that in the job's journal.
    Any thread may call it, and the work runs on threads of its own.
    """

    def __init__(self, registry: Registry, preparer: Preparer) -> None:
        self._registry, self._preparer = registry, preparer
        self._fetches: WeakValueDictionary[tuple[object, ...], Fetch] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_AT_ONCE, "shard-prefetch")
        self._closed = False

    def want(
        self, job: Job, plan: Plan, source: Source, files: tuple[int, ...], *, ahead: bool = False
    ) -> Fetch:
        """Start on some files, unless they are on their way.

        What failed when it was fetched ahead is tried again when it is needed, maybe hours later.
        """
        listed = dict(zip(files, plan.streamed_files(source, files), strict=True))
        key = job.uid, frozenset((n, f.manifest.fingerprint, f.name) for n, f in listed.items())
        with self._lock:
            if self._closed:
                raise Unavailable("The server is shutting down.")
            fetch = self._fetches.get(key)
            if fetch is None or (fetch.has_failed and not (ahead or fetch.needed)):
                progress = ProgressBySource()
                opened = self._threads.submit(self._fetch, job, plan, source, listed, progress)
                about = f"streaming the source {source.name!r}, file {files[0]} and those with it"
                fetch = self._fetches[key] = Fetch(about, progress, opened)
            fetch.needed |= not ahead
            return fetch

    def forget(self, failed: Fetch) -> None:
        """Let the next reader that wants these files try again."""
        with self._lock:
            for key in [key for key, fetch in self._fetches.items() if fetch is failed]:
                del self._fetches[key]

    def forget_fetched(self, job: Job) -> None:
        """Have a job's files verified when they are next wanted, and fetched again if damaged."""
        with self._lock:
            for key, fetch in list(self._fetches.items()):
                if key[0] == job.uid and fetch.opened.done():
                    del self._fetches[key]

    def close(self) -> None:
        """Start on nothing more. What is cut short is no reader's fault."""
        with self._lock:
            self._closed = True
        self._threads.shutdown(wait=False)

    def _fetch(
        self,
        job: Job,
        plan: Plan,
        source: Source,
        files: Mapping[int, PartitionFile],
        progress: ProgressBySource,
    ) -> Opened:
        partitions: dict[str, dict[int, PartitionFile]] = defaultdict(dict)
        for number, file in files.items():
            partitions[file.manifest.fingerprint][number] = file
        opened: Opened = {}
        for own in partitions.values():
            found = self._fetch_partition(job, plan, source, list(own.values()), progress)
            opened |= zip(own, found.values(), strict=True)
        return opened

    def _fetch_partition(
        self,
        job: Job,
        plan: Plan,
        source: Source,
        listed: list[PartitionFile],
        progress: ProgressBySource,
    ) -> Opened:
        manifest, registry = listed[0].manifest, self._registry
        names = {file.number: file.name for file in listed}
        resolver = (
            registry.resolver_for(job.snapshot)
            if plan.journal.is_from_spec(manifest)
            else registry.resolver
        )
        stream = manifest.stream
        assert stream is not None
        try:
            shards = self._preparer.fetch(
                plan.batch_schema, source.name, stream, list(names), resolver, progress
            )
            opened = {n: (s, s.open(plan.batch_schema)) for n, s in zip(names, shards, strict=True)}
            counts = {number: shard.stats for number, (shard, _) in opened.items()}
            if _uncounted(job.snapshot, manifest.fingerprint, counts, names):
                earlier = job.snapshot.plan.warnings
                job.transact(partial(_count, manifest.fingerprint, counts, names))
                log_warnings(job.name, (w for w in job.snapshot.plan.warnings if w not in earlier))
        except DataError as error:
            if self._closed or isinstance(error, Unreachable):
                raise Unavailable(str(error)) from None
            _log.error("The job %r cannot go on: %s", job.name, error)
            raise
        return opened


def _uncounted(
    snapshot: JobSnapshot,
    fingerprint: str,
    counts: Mapping[int, FileStats],
    names: Mapping[int, str],
) -> dict[int, FileStats]:
    """Return the statistics that the job lacks, provided that it agrees with the counts."""
    known = snapshot.journal.counts.get(fingerprint, {})
    for number, stats in counts.items():
        if (earlier := known.get(number, stats)).counts == stats.counts:
            continue
        corrections = sorted({*stats.corrections} - {*earlier.corrections})
        if earlier.hash != stats.hash or not corrections:
            raise file_changed_error(names[number])
        raise DataError(
            f"An earlier release counted other samples in {names[number]} than it has after a "
            f"correction ({'; '.join(corrections)}), so training cannot go on without repeating or "
            "losing some. Swap the source for the same files, or make a new job."
        )
    return {number: stats for number, stats in counts.items() if known.get(number) != stats}


def _count(
    fingerprint: str,
    counts: Mapping[int, FileStats],
    names: Mapping[int, str],
    snapshot: JobSnapshot,
) -> None:
    if files := _uncounted(snapshot, fingerprint, counts, names):
        snapshot.append(Counted(event="counted", fingerprint=fingerprint, files=files))
