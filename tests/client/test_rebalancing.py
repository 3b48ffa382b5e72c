"""Readers that spread over replicas again, with the time between their comparisons cut short."""

import socket
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from feedline import Loader
from feedline._rpc import rebalancing
from feedline._rpc.channel import FailoverChannel
from feedline_server import embedded
from feedline_server.jobs.state import run_state
from tests.support import free_port, wait_until
from tests.support.servers import replay, write_rows
from tests.support.service import together

RANKS = 4


@pytest.fixture(autouse=True)
def comparisons(monkeypatch):
    """Whether each comparison so far has found a replica to move to."""
    found, less_busy = [], rebalancing.less_busy

    def noting(*arguments):
        found.append(bool(destination := less_busy(*arguments)))
        return destination

    monkeypatch.setattr(rebalancing, "less_busy", noting)
    monkeypatch.setattr(rebalancing, "MEAN_INTERVAL", 0.5)
    monkeypatch.setattr("feedline._rpc.prefetcher._REPORT_EVERY", 0.02)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rebalancing")


@pytest.fixture(scope="module")
def job(folder):
    sources = {"a": {"path": write_rows(folder, "a", 100)}}
    return {"name": "job", "batch_size": RANKS, "sources": sources}


@pytest.fixture
def replica(job, folder, redis_server):
    shared = {"store": redis_server.url, "cache": folder / "cache"}
    return lambda port, **keys: embedded(job | keys.pop("job", {}), grpc_port=port, **shared | keys)


@contextmanager
def training(address):
    """A function that takes a step on all ranks. In the end, the steps must equal the replay."""
    batches = []
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(Loader(address, "job", rank=rank, world_size=RANKS, format="numpy"))
            for rank in range(RANKS)
        ]
        yield lambda: batches.extend(together(ranks, 1)) or True
    assert batches == replay(address, "job", len(batches))


def readers(server):
    metrics = httpx.get(f"{server.url}/metrics", verify=False).text
    return float(metrics.partition("\nfeedline_readers ")[2].split()[0])


@pytest.mark.parametrize(
    ("form", "most_listed"),
    # gRPC treats `ipv4:` as it does a DNS name with those addresses. A large run is kept in groups.
    [("{},{}", 64), ("ipv4:{},{}", 64), ("{},{}", 2)],
    ids=["list", "one name", "large run"],
)
def test_readers_spread_to_a_replica_that_comes_later_and_then_stay(
    replica, comparisons, caplog, monkeypatch, form, most_listed
):
    monkeypatch.setattr(run_state, "MOST_LISTED", most_listed)
    monkeypatch.setattr(run_state.RunState, "first_release_is_gone", lambda *_: True)
    ports = free_port(), free_port()
    address = form.format(*(f"127.0.0.1:{port}" for port in ports))
    if address.startswith("ipv4:"):
        monkeypatch.setattr(FailoverChannel, "_address", lambda *_: address)
    with ExitStack() as servers:
        first = servers.enter_context(replica(ports[0]))
        with training(first.address if address.startswith("ipv4:") else address) as step:
            step()
            assert readers(first) == RANKS
            second = servers.enter_context(replica(ports[1]))

            def has_settled():
                return readers(first) == readers(second) and not any(comparisons[-2 * RANKS :])

            wait_until(lambda: step() and has_settled(), "the readers to spread")
            run = httpx.get(f"{second.url}/v1/jobs/job").json()["run"]
            assert run["generation"] == 1
            stored = second.operations.registry.get("job").snapshot.run_state.run
            assert stored.grouped == (most_listed < RANKS)
    assert [record.message for record in caplog.records if record.levelname != "INFO"] == []


@pytest.mark.parametrize("other", ["frozen", "full", "another job", "another token"])
def test_nobody_moves_to_a_replica_that_cannot_take_them(
    replica, comparisons, caplog, monkeypatch, other
):
    monkeypatch.setattr(rebalancing, "_TOLERANCE", 1)  # Nobody moves until the other is set up.
    port = free_port()
    start = {
        "frozen": lambda: socket.create_server(("127.0.0.1", port)),
        "full": lambda: replica(port, max_readers=1),
        "another job": lambda: replica(port, store=None, job={"seed": 7}),
        "another token": lambda: replica(port, token="secret"),
    }[other]
    with replica(free_port()) as home, training(f"{home.address},127.0.0.1:{port}") as step:
        step()
        with start() as server, ExitStack() as stack:
            if other == "full":
                observer = Loader(
                    server.address, "job", rank=0, world_size=1, observe=True, format="numpy"
                )
                next(stack.enter_context(observer))
            comparisons.clear()
            wait_until(lambda: step() and len(comparisons) > RANKS, "comparisons")
            assert not any(comparisons)
            assert readers(home) == RANKS
    assert [record.message for record in caplog.records if record.name == "feedline"] == []


def test_a_large_run_makes_few_comparisons_a_second_and_none_while_it_launches():
    intervals = [rebalancing.interval(4096) for _ in range(4096)]
    assert 60 < min(intervals) < max(intervals) < 200
    assert len({round(seconds) for seconds in intervals}) > 100
