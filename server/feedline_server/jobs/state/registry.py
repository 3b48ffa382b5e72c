"""The jobs in a store: finding, making and deleting them."""

import os
import shlex
import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from feedline_server.data import Cache, PathResolver
from feedline_server.errors import Conflict, NotFound, StoreUnavailable, Unavailable
from feedline_server.jobs.state import validation
from feedline_server.jobs.state.job import Job, JobSnapshot
from feedline_server.jobs.state.journal import Event, creation, encode_event
from feedline_server.jobs.state.mirror import Mirror
from feedline_server.jobs.state.run_state import RunState
from feedline_server.spec.base import as_written
from feedline_server.spec.job import JOB_NAME, JobSpec
from feedline_server.store import StoredJob, open_store
from feedline_server.store.aliases import folders_of
from feedline_server.store.protocol import TIMEOUT
from feedline_server.util.text import quote_names

_NO_EVENTS = 1 << 40


class Registry:
    """Hands out one `Job` for each job in the store, and creates and deletes them.

    It compares the store with the mirrors, so that a job which the store has lost is not silently
    made again at step 0. Its methods block, and threads may share it.
    """

    def __init__(self, store: str, cache: Cache, resolver: PathResolver) -> None:
        self.store, self.cache = open_store(store), cache
        self.resolver = resolver
        """What sources that arrive over the network may read."""
        self.expected: set[str] = set()
        """The jobs of the server's own files, until it has started."""
        self._silence: str | None = None
        """The error of the last `ping`, if the store kept that waiting."""
        self._location = store
        self._folders: list[Path] = []
        self._jobs: dict[str, Job] = {}
        self._lock = threading.Lock()

    def get(self, name: str) -> Job:
        """Return a job, with a fresh snapshot."""
        if job := self._jobs.get(name):
            try:
                job.refresh()
            except NotFound:
                self._jobs.pop(name, None)
            else:
                return job
        return self._load(name)

    def ping(self) -> None:
        """Raise unless the store answers."""
        started = time.monotonic()
        silence = None
        try:
            self.store.ping()
        except StoreUnavailable as error:
            silence = str(error) if time.monotonic() - started > TIMEOUT / 2 else None
            raise
        finally:
            self._silence = silence

    def get_for_reader(self, name: str) -> Job:
        """Return a job, or have the reader try again if this server is about to create it."""
        # Where replicas share a name, a reader may pick this one many times before another.
        if silence := self._silence:
            raise Unavailable(silence)
        is_expected = name in self.expected
        try:
            return self.get(name)
        except NotFound:
            if is_expected:
                raise Unavailable(f"The server is starting the job {name!r}.") from None
            raise

    def create(self, spec: JobSpec, base: Path | None = None) -> Job:
        """Make a job, or return it if it exists with this spec. One that failed is replaced.

        `base` is the folder of its job file, if it has one.
        """
        created = creation(as_written(spec), str(base.absolute()) if base else None)
        was_held, failed = self.mirror(spec.name).holds(0), False
        try:
            job = self.get(spec.name)
        except NotFound:
            if was_held:
                raise self._lost(spec.name) from None
        else:
            if not (failed := job.snapshot.journal.error is not None):
                return _same_as(job, spec)
        validation.check_spec(spec, self._resolver_from(base))
        if failed:
            self.forget(spec.name)
        self._store(spec.name, [created], RunState())
        return _same_as(self.get(spec.name), spec)

    def insert(
        self, name: str, events: Sequence[Event], run_state: RunState, *, restoring: bool = False
    ) -> Job:
        """Make a job from a whole journal. Only a restore may take the name of a lost job."""
        mirror = self.mirror(name)
        if not restoring and mirror.holds(0) and name not in self.store.names():
            raise self._lost(name)
        with self._lock:  # Nobody opens the job between the two, to find an older mirror.
            if not self._store(name, events, run_state):
                raise Conflict(f"A job named {name!r} exists. Choose another name, or delete it.")
            for copy in self._mirrors(name):
                copy.remove()
        return self.get(name)

    def replace(
        self, name: str, events: Sequence[Event], run_state: RunState, *, unused: bool = False
    ) -> Job:
        """Put a whole journal in a job's place. No moment has neither, whatever fails meanwhile.

        A server may still be starting an `unused` job, and would take a mirror that is ahead of the
        store for a loss. Such a job holds no work, so there the store comes first.
        """
        (state, lines), mirror = _encoded(events, run_state), self.mirror(name)
        with self._lock:
            if unused:
                with mirror.changing():
                    mirror.probe()
                mirror.remove()
            else:
                mirror.overwrite(lines, state)
            self.store.replace(name, uuid.uuid4().hex, state, lines)
            if unused:
                mirror.overwrite(lines, state)
            self._jobs.pop(name, None)
        return self.get(name)

    def stored(self, name: str, since: int = 0) -> StoredJob:
        """Return a job as it is in the store, with its events from one on."""
        was_held = self.mirror(name).holds(0)
        stored = self.store.read(name, since)
        if stored is None:
            raise NotFound(str(self._lost(name))) if was_held else self._unknown(name)
        return stored

    def delete(self, name: str) -> None:
        """Delete a job. Its data stays in the cache."""
        if not self.forget(name):
            raise self._unknown(name)

    def forget(self, name: str) -> bool:
        """Delete a job if there is one, or a mirror of one."""
        mirror = self.mirror(name)
        if mirror.holds(0) and not os.access(mirror.folder, os.W_OK):
            with mirror.changing():
                mirror.probe()
        existed = self.store.delete(name) or mirror.holds(0)
        for copy in self._mirrors(name):
            copy.remove()
        self._jobs.pop(name, None)
        return existed

    def release_deleted(self) -> None:
        """Let go of the jobs that another process has deleted, and so of their mapped files."""
        if held := set(self._jobs):
            for name in held - set(self.store.names()):
                self._jobs.pop(name, None)

    def find_mirrors(self) -> list[Path]:
        """Find the folders of this store's mirrors. Call it again when the store has restarted."""
        self._folders = folders_of(self.store, self._location, self.cache.root / "jobs")
        return self._folders

    def lost(self) -> list[str]:
        """Return the jobs that this store once held and lacks now."""
        folders = self._folders or self.find_mirrors()
        held = {first.parent.name for folder in folders for first in folder.glob("*/0.json")}
        return sorted(held - set(self.store.names()))

    def check_none_lost(self) -> None:
        """Refuse a store that has lost a job."""
        if lost := self.lost():
            raise self._lost(*lost)

    def mirror(self, name: str) -> Mirror:
        """Return a job's mirror, under whichever name for the store it was made."""
        mirrors = self._mirrors(name)
        return next((mirror for mirror in mirrors if mirror.holds(0)), mirrors[0])

    def resolver_for(self, snapshot: JobSnapshot) -> PathResolver:
        """Return what a job's own spec may read."""
        base = snapshot.journal.created.base
        return self._resolver_from(None if base is None else Path(base))

    def _mirrors(self, name: str) -> list[Mirror]:
        if not JOB_NAME.fullmatch(name):
            raise self._unknown(name)
        return [Mirror(folder / name) for folder in self._folders or self.find_mirrors()]

    def _resolver_from(self, base: Path | None) -> PathResolver:
        return self.resolver if base is None else replace(self.resolver, base=base, roots=None)

    def _load(self, name: str) -> Job:
        # After a restart all ranks ask at once, and only the first needs to read the journal.
        uid = self.stored(name, since=_NO_EVENTS).uid
        with self._lock:
            job = self._jobs.get(name)
            if job is None or job.uid != uid:
                stored, mirror = self.stored(name), self.mirror(name)
                job = self._jobs[name] = Job(name, stored, self.store, self.cache, mirror)
        return job

    def _store(self, name: str, events: Sequence[Event], run_state: RunState) -> bool:
        return self.store.create(name, uuid.uuid4().hex, *_encoded(events, run_state))

    def _unknown(self, name: str) -> NotFound:
        others = quote_names(self.store.names()) or "none"
        return NotFound(f"There is no job named {name[:200]!r}. This server has: {others}.")

    def _lost(self, *names: str) -> Conflict:
        folder = shlex.quote(str(self.mirror(names[0]).folder.parent))
        return Conflict(
            f"The store once held the job {quote_names(names)} and has lost it, so training "
            f"would start over at step 0. `feedline restore {folder}` brings back every lost job "
            "(add --store and --cache if no server runs), and `serve --fresh` gives them up."
        )


def _encoded(events: Sequence[Event], run_state: RunState) -> tuple[str, list[str]]:
    fresh = {"version": len(events), "stamp": None, "diverged": False}
    return run_state.model_copy(update=fresh).model_dump_json(), [*map(encode_event, events)]


def _same_as(job: Job, spec: JobSpec) -> Job:
    stored, given = as_written(job.snapshot.journal.spec), as_written(spec)
    if keys := [key for key in stored.keys() | given.keys() if stored.get(key) != given.get(key)]:
        raise Conflict(
            f"The job {spec.name!r} exists, and was made with other values for "
            f"{quote_names(keys)}. "
            "Change the running job over REST, give this one another name, or delete the old one."
        )
    return job
