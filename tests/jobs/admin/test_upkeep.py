"""A damaged cache is never served: it is built again, or its job stops and names the file."""

import json
import os
import shutil
import threading
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil
import pytest

from feedline import Control, FeedlineError, InvalidError
from feedline_server import embedded
from feedline_server.data import Cache
from feedline_server.jobs.admin import pins
from feedline_server.jobs.admin.prune import prune
from feedline_server.jobs.state.journal import creation, encode_event
from feedline_server.spec.job import JobSpec
from tests.support import wait_until
from tests.support.servers import write_rows
from tests.support.service import Service

PACK = {"mode": "pack", "seq_len": 64, "tokenizer": "bytes"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("upkeep"), "--cache", "cache", "--store", "s.db") as own:
        yield own


def texts(server, word, count=300):
    return server.records([{"text": f"{word} {n} " * 9, "kind": n % 2} for n in range(count)])


def tokens(loader, steps):
    return [batch["input_ids"].tolist() for batch in islice(loader, steps)]


def replayed(server, job, steps=20, **options):
    with server.loader(job, observe=True, start_step=0, **options) as loader:
        return tokens(loader, steps)


def layout_of(server, job):
    pin = Control(server.url).export(job)["journal"][1]["members"]["a"]["pin"]
    return server.folder / "cache" / "layouts" / pin["layout"]


def flip(path):
    """As a disk would do it, with no new time."""
    before = path.stat()
    with path.open("r+b") as file:
        first = file.read(1)[0]
        file.seek(0)
        file.write(bytes([first ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_lost_cache_is_rebuilt_with_every_source_that_the_job_has_had(server):
    sources = {"a": {"path": texts(server, "first"), "expand": {"column": "kind"}}}
    job, control = server.job(sources=sources, eval_fraction=0.2, **PACK), Control(server.url)
    for step, word in ((5, "added"), (10, "swapped")):
        control.change(job, step=step, sources={"b": {"path": texts(server, word), "weight": 1}})
        wait_until(lambda: control.changes(job)[-1]["state"] == "scheduled", "the change")
    expected = replayed(server, job)
    for kind in ("shards", "layouts"):
        (server.folder / "cache" / kind).rename(server.folder / f"lost-{kind}")
    assert replayed(server, job) == expected
    wait_until(lambda: server.status(job)["state"] == "ready", "the job to be ready")
    assert not pins.verify(Cache(server.folder / "cache"), str(server.folder / "s.db")).damaged
    assert not list((server.folder / "cache").rglob("*.lock"))


@pytest.mark.parametrize("name", ["segments.bin", "bounds.bin", "000000.arrow"])
def test_a_mapped_file_that_is_truncated_is_rebuilt_for_the_next_frame(server, name):
    job = server.job(sources={"a": {"path": texts(server, name)}}, steps=20, **PACK)
    with server.loader(job) as loader:
        expected = tokens(loader, 20)
    folder = shards_of(server, job)[0] if name.endswith(".arrow") else layout_of(server, job)
    os.truncate(folder / name, 0)
    assert replayed(server, job) == expected


def test_damage_that_verify_finds_stops_an_open_job_until_its_data_is_back(server):
    path = Path(texts(server, "gone"))
    job, other = server.job(sources={"a": {"path": str(path)}}, **PACK), server.job()
    expected, layout, content = replayed(server, job), layout_of(server, job), path.read_bytes()
    path.write_bytes(content.upper().replace(b"TEXT", b"text"))
    flip(layout / "segments.bin")
    shutil.rmtree(*shards_of(server, job))
    report = pins.verify(Cache(server.folder / "cache"), str(server.folder / "s.db"))
    assert [damage.jobs for damage in report.damaged] == [[job], [job]]
    with pytest.raises(FeedlineError, match=f"{path.name} has changed"):
        replayed(server, job)
    assert server.status(job)["state"] == "failed"
    assert path.name in server.status(job)["error"]
    assert server.status(other)["state"] == "ready"
    path.write_bytes(content)
    assert replayed(server, job) == expected
    wait_until(lambda: server.status(job)["state"] == "ready", "the job to be ready")


def shards_of(server, job):
    pin = Control(server.url).export(job)["journal"][1]["members"]["a"]["pin"]
    return [server.folder / "cache" / "shards" / file["shard"] for file in pin["files"]]


def test_the_scan_finds_damage_that_no_reader_has_met(server):
    job = server.job(sources={"a": {"path": texts(server, "scanned")}}, **PACK)
    file = layout_of(server, job) / "segments.bin"
    whole = file.read_bytes()
    flip(file)
    wait_until(lambda: server.log.read_text().count(f"{file} does not match"), "the scan")

    def is_rebuilt():
        with suppress(FileNotFoundError):  # Its folder is being replaced.
            return file.read_bytes() == whole

    wait_until(is_rebuilt, "the rebuilding")


def lose_an_entry_and_see_it_rebuilt(server, folder):
    sources = {"a": {"path": write_rows(folder, "a", 4)}}
    job = server.operations.registry.create(JobSpec(name="j", batch_size=2, sources=sources))
    wait_until(lambda: job.snapshot.journal.prepared, "the job to be prepared")
    (shard,) = Cache(folder / "cache").entries("shards")
    shard.rename(folder / "lost")
    wait_until(shard.exists, "the rebuilding")


def test_a_job_that_cannot_be_opened_keeps_no_other_from_being_rebuilt(tmp_path, caplog):
    with embedded(store=None, cache=tmp_path / "cache", data_roots=[tmp_path]) as server:
        spec = {"name": "bad", "batch_size": 2, "sources": {"a": {"path": "a.jsonl"}}}
        events = [encode_event(creation(spec, None))]
        server.operations.registry.store.create("bad", "uid", "no run state", events)
        lose_an_entry_and_see_it_rebuilt(server, tmp_path)
    assert "Looking at the job 'bad' failed" in caplog.text


def test_a_job_is_looked_after_although_a_thread_could_not_start(tmp_path, monkeypatch):
    refused, start = threading.Event(), threading.Thread.start

    def start_all_but_one(thread):
        if threading.current_thread().name == "upkeep" and not refused.is_set():
            refused.set()
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_all_but_one)
    with embedded(store=None, cache=tmp_path / "cache", data_roots=[tmp_path]) as server:
        lose_an_entry_and_see_it_rebuilt(server, tmp_path)
    assert refused.is_set()


def test_a_damaged_streamed_file_is_fetched_again(server):
    job = server.job(sources={"a": {"path": texts(server, "stream"), "streaming": True}}, **PACK)
    expected = replayed(server, job)
    (file,) = (server.folder / "cache" / "streams").rglob("*.arrow")
    os.truncate(file, 0)
    assert replayed(server, job) == expected


def test_a_deleted_and_pruned_job_frees_its_disk(server):
    job = server.job(sources={"a": {"path": texts(server, "deleted")}}, **PACK)
    with server.loader(job) as loader:
        next(loader)
    layout, process = layout_of(server, job), psutil.Process(server.process.pid)

    def is_mapped():
        return any(str(layout) in each.path for each in process.memory_maps())

    assert is_mapped()
    Control(server.url).delete(job)
    prune(Cache(server.folder / "cache"), str(server.folder / "s.db"), min_age=0, delete=True)
    assert not layout.exists()
    wait_until(lambda: not is_mapped(), "the maps to end")


def test_a_changed_export_is_refused_and_a_reformatted_one_is_not(server):
    control = Control(server.url)
    saved = control.export(server.job())
    with pytest.raises(InvalidError, match="checksum"):
        control.restore(saved | {"state": saved["state"] | {"cursor": 1}}, "edited")
    reformatted = json.loads(json.dumps(saved, sort_keys=True).replace("1.0,", "1,"))
    assert control.restore(reformatted, "reformatted")["state"] == "ready"
    assert control.restore(saved | {"name": "renamed"})["name"] == "renamed"
