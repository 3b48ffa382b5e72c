"""The version that a job has stored selects the code that orders it."""

from dataclasses import replace

from feedline import Loader
from feedline_server import embedded
from feedline_server.order import ORDERS, Timeline


class Unshuffled(Timeline):
    def __init__(self, config, *rest):
        super().__init__(replace(config, shuffle=False), *rest)


def test_a_job_keeps_its_order_when_new_jobs_get_another(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("".join(f"{n}\n" for n in range(8)))
    spec = {"batch_size": 8, "sources": {"a": {"path": str(tmp_path / "a.txt")}}}
    where = {"store": tmp_path / "state.db", "cache": tmp_path / "cache"}

    def first_batch(name):
        with (
            embedded(spec | {"name": name}, **where) as server,
            Loader(server.address, name, observe=True, format="numpy") as loader,
        ):
            return next(loader)["text"]

    before = first_batch("old")
    monkeypatch.setitem(ORDERS, 2, replace(ORDERS[1], timeline=Unshuffled))
    monkeypatch.setattr("feedline_server.jobs.state.journal.events.ORDER_VERSION", 2)
    monkeypatch.setattr("feedline_server.jobs.state.journal.journal.ORDER_VERSION", 2)
    assert first_batch("new") == sorted(before) != before
    assert first_batch("old") == before
