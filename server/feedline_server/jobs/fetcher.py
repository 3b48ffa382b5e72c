"""Fetching the windows of streamed sources, and storing what they are found to hold."""

import logging
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

from feedline_server.data import Count, DataError, Preparer, Samples, Shard, Unreachable, changed
from feedline_server.jobs.errors import Unavailable
from feedline_server.jobs.job import Job, View
from feedline_server.jobs.journal import Counted
from feedline_server.jobs.plan import Plan
from feedline_server.jobs.preparations import Tally, describe
from feedline_server.jobs.registry import Registry
from feedline_server.order import Source

_log = logging.getLogger(__name__)
_AT_ONCE = 16

Opened = dict[int, tuple[Shard, Samples | None]]


@dataclass(eq=False)
class Fetch:
    """Some files of a source, on their way or at hand. They stay for as long as this is kept."""

    about: str
    tally: Tally
    opened: Future[Opened]

    def __str__(self) -> str:
        return f"{self.about}: {describe(dict(self.tally.sources))}"


class Fetcher:
    """Fetches each window once for all of a replica's readers, and forgets it after the last."""

    def __init__(self, registry: Registry, preparer: Preparer) -> None:
        self._registry, self._preparer = registry, preparer
        self._fetches: WeakValueDictionary[object, Fetch] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_AT_ONCE, "fetcher")
        self._closed = False

    def want(self, job: Job, plan: Plan, source: Source, files: tuple[int, ...]) -> Fetch:
        """Start on some files, unless they are on their way."""
        key = job.uid, source.fingerprint, frozenset(files)
        with self._lock:
            if self._closed:
                raise Unavailable("The server is shutting down.")
            if (fetch := self._fetches.get(key)) is None:
                tally = Tally()
                opened = self._threads.submit(self._fetch, job, plan, source, files, tally)
                about = f"streaming the source {source.name!r}, file {files[0]} and those with it"
                fetch = self._fetches[key] = Fetch(about, tally, opened)
            return fetch

    def forget(self, failed: Fetch) -> None:
        """Let the next reader that wants these files try again."""
        with self._lock:
            for key in [key for key, fetch in self._fetches.items() if fetch is failed]:
                del self._fetches[key]

    def close(self) -> None:
        """Start on nothing more. What is cut short is no reader's fault."""
        with self._lock:
            self._closed = True
        self._threads.shutdown(wait=False)

    def _fetch(
        self, job: Job, plan: Plan, source: Source, files: tuple[int, ...], tally: Tally
    ) -> Opened:
        stream, access = plan.pin(source).stream, self._registry.access_for(job.view)
        assert stream is not None
        try:
            shards = self._preparer.fetch(plan.contract, source.name, stream, files, access, tally)
            opened = {n: (s, s.open(plan.contract)) for n, s in zip(files, shards, strict=True)}
            counts = {number: shard.count for number, (shard, _) in opened.items()}
            names = {number: stream.files[number].name for number in files}
            if _uncounted(job.view, source.fingerprint, counts, names):
                job.transact(partial(_count, source.fingerprint, counts, names))
        except DataError as error:
            if self._closed or isinstance(error, Unreachable):
                raise Unavailable(str(error)) from None
            _log.error("The job %r cannot go on: %s", job.name, error)
            raise
        return opened


def _uncounted(
    view: View, fingerprint: str, counts: Mapping[int, Count], names: Mapping[int, str]
) -> dict[int, Count]:
    """Return the counts that the job lacks, provided that it agrees with the others."""
    known = view.record.counts.get(fingerprint, {})
    for number, count in counts.items():
        if known.get(number, count) != count:
            raise changed(names[number])
    return {number: count for number, count in counts.items() if number not in known}


def _count(
    fingerprint: str, counts: Mapping[int, Count], names: Mapping[int, str], view: View
) -> None:
    if files := _uncounted(view, fingerprint, counts, names):
        view.append(Counted(event="counted", fingerprint=fingerprint, files=files))
