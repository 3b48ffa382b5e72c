import numpy as np
import pytest
from pydantic import ValidationError
from tokenizers import Tokenizer, models, pre_tokenizers

from feedline_server.data import PathResolver, Preparer, open_dataset
from feedline_server.data.packing.build_samples import LayoutConfig
from feedline_server.data.packing.segments import PackingConfig
from feedline_server.data.packing.subsets import Subset
from feedline_server.errors import DataError
from feedline_server.spec.modes import MODES
from feedline_server.spec.samples import SampleSpec
from feedline_server.spec.source import SourceSpec
from tests.data.served import mask_of, rows_of, tokens_of


def of_lengths(bench, lengths, name="ids.jsonl"):
    records = [{"ids": [row] * n, "row": row} for row, n in enumerate(lengths)]
    return {"path": bench.write(name, records), "tokens": "ids"}


def rows(samples):
    each = (samples.rows(np.array([sample])) for sample in range(samples.manifest.samples))
    return [samples.ids(row.segments) for row in each]


@pytest.mark.parametrize("seq_len", [8, 9])
def test_six_documents_of_four_tokens_make_three_packs(bench, seq_len):
    samples, _ = bench.open(of_lengths(bench, [4] * 6), mode="binpack", seq_len=seq_len)
    rows = rows_of(samples)
    counts = zip(rows.totals("length"), rows.counts, rows.totals("labelled"), strict=True)
    assert list(counts) == [(8, 2, 6)] * 3


@pytest.mark.parametrize(
    ("overlong", "lengths", "skipped"),
    [
        (None, [4, 4, 3, 4], {}),
        ("truncate", [4, 4], {"truncated": 1}),
        ("drop", [4], {"overlong": 1}),
    ],
)
def test_an_overlong_document_is_split_or_counted(bench, overlong, lengths, skipped):
    samples, manifest = bench.open(
        of_lengths(bench, [11, 4]), mode="pad", seq_len=4, overlong=overlong
    )
    assert rows_of(samples).totals("length").tolist() == lengths
    assert (manifest.skipped, manifest.tokens, mask_of(samples)) == (skipped, sum(lengths), None)


def test_a_chat_whose_answer_falls_past_the_row_is_dropped_and_counted(bench):
    tokenizer = Tokenizer(models.WordLevel({"end": 0, "q": 1, "a": 2, "?": 3}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.content }} end {% endfor %}"
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "end"}
    bench.write("words/tokenizer.json", tokenizer.to_str())
    bench.write("words/tokenizer_config.json", [config | {"chat_template": template}])
    chats = [
        {"chat": [{"role": "user", "content": question}, {"role": "assistant", "content": "a"}]}
        for question in ("q", "q q q q q")
    ]
    source = {"path": bench.write("chats.jsonl", chats), "messages": "chat"}
    samples, manifest = bench.open(source, mode="pad", seq_len=5, tokenizer="words")
    assert (tokens_of(samples).tolist(), mask_of(samples).tolist()) == ([1, 0, 2, 0], [0, 0, 1, 1])
    assert (rows_of(samples).totals("labelled").tolist(), manifest.skipped) == (
        [2],
        {"unlabelled": 1},
    )
    with pytest.raises(DataError, match="no sample left, 2 skipped as unlabelled"):
        bench.open(source, mode="pad", seq_len=2, tokenizer="words")


def test_dropping_everything_is_an_error(bench):
    with pytest.raises(DataError, match=r"'only'.*no sample left, 2 skipped as overlong"):
        bench.open(of_lengths(bench, [5, 6]), mode="pad", seq_len=4, overlong="drop")


@pytest.mark.parametrize(
    "sample_spec",
    [
        {"mode": "pad", "seq_len": 9},
        {"mode": "binpack", "seq_len": 9},
        {"mode": "bucket", "buckets": {9: 1, 4: 2}},
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_tokens_in_equal_tokens_out_and_each_is_traced_to_its_record(bench, sample_spec, seed):
    lengths = np.random.default_rng(seed).integers(1, 25, 60).tolist()
    samples, manifest = bench.open(of_lengths(bench, lengths), **sample_spec)
    assert np.bincount(tokens_of(samples)).tolist() == lengths
    assert len(rows_of(samples).segments) == sum(-(-n // 9) for n in lengths)
    assert manifest.samples == sum(manifest.sizes) == len(rows_of(samples).counts)
    for sample, ids in enumerate(rows(samples)):
        assert len(ids) <= 9
        assert [row for _, row in samples.records(sample)] == list(dict.fromkeys(ids))


def test_a_bucket_too_small_for_a_step_merges_upward_for_later_sources_too(bench):
    source = of_lengths(bench, [9, 4, 2, 3, 5])
    batch_schema, manifests = bench.job(
        {"a": source}, mode="bucket", buckets={2: 4, 4: 3, 8: 2, 16: 4}
    )
    assert (batch_schema.buckets, manifests["a"].sizes) == (((4, 3), (16, 4)), (3, 2))
    samples = open_dataset(bench.cache, batch_schema, manifests["a"])
    assert rows_of(samples).totals("length").tolist() == [2, 4, 3, 5, 9]
    later = {"b": SourceSpec(**of_lengths(bench, [1] * 9, "later.jsonl"))}
    manifests = bench.preparer.prepare_more(
        batch_schema, later, PathResolver(bench.folder), lambda _: None
    )
    assert manifests["b"].sizes == (9, 0)


def test_extras_stay_with_their_documents(bench):
    source = of_lengths(bench, [6, 1, 3]) | {"columns": ["row"]}
    batch_schema, manifests = bench.job({"a": source}, mode="bucket", buckets={2: 1, 4: 1})
    assert batch_schema.fields == ("input_ids", "labels", "attention_mask", "row")
    samples = open_dataset(bench.cache, batch_schema, manifests["a"])
    extras = samples.take(np.arange(4), ["row"])
    assert extras.schema == batch_schema.arrow_schema()
    assert extras["row"].to_pylist() == [ids[0] for ids in rows(samples)] == [0, 1, 0, 2]


def test_an_extra_cannot_replace_a_model_input(bench):
    name = bench.write("a.jsonl", [{"ids": [1], "labels": 0}])
    with pytest.raises(DataError, match="'labels'"):
        bench.open({"path": name, "tokens": "ids", "columns": ["labels"]}, mode="pad", seq_len=4)


def test_a_fingerprint_covers_what_shapes_samples_and_nothing_else(bench):
    def fingerprint(**sample_spec):
        return bench.open(of_lengths(bench, [3, 5, 9]), **sample_spec)[1].fingerprint

    bucket = fingerprint(mode="bucket", buckets={4: 1, 8: 1})
    assert bucket == fingerprint(mode="bucket", buckets={8: 7, 4: 9}, overlong="split", pad_id=3)
    assert bucket != fingerprint(mode="bucket", buckets={5: 1, 8: 1})
    assert bucket != fingerprint(mode="bucket", buckets={4: 1, 8: 1}, overlong="drop")


def test_a_fingerprint_is_the_same_in_every_release():
    plan = LayoutConfig(
        ("a", "b"), Subset("de", 0.1, True), PackingConfig(MODES["bucket"], (4, 8), "drop")
    )
    assert plan.key == "9543733ba9bb8aae829edab2c4a4d552"


def test_cached_only_serves_what_is_prepared_and_refuses_the_rest(own_bench):
    source = of_lengths(own_bench, [3])
    _, manifest = own_bench.pack(source, 4)
    own_bench.preparer = Preparer(own_bench.cache, workers=1, cached_only=True)
    try:
        assert own_bench.pack(source, 4)[1] == manifest
        for miss in ((source, 5), (of_lengths(own_bench, [2], "other.jsonl"), 4)):
            with pytest.raises(DataError, match="feedline prepare"):
                own_bench.pack(*miss)
    finally:
        own_bench.preparer.close()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mode": "bucket"}, "needs `buckets`"),
        ({"mode": "bucket", "buckets": {4: 2}, "seq_len": 8}, "Remove `seq_len`"),
        ({"mode": "pad", "seq_len": 8, "buckets": {8: 2}}, "`buckets` has no effect"),
        ({"mode": "pack", "seq_len": 8, "overlong": "drop"}, "`overlong` has no effect"),
        ({"eval_fraction": 1}, "less than 1"),
    ],
)
def test_keys_must_suit_the_mode(keys, message):
    with pytest.raises(ValidationError, match=message):
        SampleSpec(**keys)
