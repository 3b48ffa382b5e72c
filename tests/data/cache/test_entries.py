"""Keys outlast a new format, and each entry's version selects its reader."""

import os

import pytest

from feedline_server.data.cache import entries
from feedline_server.data.cache.entries import Cache, cache_key
from feedline_server.errors import DataError

OLD, NEW = "0" * 32, "1" * 32


@pytest.fixture
def cache(tmp_path):
    cache = Cache(tmp_path)
    cache.build("shards", OLD, lambda _: {})
    return cache


def test_a_new_format_moves_no_key_and_reads_the_old_one(cache, monkeypatch):
    key = cache_key("a", 1)
    monkeypatch.setattr(entries, "FORMAT_VERSION", 3)
    cache.build("shards", NEW, lambda _: {"version": 3})
    assert cache_key("a", 1) == key
    assert [cache.reader("shards", k, {1: "old", 3: "new"}) for k in (OLD, NEW)] == ["old", "new"]
    assert cache.reader("shards", NEW, {1: "unchanged"}) == "unchanged"
    monkeypatch.undo()
    with pytest.raises(DataError, match="has format version 3"):
        cache.meta("shards", NEW)


def test_only_a_touch_counts_as_a_use(cache):
    folder = cache.folder("shards", OLD)
    os.utime(folder, (0, 0))
    assert cache.has("shards", OLD)
    assert folder.stat().st_mtime == 0
    assert cache.touch("shards", OLD)
    assert folder.stat().st_mtime > 0


def test_locks_and_strangers_are_no_entries(cache):
    (cache.root / "shards" / "notes").mkdir()
    cache.folder("shards", NEW).with_suffix(".lock").touch()
    assert list(cache.entries()) == [cache.folder("shards", OLD)]
