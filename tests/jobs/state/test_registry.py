"""A replica whose store has gone silent."""

from contextlib import closing

import pytest

from feedline_server.data import PathResolver
from feedline_server.errors import StoreUnavailable, Unavailable
from feedline_server.jobs.state.registry import Registry
from feedline_server.jobs.state.run_state import RunState


def test_readers_are_sent_on_without_asking_a_store_that_is_silent(
    prepared, redis_server, tmp_path
):
    cache, events = prepared
    registry = Registry(redis_server.url, cache, PathResolver(tmp_path))
    with closing(registry.store):
        job = registry.insert("job", events, RunState())
        redis_server.pause()
        with pytest.raises(StoreUnavailable):
            registry.ping()
        redis_server.resume()
        with pytest.raises(Unavailable, match=r"The store at .* is unavailable"):
            registry.get_for_reader("job")
        registry.ping()
        assert registry.get_for_reader("job") is job
