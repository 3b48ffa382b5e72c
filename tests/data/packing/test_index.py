"""A layout's index finds every token, leads back from records, and is repacked without loss."""

import shutil
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from feedline_server.data import PathResolver, open_dataset
from feedline_server.data.cache import shard_files
from feedline_server.data.datasets import rebinning
from feedline_server.data.formats import npy
from feedline_server.data.packing.build_samples import LayoutConfig, build_layout
from feedline_server.data.packing.subsets import Subset
from feedline_server.data.prepare.expand import packing_config
from feedline_server.data.preprocess.build_shard import build_shard, hash_file
from feedline_server.data.preprocess.config import shard_config
from feedline_server.errors import Damaged
from feedline_server.spec.source import SourceSpec
from tests.data.served import rows_of, tokens_of

NONE = np.empty(0, np.int64)


def numbered(bench, lengths, files=1):
    """Each record's ids are its number."""
    records = [{"ids": [number] * int(length)} for number, length in enumerate(lengths)]
    for file, part in enumerate(np.array_split(records, files)):
        bench.write(f"{file}.jsonl", part.tolist())
    return {"path": "*.jsonl", "tokens": "ids"}


def pairs(rows):
    samples = np.repeat(np.arange(len(rows.counts)), rows.counts)
    return sorted(zip(rows.segments["record"].tolist(), samples.tolist(), strict=True))


def found(binning, records):
    return sorted(zip(*(each.tolist() for each in binning.samples_of(records)), strict=True))


@pytest.mark.parametrize(
    "shape",
    [
        {"mode": "pack", "seq_len": 7},
        {"mode": "pack", "seq_len": 64},
        {"mode": "binpack", "seq_len": 16},
        {"mode": "pad", "seq_len": 16},
        {"mode": "bucket", "buckets": {4: 1, 16: 1}},
    ],
)
def test_records_lead_to_the_samples_that_hold_them(bench, shape):
    lengths = np.random.default_rng(0).integers(1, 40, 60)
    dataset, _ = bench.open(numbered(bench, lengths, 3), eval_fraction=0.2, **shape)
    segments = rows_of(dataset).segments
    assert np.array_equal(tokens_of(dataset), np.repeat(segments["record"], segments["length"]))
    assert found(dataset, np.arange(60)[::-1]) == pairs(rows_of(dataset))
    assert dataset.records_at(1, np.array([3, 0, 99])).tolist() == [20, 23]
    assert dataset.origin(23) == (str(bench.folder / "1.jsonl"), 3)


def test_pieces_do_not_depend_on_seq_len(bench):
    source = numbered(bench, [25, 3] * 100, 2)
    keys = {"mode": "pack", "repack": True, "max_piece": 10, "eval_fraction": 0.01}
    (_, short), (schema, long) = (bench.job({"a": source}, seq_len=n, **keys) for n in (8, 64))
    plain = bench.job({"a": source}, mode="pack", seq_len=64, eval_fraction=0.01)[1]["a"]
    assert (short["a"].layout, long["a"].eval) == (long["a"].layout, plain.eval)
    dataset, manifest = bench.pack(source, 64, repack=True, max_piece=10)
    assert (manifest.tokens, manifest.samples, schema.shaping.piece_limit) == (2800, 44, 10)
    assert dataset.pieces["length"].tolist() == [10, 10, 5, 3] * 100
    assert dataset.block_tokens.tolist() == [64 * 28, 36 * 28]
    assert found(dataset, np.array([2, 3])) == [(2, 4), (2, 5), (2, 6), (3, 7)]


def test_a_part_of_a_piece_counts_its_own_labels(bench):
    record = {"ids": [1, 2, 3, 4, 5, 6], "completion_mask": [0, 0, 1, 1, 0, 1]}
    source = {"path": bench.write("a.jsonl", [record]), "tokens": "ids"}
    dataset, _ = bench.pack(source, repack=True)
    parts = dataset.cut(np.zeros(3, int), np.array([0, 2, 5]), np.array([6, 3, 1]))
    assert (parts["labelled"].tolist(), dataset.ids(parts[1:])) == ([3, 1, 0], [3, 4, 5, 6])


def neighbours(rows):
    records = np.split(rows.segments["record"], rows.bounds[1:-1])
    return {pair for each in records for pair in pairwise(sorted(each.tolist()))}


@pytest.mark.parametrize(("small", "longest"), [(1 << 16, 300), (0, 30)])
def test_each_key_bins_every_segment_once_beside_others(bench, monkeypatch, small, longest):
    monkeypatch.setattr(rebinning, "_SMALL", small)
    lengths = np.random.default_rng(1).integers(1, longest, 400)
    width, excluded = 3 * longest, np.arange(0, 400, 7)
    dataset, manifest = bench.open(
        numbered(bench, lengths), mode="binpack", seq_len=width, repack=True
    )
    stored, epochs = rows_of(dataset), []
    for key in (1, 2**64 - 1):
        binning = dataset.rebinned(key, excluded)
        epochs.append(rows := binning.rows(np.arange(manifest.samples)))
        assert Counter(rows.segments.tolist()) == Counter(stored.segments.tolist())
        assert 0 < rows.totals("length").min() <= rows.totals("length").max() <= width
        assert found(binning, np.arange(400)) == pairs(rows)
        assert found(binning, excluded) == found(dataset, excluded)
        assert {s for r, s in pairs(rows) if r % 7} == {s for r, s in pairs(stored) if r % 7}
    assert len(neighbours(epochs[0]) & neighbours(epochs[1])) < len(neighbours(stored)) / 4


@pytest.mark.parametrize(
    ("small", "expected"),
    [
        (1 << 16, ([2, 6, 11, 3, 7, 5, 8, 9, 0, 10, 1, 4], [3, 3, 6])),
        (0, ([3, 11, 5, 7, 2, 6, 10, 1, 9, 4, 0, 8], [3, 3, 6])),
    ],
)
def test_the_bins_of_a_key_never_change(bench, monkeypatch, small, expected):
    monkeypatch.setattr(rebinning, "_SMALL", small)
    source = numbered(bench, [1, 2, 3, 4] * 3)
    dataset, _ = bench.open(source, mode="binpack", seq_len=10, repack=True)
    rows = dataset.rebinned(7, NONE).rows(np.arange(3))
    assert (rows.segments["record"].tolist(), rows.counts.tolist()) == expected


def test_an_array_that_the_release_spread_over_files_is_one_document(own_bench, monkeypatch):
    ids, cache = np.arange(65_500, 65_600), own_bench.cache
    np.save(own_bench.folder / "a.npy", ids)
    schema, manifests = own_bench.job({"a": "a.npy"}, mode="pack", seq_len=30)
    earlier = open_dataset(cache, schema, manifests["a"])
    assert np.array_equal(tokens_of(earlier), ids)
    shutil.rmtree(cache.root / "shards")
    monkeypatch.setattr(npy, "CHUNK_BYTES", 160)
    monkeypatch.setattr(shard_files, "PART_BYTES", 1)
    (file,) = PathResolver(own_bench.folder).files(spec := SourceSpec(path="a.npy"))
    content, config = hash_file(file, lambda _: None), shard_config(schema, spec, file)
    shard = build_shard(cache, file, content, config, lambda _: None)
    assert cache.meta("shards", shard)["parts"] == [1] * 5
    with pytest.raises(Damaged, match="built again"):
        tokens_of(open_dataset(cache, schema, manifests["a"]))
    layout = LayoutConfig((shard,), Subset(), packing_config(schema.shaping, spec))
    build_layout(cache, layout, lambda _: None)
    dataset = open_dataset(cache, schema, manifests["a"])
    assert np.array_equal(tokens_of(dataset), ids)
    assert rows_of(dataset).segments["length"].tolist() == [30, 30, 30, 10]


def test_rows_are_cut_from_a_stretch_of_many_short_documents(bench):
    lengths = [1] * 200 + [20_000]
    dataset, _ = bench.pack(numbered(bench, lengths), 7)
    rows = dataset.rows(np.array([28, 0, 1]))
    assert dataset.ids(rows.segments) == [196, 197, 198, 199, 200, 200, 200, *range(14)]
    assert rows.counts.tolist() == [5, 7, 7]
