"""Running one stage's tasks in the executor, with progress and with errors fit for users.

Tasks may run on other machines, so they report through what all share: a small file in the cache,
with a slot for each. Removing that file is also how they are told to stop.
"""

import errno
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar

from feedline_server.data.cache.entries import Cache
from feedline_server.data.executors.local import TaskExecutor
from feedline_server.data.executors.worker import WorkersDied
from feedline_server.data.progress import OnBytes, Progress
from feedline_server.errors import DataError, Unreachable

T = TypeVar("T")

_SLOT = 8
_POLL_SECONDS = 0.2
_FEW_BYTES = 64 << 20
"""So many bytes are hashed in a small part of the time that a worker takes to start."""


@dataclass(frozen=True)
class Task(Generic[T]):
    source: str
    subject: str
    """What is worked on, for an error that does not say so itself."""
    size: int
    work: Callable[[OnBytes], T]


@contextmanager
def explained(subject: str) -> Iterator[None]:
    """Turn any failure into a DataError."""
    try:
        yield
    except DataError:
        raise
    except WorkersDied as error:
        raise Unreachable(f"{error} died while preparing {subject}: {error.how}") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DataError(
                f"the cache's disk is full, so {subject} cannot be prepared. "
                "Free some space, or use another --cache."
            ) from error
        raise DataError(f"cannot prepare {subject}: {type(error).__name__}: {error}") from error


@contextmanager
def about(source: str) -> Iterator[None]:
    """Name the source in any DataError, which keeps its class."""
    try:
        yield
    except DataError as error:
        raise type(error)(f"source {source!r}: {error}") from error


def _perform(task: Task[T], progress_file: Path, slot: int) -> T:
    def on_bytes(done: int) -> None:
        with progress_file.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), done.to_bytes(_SLOT, "little"), slot * _SLOT)

    with explained(task.subject):
        on_bytes(0)
        return task.work(on_bytes)


@dataclass(frozen=True)
class TaskRunner:
    """Runs one stage's tasks in an executor, and passes on their progress and their first error.

    It blocks the thread that prepares the job.
    """

    cache: Cache
    workers: TaskExecutor
    progress: Callable[[Progress], None]

    def run(self, stage: str, tasks: Sequence[Task[T]]) -> list[T]:
        """The tasks' results in order, or the first error."""
        if not tasks:
            return []
        if sum(task.size for task in tasks) < self.workers.least_bytes:
            return self._run_here(stage, tasks)
        self.cache.root.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self.cache.root, prefix=".progress-") as progress_file:
            progress_file.write(bytes(_SLOT * len(tasks)))
            progress_file.flush()
            return self._drive(
                tasks, Path(progress_file.name), _StageProgress(stage, tasks, self.progress)
            )

    def hash(self, tasks: Sequence[Task[T]]) -> list[T]:
        """Run tasks that only hash files. A small job whose data is cached so needs no worker."""
        is_small = sum(task.size for task in tasks) <= _FEW_BYTES
        return self._run_here("hashing", tasks) if is_small else self.run("hashing", tasks)

    def _run_here(self, stage: str, tasks: Sequence[Task[T]]) -> list[T]:
        results, stage_progress = [], _StageProgress(stage, tasks, self.progress)
        for slot, task in enumerate(tasks):
            self.workers.check_open()
            with about(task.source), explained(task.subject):
                results.append(task.work(lambda _: None))
            stage_progress.advance(slot, task.size)
        return results

    def _drive(
        self, tasks: Sequence[Task[T]], progress_file: Path, stage_progress: "_StageProgress"
    ) -> list[T]:
        """Only a few tasks are submitted ahead, so that a large job does not hold up a change."""
        waiting = enumerate(tasks)
        running: dict[Future[T], int] = {}
        results: dict[int, T] = {}
        polled = time.monotonic()
        while len(results) < len(tasks):
            room = max(0, 2 * self.workers.count - len(running))  # A cluster can shrink.
            for slot, task in islice(waiting, room):
                running[self.workers.submit(_perform, task, progress_file, slot)] = slot
            finished, _ = wait(running, _POLL_SECONDS, FIRST_COMPLETED)
            self.workers.check_open()
            for future in sorted(finished, key=running.__getitem__):
                slot = running.pop(future)
                with about(tasks[slot].source), explained(tasks[slot].subject):
                    results[slot] = future.result()
                stage_progress.advance(slot, tasks[slot].size)
            if time.monotonic() - polled >= _POLL_SECONDS:
                polled, slots = time.monotonic(), progress_file.read_bytes()
                stage_progress.note_delay(self.workers.delay)
                for slot in running.values():
                    stage_progress.advance(
                        slot, int.from_bytes(slots[slot * _SLOT :][:_SLOT], "little")
                    )
        return [results[slot] for slot in range(len(tasks))]


class _StageProgress:
    """Sums the progress of tasks by source, and passes on each advance."""

    def __init__(
        self, stage: str, tasks: Sequence[Task[T]], progress: Callable[[Progress], None]
    ) -> None:
        self._stage, self._progress = stage, progress
        self._delay: str | None = None
        self._tasks = [(task.source, task.size) for task in tasks]
        self._by_task = [0] * len(tasks)
        self._done: Counter[str] = Counter()
        self._total: Counter[str] = Counter()
        for source, size in self._tasks:
            self._total[source] += size
        self._tell(*self._total)

    def note_delay(self, delay: str | None) -> None:
        """While there is a delay, it is shown in place of the stage."""
        if delay != self._delay:
            self._delay = delay
            self._tell(*self._total)

    def advance(self, slot: int, done: int) -> None:
        source, size = self._tasks[slot]
        if (gain := min(done, size) - self._by_task[slot]) > 0:
            self._by_task[slot] += gain
            self._done[source] += gain
            self._tell(source)

    def _tell(self, *sources: str) -> None:
        stage = self._delay or self._stage
        for source in sources:
            self._progress(Progress(source, stage, self._done[source], self._total[source]))
