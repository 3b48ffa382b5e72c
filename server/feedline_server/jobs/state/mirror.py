"""A copy of each job's journal beside the cache, by which a store's loss is noticed and mended."""

import logging
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from itertools import count
from pathlib import Path

import xxhash

from feedline_server.errors import Conflict, NotFound
from feedline_server.jobs.state.run_state import RunState, Stamp
from feedline_server.store import Store, StoredJob
from feedline_server.util.files import write_atomically

_log = logging.getLogger(__name__)
_STATE = "state.json"


class Mirror:
    """One job's copy: a file for each event, so that replicas can all write it, and the state."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def holds(self, index: int) -> bool:
        """Tell whether it has the event at an index."""
        return self._event(index).exists()

    def length(self) -> int:
        """Count the events before the first that it lacks."""
        names = {path.name for path in self.folder.glob("*.json")}
        return next(index for index in count() if self._event(index).name not in names)

    def write(self, first: int, events: Sequence[str], state: str | None) -> None:
        """Copy the events from index `first` on that it lacks, and the state. Raises OSError."""
        if events and first == 0:
            self.folder.mkdir(parents=True, exist_ok=True)
        for index, event in enumerate(events, first):
            if not self.holds(index):
                write_atomically(self._event(index), event.encode())
        if state is not None:
            write_atomically(self.folder / _STATE, state.encode())

    def overwrite(self, events: Sequence[str], state: str) -> None:
        """Make it a copy of another journal. If this is cut short, the two are found to differ."""
        with self.changing():
            self.folder.mkdir(parents=True, exist_ok=True)
            for index, event in enumerate(events):
                # Most are as they should be, and a busy disk takes long to replace a file.
                if not (self.holds(index) and self._event(index).read_bytes() == event.encode()):
                    write_atomically(self._event(index), event.encode())
            write_atomically(self.folder / _STATE, state.encode())
            for path in self.folder.glob("*.json"):
                if path.stem.isdecimal() and int(path.stem) >= len(events):
                    path.unlink(missing_ok=True)

    def probe(self) -> None:
        """Raise OSError unless it can be written."""
        folder = next(folder for folder in (self.folder, *self.folder.parents) if folder.exists())
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-", buffering=0) as file:
            file.write(b"?")

    def read(self) -> tuple[list[str], str]:
        """Return the journal and the state."""
        state = self.state()  # It is written last, so the journal has all that it counts on.
        return [self.event(index) for index in range(self.length())], state

    def event(self, index: int) -> str:
        """Return an event that it holds."""
        return self._event(index).read_text("utf-8")

    def state(self) -> str:
        """Return the run state."""
        path = self.folder / _STATE
        return path.read_text("utf-8") if path.exists() else "{}"

    def remove(self) -> None:
        """Forget the job."""
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Refuse a request that would leave the mirror behind: it would look like a loss."""
        try:
            yield
        except OSError as error:
            raise Conflict(
                f"The job's mirror {self.folder} cannot be changed ({error.strerror}), so the job "
                "stays as it is. Ask a server that can write to the cache."
            ) from None

    def _event(self, index: int) -> Path:
        return self.folder / f"{index}.json"


class MirroredJob:
    """Reads and writes one job in the store, and notices when the store has lost a write.

    Redis can forget what it acknowledged, after a failover or a start from an old snapshot. So each
    write is stamped, remembered and mirrored, and each read is compared with those. A lost run
    state is put back. Lost events stop the job, since another replica may have accepted others in
    their place. Its `Job` calls it under a lock.
    """

    def __init__(self, name: str, stored: StoredJob, store: Store, mirror: Mirror) -> None:
        self._name, self._uid, self._store, self._mirror = name, stored.uid, store, mirror
        self._version, self._digest = len(stored.entries), _digest("", stored.entries)
        self._mirrored = min(mirror.length(), self._version)
        """The events that the mirror is known to have."""
        self._latest = RunState()
        self._mirror_fails = False
        with suppress(OSError, ValueError):
            self._latest = RunState.model_validate_json(mirror.state())
            last = self._mirrored - 1
            if last >= 0 and mirror.event(last) != stored.entries[last]:
                raise self._loss()

    def read(self) -> tuple[StoredJob, RunState]:
        """Return the job with the events since those accepted. Raises Conflict if some are lost."""
        stored, state = self._read()
        if self._mirror.holds(self._version + len(stored.entries)):
            # It may be ahead only by what another replica has stored since the read.
            earlier, (stored, state) = stored, self._read()
            if len(stored.entries) == len(earlier.entries):
                raise self._loss()
        digest = _digest(self._digest, stored.entries)
        differs = state.stamp is not None and state.stamp.digest != digest
        if state.diverged or state.version < self._version or differs:
            raise self._stop(stored)
        if self._has_gone_back(stored, state):
            self._put_back(stored, state)
            return self.read()
        return stored, state

    def accept(self, events: Sequence[str], state: RunState, text: str | None = None) -> None:
        """Remember and mirror what has been read or written."""
        first = self._version
        self._version, self._digest = first + len(events), _digest(self._digest, events)
        self._latest = state if state.stamp else RunState()
        try:
            if self._mirrored < first:
                self._mirror.probe()  # Or a cache that stays full would cost a long read each time.
                if (
                    missed := self._store.read(self._name, self._mirrored)
                ) and missed.uid == self._uid:
                    self._mirror.write(self._mirrored, missed.entries, missed.state)
            self._mirror.write(first, events, text)
            self._mirrored, self._mirror_fails = self._version, False
        except OSError as error:
            if not self._mirror_fails:
                _log.warning("Cannot mirror the job to %s: %s", self._mirror.folder, error.strerror)
            self._mirror_fails = True

    def commit(self, stored: StoredJob, state: RunState, events: Sequence[str]) -> bool:
        """Stamp a run state and store it with new events, unless the job has moved on."""
        last = state.stamp
        state.stamp = Stamp(
            uid=self._uid,
            revision=stored.revision + 1,
            serial=last.serial + 1 if last else 0,
            digest=_digest(self._digest, events),
            since=last.since if last else stored.now if stored.revision else 0,
        )
        text = state.model_dump_json()
        if won := self._store.commit(self._name, self._uid, stored.revision, text, events):
            self.accept(events, state, text)
        return won

    def _read(self) -> tuple[StoredJob, RunState]:
        stored = self._store.read(self._name, self._version)
        if stored is None or stored.uid != self._uid:
            raise NotFound(f"The job {self._name!r} has been deleted or replaced.")
        return stored, RunState.model_validate_json(stored.state)

    def _has_gone_back(self, stored: StoredJob, state: RunState) -> bool:
        known = self._latest.stamp
        if known is None or known.uid != self._uid or stored.revision >= known.revision:
            return False
        # Another replica may have put back a later one already.
        return state.stamp is None or state.stamp.serial < known.serial

    def _put_back(self, stored: StoredJob, state: RunState) -> None:
        latest = self._latest.model_copy(deep=True)
        if latest.version != state.version or stored.entries:
            raise self._stop(stored)
        if self.commit(stored, latest, ()):
            _log.warning(
                "The store has lost writes of the job %r, whose cursor was %d there. It is back at "
                "%d. Set the store up not to lose writes.",
                *(self._name, state.cursor, latest.cursor),
            )

    def _stop(self, stored: StoredJob) -> Conflict:
        """Tell the other replicas that events are lost: their caches may not show it."""
        state = RunState.model_validate_json(stored.state)
        if not state.diverged:
            state.diverged = True
            self._store.commit(self._name, self._uid, stored.revision, state.model_dump_json())
        return self._loss()

    def _loss(self) -> Conflict:
        folder, every = (
            shlex.quote(str(f)) for f in (self._mirror.folder, self._mirror.folder.parent)
        )
        return Conflict(
            f"The store has lost changes of the job {self._name!r} that it once held. "
            f"Bring them back with `feedline restore --replace {folder}`, or those of all jobs "
            f"with `feedline restore {every}` (add --store and --cache if no server runs)."
        )


def _digest(start: str, events: Iterable[str]) -> str:
    return reduce(
        lambda known, event: xxhash.xxh3_64_hexdigest((known + event).encode()), events, start
    )
