"""Changes that wait for data: prepared once, in order, and beside other work."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import pytest

from feedline import FeedlineError, InvalidError
from feedline_server.store import open_store
from tests.support import wait_until
from tests.support.servers import replay, take
from tests.support.service import Service, drawn, together

HELD = """
import pathlib, time

def hold(batch):
    name = str(batch["id"][0]).removesuffix("-0")
    with open(f"{name}.calls", "a") as calls:
        calls.write("x")
    while not (verdict := pathlib.Path(f"{name}.verdict")).exists():
        time.sleep(0.01)
    assert verdict.read_text() != "fail", "told to fail"
    return batch
"""
_numbers = count()


class HeldSource:
    """A source whose preparation lasts until the test ends it."""

    def __init__(self, server):
        self.name = f"held{next(_numbers)}"
        path = server.rows(f"{self.name}-", 4)
        self.spec = {"path": path, "transform": "held:hold", "weight": 1}
        self._calls = server.folder / f"{self.name}.calls"

    @property
    def calls(self):
        return len(self._calls.read_text()) if self._calls.exists() else 0

    def end(self, verdict="pass"):
        (draft := self._calls.with_suffix(".draft")).write_text(verdict)
        draft.replace(self._calls.with_suffix(".verdict"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("queue")
    (folder / "held.py").write_text(HELD)
    with Service(folder, "--allow-import", "held", "--store", folder / "state.db") as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture
def threads(server):
    pool = ThreadPoolExecutor(64)
    yield pool
    pool.shutdown(wait=False)


def send(server, job, route="changes", method="POST", **change):
    return server.rest(method, f"/v1/jobs/{job}/{route}", change).json()


def log(server, job):
    return server.rest("GET", f"/v1/jobs/{job}/changes").json()


def settled(server, job):
    wait_until(lambda: "preparing" not in [c["state"] for c in log(server, job)], "the queue")
    return log(server, job)


def open_jobs(server):
    return closing(open_store(str(server.folder / "state.db")))


def test_the_change_of_many_ranks_is_prepared_once_and_holds_nothing_up(server, threads):
    job, held, operators = server.job(batch_size=64), HeldSource(server), HeldSource(server)
    with server.ranks(job, 64) as ranks:
        batches = [[row for [[row]] in threads.map(take, ranks, [1] * 64)]]
        send(server, job, sources={"slower": operators.spec})
        calls = [threads.submit(rank.change, sources={"c": held.spec}) for rank in ranks]
        wait_until(lambda: held.calls and operators.calls, "both preparations")
        with server.loader(server.job({"other": 16})) as loader:
            assert len(take(loader, 30)) == 30
        with open_jobs(server) as store:  # Release 0.1.0 would land it at the horizon otherwise.
            assert json.loads(store.read(job).entries[-1])["state"] == "cancelled"
        held.end()
        assert {(call.result()["id"], call.result()["step"]) for call in calls} == {(2, 1)}
        batches += together(ranks, 1)
        assert server.rest("DELETE", f"/v1/jobs/{job}/changes/1").json()["state"] == "cancelled"
        operators.end()
    assert held.calls == 1
    assert drawn(batches[1:], held.name)
    assert batches == replay(server.address, job, 2)


def test_a_failure_reaches_every_rank_and_the_change_can_be_sent_again(server):
    job, held = server.job(), HeldSource(server)
    held.end("fail")
    with server.ranks(job, 2) as ranks:
        together(ranks, 2)
        for rank in ranks:
            with pytest.raises(InvalidError, match="told to fail"):
                rank.change(sources={"c": held.spec})
            held.end()
        assert log(server, job) == []
        assert [rank.change(sources={"c": held.spec})["step"] for rank in ranks] == [2, 2]
        assert drawn(together(ranks, 2), held.name)


def test_a_change_whose_run_has_ended_does_not_land(server):
    job, held = server.job(), HeldSource(server)
    with server.loader(job, timeout=2) as impatient:
        take(impatient, 1)
        with pytest.raises(FeedlineError):
            impatient.change(sources={"c": held.spec})
        assert log(server, job)[0]["state"] == "preparing"
    held.end()
    assert settled(server, job) == []


def test_a_change_that_names_a_source_in_preparation_waits_behind_it(server):
    job, held = server.job(), HeldSource(server)
    send(server, job, sources={"c": held.spec})
    assert send(server, job, weights={"a": 0, "b": 0, "c": 1})["state"] == "preparing"
    assert send(server, job, "mixture", "PATCH", weights={"a": 2})["state"] == "scheduled"
    assert "'d'" in send(server, job, "mixture", "PATCH", weights={"c": 1, "d": 1})["detail"]
    held.end()
    assert [change["id"] for change in settled(server, job)] == [3, 1, 2]
    assert len(drawn(replay(server.address, job, 1), held.name)) == 8


def test_a_change_fails_with_the_source_that_it_waited_for(server):
    job, held = server.job(), HeldSource(server)
    send(server, job, sources={"c": held.spec})
    send(server, job, sources={"c": None})
    held.end("fail")
    first, second = settled(server, job)
    assert "told to fail" in first["error"]
    assert "no source 'c'" in second["error"]


def backdate_claim(server, job, silent):
    """Make a dead server's claim one that has lapsed, after those of some other dead servers."""
    with open_jobs(server) as store:
        stored = store.read(job)
        state = json.loads(stored.state)
        state["claim"] |= {"heard": 0, "silent": silent}
        assert store.commit(job, stored.uid, stored.revision, json.dumps(state))


def test_a_preparation_outlives_a_server_but_not_three(server, threads):
    job, doomed = server.job(), server.job()
    held, deadly = HeldSource(server), HeldSource(server)
    with server.loader(job) as loader:
        batches = take(loader, 3)
        call = threads.submit(loader.change, sources={"c": held.spec})
        send(server, doomed, sources={"c": deadly.spec})
        wait_until(lambda: held.calls and deadly.calls, "both preparations")
        server.kill_all()
        backdate_claim(server, job, ["one"])
        backdate_claim(server, doomed, ["one", "two"])
        held.end()
        server.start()
        assert call.result()["step"] == 3
        batches += take(loader, 2)
    assert drawn(batches[3:], held.name)
    assert batches == replay(server.address, job, 5)
    assert "out of memory" in settled(server, doomed)[0]["error"]
    deadly.end()
    send(server, doomed, sources={"c": deadly.spec})
    assert [change["state"] for change in settled(server, doomed)] == ["scheduled", "failed"]


def test_an_append_is_prepared_again_if_its_source_changes_meanwhile(server):
    first, more = HeldSource(server), HeldSource(server)
    first.end()
    job = server.job(sources={"a": first.spec})
    send(server, job, append={"a": more.spec["path"]})
    wait_until(lambda: more.calls, "the append to be under way")
    with server.loader(job) as loader:
        loader.change(sources={"a": {"path": server.rows("c", 4)}})
        more.end()
        assert [each["state"] for each in settled(server, job)] == ["scheduled"] * 2
    journal = server.rest("GET", f"/v1/jobs/{job}/export").json()["journal"]
    assert "transform" not in journal[-1]["read_with"]["a"]
    (batch,) = replay(server.address, job, 1, start=journal[-1]["step"] + 1)
    assert drawn([batch], more.name)
