"""The promises of the design, each held through a real server and real gRPC."""

from collections import Counter

import pytest

from feedline import ConflictError, UnavailableError
from tests.support import wait_until
from tests.support.servers import replay, take
from tests.support.service import Service, drawn, together


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service")) as server:
        yield server


@pytest.mark.parametrize("world_size", [1, 2, 8])
def test_deterministic_for_any_job_name_and_world_size(service, world_size):
    reference = replay(service.address, service.job(), 20)
    with service.ranks(service.job(), world_size) as ranks:
        assert together(ranks, 20) == reference


def test_deterministic_order_goes_by_the_seed(service):
    first, second = (replay(service.address, service.job(seed=seed), 3) for seed in (1, 2))
    assert first != second


def test_once_per_epoch_whatever_the_weights_do(service):
    job, batches = service.job(), []
    with service.loader(job) as loader:
        for weight in (5, 0, 0.2, 1):
            step = service.reweight(job, a=weight, b=1)
            batches += take(loader, step + 6 - len(batches))
    for source, size in ("a", 40), ("b", 24):
        times = Counter({f"{source}{n}": 0 for n in range(size)})
        for batch in batches:  # Within a step, rows come in no particular order.
            times.update(drawn([batch], source))
            assert max(times.values()) - min(times.values()) <= 1
        assert min(times.values()) >= 2


def test_once_per_epoch_in_a_new_order_each_time(service):
    batches = replay(service.address, service.job({"a": 40}), 15)
    epochs = {tuple(drawn(batches[at : at + 5], "a")) for at in (0, 5, 10)}
    assert [len(set(epoch)) for epoch in epochs] == [40] * 3


def test_exact_mixture_at_every_step(service):
    job = service.job()
    service.reweight(job, a=0.97, b=0.03)
    count = 0
    for steps, batch in enumerate(replay(service.address, job, 300), 1):
        count += len(drawn([batch], "b"))
        assert abs(count - 0.03 * 8 * steps) <= 2


def test_exact_mixture_honours_a_weight_of_a_millionth(service):
    job = service.job()
    service.reweight(job, a=1 - 1e-6, b=1e-6)
    with service.loader(job, start_step=10**7 - 1) as loader:
        next(loader)
    assert abs(service.status(job)["sources"]["b"]["drawn"] - 80) <= 2


def test_atomic_change_on_ranks_at_different_depths(service):
    job = service.job()
    service.reweight(job, a=1, b=0)
    with service.ranks(job, 2) as (fast, slow):
        seen = [take(fast, 1), take(slow, 1)]
        seen[0] += take(fast, 30)
        step = service.reweight(job, a=0, b=1)
        for batches, rank in zip(seen, (fast, slow), strict=True):
            batches.extend(take(rank, step + 5 - len(batches)))
            assert not drawn(batches[:step], "b")
            assert not drawn(batches[step:], "a")


def test_atomic_change_refuses_a_checkpoint_that_the_log_no_longer_gives(service):
    job = service.job()
    with service.loader(job) as loader:
        take(loader, 30)
        state = loader.state_dict()
    with service.loader(job, start_step=2) as loader:
        next(loader)
    assert service.reweight(job, a=1, b=9) == 3
    with service.loader(job) as loader, pytest.raises(ConflictError, match="below step 30"):
        loader.load_state_dict(state)


def test_durable_change_and_exact_resume_across_sigkill(tmp_path, store_url):
    with Service(tmp_path, "--store", store_url) as server:
        job = server.job()
        with server.ranks(job, 2) as ranks:
            batches = together(ranks, 10)
            step = server.reweight(job, a=0, b=1)
            server.kill()
            server.start()
            batches += together(ranks, step + 10)
        assert drawn(batches[step - 1 : step], "a")
        assert not drawn(batches[step:], "a")
        assert batches == replay(server.address, job, len(batches))
        assert server.status(job)["cursor"] == len(batches)


def test_durable_change_replays_at_its_step_after_a_rollback(service):
    job = service.job()
    with service.loader(job) as loader:
        take(loader, 2)
        state = loader.state_dict()
        step = service.reweight(job, a=1, b=7)
        first = take(loader, step + 5)
        loader.load_state_dict(state)
        assert take(loader, step + 5) == first


def test_exact_resume_from_every_step_of_three_epochs(service):
    job = service.job(batch_size=16)
    service.reweight(job, step=5, a=1, b=3)
    with service.loader(job) as loader:
        saved = [(loader.state_dict(), next(loader)["id"]) for _ in range(14)]
    for step, (state, _) in enumerate(saved[:12]):
        with service.loader(job) as loader:
            loader.load_state_dict(state)
            assert take(loader, 2) == [rows for _, rows in saved[step : step + 2]]
            assert loader.state_dict() == saved[step + 2][0]


def test_lockstep_to_the_end_of_a_job(service):
    job = service.job({"a": 43}, epochs=1)
    with service.ranks(job, 4) as ranks:
        together(ranks, 1)
        assert [len(take(rank, 100)) for rank in ranks] == [4] * 4
    status = service.status(job)
    assert (status["state"], status["cursor"]) == ("finished", 5)
    assert status["sources"]["a"]["skipped"] == {"unserved_at_end": 3}


def test_lockstep_makes_a_lost_server_an_error_and_not_an_end(tmp_path):
    with Service(tmp_path) as server:
        job = server.job()
        loader = server.loader(job, timeout=1.5)
        next(loader)
        wait_until(lambda: server.status(job)["horizon"] > 1, "a lease")
    with pytest.raises(UnavailableError, match=server.address):
        take(loader, 10**6)
    with pytest.raises(UnavailableError, match="No progress"):
        loader.close()
