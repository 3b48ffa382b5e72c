"""A token file that is read in place is served only while it is what the job was made from."""

import os
import shutil

import numpy as np
import pytest

from feedline import Control, FeedlineError
from feedline_server.data import Cache
from feedline_server.jobs.admin import pins
from tests.data.token_files import write_datatrove, write_megatron
from tests.jobs.admin.test_upkeep import flip, replayed
from tests.support import wait_until
from tests.support.service import Service

PACK = {"mode": "pack", "seq_len": 64}
DOCUMENTS = np.arange(30_000).reshape(-1, 100)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("place"), "--cache", "cache", "--store", "s.db") as own:
        yield own


def job_on(server, path, **keys):
    return server.job(sources={"a": {"path": str(path), "weight": 1, **keys}}, **PACK)


def test_every_form_of_the_same_ids_gives_the_same_batches(server):
    np.save(path := server.folder / "same.npy", DOCUMENTS)
    expected = replayed(server, job_on(server, path))
    wide = write_megatron(server.folder / "wide", DOCUMENTS, "i8")
    assert replayed(server, job_on(server, wide)) == expected
    path = write_datatrove(server.folder / "same", DOCUMENTS)
    assert replayed(server, job_on(server, path, in_place=False)) == expected
    streamed = replayed(server, job_on(server, server.folder / "same.npy", streaming=True))
    assert replayed(server, job_on(server, wide, streaming=True)) == streamed


@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 8), flip], ids=["cut", "flip"])
def test_a_changed_file_stops_its_job_alone_until_it_is_put_back(server, request, harm):
    path, copy = (
        write_megatron(server.folder / f"{request.node.callspec.id}{n}", DOCUMENTS) for n in (1, 2)
    )
    job, other = job_on(server, path), job_on(server, copy)
    expected = replayed(server, job)
    harm(path)
    with pytest.raises(FeedlineError, match=f"{path.name} has changed"):
        replayed(server, job)
    assert path.name in server.status(job)["error"]
    assert replayed(server, other) == expected
    report = pins.verify(Cache(server.folder / "cache"), str(server.folder / "s.db"))
    assert [(damage.entry, damage.jobs) for damage in report.damaged] == [(str(path), [job])]
    shutil.copyfile(copy, path)
    assert replayed(server, job) == expected
    wait_until(lambda: server.status(job)["state"] == "ready", "the job to be ready")


def test_a_moved_file_is_swapped_in_and_a_lost_index_is_rebuilt(server):
    path = write_megatron(server.folder / "old", DOCUMENTS + 1)
    job, control = job_on(server, path), Control(server.url)
    expected = replayed(server, job)
    for suffix in (".bin", ".idx"):
        path.with_suffix(suffix).rename(server.folder / f"new{suffix}")
    control.change(job, step=5, sources={"a": {"path": "new"}})
    wait_until(lambda: control.changes(job)[-1]["state"] == "scheduled", "the change")
    assert replayed(server, job) == expected
    (file,) = control.export(job)["journal"][1]["members"]["a"]["pin"]["files"]
    shutil.rmtree(server.folder / "cache" / "shards" / file["shard"])
    assert replayed(server, job) == expected
    wait_until(lambda: server.status(job)["state"] == "ready", "the job to be ready")


def test_a_changed_streamed_file_is_named(server):
    path = write_megatron(server.folder / "streamed", DOCUMENTS + 2)
    job = job_on(server, path, streaming=True)
    expected = replayed(server, job)
    path.with_suffix(".idx").chmod(0o600)
    path.chmod(0o600)
    assert replayed(server, job) == expected
    os.truncate(path, 8)
    with pytest.raises(FeedlineError, match=f"{path.name} has changed"):
        replayed(server, job)
