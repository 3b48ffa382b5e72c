"""One replica's handle on a stored job."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from feedline_server.data import Cache
from feedline_server.errors import Conflict, Unavailable
from feedline_server.jobs.state.journal import (
    ChangeEvent,
    Event,
    Journal,
    decode_events,
    encode_event,
)
from feedline_server.jobs.state.mirror import Mirror, MirroredJob
from feedline_server.jobs.state.plan import Plan
from feedline_server.jobs.state.run_state import RunState
from feedline_server.store import Store, StoredJob

_T = TypeVar("_T")
_TIMEOUT = 5.0
_POLL = 0.1


class _MayMeetFirstRelease(Conflict):
    """A change that a replica of release 0.1.0 cannot serve, while one may be on the store."""


@dataclass
class JobSnapshot:
    """A job at one instant: its journal, its run state and the store's time.

    Inside a transaction it is private, and what is done to it will be stored. Once published as
    `Job.snapshot`, it is only read, by any thread.
    """

    journal: Journal
    run_state: RunState
    now: float
    cache: Cache
    latest_plan: Plan | None = None
    appended: list[Event] = field(default_factory=list)

    @property
    def plan(self) -> Plan:
        """The plan of this journal. Raises Conflict unless the job is prepared."""
        plan = self.latest_plan
        if plan is None or plan.journal is not self.journal:
            plan = self.latest_plan = Plan(self.journal, self.cache, plan)
        return plan

    def trial(self) -> "JobSnapshot":
        """Return a copy to try things on. Its plan is its own, as plans share what they learn."""
        return JobSnapshot(self.journal, self.run_state.model_copy(deep=True), self.now, self.cache)

    def append(self, *events: Event) -> None:
        """Add to the journal."""
        self.appended += events
        self.journal = self.journal.extended(events)

    def check_releases(self) -> None:
        """Refuse the appended changes unless every replica on the store can serve them."""
        changes = (event for event in self.appended if isinstance(event, ChangeEvent))
        stops = any(change.stops_first_release(self.journal.spec) for change in changes)
        if stops and not self.run_state.first_release_is_gone(self.now):
            raise _MayMeetFirstRelease(
                "A replica of release 0.1.0 uses this store. It cannot serve this change, so its "
                "readers would stop. Upgrade or stop every such replica, and send the change again."
            )


class Job:
    """Reads and changes a stored job by transactions.

    Replicas race to write a job. Every write is a compare-and-set on the whole job, so a lease
    cannot be raised by a replica that has missed a change, nor a change land below a lease that it
    has not seen. Transactions block, so they run on threads, one at a time in each replica.
    """

    def __init__(self, name: str, stored: StoredJob, store: Store, cache: Cache, mirror: Mirror):
        self.name, self.uid, self.store = name, stored.uid, store
        self._lock = threading.Lock()
        self._storage = MirroredJob(name, stored, store, mirror)
        journal = Journal.of(decode_events(stored.entries))
        run_state = RunState.model_validate_json(stored.state)
        self.snapshot = JobSnapshot(journal, run_state, stored.now, cache)
        self.on_snapshot: Callable[[], None] = lambda: None
        """Called, on any thread, when `snapshot` has been replaced."""
        self.refresh()

    def refresh(self) -> JobSnapshot:
        """Return the job as the store has it now. This writes nothing."""
        with self._locked():
            self._read()
            return self.snapshot

    def transact(self, action: Callable[[JobSnapshot], _T]) -> _T:
        """Run an action on a fresh snapshot and store what it did, retrying if it lost a race.

        If the action raises, nothing is stored. Nor is a change that would stop the readers of a
        replica of release 0.1.0 while there is one, which can take a few seconds to rule out.
        """
        try:
            return self._transact(action)
        except _MayMeetFirstRelease:
            self._watch_stamp()
            return self._transact(action)

    def _watch_stamp(self) -> None:
        """Stamp the job, and return when that has been dropped or has lasted long enough."""
        with self._locked():
            stored, state = self._read(), self.snapshot.run_state
            if state.stamp is None:
                self._storage.commit(stored, state.model_copy(), ())
        snapshot = self.refresh()
        first = snapshot.run_state.stamp
        while first and (stamp := snapshot.run_state.stamp) and stamp.since == first.since:
            if snapshot.run_state.first_release_is_gone(snapshot.now):
                return
            time.sleep(_POLL)
            snapshot = self.refresh()

    def _transact(self, action: Callable[[JobSnapshot], _T]) -> _T:
        deadline = time.monotonic() + _TIMEOUT
        with self._locked():
            while time.monotonic() < deadline:
                stored, last = self._read(), self.snapshot
                run_state = RunState.model_validate_json(stored.state)
                snapshot = JobSnapshot(
                    last.journal, run_state, last.now, last.cache, last.latest_plan
                )
                result = action(snapshot)
                if stored.revision:  # Or nobody has written the job yet, of either release.
                    snapshot.check_releases()
                if self._commit(stored, snapshot):
                    return result
                time.sleep(random.uniform(0, 0.005))
        raise self._too_slow()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if not self._lock.acquire(timeout=_TIMEOUT):
            raise self._too_slow()
        try:
            yield
        finally:
            self._lock.release()

    def _read(self) -> StoredJob:
        """Catch up with the store, and publish what it has."""
        last = self.snapshot
        stored, run_state = self._storage.read()
        journal = last.journal.extended(decode_events(stored.entries))
        self._storage.accept(stored.entries, run_state)
        self._publish(JobSnapshot(journal, run_state, stored.now, last.cache, last.latest_plan))
        return stored

    def _commit(self, stored: StoredJob, snapshot: JobSnapshot) -> bool:
        run_state = snapshot.run_state
        run_state.settle(snapshot.now)
        run_state.version = snapshot.journal.version
        if run_state != self.snapshot.run_state:
            events = [encode_event(event) for event in snapshot.appended]
            if not self._storage.commit(stored, run_state, events):
                return False
        self._publish(snapshot)
        return True

    def _publish(self, snapshot: JobSnapshot) -> None:
        if snapshot.journal.prepared:
            snapshot.latest_plan = snapshot.plan  # Built here, so that no event loop has to.
        self.snapshot = snapshot
        self.on_snapshot()

    def _too_slow(self) -> Unavailable:
        return Unavailable(f"The store is too slow to answer for the job {self.name!r}. Try again.")
