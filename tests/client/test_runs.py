"""Checkpoints, the cursor, and who may train on a job."""

import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from feedline import ConflictError, Control, InvalidError
from feedline._rpc.channel import FailoverChannel
from tests.support import wait_until
from tests.support.servers import replay, take
from tests.support.service import together


def crash(loaders):
    """Lose the connections without a word, as a killed process does."""
    loaders.clear()  # A loader that is collected hangs up without leaving its run.
    gc.collect()


def test_a_state_counts_steps_yielded_and_not_those_prefetched(service):
    job = service.job()
    with service.loader(job) as loader:
        take(loader, 3)
        wait_until(lambda: service.status(job)["horizon"] > 4, "a lease ahead")
        state = loader.state_dict()
        take(loader, 20)
    with service.loader(job) as loader:
        loader.load_state_dict(state)
        assert take(loader, 1) == replay(service.address, job, 1, 3)


def test_a_state_restores_at_any_world_size(service):
    job = service.job()
    with service.ranks(job, 4) as ranks:
        together(ranks, 5)
        state = ranks[0].state_dict()
        assert all(rank.state_dict() == state for rank in ranks)
        reference = together(ranks, 6)
    for world_size in (2, 8):
        with service.ranks(job, world_size) as ranks:
            for rank in ranks:
                rank.load_state_dict(state)
            assert together(ranks, 6) == reference


@pytest.mark.parametrize(
    ("keys", "named"),
    [({"seed": 1}, "seed"), ({"batch_size": 4}, "batch_size"), ({"sizes": {"a": 43}}, "'a'")],
)
def test_the_state_of_another_job_is_refused_with_what_differs(service, keys, named):
    with service.loader(service.job()) as loader:
        state = loader.state_dict()
    with service.loader(service.job(**keys)) as loader, pytest.raises(ConflictError, match=named):
        loader.load_state_dict(state)


@pytest.mark.parametrize("state", [None, {}, {"step": 1, "job": "x"}, {"step": -1, "job": "a:b:0"}])
def test_what_is_no_state_is_refused(service, state):
    with service.loader("any") as loader, pytest.raises(InvalidError, match="state"):
        loader.load_state_dict(state)


def test_a_change_after_a_clean_close_lands_at_the_cursor(service):
    job = service.job()
    with service.loader(job, start_step=49_990) as loader:
        take(loader, 10)
    assert service.reweight(job, a=1, b=2) == 50_000


def test_a_change_after_a_rollback_lands_just_past_it(service):
    job = service.job()
    with service.loader(job, start_step=5_000) as loader:
        next(loader)
        loader.seek(1_000)
        next(loader)
        assert 1_000 < service.reweight(job, a=1, b=2) < 1_020


def test_a_step_that_raised_is_not_finished(service):
    job = service.job()

    def train():
        with service.loader(job) as loader:
            take(loader, 3)
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train()
    assert service.status(job)["cursor"] == 2


def test_ranks_that_restart_apart_after_a_crash_start_at_one_step(service):
    job = service.job()
    old = [service.loader(job, rank=rank, world_size=4) for rank in range(4)]
    together(old, 6)
    wait_until(lambda: service.status(job)["cursor"] == 5, "the cursor")
    crash(old)
    with service.ranks(job, 2) as (early, late):
        halves = take(early, 10), take(late, 10)
    assert [a + b for a, b in zip(*halves, strict=True)] == replay(service.address, job, 10, 5)
    assert service.status(job)["cursor"] == 15


def test_a_second_script_is_refused_and_moves_nothing(service):
    job = service.job()
    with service.loader(job) as loader, service.loader(job) as second, ThreadPoolExecutor() as pool:
        batches = take(loader, 4)
        wait_until(lambda: service.status(job)["cursor"] == 3, "the cursor")
        asked = pool.submit(next, second)
        while not wait([asked], timeout=0.2).done:
            batches += take(loader, 1)
        with pytest.raises(ConflictError, match="observe=True"):
            asked.result()
    assert batches == replay(service.address, job, len(batches))
    assert service.status(job)["cursor"] == len(batches)


def test_a_change_after_a_look_at_earlier_steps_warns_and_can_be_cancelled(service):
    job, control = service.job(), Control(service.url)
    with service.loader(job, start_step=990) as loader:
        take(loader, 10)
        state = loader.state_dict()
    with service.loader(job, start_step=0) as loader:
        take(loader, 3)
    change = control.set_weights(job, {"a": 1, "b": 2})
    assert change["step"] == 3
    assert re.search("up to step 1000.*`cancel`", change["warnings"][0])
    with service.loader(job) as loader:
        with pytest.raises(ConflictError, match=f"change {change['id']} at step 3"):
            loader.load_state_dict(state)
        control.cancel(job, change["id"])
        loader.load_state_dict(state)
        assert take(loader, 1) == replay(service.address, job, 1, 1000)


def test_a_rank_that_reads_all_before_its_peer_starts_finishes_the_job(service):
    job = service.job(steps=50)
    for rank in range(2):
        with service.loader(job, rank=rank, world_size=2) as loader:
            assert len(take(loader, 99)) == 50
    status = service.status(job)
    assert (status["cursor"], status["state"]) == (50, "finished")


def test_a_reader_whose_run_is_over_raises_and_can_resume_from_a_checkpoint(service, monkeypatch):
    spec = service.spec()
    job = service.submit(spec)["name"]
    with service.loader(job) as loader:
        state = loader.state_dict()
        first = take(loader, 3)
        # It must not reconnect while there is no job.
        resubmitted, connect = threading.Event(), FailoverChannel.connect
        monkeypatch.setattr(
            FailoverChannel,
            "connect",
            lambda *given: resubmitted.wait() and connect(*given),
        )
        service.rest("DELETE", f"/v1/jobs/{job}")
        service.submit(spec)
        resubmitted.set()
        with pytest.raises(ConflictError, match="run is over"):
            take(loader, 10**6)
        loader.load_state_dict(state)
        assert take(loader, 3) == first


def test_a_stalled_reader_holds_up_none_of_63_others(service):
    job = service.job(batch_size=64)
    with service.ranks(job, 64, start_step=0) as ranks, ThreadPoolExecutor(64) as threads:
        list(threads.map(next, ranks))
        assert {len(steps) for steps in threads.map(lambda r: take(r, 30), ranks[1:])} == {30}
        assert service.rest("GET", "/healthz").is_success
        assert service.status(job)["cursor"] == 0
