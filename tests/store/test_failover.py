"""Redis when another server becomes the primary."""

import socket
from contextlib import closing, suppress

import pytest
import redis

from feedline import Control, Loader
from feedline_server import embedded
from feedline_server.errors import StoreError, StoreUnavailable
from feedline_server.store import open_store
from tests.support import free_port, wait_until
from tests.support.redis_server import RedisServer
from tests.support.sentinel import SERVICE, Sentinel
from tests.support.servers import replay, take, write_rows


@pytest.fixture(scope="module")
def sentinel(tmp_path_factory):
    with Sentinel(tmp_path_factory.mktemp("sentinel")) as sentinel:
        yield sentinel


@pytest.mark.parametrize(
    "call",
    [lambda store: store.read("job"), lambda store: store.commit("job", "u", 0, "stale")],
    ids=["read", "write"],
)
def test_a_demoted_primary_is_left_for_the_one_that_has_its_name(
    redis_server, tmp_path, monkeypatch, call
):
    look_up, named = socket.getaddrinfo, redis_server

    def resolve(host, port, *rest):
        return look_up("127.0.0.1", named.port if host == "primary" else port, *rest)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with RedisServer(tmp_path) as promoted, closing(open_store("redis://primary")) as store:
        store.create("job", "u", "old", [])
        with closing(open_store(promoted.url)) as other:
            other.create("job", "u", "new", [])
        redis_server.command("REPLICAOF", "127.0.0.1", free_port())
        named = promoted
        with pytest.raises(StoreUnavailable, match="read only"):
            call(store)
        assert store.read("job").state == "new"


def test_sentinels_may_be_down_and_have_a_password_of_their_own(sentinel):
    sentinel.sentinel.command("ACL", "SETUSER", "watcher", "on", ">p@ss", "+@all")
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.sentinel.port}"
    url = f"redis+sentinel://{hosts}/{SERVICE}/3?sentinel_username=watcher&sentinel_password="
    with closing(open_store(url + "p%40ss")) as store:
        assert store.create("job", "u", "", [])
    with closing(open_store(sentinel.primary.url.removesuffix("0") + "3")) as store:
        assert store.names() == ["job"]
    with (
        closing(open_store(url + "hunter2")) as store,
        pytest.raises(StoreUnavailable, match="password") as caught,
    ):
        store.ping()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("rest", ["", "/", "/name/x", ",/name", "/name?colour=red"])
def test_a_bad_sentinel_url_is_refused_with_the_right_form(rest):
    with pytest.raises(StoreError, match=r"redis\+sentinel://\[:PASSWORD@\]HOST"):
        open_store(f"redis+sentinel://127.0.0.1:{free_port()}{rest}")


def test_a_loader_trains_through_a_failover(sentinel, tmp_path):
    sources = {name: {"path": write_rows(tmp_path, name, 40), "weight": 1} for name in "ab"}
    job = {"name": "job", "batch_size": 4, "sources": sources}
    with (
        embedded(job, store=sentinel.url, cache=tmp_path / "cache") as server,
        Loader(server.address, "job", rank=0, world_size=1, format="numpy") as loader,
    ):
        batches = take(loader, 20)
        loader.change(weights={"a": 3, "b": 1})
        sentinel.primary.command("SET", "replicated", 1)
        wait_until(lambda: sentinel.replica.command("GET", "replicated"), "the replica")
        sentinel.fail_over()
        batches += take(loader, Control(server.url).status("job")["horizon"] - loader.step + 20)
        loader.change(weights={"a": 0, "b": 1})
        batches += take(loader, 20)
        assert batches == replay(server.address, "job", len(batches))
    assert all(row.startswith("b") for row in batches[-1])


def test_an_old_primary_that_still_takes_writes_is_left(tmp_path):
    with Sentinel(tmp_path) as sentinel, closing(open_store(sentinel.url)) as store:
        sentinel.sentinel.command("SENTINEL", "FAILOVER", SERVICE)

        def is_promoted():
            with suppress(redis.ConnectionError):  # A promotion closes every connection.
                return sentinel.replica.command("INFO")["role"] == "master"

        wait_until(is_promoted, "the promotion")
        sentinel.replica.command("HSET", "feedline:{promoted}:job", "uid", "u")
        sentinel.primary.command("ACL", "SETUSER", "default", "-replicaof", "-slaveof")

        def names():
            with suppress(StoreUnavailable):
                store.ping()
                return store.names()

        assert wait_until(names, "the new primary") == ["promoted"]
