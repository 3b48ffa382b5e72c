"""No flipped bit is read, and the process has one bounded set of maps."""

import os

import numpy as np
import psutil
import pytest

from feedline_server.data import open_dataset
from feedline_server.data.cache import entries, maps
from feedline_server.data.cache.entries import Cache
from feedline_server.errors import Damaged, DataError

KEY = "0" * 32


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(maps, "trusted_until", lambda _: 0)
    cache = Cache(tmp_path)
    cache.build("shards", KEY, lambda folder: {"n": (folder / "data").write_bytes(b"abc")})
    return cache


def read(cache):
    return maps.mapped_file(cache, "shards", KEY, "data").read(bytes)


@pytest.mark.parametrize("name", ["data", "meta.json"])
def test_no_flipped_bit_goes_unnoticed(cache, name):
    path = cache.folder("shards", KEY) / name
    whole = path.read_bytes()
    for bit in range(0, 8 * len(whole), 3):
        path.write_bytes((int.from_bytes(whole, "big") ^ 1 << bit).to_bytes(len(whole), "big"))
        with pytest.raises(DataError, match=f"damaged: {path}"):
            read(cache)
    path.write_bytes(whole)
    assert (cache.verify("shards", KEY), read(cache)) == (None, b"abc")


def test_an_open_file_of_a_large_entry_stops_once_damage_is_found(cache, monkeypatch):
    monkeypatch.setattr(entries, "SMALL_ENTRY", 0)
    (cache.folder("shards", KEY) / "data").write_bytes(b"abd")
    file = maps.mapped_file(cache, "shards", KEY, "data")
    assert file.read(len) == 3
    assert "checksum" in cache.verify("shards", KEY)
    with pytest.raises(Damaged, match="checksum"):
        file.read(len)


def test_a_truncated_map_is_not_touched(cache):
    file = maps.mapped_file(cache, "shards", KEY, "data")
    assert bytes(file.read(memoryview)) == b"abc"
    os.truncate(file.path, 0)
    with pytest.raises(Damaged, match="data has 0 bytes in place of 3"):
        file.read(memoryview)


@pytest.mark.parametrize(("most", "expected"), [(1000, 4 + 5), (3, 3)])
def test_sources_share_the_maps_of_a_file_within_one_bound(own_bench, monkeypatch, most, expected):
    monkeypatch.setattr(maps, "MOST_MAPS", most)
    for file in range(4):
        own_bench.write(f"data/{file}.jsonl", [{"file": file, "kind": n} for n in range(5)])
    schema, manifests = own_bench.job({"a": {"path": "data", "expand": {"column": "kind"}}})
    datasets = [open_dataset(own_bench.cache, schema, each) for each in manifests.values()]
    for dataset in datasets * 2:
        assert dataset.take(np.arange(4), ["file"])["file"].to_pylist() == [0, 1, 2, 3]
    mapped = psutil.Process().memory_maps(grouped=False)
    assert sum(str(own_bench.cache.root) in each.path for each in mapped) == expected
