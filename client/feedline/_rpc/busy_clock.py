"""Measuring how long a training loop is busy with its own step, rather than waiting."""

import gc
import linecache
import os
import random
import re
import sys
import threading
import time
from contextlib import suppress
from functools import lru_cache
from types import FrameType

_MEAN_INTERVAL = 0.04
_WAITING_MODULES = re.compile(
    r"(threading|multiprocessing\.(synchronize|connection)|torch\.(autograd\.graph|autograd|cuda"
    r"|cuda\.streams|distributed\.distributed_c10d|futures))"
)
"""DistributedDataParallel waits for the other ranks inside `backward`, which is in autograd."""
_WAITING_CALLS = re.compile(
    r"\.(wait|synchronize|item|cpu|tolist|block_until_ready|barrier|allreduce)\(", re.IGNORECASE
)
"""Native methods have no frame of their own, so they are known by the line that calls them."""


class BusyClock:
    """Counts the seconds in which a thread waits neither for data, other ranks nor a GPU.

    Ranks that meet in a collective all take the same time for a step, and ask for their batches at
    the same moment. What sets a slow one apart is that it works while the others wait. So one
    thread of the process looks at the line that each loop is on, 25 times a second, as a sampling
    profiler does. The loop itself does nothing for it.
    """

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.seconds: float | None = None
        """None until it has been sampled."""

    def start(self) -> None:
        """Count from now on, unless the user wants no sampling."""
        if not os.environ.get("FEEDLINE_NO_SAMPLING"):
            _SAMPLER.add(self)

    def stop(self) -> None:
        """Count no more."""
        _SAMPLER.clocks.discard(self)


class _Sampler:
    """Advances all the clocks of a process, on a thread that ends with the last of them."""

    def __init__(self) -> None:
        self.clocks: set[BusyClock] = set()
        self._thread = threading.Thread()

    def add(self, clock: BusyClock) -> None:
        self.clocks.add(clock)
        if len(self.clocks) == 1 or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._run, name="feedline-sampler", daemon=True)
            with suppress(RuntimeError):  # No thread is to be had, so nothing is measured.
                self._thread.start()

    def _run(self) -> None:
        jitter, last = random.Random(), time.monotonic()  # A fixed interval could follow the steps.
        while self.clocks and self._thread is threading.current_thread():
            time.sleep(_MEAN_INTERVAL * jitter.uniform(0.5, 1.5))
            clocks, now = list(self.clocks), time.monotonic()
            busy = _busy_among({clock.thread for clock in clocks})
            for clock in clocks:
                clock.seconds = (clock.seconds or 0.0) + (now - last) * (clock.thread in busy)
            last = now


_SAMPLER = _Sampler()


def _busy_among(threads: set[int]) -> set[int]:
    frames = _current_frames()
    places = {thread: _place(frames[thread]) for thread in threads & frames.keys()}
    frames.clear()  # It holds this very frame, and that cycle would keep the loop's tensors.
    return {thread for thread, place in places.items() if not _is_wait(*place)}


def _current_frames() -> dict[int, FrameType]:
    if sys.version_info >= (3, 11, 9) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()  # A collection inside this call can deadlock earlier versions (cpython#106883).
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def _place(frame: FrameType) -> tuple[str, str, int]:
    return str(frame.f_globals.get("__name__")), frame.f_code.co_filename, frame.f_lineno or 0


@lru_cache(4096)
def _is_wait(module: str, file: str, line: int) -> bool:
    return bool(
        _WAITING_MODULES.fullmatch(module) or _WAITING_CALLS.search(linecache.getline(file, line))
    )
