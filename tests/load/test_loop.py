"""Looping over what `feedline.load` returns: epochs, checkpoints and changes."""

import json
from functools import partial
from itertools import islice
from pathlib import Path

import httpx
import pytest

import feedline
from feedline_server.embedding import single_job

load = partial(feedline.load, format="numpy", batch_size=4)
ROWS = [{"id": n} for n in range(10)]
OTHERS = [{"id": n} for n in range(100, 110)]


def ids(batches):
    return [n for batch in batches for n in batch["id"].tolist()]


def save(rows, path):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def test_a_loop_is_an_epoch_and_the_rest_opens_the_next():
    with load(ROWS, shuffle=False) as loader:
        assert len(loader) == 2
        assert ids(loader) == [0, 1, 2, 3, 4, 5, 6, 7]
        assert ids(islice(loader, 1)) == [8, 9, 0, 1]
        assert ids(loader) == [2, 3, 4, 5]
        assert ids(loader.epoch()) == [6, 7, 8, 9, 0, 1, 2, 3]
    with pytest.raises(feedline.InvalidError, match="closed"):
        iter(loader)
    with pytest.raises(feedline.InvalidError, match="closed"):
        len(loader)


@pytest.mark.parametrize(("end", "steps"), [({"steps": 5}, 5), ({"epochs": 3}, 6)])
def test_with_an_end_a_loop_goes_up_to_it(end, steps, caplog):
    with load(ROWS, **end) as loader:
        assert len(list(loader)) == steps
        assert not caplog.text
        assert not list(loader)
    assert f"the job has ended at step {steps}" in caplog.text


def test_a_loop_over_streamed_data_is_one_pass():
    with load(save(ROWS, "rows.jsonl"), streaming=True, batch_size=5) as loader:
        assert sorted(ids(loader)) == list(range(10))


def test_each_call_starts_at_step_0_on_the_data_as_it_is():
    with load(save(ROWS, "rows.jsonl")) as first:
        before = ids(first)
        with load("rows.jsonl") as second:
            assert ids(second) == before
    with load(save(OTHERS, "rows.jsonl")) as third:
        assert min(ids(third)) >= 100


def test_a_checkpoint_fits_the_same_data_and_no_other():
    with load(ROWS) as loader:
        next(loader)
        state, rest = loader.state_dict(), [ids(loader), ids(loader)]
    with load(ROWS) as loader:
        loader.load_state_dict(state)
        assert [ids(loader), ids(loader)] == rest
    with load(OTHERS) as loader, pytest.raises(feedline.ConflictError):
        loader.load_state_dict(state)


def test_a_checkpoint_holds_the_changes():
    keys = {"weights": {"a": 1, "b": 1}, "schedule": [{"step": 300, "weights": {"a": 0}}]}
    data, third = {"a": ROWS, "b": OTHERS}, [{"id": n} for n in range(200, 210)]

    def begin():
        loader = load(data, **keys)
        loader.change(weights={"a": 2, "b": 1})
        return loader

    with begin() as loader:
        next(loader)
        loader.change(sources={"c": {"path": third, "weight": 3}}, drop_later=True)
        next(loader)
        feedline.Control(loader.url).change(loader.job, skip_steps=1, step=200)
        loader.change(exclude={"a": [{"file": "000000.arrow", "row": 3}]})
        state = json.loads(json.dumps(loader.state_dict()))
        rest = ids(next(loader) for _ in range(310))
    assert set(rest) == {*range(10), *range(100, 110), *range(200, 210)} - {3}

    with begin() as loader:
        for _ in range(2):
            loader.load_state_dict(state)
            assert ids(next(loader) for _ in range(310)) == rest
    with load(data, **keys) as loader:
        assert loader.state_dict()["changes"] != state["changes"]
        for changes in ("{", '{"format": 2, "events": []}'):
            with pytest.raises(feedline.ConflictError, match="damaged, or a newer Feedline"):
                loader.load_state_dict(state | {"changes": changes})


def test_a_checkpoint_of_the_first_format_resumes():
    saved = json.loads((Path(__file__).parents[1] / "formats" / "load_checkpoint.json").read_text())
    with load(saved["data"]) as loader:
        loader.load_state_dict(saved["state"])
        assert ids(next(loader) for _ in range(4)) == saved["next"]


def test_a_change_takes_data_in_memory():
    with load({"a": ROWS}, batch_size=10) as loader:
        next(loader)
        loader.change(sources={"a": OTHERS})
        assert sorted(next(loader)["id"]) == list(range(100, 110))
        loader.change(append={"a": ROWS})
        assert set(range(10)) <= set(ids(next(loader) for _ in range(3)))


def test_a_change_reads_only_from_the_data_roots(tmp_path):
    for folder in ("first", "named", "other"):
        (tmp_path / folder).mkdir()
        save(OTHERS, tmp_path / folder / "new.jsonl")
    first = save(ROWS, tmp_path / "first" / "rows.jsonl")
    with load(first, data_roots=tmp_path / "named") as loader:
        for folder in ("first", "named"):
            loader.change(sources={"data": tmp_path / folder / "new.jsonl"})
        assert min(next(loader)["id"]) >= 100
        with pytest.raises(feedline.AccessError, match="`data_roots`"):
            loader.change(sources={"data": tmp_path / "other" / "new.jsonl"})


def test_its_server_is_steered_and_watched_like_any_other(monkeypatch):
    monkeypatch.setenv("FEEDLINE_TLS", "1")  # This is for another server.
    with load({"a": ROWS, "b": OTHERS}, name="mine", token="secret") as loader:
        assert loader.url in repr(loader)
        assert "Feedline" in httpx.get(loader.url, follow_redirects=True).text
        assert httpx.get(f"{loader.url}/v1/jobs").status_code == 401
        answer = httpx.patch(
            f"{loader.url}/v1/jobs/mine/mixture",
            json={"weights": {"a": 0}},
            headers={"Authorization": "Bearer secret"},
        ).json()
        loader.seek(answer["step"])
        batch = next(loader)
        assert min(batch["id"]) >= 100
        options = {"token": "secret", "tls": False, "start_step": answer["step"], "observe": True}
        with feedline.Loader(loader.address, loader.job, **options) as observer:
            assert ids([next(observer)]) == ids([batch])


def test_only_a_long_preparation_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr(single_job, "_QUIET_SECONDS", 1000)
    load(ROWS).close()
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(single_job, "_QUIET_SECONDS", 0)
    load(ROWS).close()
    assert capsys.readouterr().err.startswith("data: copying")
