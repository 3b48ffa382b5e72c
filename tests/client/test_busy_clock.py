"""A loop's own time is told from its waits, at no cost to what it holds."""

import gc
import threading
import weakref

from feedline._rpc.busy_clock import BusyClock, _busy_among
from tests.support import wait_until


def test_a_thread_at_a_barrier_is_not_busy_and_the_one_that_it_waits_for_is():
    barrier = threading.Barrier(2)
    (waiter := threading.Thread(target=barrier.wait)).start()
    try:
        own = threading.get_ident()
        wait_until(lambda: _busy_among({own, waiter.ident}) == {own}, "it to wait")
    finally:
        barrier.wait()


def test_a_native_wait_is_known_by_its_line():
    class Work:
        wait = (lock := threading.Lock()).acquire

    def loop():
        Work.wait()

    with Work.lock:
        (waiter := threading.Thread(target=loop)).start()
        wait_until(lambda: not _busy_among({waiter.ident}), "it to wait")
        assert waiter.is_alive()


def test_a_sample_keeps_nothing_of_a_step_and_leaves_the_collector_off():
    def step():
        tensor = threading.Event()
        _busy_among(set())
        return weakref.ref(tensor)

    gc.disable()
    try:
        assert step()() is None
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_clock_runs_again_after_the_last_has_stopped():
    for clock in BusyClock(), BusyClock():
        clock.start()
        wait_until(lambda clock=clock: clock.seconds, "a sample")
        clock.stop()


def test_sampling_can_be_turned_off(monkeypatch):
    off, on = BusyClock(), BusyClock()
    with monkeypatch.context() as patched:
        patched.setenv("FEEDLINE_NO_SAMPLING", "1")
        off.start()
    on.start()
    wait_until(lambda: on.seconds, "a sample")
    on.stop()
    assert off.seconds is None
