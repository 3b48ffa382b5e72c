"""A store that has lost a job is refused under any of its names, and no other store is."""

import gc
import weakref
from contextlib import closing, contextmanager

import pytest

from feedline import FeedlineError
from feedline_server import embedded
from feedline_server.data import Cache, PathResolver
from feedline_server.errors import Conflict
from feedline_server.jobs.state.registry import Registry
from feedline_server.spec.base import parse
from feedline_server.spec.job import JobSpec
from feedline_server.util.hashing import json_hash
from tests.support import wait_until
from tests.support.redis_server import RedisServer
from tests.support.sentinel import Sentinel
from tests.support.servers import write_rows


@pytest.fixture
def spec(tmp_path):
    sources = {"a": {"path": write_rows(tmp_path, "a", 8)}}
    return parse(JobSpec, {"name": "job", "batch_size": 4, "sources": sources})


@pytest.fixture
def opened(tmp_path):
    @contextmanager
    def open_registry(url):
        registry = Registry(str(url), Cache(tmp_path / "cache"), PathResolver(tmp_path))
        with closing(registry.store):
            yield registry

    return open_registry


@pytest.fixture
def server(tmp_path_factory):
    """A Redis with a second name, which no address gives away."""
    folder = tmp_path_factory.mktemp("unix")
    with RedisServer(folder, "--unixsocket", "socket") as server:
        server.socket_url = f"unix://{folder}/socket"
        yield server


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("name", ["127.0.0.1:{}", "localhost:{}/", "LocalHost:{}?db=0"])
def test_another_spelling_of_the_address_is_refused(server, opened, spec, tmp_path, name, released):
    with opened(server.url) as registry:
        registry.create(spec)
        folder = registry.mirror("job").folder
    assert folder.parent.name == json_hash(f"127.0.0.1:{server.port}/0", 6)
    if released:
        folder.parent.with_suffix(".aliases").unlink()
    server.command("FLUSHALL")
    server.kill()
    server.start()
    with opened("redis://" + name.format(server.port)) as registry:
        with pytest.raises(Conflict, match=f"feedline restore {folder.parent}`"):
            registry.check_none_lost()
        with pytest.raises(Conflict, match="has lost it"):
            registry.create(spec)


def test_another_way_to_the_same_process_is_refused_until_the_job_is_given_up(
    server, opened, spec, tmp_path
):
    with opened(server.url) as registry:
        registry.create(spec)
    server.command("FLUSHALL")
    options = {"store": server.socket_url, "cache": tmp_path / "cache"}
    for _ in range(2):
        with pytest.raises(FeedlineError, match="has lost it"), embedded(**options):
            pass
        server.kill()  # What was once found is remembered, though the process is another.
        server.start()
    with embedded(fresh=True, **options), opened(server.url) as registry:
        assert registry.lost() == []


def test_sentinels_and_their_primary_are_one_store(opened, spec, tmp_path):
    with Sentinel(tmp_path) as sentinel:
        with opened(sentinel.primary.url) as registry:
            registry.create(spec)
        sentinel.primary.command("FLUSHALL")
        with opened(sentinel.url) as registry:
            assert registry.lost() == ["job"]


def test_other_stores_may_share_the_cache(server, redis_server, opened, spec, tmp_path):
    bare = server.url.removesuffix("/0")
    urls = f"{bare}?db=1", server.url, f"{bare}/2", redis_server.url, tmp_path / "state.db"
    folders = set()
    for url in urls * 2:
        with opened(url) as registry:
            registry.check_none_lost()
            registry.create(spec)
            folders.add(registry.mirror("job").folder)
    assert len(folders) == len(urls)


def test_a_job_deleted_under_one_name_is_not_lost_under_another(server, opened, spec):
    with opened(server.url) as first, opened(server.socket_url) as second:
        first.create(spec)
        second.get("job")
        second.delete("job")
        assert first.lost() == second.lost() == []


def test_a_server_lets_go_of_a_job_that_was_deleted_elsewhere(opened, spec, tmp_path):
    store = tmp_path / "state.db"
    with embedded(store=store, cache=tmp_path / "cache", no_prepare=True) as server:
        server.operations.registry.create(spec, tmp_path)
        handle = weakref.ref(server.operations.registry.get("job"))
        with opened(store) as other:
            other.delete("job")
        wait_until(lambda: (gc.collect(), handle() is None)[1], "the handle to be dropped")
