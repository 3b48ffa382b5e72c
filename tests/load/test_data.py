"""The kinds of data that `feedline.load` takes."""

import json
from functools import partial
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pytest
import torch

import feedline
from feedline_server.embedding import tables

load = partial(feedline.load, format="numpy", shuffle=False)
ROWS = [{"id": n, "text": f"row {n}"} for n in range(6)]


def saved(rows, path="rows.jsonl"):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def written(data, folder):
    """The rows as they reach the server, and the name that says which bytes they have."""
    path = tables.write_table(data, folder, lambda *_: None)
    parts = [pa.ipc.open_stream(file.read_bytes()).read_all() for file in sorted(path.iterdir())]
    return pa.concat_tables(parts).to_pylist(), path.name


def test_every_kind_gives_its_rows():
    kinds = {
        "list": ROWS,
        "table": pa.Table.from_pylist(ROWS),
        "frame": pd.DataFrame(ROWS),
        "dataset": datasets.Dataset.from_list(ROWS),
        "file": saved(ROWS),
        "files": [Path(saved(ROWS[:2], "a.jsonl")), saved(ROWS[2:], "b.jsonl")],
        "spec": {"path": saved(ROWS), "columns": ["id", "text"]},
        "spec in memory": {"path": [*ROWS, {"id": -1, "text": ""}], "where": {"id": {"min": 0}}},
    }
    with load(kinds, batch_size=6 * len(kinds)) as loader:
        [batch] = loader
        sources = loader.last.sources
    for name in kinds:
        rows = zip(batch["id"].tolist(), batch["text"], sources, strict=True)
        own = sorted((n, text) for n, text, source in rows if source == name)
        assert own == [(row["id"], row["text"]) for row in ROWS]


def test_a_dataset_is_taken_as_it_shows_itself(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS).shuffle(seed=1).filter(lambda row: row["id"] != 2)
    assert written(dataset, tmp_path)[0] == list(dataset)
    assert written(dataset.with_format("torch", ["id"]), tmp_path)[0] == [
        {"id": n} for n in dataset["id"]
    ]


def test_an_image_that_a_dataset_knows_by_path_brings_its_bytes(tmp_path):
    Path("a.png").write_bytes(b"pixels")
    dataset = datasets.Dataset.from_dict({"image": ["a.png"]}).cast_column(
        "image", datasets.Image()
    )
    assert written(dataset, tmp_path)[0][0]["image"]["bytes"] == b"pixels"


def test_no_column_is_lost(tmp_path):
    assert written([{"a": 1}, {"b": "x"}], tmp_path)[0] == [
        {"a": 1, "b": None},
        {"a": None, "b": "x"},
    ]
    frame = pd.DataFrame(ROWS)
    assert written(frame.set_index("id"), tmp_path)[0] == ROWS
    assert written(frame[frame["id"] % 4 != 1], tmp_path)[0] == [
        r for r in ROWS if r["id"] % 4 != 1
    ]


def test_views_categories_and_tensors_are_their_values(tmp_path):
    views = pa.table({"a": pa.array([["x"], []], pa.large_list(pa.string_view()))})
    assert written(views, tmp_path)[0] == [{"a": ["x"]}, {"a": []}]
    categories = pd.DataFrame({"a": pd.Categorical(["y", "x"])})
    assert written(categories, tmp_path)[0] == [{"a": "y"}, {"a": "x"}]
    tensors = [{"a": torch.eye(2), "b": torch.tensor(3)}]
    assert written(tensors, tmp_path)[0] == [{"a": [[1, 0], [0, 1]], "b": 3}]


def labelled(*names):
    dataset = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [0, 1]})
    return dataset.cast_column("label", datasets.ClassLabel(names=list(names)))


def test_a_class_keeps_its_number_throughout_the_job():
    with load({"a": labelled("no", "yes"), "b": labelled("no", "yes", "odd")}, batch_size=2) as job:
        for change in ("sources", "append"):
            with pytest.raises(feedline.InvalidError, match="align_labels_with_mapping"):
                job.change(**{change: {"a": labelled("yes", "no")}})


def test_equal_rows_give_equal_files_however_they_lie_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_FILE_BYTES", 30_000)
    rows = [
        {"n": n if n % 7 else None, "odd": bool(n % 2), "ids": [n] * (n % 3), "text": str(n)}
        for n in range(5003)
    ]
    table, longer = pa.Table.from_pylist(rows), pa.Table.from_pylist([*rows[:3], *rows, *rows[:9]])
    backwards = datasets.Dataset.from_list(rows[::-1])
    layouts = [
        rows,
        table,
        longer.slice(3, len(rows)),
        pa.Table.from_batches(table.to_batches(max_chunksize=77)),
        backwards.select(range(len(rows) - 1, -1, -1)),
    ]
    results = [written(each, tmp_path) for each in layouts]
    assert all(result == (rows, results[0][1]) for result in results)
    assert len(list((tmp_path / results[0][1]).iterdir())) > 1


def test_a_dataset_dict_warns_of_its_splits_for_evaluation(caplog):
    one = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(train=one, test=one, latest=one, validation_matched=one)
    with load(splits, batch_size=24) as loader:
        next(loader)
        assert set(loader.last.sources) == set(splits)
    assert "also 'test', 'validation_matched'." in caplog.text


def test_evaluation_data_may_be_in_memory():
    with load(ROWS[:4], eval_path=ROWS[4:], split="eval", batch_size=2) as loader:
        assert [[batch["id"].tolist() for batch in loader] for _ in range(2)] == [[[4, 5]]] * 2


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ([], {}, "source 'data': the data has no rows"),
        (["A text.", "More."], {}, "item 0 of the list is 'A text.', which is neither a file nor"),
        ({"label": [0, 1]}, {}, "source 'label'.*For a dict of columns"),
        ([{"a": 1}, {"a": "x"}], {}, "column 'a'.*one type"),
        (pd.DataFrame({"a": [1, "x"]}), {}, "column a.*one type"),
        (iter(ROWS), {}, "of type list_iterator. Give a datasets.Dataset"),
        (datasets.Dataset.from_list(ROWS).to_iterable_dataset(), {}, "'streaming': True"),
        (datasets.Dataset.from_list(ROWS).with_transform(dict), {}, "would be passed over"),
        ({"a": {"train": ROWS}}, {}, "source 'a' is a dict with neither `path` nor `hub`"),
        (pd.DataFrame({"a": pd.cut([1, 2], 2)}), {}, "column 'a' is a pandas.interval"),
        (pd.DataFrame({"a": pd.period_range("2020", periods=2)}), {}, "astype"),
        (pd.DataFrame({"a": pd.arrays.SparseArray([1])}), {}, "Sparse"),
        ({"path": ROWS, "transform": dict}, {}, "'module:function'"),
        (labelled("yes", "no"), {"label": "label", "classes": ["no", "yes"]}, "in this order"),
        ("owner/name", {}, "give {'hub': 'owner/name'}"),
        ("absent.jsonl", {}, "absent.jsonl"),
        (ROWS, {"shufle": True}, "no key 'shufle'. Did you mean 'shuffle'"),
        (ROWS, {"collate_fn": len}, "no key 'collate_fn'. Pass `transform`"),
        (ROWS, {"zzz": 1}, "Choose from: balance, .* and [0-9]+ more"),
        (ROWS, {"expand": "file", "weights": {"data/a": 1}}, "Weigh parts with schedule"),
        (ROWS, {"hub": "a/b"}, "belongs in the data"),
        (ROWS, {"format": "jsonl"}, "torch"),
        (ROWS, {"seq_len": 8}, "`seq_len` has no effect in mode 'rows'"),
        ({"web": ROWS}, {"weights": {"wbe": 1}}, "no source 'wbe'. Did you mean 'web'"),
        ({"web": ROWS}, {"weights": [1]}, "goes by name, such as {'web': 1}"),
        ({"web": {"path": ROWS, "weight": 1}}, {"weights": {"web": 1}}, "Keep one"),
        ({"a": ROWS, "b": ROWS}, {"weights": {"a": 1}}, "no weight for 'b'"),
    ],
)
def test_what_cannot_be_loaded_is_refused_and_leaves_nothing(data, keys, message, tmp_path):
    with pytest.raises(feedline.InvalidError, match=message):
        load(data, batch_size=2, **keys)
    assert not list(tmp_path.glob("tmp/*/*"))


def test_a_sources_own_keys_stand_over_the_shared_ones():
    Path("notes.txt").write_text('{"body": "from the file"}\n')
    data = {
        "a": [{"t": "in memory"}],
        "b": {"path": "notes.txt", "format": "jsonl", "text": "body"},
    }
    with load(data, text="t", batch_size=4, weights={"a": 3, "b": 1}) as loader:
        assert sorted(next(loader)["text"]) == ["from the file", *["in memory"] * 3]


def test_the_shared_keys_hold_for_later_sources_too():
    first, planned, swapped = ([{"t": text, "text": "wrong"}] for text in ("1", "2", "3"))
    schedule = [{"step": 1, "sources": {"data": planned}}]
    with load(first, text="t", batch_size=1, schedule=schedule) as loader:
        seen = [next(loader), next(loader)]
        loader.change(sources={"data": swapped})
        assert [*seen, next(loader)] == [{"text": [text]} for text in "123"]
