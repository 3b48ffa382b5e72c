"""A transform on several threads."""

import threading
import time
import traceback
from itertools import islice

import pytest

from feedline import FeedlineError, InvalidError, Loader
from feedline_server import embedded
from tests.support import free_port, wait_until
from tests.support.servers import replay, take


def jitter(batch, generator):
    """Adds noise, and takes a random time, so that batches are done out of order."""
    time.sleep(generator.random() / 200)
    return batch | {"noise": int(generator.integers(2**62))}


def meeting(parties):
    """A transform that returns only once that many calls are running."""
    barrier, met = threading.Barrier(parties, timeout=20), threading.Event()

    def transform(batch, _):
        if not met.is_set():
            barrier.wait()
            met.set()
        return batch

    return transform


def worker_threads():
    return {each for each in threading.enumerate() if each.name.startswith("feedline-output")}


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_any_number_gives_the_same_batches_through_a_change_and_a_resume(service, micro_batches):
    def run(workers, resumed_with):
        job, options = service.job(steps=14), {"transform": jitter, "micro_batches": micro_batches}
        with service.loader(job, workers=workers, **options) as loader:
            batches = list(islice(loader, 3 * micro_batches))
            loader.change(weights={"a": 0, "b": 1}, batch_size=4)
            batches += islice(loader, 3 * micro_batches)
            state = loader.state_dict()
        assert state["step"] == service.status(job)["cursor"] == 6
        with service.loader(job, workers=resumed_with, **options) as loader:
            loader.load_state_dict(state)
            batches += loader
        rows = [row for batch in batches for row in batch["id"]]
        assert rows == [row for step in replay(service.address, job, 14) for row in step]
        return batches

    assert run(1, 1) == run(5, 2) == run(2, 16)


def test_an_operators_change_lands_at_its_step(service):
    job = service.job()
    with service.loader(job, transform=jitter, workers=4) as loader:
        batches = take(loader, 5)
        step = service.reweight(job, a=0, b=1)
        batches += take(loader, step)
    assert batches == replay(service.address, job, step + 5)
    assert {row[0] for batch in batches[step:] for row in batch} == {"b"}


def test_a_restart_of_the_server_loses_and_repeats_nothing(service, tmp_path):
    job = service.spec()
    options = {"store": tmp_path / "db", "cache": tmp_path / "cache", "grpc_port": free_port()}
    with embedded(job, **options) as server:
        loader = Loader(server.address, job["name"], format="numpy", transform=jitter, workers=4)
        batches = take(loader, 5)
    with embedded(job, **options) as server, loader:
        batches += take(loader, 40)
        assert batches == replay(server.address, job["name"], 45)


@pytest.mark.parametrize("options", [{}, {"observe": True}, {"micro_batches": 2}])
def test_all_workers_are_busy_though_the_batches_exceed_the_credit_and_the_least_lease(
    service, monkeypatch, options
):
    monkeypatch.setattr("feedline.loader._PREFETCH_BYTES", 1)
    job = service.job()
    with service.loader(job, transform=meeting(12), workers=12, **options) as loader:
        assert replay(service.address, job, 1)[0][:4] == next(loader)["id"][:4]


def test_no_more_than_a_batch_for_each_worker_and_one_are_made_ahead(service):
    calls = []
    with service.loader(
        service.job(), transform=lambda b, _: calls.append(b) or b, workers=3
    ) as it:
        take(it, 20)
    assert 20 <= len(calls) <= 20 + 4


def test_an_error_comes_at_its_own_batch_with_its_traceback(service):
    job = service.job()
    expected = replay(service.address, job, 6)
    bad = [expected[3]]

    def decode(batch, _):
        if batch["id"] in bad:
            raise OSError("truncated")
        return batch

    with service.loader(job, transform=decode, workers=4) as loader:
        assert take(loader, 3) == expected[:3]
        with pytest.raises(FeedlineError, match=r"at step 3: OSError\('truncated'\)") as caught:
            next(loader)
        bad.clear()
        assert take(loader, 3) == expected[3:]
    assert 'raise OSError("truncated")' in "".join(traceback.format_exception(caught.value))


def test_waiting_for_a_transform_counts_in_the_loader_and_on_the_server(service):
    job = service.job()
    with service.loader(job, transform=lambda b, _: time.sleep(0.4) or b, workers=2) as loader:
        next(loader)
        assert loader.waited >= 0.4
        wait_until(lambda: service.status(job)["run"]["readers"][0]["waited"] >= 0.4, "a report")
    assert loader.waited >= 0.4


def test_closing_ends_the_threads_also_after_an_exception(service):
    before = worker_threads()
    loader = service.loader(service.job(), transform=meeting(4), workers=4)
    next(loader)
    assert len(worker_threads() - before) == 4
    with pytest.raises(KeyError), loader:
        raise KeyError
    assert worker_threads() <= before
    with pytest.raises(InvalidError, match="closed"):
        loader.peek()


@pytest.mark.parametrize("workers", [0, -1, 257, 2.0, "2", True, None])
def test_a_bad_number_is_refused(service, workers):
    with pytest.raises(InvalidError, match="workers must be a whole number from 1 to 256"):
        service.loader("any", transform=jitter, workers=workers)


def test_workers_without_a_transform_are_refused(service):
    with pytest.raises(InvalidError, match="run `transform`, and there is none"):
        service.loader("any", workers=2)
