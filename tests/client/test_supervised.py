"""Targets, labels and pairs, as a loader gets them."""

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from feedline import FeedlineError, InvalidError

PAD, CLS, SEP = 0, 1, 2


@pytest.fixture(scope="module")
def words(service):
    """A tokenizer like BERT's, in which the word `wN` has the id N."""
    names = ["[PAD]", "[CLS]", "[SEP]", *(f"w{number}" for number in range(3, 100))]
    tokenizer = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    path = str(service.folder / "like_bert.json")
    tokenizer.save(path)
    return path


@pytest.fixture
def spec(service, words):
    def make(records, source, **keys):
        sources = {"a": {"path": service.records(records)} | source}
        usual = {"mode": "pad", "seq_len": 8, "batch_size": 2, "shuffle": False}
        return service.spec(**usual | {"tokenizer": words, "sources": sources} | keys)

    return make


def said(id_, times=1):
    return " ".join([f"w{id_}"] * times)


def translations(*lengths):
    return [{"text": said(10 + n, a), "to": said(50 + n, b)} for n, (a, b) in enumerate(lengths)]


def ready(service, spec):
    status = service.submit(spec)
    assert status["state"] == "ready", status
    return status["name"]


def first(service, spec, **options):
    with service.loader(ready(service, spec), **options) as loader:
        return {name: value.tolist() for name, value in next(loader).items()}


def skipped(service, spec):
    return service.status(spec["name"])["sources"]["a"]["skipped"]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_target_is_the_labels_and_truncation_keeps_the_end_token(service, spec, streaming):
    source = {"target": "to", "streaming": streaming}
    job = spec(translations((1, 9), (9, 1)), source, seq_len=5, target_len=4)
    assert first(service, job) == {
        "input_ids": [[CLS, 10, SEP, PAD, PAD], [CLS, 11, 11, 11, SEP]],
        "attention_mask": [[1, 1, 1, 0, 0], [1] * 5],
        "labels": [[CLS, 50, 50, SEP], [CLS, 51, SEP, -100]],
    }
    assert skipped(service, job) == {"truncated": 2}


def test_drop_leaves_out_a_record_with_either_side_too_long(service, spec):
    job = spec(translations((1, 9), (9, 1), (1, 1), (6, 6)), {"target": "to"}, overlong="drop")
    assert [row[1] for row in first(service, job)["labels"]] == [52, 53]
    assert skipped(service, job) == {"overlong": 2}


def test_every_world_size_and_micro_batch_gives_the_same_global_batch(service, spec):
    lengths = np.random.default_rng(0).integers(1, 8, (40, 2)).tolist()
    records = [each | {"n": n} for n, each in enumerate(translations(*lengths))]
    job = ready(service, spec(records, {"target": "to", "columns": ["n"]}, batch_size=4))
    with service.loader(job, observe=True) as loader:
        whole = [(next(loader), loader.last.tokens) for _ in range(10)]
    with service.ranks(job, 2, observe=True, micro_batches=2) as ranks:
        for batch, tokens in whole:
            parts = [next(rank) for rank in ranks for _ in range(2)]
            for name, value in batch.items():
                assert np.array_equal(np.concatenate([part[name] for part in parts]), value)
            assert ranks[1].last.tokens == tokens == (batch["labels"] != -100).sum()
            assert np.array_equal(batch["labels"][:, 1], batch["n"] + 50)


def test_a_pair_goes_to_the_bucket_of_its_longer_side(service, spec):
    records = translations((1, 1), (1, 5), (2, 2), (5, 1), (1, 9))
    keys = {"mode": "bucket", "buckets": {4: 2, 8: 3}, "batch_size": None, "target_len": 20}
    with service.loader(ready(service, spec(records, {"target": "to"}, **keys))) as loader:
        steps = sorted(next(loader)["input_ids"][:, 1].tolist() for _ in range(2))
    assert steps == [[10, 12], [11, 13, 14]]


@pytest.mark.parametrize(("source", "labels"), [({"target": "to"}, 9), ({"label": "n"}, 3)])
def test_filler_rows_of_an_evaluation_do_not_count(service, spec, source, labels):
    records = [each | {"n": 1} for each in translations(*[(1, 1)] * 3)]
    job = ready(service, spec(records[:2], source | {"eval_path": service.records(records)}))
    with service.loader(job, split="eval") as loader:
        counts = [((batch["labels"] != -100).sum(), loader.last.tokens) for batch in loader]
    assert np.sum(counts, axis=0).tolist() == [labels, labels]


def test_equal_inputs_fall_on_one_side_whatever_their_targets(service, spec):
    records = [{"text": said(10 + n % 20), "to": said(30 + n)} for n in range(60)]
    job = ready(service, spec(records, {"target": "to"}, eval_fraction=0.5, batch_size=3))
    with service.loader(job, split="eval") as held, service.loader(job) as training:
        evaluated = [id_ for batch in held for id_ in batch["input_ids"][:, 1]]
        trained = [id_ for _ in range(20) for id_ in next(training)["input_ids"][:, 1]]
    assert len(evaluated) == 3 * len(set(evaluated)) > 0
    assert set(trained) == set(range(10, 30)) - set(evaluated)


def test_a_text_pair_is_joined_and_truncated_by_the_tokenizer(service, spec):
    records = [
        {"text": said(10, 9), "other": said(20, 2), "kind": "yes"},
        {"text": said(11), "other": said(21), "kind": "no"},
    ]
    job = spec(records, {"text_pair": "other", "label": "kind"}, classes=["no", "yes"])
    assert first(service, job) == {
        "input_ids": [[CLS, 10, 10, 10, SEP, 20, 20, SEP], [CLS, 11, SEP, 21, SEP, 0, 0, 0]],
        "token_type_ids": [[0, 0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 0, 0, 0]],
        "attention_mask": [[1] * 8, [1] * 5 + [0] * 3],
        "labels": [1, 0],
    }
    assert first(service, job | {"name": "labels-only"}, fields=["labels"]) == {"labels": [1, 0]}
    rows = service.rest("GET", f"/v1/jobs/{job['name']}/steps/0").json()["rows"]
    assert rows[1]["preview"] == "[CLS] w11 [SEP] w21 [SEP] → no (class 0)"


def test_the_bytes_tokenizer_ends_both_sides(service, spec):
    job = spec([{"text": "é", "to": "abc"}] * 2, {"target": "to"}, tokenizer="bytes", target_len=3)
    batch = first(service, job)
    assert (batch["input_ids"][0], batch["labels"][0]) == ([195, 169, 256], [97, 98, 256])


@pytest.mark.parametrize(
    ("values", "classes", "labels", "dtype"),
    [
        ([2, "0"], None, [2, 0], np.int64),
        ([True, False], None, [1, 0], np.int64),
        ([1, "2.5"], None, [1, 2.5], np.float32),
        (["b", 0], ["a", "b"], [1, 0], np.int64),
        (["5", 1.0], [1, 3, 5], [2, 0], np.int64),
    ],
)
def test_labels_are_names_integers_or_floats(service, spec, values, classes, labels, dtype):
    records = [{"text": "w3", "y": value} for value in (None, *values)]
    job = spec(records, {"label": "y"}, classes=classes)
    with service.loader(ready(service, job)) as loader:
        served = next(loader)["labels"]
    assert (served.tolist(), served.dtype) == (labels, dtype)
    assert skipped(service, job) == {"null": 1}


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ({"label": "to"}, {"classes": ["a", "b"]}, "line 1: the label 'w50' in column 'to' is not"),
        ({"label": "to"}, {}, "list them in the job's `classes`"),
        ({"label": "n"}, {"classes": [1, 2]}, "is not among `classes`"),
        ({"target": "to"}, {"overlong": "split"}, "never split"),
        ({"target": "to"}, {"target_len": 2}, "`target_len` of 2 leaves no room"),
        ({"target": "to"}, {"classes": ["a", "b"]}, "`classes` has no effect"),
        ({}, {"target_len": 4, "eos_id": SEP}, "`target_len` has no effect"),
    ],
)
def test_what_cannot_be_honoured_is_refused(service, spec, source, keys, message):
    records = [each | {"n": 0} for each in translations((1, 1), (1, 1))]
    assert message in service.submit(spec(records, source, **keys))["error"]


def test_kinds_of_source_do_not_mix_at_the_start_or_later(service, spec):
    job = spec(translations((1, 1), (1, 1)), {"target": "to"}, eos_id=SEP)
    plain = {"path": job["sources"]["a"]["path"]}
    mixed = job | {"name": "mixed-kinds", "sources": job["sources"] | {"b": plain}}
    assert "'b' has no `target` or `label`, and source 'a' has a" in service.submit(mixed)["error"]
    with (
        service.loader(ready(service, job)) as loader,
        pytest.raises(FeedlineError, match="a `target`"),
    ):
        loader.change(sources={"b": plain | {"weight": 1}})


def test_a_later_source_may_lack_a_pair_but_may_not_bring_fractions(service, spec):
    job = spec([{"text": "w3", "b": "w4", "y": 1}] * 2, {"text_pair": "b", "label": "y"})
    single, scored = (
        {"path": service.records([{"text": "w5", "y": y}] * 2), "label": "y", "weight": 1}
        for y in (0, 0.5)
    )
    with service.loader(ready(service, job)) as loader:
        with pytest.raises(FeedlineError, match=r"the `label` .* cannot become int64"):
            loader.change(sources={"b": scored})
        loader.change(sources={"a": None, "b": single})
        batch = next(loader)
    assert (batch["token_type_ids"].tolist(), batch["labels"].tolist()) == ([[0] * 3] * 2, [0, 0])


def test_flatten_is_refused(service, spec):
    job = spec(translations((1, 1), (1, 1)), {"target": "to"})
    with pytest.raises(InvalidError, match="their own `target`"):
        first(service, job, flatten=True)


def test_a_client_that_lists_no_feature_is_refused(service, spec, monkeypatch):
    monkeypatch.setattr("feedline._rpc.request.FEATURES", ())
    with pytest.raises(InvalidError, match="Upgrade"):
        first(service, spec(translations((1, 1), (1, 1)), {"target": "to"}))
