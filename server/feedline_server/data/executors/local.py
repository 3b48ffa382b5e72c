"""Where tasks run, and how local worker processes are shared among preparations."""

import atexit
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import loky

from feedline_server.data.executors.worker import Worker, workers_that_fit
from feedline_server.errors import DataError

T = TypeVar("T")

_IDLE_SECONDS = 60
_MOST_EXTRA_WORKERS = 16
_STOPPED = "Preparation was stopped because the server is shutting down."


class TaskExecutor(Executor):
    """An executor, with what a stage needs to know of it."""

    count = 1
    """How many tasks it can run at once, as of now."""
    least_bytes = 0
    """A stage with less data is not worth a worker's start, and is run by its caller."""
    closed = False

    @property
    def delay(self) -> str | None:
        """Why no task can run at present, if none can."""
        return None

    def submit_without_torch(self, fn: Callable[..., T], /, *args: Any) -> Future[T]:
        """Submit a task that uses transformers, which would spend seconds on importing PyTorch."""
        return self.submit(fn, *args)

    def start_workers(self, tasks: int) -> None:
        """Get ready for so many tasks, which will be submitted soon."""

    def check_open(self) -> None:
        if self.closed:
            raise DataError(_STOPPED)


@dataclass(eq=False)
class _Task:
    call: Callable[[], Any]
    torch: bool
    caller: threading.Thread = field(default_factory=threading.current_thread)
    future: Future[Any] = field(default_factory=Future)


class LocalExecutor(TaskExecutor):
    """Runs tasks in worker processes, so that no preparation holds up or breaks another.

    Each preparation submits from a thread of its own. A free worker goes to the caller that has the
    fewest, and one that has none gets an extra worker if memory allows. A worker's death fails only
    its own task. With a count of 0, tasks run in this process, which spares a small job the start.
    """

    def __init__(self, count: int | None) -> None:
        fit, self._in_process = workers_that_fit(), count == 0
        self.count = max(1, min(loky.cpu_count(), fit) if count is None else count)
        self._most = max(self.count, min(fit, self.count + _MOST_EXTRA_WORKERS))
        self._lock = threading.Lock()
        self._waiting: list[_Task] = []
        self._running: Counter[threading.Thread] = Counter()
        self._busy: set[Worker] = set()
        self._idle: dict[Worker, threading.Timer] = {}
        atexit.register(self.shutdown)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._enqueue(_Task(partial(fn, *args, **kwargs), torch=True))

    def submit_without_torch(self, fn: Callable[..., T], /, *args: Any) -> Future[T]:
        return self._enqueue(_Task(partial(fn, *args), torch=False))

    def start_workers(self, tasks: int) -> None:
        """A worker takes most of a second to start, which it can do while another is at work."""
        with self._lock, suppress(OSError):  # The task that needs it will say what is wrong.
            if self.closed or self._in_process:
                return
            workers = [*self._idle, *self._busy]
            wanted = min(tasks, self.count) - sum(worker.torch for worker in workers)
            for _ in range(min(wanted, self._most - len(workers))):
                self._keep_idle(Worker(torch=True))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Kill the workers, and give up all tasks."""
        atexit.unregister(self.shutdown)
        with self._lock:
            self.closed = True
            for worker in list(self._idle):
                self._take(worker).close()
            for worker in self._busy:
                worker.kill()
            while self._waiting:
                self._waiting.pop().future.set_exception(DataError(_STOPPED))

    def _enqueue(self, task: _Task) -> Future[Any]:
        with self._lock:
            self.check_open()
            self._waiting.append(task)
            self._dispatch()
        return task.future

    def _dispatch(self) -> None:
        """Start the tasks that there is room for. The lock is held."""
        while self._waiting:
            task = min(self._waiting, key=lambda task: self._running[task.caller])
            if self._running.total() >= (self.count if self._running[task.caller] else self._most):
                return
            self._waiting.remove(task)
            try:
                worker = None if self._in_process else self._worker_for(task)
                threading.Thread(target=self._run, args=(task, worker), daemon=True).start()
            except Exception as error:  # The system may be out of processes, threads or files.
                task.future.set_exception(error)
            else:
                self._running[task.caller] += 1

    def _worker_for(self, task: _Task) -> Worker:
        """Take the worker that was used last, since it has imported the most, or start one."""
        for worker in [worker for worker in self._idle if not worker.is_alive]:
            self._take(worker).close()
        if suited := [worker for worker in self._idle if worker.torch == task.torch]:
            worker = self._take(suited[-1])
        else:
            if self._idle and len(self._idle) + len(self._busy) >= self._most:
                self._take(next(iter(self._idle))).close()
            worker = Worker(torch=task.torch)
        self._busy.add(worker)
        return worker

    def _run(self, task: _Task, worker: Worker | None) -> None:
        try:
            finish = partial(
                task.future.set_result, worker.run(task.call) if worker else task.call()
            )
        except BaseException as error:
            finish = partial(task.future.set_exception, error)
        try:
            with self._lock:
                self._running -= Counter([task.caller])
                if worker:
                    self._put_back(worker)
                self._dispatch()
        finally:
            finish()

    def _put_back(self, worker: Worker) -> None:
        self._busy.remove(worker)
        if self.closed:
            worker.close()
        else:
            self._keep_idle(worker)

    def _keep_idle(self, worker: Worker) -> None:
        timer = self._idle[worker] = threading.Timer(_IDLE_SECONDS, self._retire, [worker])
        timer.daemon = True
        timer.start()

    def _retire(self, worker: Worker) -> None:
        with self._lock:
            if worker in self._idle:
                self._take(worker).close()

    def _take(self, worker: Worker) -> Worker:
        self._idle.pop(worker).cancel()
        return worker
