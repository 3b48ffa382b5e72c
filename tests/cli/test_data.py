"""The verbs that need no server: check, prepare and prune."""

import json
import os
import shutil

import pytest
from filelock import FileLock

from feedline import FeedlineError, Loader
from feedline_server import embedded
from feedline_server.cli import main
from feedline_server.data import Cache


@pytest.fixture
def feedline(tmp_path, monkeypatch, capsys):
    """Runs a verb in the test's folder, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words, fails=False):
        monkeypatch.setattr("sys.argv", ["feedline", *map(str, words)])
        with pytest.raises(SystemExit) as end:
            main()
        printed = capsys.readouterr()
        assert end.value.code == int(fails), printed
        return json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run


def write_job(folder, sources, **keys):
    job = {"name": "job", "batch_size": 2, "mode": "pad", "seq_len": 8, "tokenizer": "bytes"}
    (folder / "job.yaml").write_text(json.dumps(job | {"sources": sources} | keys))
    return folder / "job.yaml"


def test_check_shows_each_source_and_each_problem(tmp_path, feedline):
    (tmp_path / "a.jsonl").write_text('{"body": "hi [b]", "n": 1}\n')
    sources = {"good": {"path": "a.jsonl", "text": "body"}, "typo": {"path": "a.jsonl"}}
    later = {"step": 3, "sources": {"gone": {"path": "b.jsonl", "weight": 1}}}
    printed = feedline("check", write_job(tmp_path, sources, schedule=[later]), fails=True)
    for part in ("body (string), n (int64)", "hi [b]<256>", "no column 'text'", "b.jsonl matches"):
        assert part in printed
    assert "2 of 3" in printed
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "job.yaml"]


def test_check_reads_only_the_start_of_a_file(tmp_path, feedline):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "{"x" * 1000}"}}\n' * 20_000 + "broken")
    assert "No problem" in feedline("check", write_job(tmp_path, {"a": {"path": "a.jsonl"}}))


def test_prepare_tells_how_often_each_source_repeats(tmp_path, feedline):
    (tmp_path / "a.txt").write_text("ab\n\n" * 10)
    (tmp_path / "b.txt").write_text("c\n" * 40)
    sources = {"a": {"path": "a.txt", "weight": 3}, "b": {"path": "b.txt", "weight": 1}}
    job = write_job(tmp_path, sources, steps=20)
    a, b = feedline("prepare", job, "--json")["sources"]
    assert (a["samples"], a["tokens"], a["skipped"]) == (10, 30, {"empty": 10})
    assert (a["share"], a["epochs"], b["epochs"]) == (0.75, 3, 0.25)
    assert [path.name for path in (tmp_path / ".feedline").iterdir()] == ["cache"]


def test_prune_keeps_what_the_store_or_a_mirror_pins(tmp_path, feedline):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(f"{name}\n" * 4)
    cache, store = tmp_path / "cache", str(tmp_path / "state.db")
    job = write_job(tmp_path, {"a": {"path": "a.txt", "eval_path": "b.txt"}})
    with embedded(job, store=store, cache=cache):
        pinned = set(Cache(cache).entries())
    other = tmp_path / "other"
    other.mkdir()
    assert "passes" in feedline(
        "prepare", write_job(other, {"c": {"path": "../c.txt"}}), "--cache", cache
    )
    everything = set(Cache(cache).entries())
    prune = "prune", "--cache", cache, "--min-days", 0
    assert "Nothing was deleted" in feedline(*prune)
    assert set(Cache(cache).entries()) == everything > pinned
    feedline(*prune, "--delete")
    shutil.rmtree(cache / "jobs")
    feedline(*prune, "--delete", "--store", store)
    assert set(Cache(cache).entries()) == pinned
    with (
        embedded(job, store=store, cache=cache) as server,
        Loader(server.address, "job", split="eval", format="numpy") as loader,
    ):
        assert next(iter(loader))["input_ids"][0, 0] == ord("b")


def test_prune_removes_an_abandoned_download_and_keeps_the_notes(tmp_path, feedline):
    note = tmp_path / "downloads" / ("1" * 32)
    note.with_suffix(".tmp").mkdir(parents=True)
    note.write_text("hash")
    feedline("prune", "--cache", tmp_path, "--min-days", 0, "--delete")
    assert (note.exists(), note.with_suffix(".tmp").exists()) == (True, False)


def test_prune_spares_what_is_recent_reused_or_locked(tmp_path, feedline):
    cache = Cache(tmp_path / "cache")
    recent, reused, locked, old = keys = [digit * 32 for digit in "1234"]
    for key in keys:
        cache.build("shards", key, lambda _: {})
    draft, foreign = (cache.folder("shards", name) for name in ("5" * 32 + ".tmp", "notes"))
    for folder in (draft, foreign, *(cache.folder("shards", key) for key in keys[1:])):
        folder.mkdir(exist_ok=True)
        os.utime(folder, (0, 0))
    cache.touch("shards", reused)
    with FileLock(cache.folder("shards", locked).with_suffix(".lock")):
        report = feedline("prune", "--cache", cache.root, "--delete", "--json")
    assert [folder.name for folder in cache.entries()] == [recent, reused, locked]
    assert (report["unused"]["entries"], foreign.exists()) == (2, True)
    assert not cache.has("shards", old)


def test_check_sees_all_of_a_small_job_and_fails_on_a_warning_if_strict(tmp_path, feedline):
    (tmp_path / "a.txt").write_text("one\n")
    job = write_job(tmp_path, {"a": {"path": "a.txt"}})
    assert "warning:  The sources have 1 sample(s)" in feedline("check", job)
    assert "1 warning(s)" in feedline("check", job, "--strict", fails=True)
    assert "Warning: The sources have 1 sample(s)" in feedline("prepare", job)
    job = write_job(tmp_path, {"a": {"path": "a.txt", "max_epochs": 1}})
    assert "`batch_size`" in feedline("check", job, fails=True)
    job = write_job(tmp_path, {"a": {"path": "a.txt"}}, batch_size=1)
    assert "No problem" in feedline("check", job, "--strict")


def test_verify_names_the_damaged_job_and_prepare_takes_it_from_the_store(tmp_path, feedline):
    (tmp_path / "a.txt").write_text("abc\n" * 9)
    job = {"name": "one", "batch_size": 1, "mode": "pack", "seq_len": 4, "tokenizer": "bytes"}
    job["sources"] = {"a": {"path": "a.txt"}}
    with embedded(job):
        pass
    assert "Whole entries: 2." in feedline("verify")
    (file,) = tmp_path.rglob("*.arrow")
    whole = file.read_bytes()
    file.write_bytes(whole.replace(b"c", b"b"))
    (damage,) = feedline("verify", "--json", fails=True)["damaged"]
    assert (damage["jobs"], damage["fault"]) == (["one"], f"{file} does not match its checksum")
    with (
        embedded(job, no_prepare=True) as server,
        Loader(server.address, "one", format="numpy") as loader,
        pytest.raises(FeedlineError, match=r"0\.arrow.*prepare --job"),
    ):
        next(loader)
    assert "which has: 'one'" in feedline("prepare", "--job", "two", fails=True)
    feedline("prepare", "--job", "one")
    assert file.read_bytes() == whole
    assert not feedline("verify", "--json")["damaged"]
