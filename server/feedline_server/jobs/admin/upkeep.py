"""Keeping the jobs' cache entries whole while a server runs."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from feedline_server.data import Preparer
from feedline_server.data.cache.entries import Entry
from feedline_server.data.cache.in_place import doubt
from feedline_server.data.cache.maps import unmap_removed
from feedline_server.data.prepare.rebuild import PinnedSource, correction_warnings
from feedline_server.data.prepare.repair import Repair
from feedline_server.data.progress import ProgressBySource
from feedline_server.errors import DataError, ServerError, Unreachable
from feedline_server.jobs.admin.pins import Pins
from feedline_server.jobs.state.event_logging import log_warnings
from feedline_server.jobs.state.job import Job, JobSnapshot
from feedline_server.jobs.state.registry import Registry
from feedline_server.jobs.state.warnings import about_source

_log = logging.getLogger(__name__)
_TICK = 0.2
_LOOK = 1.0
_IDLE_PER_BUSY = 50
"""After a look or a failed attempt, the next waits for so many times as long as that took."""
_SCAN_RATE = 64 << 20
_SCAN_AGAIN, _SCAN_AGAIN_PER_BYTE = 10.0, 1e-6


@dataclass
class _Watched:
    job: Job
    pins: Pins
    repair: Repair
    due: float = 0.0
    retry: float = 0.0
    is_busy: bool = False
    has_looked: bool = False


class _Closing(Exception):
    pass


class Upkeep:
    """Finds the missing and damaged entries of the store's jobs, and builds them again.

    One thread looks over the jobs. Each job whose entries are due for a look gets a thread for it
    and for any rebuilding, so that none waits for another. Replicas share that work through the
    entries' locks. A second thread reads all pinned entries, slowly, and marks what is damaged.
    """

    def __init__(self, registry: Registry, preparer: Preparer) -> None:
        self._registry, self._preparer, self._cache = registry, preparer, registry.cache
        self._watched: dict[str, _Watched] = {}
        self._listed = self._unmapping_due = 0.0
        self._scans_due: dict[Entry, float] = {}
        self._closing = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=(work,), name=name, daemon=True)
            for name, work in (("upkeep", self._look), ("scan", self._scan))
        ]

    def start(self) -> None:
        """Begin to look."""
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Stop. A rebuilding that is under way ends with the preparer."""
        self._closing.set()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()

    def _repeat(self, work: Callable[[], None]) -> None:
        told = False
        while not self._closing.is_set():
            try:
                work()
            except (ServerError, _Closing):
                pass
            except Exception:
                if not told:
                    _log.exception("Looking after the cache failed")
                told = True
            self._closing.wait(_TICK)

    def _look(self) -> None:
        if (now := time.monotonic()) > self._listed + _LOOK:
            self._listed = now
            with suppress(ServerError):
                watching = ((name, self._watch(name)) for name in self._registry.store.names())
                self._watched = {name: watched for name, watched in watching if watched}
        for watched in self._watched.values():
            if (now > watched.due or watched.repair.is_wanted) and not watched.is_busy:
                watched.is_busy = True
                try:
                    threading.Thread(target=self._attend, args=(watched,), daemon=True).start()
                except RuntimeError:  # The process is out of threads, so the next tick tries.
                    watched.is_busy = False
                    raise
        if (now := time.monotonic()) > self._unmapping_due:
            unmap_removed()
            self._unmapping_due = _after_rest(now)

    def _watch(self, name: str) -> _Watched | None:
        watched = self._watched.get(name)
        with suppress(Exception):  # The preparation loop logs why a job cannot be opened.
            job = self._registry.get(name)
            if watched is None or watched.job is not job:
                return _Watched(job, Pins(job.snapshot.journal), job.snapshot.plan.repair)
        return watched

    def _attend(self, watched: _Watched) -> None:
        repair, started = watched.repair, time.monotonic()
        try:
            if watched.pins.journal is not (journal := watched.job.snapshot.journal):
                watched.pins = Pins(journal)
            faults = {e: fault for e in watched.pins.entries if (fault := self._cache.fault(*e))}
            doubts = [
                fault for file in watched.pins.in_place if (fault := doubt(self._cache, file))
            ]
            watched.due = _after_rest(started)
            if (faults or doubts) and (started > watched.retry or repair.is_wanted):
                self._report(watched, self._rebuild(watched, faults))
                watched.retry = _after_rest(started) if repair.failures else 0
            elif faults or doubts:
                return
            elif repair.failures or not watched.has_looked:
                self._report(watched, [])
            repair.attempted = started
        except _Closing:
            pass
        except Exception as error:
            if not repair.failures:
                _log.exception("Looking at the cache of the job %r failed", watched.job.name)
            repair.failures, repair.is_final = [f"Rebuilding failed: {error}"], True
            repair.attempted = started
            watched.due = _after_rest(started)
        finally:
            repair.progress, watched.is_busy = None, False

    def _rebuild(
        self, watched: _Watched, faults: dict[Entry, str]
    ) -> list[tuple[PinnedSource, DataError]]:
        name, repair = watched.job.name, watched.repair
        if faults and not repair.failures:
            _log.warning("The cache of the job %r is damaged: %s.", name, min(faults.values()))
        repair.progress = progress = ProgressBySource()
        for entry in faults:  # What was only under suspicion may prove whole.
            self._cache.verify(*entry, lambda _: self._rest(0))
        failures = watched.pins.rebuild(self._preparer, self._registry.resolver, progress)
        self._rest(0)
        return failures

    def _report(self, watched: _Watched, failures: list[tuple[PinnedSource, DataError]]) -> None:
        job, repair, cache = watched.job, watched.repair, self._cache
        errors, warnings = [], []
        for source, error in failures:
            faults = (cache.fault(*entry) for entry in chain(source.entries, watched.pins.entries))
            fault = next(filter(None, faults), None)
            text = f"Cache entry missing or damaged ({fault}): {error}" if fault else str(error)
            if _is_moved(source, watched.pins):
                continue
            if _is_needed(job.snapshot, source):
                errors.append(text)
            else:
                warnings.append(f"Earlier steps cannot be replayed. {text}")
        # Readers go on waiting for a remote file that may be back soon.
        is_final = not all(isinstance(error, Unreachable) for _, error in failures)
        told = errors + warnings
        for source in watched.pins.sources:
            with suppress(DataError):
                warnings += [
                    about_source(source.name, w) for w in correction_warnings(cache, source)
                ]
        log_warnings(job.name, (warning for warning in warnings if warning not in repair.warnings))
        if errors and errors[0] != repair.error:
            _log.error("The job %r cannot go on: %s", job.name, errors[0])
        repair.error, repair.failures, repair.warnings = next(iter(errors), None), told, warnings
        repair.is_final, watched.has_looked = is_final, True

    def _scan(self) -> None:
        pinned = (entry for watched in self._watched.values() for entry in watched.pins.entries)
        self._scans_due = due = {entry: self._scans_due.get(entry, 0.0) for entry in pinned}
        for entry in sorted(due, key=due.__getitem__):
            if due[entry] > time.monotonic():
                break
            due[entry], size = time.monotonic() + _SCAN_AGAIN, 0
            with suppress(DataError):
                if self._cache.has(*entry):
                    self._cache.verify(*entry, lambda read: self._rest(read / _SCAN_RATE))
                    size = self._cache.contents(*entry).size
            due[entry] += size * _SCAN_AGAIN_PER_BYTE
            self._rest(0.01)

    def _rest(self, seconds: float) -> None:
        if self._closing.wait(seconds):
            raise _Closing


def _after_rest(started: float) -> float:
    now = time.monotonic()
    return now + max(_LOOK, (now - started) * _IDLE_PER_BUSY)


def _is_needed(snapshot: JobSnapshot, source: PinnedSource) -> bool:
    """Tell whether a source is in the mixture at the cursor, or joins it later."""
    cursor, plan = snapshot.run_state.cursor, snapshot.plan
    mixture = plan.mixture_at(cursor)
    later = (change for change in snapshot.journal.log if (change.step or 0) >= cursor)
    needed = {part.fingerprint for each in mixture.sources.values() for part in each.partitions}
    needed |= {m.pin.fingerprint for e in later for m in (e.members | e.appended).values()}
    return any(manifest.fingerprint in needed for manifest in source.manifests.values())


def _is_moved(source: PinnedSource, pins: Pins) -> bool:
    """Tell whether a source was swapped for the same files, which are read in its place."""
    if not source.in_place:
        return False
    newest = {(n, m.fingerprint): m for each in pins.sources for n, m in each.manifests.items()}
    return all(newest[n, m.fingerprint].files != m.files for n, m in source.manifests.items())
