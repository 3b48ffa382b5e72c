"""Direct reads give the batches that the server would send, or give way to it."""

import logging
import os
import shutil
import subprocess
import sys
from itertools import islice
from operator import itemgetter

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import InvalidError, _gather
from feedline._rpc import direct


def batches(service, job, steps=6, **options):
    with service.loader(job, observe=True, start_step=0, **options) as loader:
        taken = list(islice(loader, steps))
        maps = {each.path for each in psutil.Process().memory_maps()}
    plain = [{name: np.asarray(value).tolist() for name, value in each.items()} for each in taken]
    return plain, maps


def reads_from(maps, folder):
    return any(path.startswith(str(folder)) for path in maps)


def cache_of(service):
    return next(service.folder.rglob("shards")).parent


def tokens(service, first=1, **keys):
    records = [
        {"ids": list(range(first + n, first + 2 * n + 9)), "mask": [n % 2] * 4 + [1] * (n + 5)}
        for n in range(20)
    ]
    return {"path": service.records(records), "tokens": "ids", "weight": 1, **keys}


def blobs(service):
    path = service.folder / "blobs.parquet"
    rows = [bytes([n + 1]) * (40_000 + n) for n in range(12)]
    pq.write_table(pa.table({"blob": rows, "n": range(12)}), path)
    return {"a": {"path": str(path)}}


def mixed_rows(service, **more):
    """Large text and bytes in two sources, beside small and empty values."""
    sources = {}
    for name in "ab":
        columns = {"text": [f"{name}é{n}" * 9000 * (n % 4) for n in range(9)], "n": range(9)}
        columns |= {"blob": [bytes([n]) * 50_001 for n in range(9)], "none": [""] * 9, **more}
        pq.write_table(
            pa.table(columns), path := service.folder / f"mixed{name}{len(more)}.parquet"
        )
        sources[name] = {"path": str(path)}
    return sources


@pytest.mark.parametrize("direct", [None, False])
@pytest.mark.parametrize(
    "more", [{}, {"maybe": [None, b"x" * 999_999, b""] * 3}], ids=["", "nulls"]
)
def test_large_rows_are_served_as_they_were_written(service, direct, more):
    sources = mixed_rows(service, **more)
    written = [row for each in sources.values() for row in pq.read_table(each["path"]).to_pylist()]
    with service.loader(service.job(sources=sources, batch_size=2), direct=direct) as loader:
        served = [
            dict(zip(batch, row, strict=True))
            for batch in islice(loader, 9)
            for row in zip(*batch.values(), strict=True)
        ]
    order = itemgetter("n", "text")
    assert sorted(served, key=order) == sorted(written, key=order)


def in_place(service):
    path = service.folder / "own.bin"
    np.arange(900, dtype="u2").tofile(path)
    return {"a": {"path": str(path), "format": "bin", "dtype": "uint16"}}


JOBS = {
    "masks": lambda s: {
        "mode": "binpack",
        "sources": {"a": tokens(s, loss_mask="mask"), "b": tokens(s)},
    },
    "two widths": lambda s: {
        "mode": "pack",
        "repack": True,
        "sources": {"a": tokens(s), "b": tokens(s, 70_000, weight=9)},
    },
    "in place": lambda s: {"mode": "pack", "sources": in_place(s)},
    "large rows": lambda s: {"sources": blobs(s), "seq_len": None},
}


@pytest.mark.parametrize("kind", JOBS)
def test_the_batches_are_the_same_from_memory_from_disk_and_from_the_server(
    service, monkeypatch, kind
):
    job = service.job(**{"seq_len": 32} | JOBS[kind](service))
    opened, real = [], direct._map
    monkeypatch.setattr(direct, "_map", lambda file: opened.append(file) or real(file))
    sent, _ = batches(service, job, direct=False)
    assert not opened
    assert batches(service, job)[0] == sent
    assert opened
    faults = iter(range(10**9))
    monkeypatch.setattr(_gather, "major_faults", lambda: next(faults))
    assert batches(service, job)[0] == sent


def test_a_path_says_where_the_cache_is_mounted(service, tmp_path):
    job = service.job(mode="pack", seq_len=32, sources={"a": tokens(service, 5)})
    mount = shutil.copytree(cache_of(service), tmp_path / "mount")
    got, maps = batches(service, job, direct=mount)
    assert got == batches(service, job, direct=False)[0]
    assert reads_from(maps, mount)


@pytest.mark.parametrize("fault", ["missing", "another file"])
def test_a_reader_that_cannot_open_the_files_is_sent_its_batches(service, tmp_path, caplog, fault):
    job = service.job(mode="pack", seq_len=32, sources={"a": tokens(service, 6)})
    if fault == "another file":
        for path in shutil.copytree(cache_of(service), tmp_path / "mount").rglob("*.arrow"):
            path.write_bytes(bytes(path.stat().st_size))
    with caplog.at_level(logging.WARNING, "feedline"):
        got, maps = batches(service, job, direct=tmp_path / "mount")
    assert got == batches(service, job, direct=False)[0]
    assert not reads_from(maps, tmp_path)
    assert "Direct reads have stopped" in caplog.text


def test_a_file_that_goes_in_mid_run_costs_no_step(service, tmp_path):
    job = service.job(mode="pack", seq_len=32, sources={"a": tokens(service, 7)})
    mount = shutil.copytree(cache_of(service), tmp_path / "mount")
    with service.loader(job, direct=mount) as loader:
        got = [next(loader)["input_ids"].tolist()]
        shutil.rmtree(mount)
        got += [batch["input_ids"].tolist() for batch in islice(loader, 299)]
    assert got == [each["input_ids"] for each in batches(service, job, 300, direct=False)[0]]


def test_a_reader_on_another_machine_is_sent_its_batches(service, monkeypatch):
    job = service.job(mode="pack", seq_len=32, sources={"a": tokens(service, 8)})
    monkeypatch.setattr(direct, "machine_id", lambda: "elsewhere")
    monkeypatch.setattr(direct, "_map", None)
    assert len(batches(service, job)[0]) == 6


def test_a_platform_without_posix_maps_loads_the_client_and_is_sent_its_batches(monkeypatch):
    code = "import sys; sys.modules['resource'] = None; from feedline import Loader"
    subprocess.run([sys.executable, "-c", code], check=True)
    monkeypatch.delattr("mmap.MAP_SHARED")
    assert direct.direct_request(None) is None
    with pytest.raises(InvalidError, match="Remove `direct`"):
        direct.direct_request("cache")


def test_what_is_no_folder_is_refused(service):
    with pytest.raises(InvalidError, match="direct must be"):
        service.loader("any", direct=1.5)


def test_a_cold_file_is_read_exactly_and_never_where_a_thread_may_not_wait(tmp_path):
    path = tmp_path / "tokens"
    path.write_bytes(content := np.random.default_rng(0).bytes(4 << 20))
    file = _gather.FileId(str(path), len(content), path.stat().st_mtime_ns)
    descriptor = file.open()
    os.fsync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)
    starts = np.arange(40) * 100_000
    slices = _gather.Slices(
        [_gather.Region(memoryview(direct._map(file)).cast("B"), file)],
        np.array([starts * 0, starts, starts + 5000]),
    )
    gatherer = _gather.Gatherer()
    if not gatherer.is_cold(slices):
        pytest.skip("this file system keeps its files in memory")
    with pytest.raises(_gather.NotInMemory):
        gatherer.gather(slices, may_wait=False)
    assert gatherer.gather(slices) == b"".join(content[at : at + 5000] for at in starts)
    assert gatherer.gather(slices, may_wait=False) == b"".join(slices.views())
    os.truncate(path, 1000)
    with pytest.raises(OSError, match="not the file"):
        _gather.read(slices)


def test_many_slices_of_any_length_and_place_are_joined_as_few_are(monkeypatch):
    monkeypatch.setattr(_gather, "_VIEW_REACH", 1000)
    chance = np.random.default_rng(0)
    regions = [_gather.Region(memoryview(chance.bytes(size))) for size in (0, 3000, 5000)]
    numbers, starts = chance.integers(1, 3, 3000), chance.integers(2960, size=3000)
    table = np.array([numbers, starts, starts + chance.integers(41, size=3000)])
    slices = _gather.Slices(regions, table)
    assert _gather.Gatherer().gather(slices, b"<", b">") == b"".join([b"<", *slices.views(), b">"])
    assert _gather.Gatherer().gather(slices) == b"".join(slices.views())
