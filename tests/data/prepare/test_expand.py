import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline_server.data import open_dataset
from feedline_server.errors import DataError
from tests.data.served import tokens_of

PAD = {"mode": "pad", "seq_len": 8}


def values(bench, batch_schema, manifest):
    return [record["n"] for record in bench.read(batch_schema, manifest)]


def numbers(bench, name, ns, **more):
    return bench.write(name, [{"n": n, **more} for n in ns])


def test_duplicates_fall_on_one_side_and_every_record_on_one(bench):
    name = numbers(bench, "a.jsonl", [*range(200)] * 2)
    batch_schema, manifests = bench.job({"a": name}, eval_fraction=0.2)
    train, held = (
        values(bench, batch_schema, manifest) for manifest in (manifests["a"], manifests["a"].eval)
    )
    assert not set(train) & set(held)
    assert sorted(train + held) == sorted([*range(200)] * 2)
    assert 50 < len(held) < 110
    samples = open_dataset(bench.cache, batch_schema, manifests["a"].eval)
    assert samples.records(0) == [(str(bench.folder / name), held[0])]


def test_held_out_records_are_the_same_in_any_file_type_and_release(bench):
    day = datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc)
    for name, number, unit in (("a.parquet", "int8", "ms"), ("b.parquet", "float64", "ns")):
        columns = {
            "n": pa.array(range(20), number),
            "at": pa.array([day] * 20, pa.timestamp(unit)),
            "more": [{"blob": b"\xff", "list": [1, None]}] * 20,
        }
        if unit == "ns":
            columns = {"absent": pa.nulls(20), **dict(reversed(columns.items()))}
        pq.write_table(pa.table(columns), bench.folder / name)
        batch_schema, manifests = bench.job({"a": name}, eval_fraction=0.25)
        held = open_dataset(bench.cache, batch_schema, manifests["a"].eval)
        assert [held.records(n)[0][1] for n in range(manifests["a"].eval.samples)] == [
            1,
            8,
            11,
            12,
            16,
        ]


@pytest.mark.parametrize("mode", ["pad", "pack", "binpack"])
@pytest.mark.parametrize("widest", [99, 70_000])
def test_held_out_documents_are_the_same_in_any_mode_width_and_release(bench, mode, widest):
    name = bench.write("a.jsonl", [{"ids": [n, n]} for n in [widest, *range(20)]])
    source = {"path": name, "tokens": "ids"}
    batch_schema, manifests = bench.job({"a": source}, mode=mode, seq_len=8, eval_fraction=0.25)
    train, held = (
        tokens_of(open_dataset(bench.cache, batch_schema, manifest)).tolist()
        for manifest in (manifests["a"], manifests["a"].eval)
    )
    assert sorted(train + held) == sorted([widest, *range(20)] * 2)
    assert sorted(set(held) - {widest}) == [4, 5, 8, 13, 18, 19]


def test_holding_out_reads_nothing_again_and_counts_a_skip_once(bench):
    name = bench.write("a.jsonl", [{"text": text} for text in ["", *map(str, range(30))]])
    _, whole = bench.open(name, tokenizer="bytes", **PAD)
    _, manifest = bench.open(name, tokenizer="bytes", eval_fraction=0.3, **PAD)
    assert whole.files == manifest.files == manifest.eval.files
    assert len({whole.fingerprint, manifest.fingerprint, manifest.eval.fingerprint}) == 3
    assert (manifest.skipped, manifest.eval.skipped) == ({"empty": 1}, {})


def test_a_long_stream_stays_on_one_side(bench):
    np.save(bench.folder / "a.npy", np.arange(3_000_000, dtype=np.uint32))
    np.save(bench.folder / "b.npy", np.arange(40).reshape(20, 2))
    _, manifest = bench.pack("*.npy", 1000, eval_fraction=0.5)
    assert manifest.tokens + manifest.eval.tokens == 3_000_040
    assert min(manifest.tokens, manifest.eval.tokens) < 40


@pytest.mark.parametrize(
    ("fraction", "message"), [(1e-9, "eval split is empty"), (0.999999, "training set is empty")]
)
def test_an_empty_split_is_named(bench, fraction, message):
    with pytest.raises(DataError, match=message):
        bench.job({"a": numbers(bench, "a.jsonl", range(5))}, eval_fraction=fraction)


def test_eval_path_outranks_the_fraction(bench):
    a, b = numbers(bench, "a.jsonl", range(20)), numbers(bench, "b.jsonl", [50, 51])
    batch_schema, manifests = bench.job(
        {"a": {"path": a, "eval_path": b}, "b": b}, eval_fraction=1e-9
    )
    assert manifests["a"].fingerprint == bench.open(a)[1].fingerprint
    assert (values(bench, batch_schema, manifests["a"].eval), manifests["b"].eval) == (
        [50, 51],
        None,
    )


def test_evaluation_data_must_fit_the_training_data(bench):
    a, b = numbers(bench, "a.jsonl", [1]), numbers(bench, "b.jsonl", ["one"])
    with pytest.raises(DataError, match="`eval_path` must fit"):
        bench.job({"a": {"path": a, "eval_path": b}})


def test_files_become_sources_and_meet_their_evaluation_files_by_name(bench):
    for name, ns in {"train/de": [1], "train/fr": [2, 3], "dev/fr": [4]}.items():
        numbers(bench, f"{name}.jsonl", ns)
    source = {"path": "train", "eval_path": "dev", "expand": "file"}
    batch_schema, manifests = bench.job({"web": source})
    assert {
        name: (manifest.parent, values(bench, batch_schema, manifest))
        for name, manifest in manifests.items()
    } == {
        "web/de": ("web", [1]),
        "web/fr": ("web", [2, 3]),
    }
    assert (manifests["web/de"].eval, values(bench, batch_schema, manifests["web/fr"].eval)) == (
        None,
        [4],
    )
    with pytest.raises(DataError, match="second source 'web/de'"):
        bench.job({"web": source, "web/de": "dev"})
    numbers(bench, "dev/it.jsonl", [5])
    with pytest.raises(DataError, match="has the part 'it'"):
        bench.job({"web": source})


@pytest.mark.parametrize("sample_spec", [{}, {**PAD, "tokenizer": "bytes"}])
def test_values_of_a_column_become_sources_whose_skips_add_up(bench, sample_spec):
    records = [("fr", "a"), ("de", "b"), ("fr", ""), ("fr", "c")]
    source = {
        "path": bench.write("a.jsonl", [{"lang": lang, "text": text} for lang, text in records]),
        "eval_path": bench.write("b.jsonl", [{"lang": "fr", "text": "d"}]),
        "text": "text",
        "expand": {"column": "lang"},
    }
    batch_schema, manifests = bench.job({"web": source}, **sample_spec)

    def texts(manifest):
        samples = open_dataset(bench.cache, batch_schema, manifest)
        return [samples.preview(sample)[0] for sample in range(manifest.samples)]

    assert {name: texts(p) for name, p in manifests.items()} == {
        "web/de": ["b"],
        "web/fr": ["a", "c"],
    }
    assert (manifests["web/de"].eval, texts(manifests["web/fr"].eval)) == (None, ["d"])
    assert manifests["web/de"].files == manifests["web/fr"].files
    assert sum(manifest.skipped.get("empty", 0) for manifest in manifests.values()) == 1
