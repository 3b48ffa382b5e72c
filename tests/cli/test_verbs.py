"""The verbs that drive a running server."""

import json

import pytest

from tests.support.servers import write_rows
from tests.support.service import Service


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("verbs")) as server:
        yield server


@pytest.fixture
def feedline(feedline, service, monkeypatch):
    monkeypatch.setenv("FEEDLINE_URL", service.url)
    monkeypatch.chdir(service.folder)
    return feedline


def test_submit_reads_paths_from_the_job_files_folder(service, feedline):
    folder = service.folder / "run [1]"
    folder.mkdir()
    write_rows(folder, "a", 9)
    write_rows(folder, "b", 9)
    later = {"step": 2, "sources": {"b": {"path": "b.jsonl", "weight": 1}}}
    spec = service.spec(sources={"a": {"path": "a*.jsonl", "weight": 1}}, schedule=[later])
    (folder / "job.yaml").write_text(json.dumps(spec))
    assert "is ready" in feedline("submit", folder / "job.yaml")
    assert "b.jsonl record" in feedline("inspect", spec["name"], 2)
    assert spec["name"] in feedline("status")


def test_add_and_swap_go_by_the_sources_that_they_meet(service, feedline):
    job, path = service.job(), service.rows("c", 8)
    assert "feedline swap" in feedline("add", job, "a", path, "weight=1", fails=True)
    assert "feedline add" in feedline("swap", job, "c", path, fails=True)
    assert "50.0%" in feedline("add", job, "c", "8/c.jsonl", "weight=2", "--step", 5)
    assert "at step 6" in feedline("swap", job, "c", service.rows("d", 8), "--step", 6)
    assert "at step 7" in feedline("remove", job, "c", "--step", 7)
    assert "cancelled" in feedline("cancel", job, 3)
    assert [c["step"] for c in json.loads(feedline("history", job, "--json"))] == [5, 6]


def test_a_preparation_that_fails_is_an_error(service, feedline):
    (service.folder / "broken.jsonl").write_text("{nope\n")
    assert "broken.jsonl" in feedline("swap", service.job(), "a", "broken.jsonl", fails=True)


def test_users_text_is_neither_markup_nor_control_codes(service, feedline):
    job = service.job()
    assert "75.0%" in feedline("weights", job, "a=3", "--note", "[/red]\x1b[2J")
    assert r"[/red]\x1b[2J" in feedline("history", job)
    assert "NAME=WEIGHT" in feedline("weights", job, "a", fails=True)
    assert "twice" in feedline("weights", job, "a=1", "a=2", fails=True)


def test_markup_in_a_record_or_a_source_name_is_shown_as_text(service, feedline):
    name, record = "[bold]<b>:smile:[/x]", {"id": "[/red]\x1b]0;title\x07\nrow 9"}
    job = service.job(sources={name: {"path": service.records([record] * 8)}})
    service.reweight(job, **{name: 2})
    shown = [feedline("status", job), feedline("history", job), feedline("inspect", job, 0)]
    assert all(name in text for text in shown)
    assert "[/red]" in shown[-1]
    assert not any(code in "".join(shown) for code in ("\x1b", "\x07", "\nrow 9"))
    assert "printable" in feedline("add", job, "a\x1b[2J", "a.jsonl", "weight=1", fails=True)


def test_a_job_comes_back_from_its_export(service, feedline):
    job = service.job()
    feedline("rewind", job, 4)
    assert "at step 2" in feedline("fork", job, f"{job}-fork", "--step", 2)
    feedline("export", job, "saved.json")
    assert "exists" in feedline("restore", "saved.json", fails=True)
    feedline("delete", job)
    assert "no job" in feedline("status", job, fails=True)
    assert "at step 4" in feedline("restore", "saved.json")
    assert "'copy'" in feedline("restore", "saved.json", "--name", "copy")
