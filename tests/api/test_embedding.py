"""A server inside the training program."""

import pytest

from feedline import FeedlineError, Loader
from feedline_server import embedded
from tests.support.servers import take, write_rows


def job(name, path):
    return {"name": name, "batch_size": 2, "shuffle": False, "sources": {"a": {"path": path}}}


def test_a_job_goes_on_where_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = job("notebook", write_rows(tmp_path, "a", 9))
    for rows in (["a0", "a1"], ["a2", "a3"]):
        with embedded(spec) as server, Loader(server.address, "notebook", format="numpy") as loader:
            assert take(loader, 1) == [rows]


def test_a_refused_start_leaves_none_of_its_jobs(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    jobs = job("good", write_rows(tmp_path, "a", 9)), job("bad", "missing.jsonl")
    with pytest.raises(FeedlineError, match=r"missing\.jsonl"), embedded(*jobs):
        pass
    with embedded() as server:
        assert server.operations.statuses() == []
    assert not [record for record in caplog.records if record.exc_info]
