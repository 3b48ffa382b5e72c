"""What is allowed but may surprise reaches the status, the log, the loader and `check`."""

import os

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from feedline import Control, InvalidError, Loader
from feedline_server import embedded
from tests.support import wait_until
from tests.support.servers import take, write_rows


def logged(caplog, logger="feedline"):
    return [record.getMessage() for record in caplog.records if record.name == logger]


def test_a_batch_larger_than_the_data_is_a_warning_that_a_loader_logs_once(service, caplog):
    job = service.job({"a": 3}, epochs=2)
    (warning,) = service.status(job)["warnings"]
    assert "3 sample(s) and `batch_size` is 8" in warning
    with service.loader(job) as loader:
        next(loader)
        loader.seek(0)
        next(loader)
    assert logged(caplog) == [warning]
    assert warning in service.log.read_text()


def test_a_job_that_cannot_fill_one_step_is_refused(service):
    spec = service.spec(sources={"a": {"path": service.rows("a", 3), "max_epochs": 1}})
    assert "Lower `batch_size`" in service.submit(spec)["error"]


@pytest.mark.parametrize(("asked", "length"), [(None, 3), ("auto", 8), (5, 5)])
def test_an_epoch_follows_new_data_only_if_asked_and_warns_if_not(service, caplog, asked, length):
    job = service.job({"a": 18}, batch_size=6)
    with service.loader(job) as loader:
        take(loader, 3)
        answer = loader.change(
            sources={"a": {"path": service.rows("a", 48)}}, steps_per_epoch=asked
        )
        assert len(loader) == length
        next(loader)
    assert answer["warnings"] == service.status(job)["warnings"] == logged(caplog)
    assert ["`steps_per_epoch: auto`" in each for each in answer["warnings"]] == [True] * (
        not asked
    )


def test_a_cancelled_change_takes_its_warning_along(service):
    job, path = service.job({"a": 16}), "/v1/jobs/{}/changes"
    change = {"sources": {"a": {"path": service.rows("a", 48)}}, "step": 9}
    number = service.rest("POST", path.format(job), change).json()["id"]
    wait_until(lambda: service.status(job)["warnings"], "the warning")
    service.rest("DELETE", f"{path.format(job)}/{number}")
    assert service.status(job)["warnings"] == []


def test_auto_needs_the_size_of_every_source(service):
    job = service.job(sources={"a": {"path": service.rows("a", 16), "streaming": True}})
    with service.loader(job) as loader, pytest.raises(InvalidError, match="Give a number"):
        loader.change(steps_per_epoch="auto")


def test_a_rank_that_reads_without_its_peers_is_warned(service, caplog):
    job = service.job({"a": 16}, epochs=1)
    assert len(list(service.loader(job, world_size=2))) == 2
    (warning,) = logged(caplog)
    assert "accelerator.prepare" in warning
    assert service.status(job)["warnings"] == [warning]


def test_opening_a_job_again_warns_of_files_that_changed_since(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (data := tmp_path / "data").mkdir()
    same, corrected = write_rows(data, "same", 4), write_rows(data, "corrected", 4)
    spec = {"name": "job", "batch_size": 2, "sources": {"a": {"path": "data"}}}

    def warnings():
        with embedded(spec) as server:
            return server.operations.statuses()[0].warnings

    assert warnings() == []
    os.utime(same, (0, 0))
    assert warnings() == []
    write_rows(data, "corrected", 5)
    added = write_rows(data, "added", 1)
    (warning,) = warnings()
    assert [path in warning for path in (same, corrected, added)] == [False, True, True]
    assert warning in logged(caplog, "feedline_server.jobs.announcing")[0]


@pytest.fixture
def streamed_by_the_release(tmp_path, monkeypatch):
    """Makes a streamed job as release 0.1.0 stored it, given the tokens that it counted."""
    monkeypatch.chdir(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save("tokenizer.json")
    (tmp_path / "a.txt").write_text("a a<end>\n")
    keys = {"mode": "pad", "seq_len": 8, "tokenizer": "tokenizer.json", "eos_id": 1}
    sources = {"a": {"path": "a.txt", "streaming": True}}
    with embedded({"name": "new", "batch_size": 1, "sources": sources} | keys) as server:
        control = Control(server.url)
        control.inspect("new", 0)
        assert control.status("new")["warnings"] == []

        def make(tokens):
            export = control.export("new")
            _, prepared, counted = export["journal"]
            del export["checksum"], prepared["members"]["a"]["pin"]["stream"]["rules"]
            del counted["files"]["0"]["corrections"]
            counted["files"]["0"]["tokens"] = tokens
            control.restore(export, "old")
            return control, Loader(server.address, "old", format="numpy")

        yield make


def test_an_old_job_warns_when_a_streamed_file_gets_corrected_text(streamed_by_the_release):
    control, loader = streamed_by_the_release(tokens=3)
    with loader:
        assert next(loader)["input_ids"].tolist() == [[0, 0, 1]]
    (warning,) = control.status("old")["warnings"]
    assert "ends in the end token" in warning


def test_an_old_job_stops_when_a_correction_alters_its_counts(streamed_by_the_release):
    _, loader = streamed_by_the_release(tokens=4)
    with pytest.raises(InvalidError, match=r"correction.*ends in the end token"), loader:
        next(loader)


def test_a_source_that_replaces_one_named_like_its_part_says_so(service):
    job = service.job(sources={"a/b": {"path": service.rows("a", 40)}}, steps=9)
    new = {"path": service.rows("b", 40), "weight": 1}
    tried = Control(service.url).dry_run(job, sources={"a": new})
    assert tried["shares"] == {"a": 1}
    assert ["it replaces 'a/b'" in each for each in tried["warnings"]] == [True]
