"""Modes, evaluation and expanded sources, as a loader gets them."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from feedline import InvalidError


def documents(service, lengths, first=1):
    """A source whose n-th document is the id `first + n`, repeated."""
    records = [{"ids": [first + n] * length, "n": n} for n, length in enumerate(lengths)]
    return {"path": service.records(records), "tokens": "ids"}


def evaluate(service, job, world_size=1, **options):
    """Each rank's batches of one pass, with what is known of them."""
    with service.ranks(job, world_size, split="eval", **options) as ranks:
        return [[(batch, rank.last) for batch in rank] for rank in ranks]


def held_out(service, job, world_size=1, **options):
    passes = evaluate(service, job, world_size, **options)
    rows = (zip(batch["id"], last.valid, strict=True) for steps in passes for batch, last in steps)
    return sorted(row for step in rows for row, valid in step if valid)


def test_pad_is_as_wide_as_the_steps_longest_row_on_every_rank(service):
    source = documents(service, [2, 5, 1, 1, 3, 2, 2, 2]) | {"columns": ["n"]}
    job = service.job(mode="pad", seq_len=8, batch_size=4, shuffle=False, sources={"a": source})
    with service.ranks(job, 2) as ranks:
        first, second = next(ranks[0]), next(ranks[1])
        assert first["input_ids"].tolist() == [[1, 1, 0, 0, 0], [2, 2, 2, 2, 2]]
        assert first["labels"].tolist() == [[-100, 1, -100, -100, -100], [-100, 2, 2, 2, 2]]
        assert second["attention_mask"].tolist() == [[1, 0, 0, 0, 0]] * 2
        assert (first["n"].tolist(), second["n"].tolist()) == ([0, 1], [2, 3])
        assert ranks[1].last.tokens == 5
        assert next(ranks[1])["input_ids"].shape == (2, 3)


def test_binpack_keeps_documents_whole_and_apart(service):
    job = service.job(
        mode="binpack", seq_len=9, batch_size=3, sources={"a": documents(service, [4] * 6)}
    )
    with service.loader(job) as loader:
        batch = next(loader)
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1, 2, 3, 0]] * 3
    assert sorted(batch["labels"][batch["labels"] > 0]) == sorted([*range(1, 7)] * 3)


def test_a_step_comes_from_one_bucket_and_each_document_once(service):
    lengths = [1, 2, 3, 4] * 8 + [5, 6, 7, 8] * 2
    sources = {
        name: documents(service, lengths, first) | {"max_epochs": 1}
        for name, first in (("a", 1), ("b", 101))
    }
    job = service.job(mode="bucket", buckets={4: 8, 8: 2}, batch_size=None, sources=sources)
    with service.loader(job) as loader:
        assert len(loader) == 16
        batches = [next(loader) for _ in range(16)]
        assert next(loader, None) is None
    for batch in batches:
        lengths = batch["attention_mask"].sum(axis=1)
        assert set((lengths > 4).tolist()) == {len(lengths) == 2}
    firsts = sorted(int(row[0]) for batch in batches for row in batch["input_ids"])
    assert firsts == [*range(1, 41), *range(101, 141)]


@pytest.mark.parametrize(("rows", "world_size", "own"), [(9, 2, 5), (3, 4, 1), (7, 2, 1)])
def test_an_evaluation_gives_each_sample_once_in_lockstep(service, rows, world_size, own):
    source = {"path": service.rows("a", 9), "eval_path": service.rows("held", rows)}
    job = service.job(batch_size=world_size * own, sources={"a": source})
    assert len({len(steps) for steps in evaluate(service, job, world_size)}) == 1
    assert held_out(service, job, world_size) == [f"held{n}" for n in range(rows)]
    assert (service.status(job)["cursor"], service.status(job)["horizon"]) == (0, 0)


def test_filler_has_no_labels_and_counts_for_nothing(service):
    source = documents(service, [3]) | {"eval_path": documents(service, [2, 3, 4])["path"]}
    job = service.job(mode="pad", seq_len=8, batch_size=4, sources={"a": source})
    [(_, _)], [(batch, last)] = evaluate(service, job, 2)
    assert (last.valid.tolist(), last.tokens) == ([True, False], 6)
    assert (batch["labels"] != -100).sum(axis=1).tolist() == [3, 0]


def test_an_evaluation_covers_every_bucket(service):
    held = documents(service, [1, 2, 7, 3, 8, 6, 1])["path"]
    source = documents(service, [2, 6] * 8) | {"eval_path": held}
    job = service.job(mode="bucket", buckets={4: 6, 8: 2}, batch_size=None, sources={"a": source})
    steps = [step for rank in evaluate(service, job, 2) for step in rank]
    assert sorted(np.concatenate([b["input_ids"][last.valid, 0] for b, last in steps])) == [
        *range(1, 8)
    ]


def test_each_iteration_evaluates_from_the_start(service):
    with service.loader(service.job({"a": 200}, eval_fraction=0.2), split="eval") as loader:
        first = next(iter(loader))
        whole = list(loader)
        assert (whole[0], len(whole), list(loader)) == (first, len(loader), whole)


def test_the_held_out_set_ignores_the_seed_and_is_never_trained_on(service):
    jobs = [service.job({"a": 200}, eval_fraction=0.2, seed=seed) for seed in (0, 1)]
    held = held_out(service, jobs[0])
    assert held == held_out(service, jobs[1], 4)
    with service.loader(jobs[0]) as loader:
        trained = {row for _ in range(50) for row in next(loader)["id"]}
    assert sorted([*trained, *held]) == sorted(f"a{n}" for n in range(200))


def test_a_swap_does_not_move_the_evaluation(service):
    job = service.job({"a": 100, "b": 100}, eval_fraction=0.2)
    before = held_out(service, job)
    with service.loader(job) as loader:
        new = {
            "a": {"path": service.rows("x", 100)},
            "c": {"path": service.rows("c", 100), "weight": 1},
        }
        loader.change(sources=new)
    assert held_out(service, job) == before
    assert {row[0] for row in held_out(service, job, sources=["b", "c"])} == {"b", "c"}
    with pytest.raises(InvalidError, match="nothing is held out of 'd'"):
        held_out(service, job, sources=["d"])


def test_a_job_with_nothing_held_out_says_so(service):
    with pytest.raises(InvalidError, match="eval_fraction"):
        held_out(service, service.job())


def test_an_expanded_source_is_weighed_as_a_whole_and_by_part(service):
    def languages(**counts):
        records = [
            {"id": f"{k}{n}", "lang": k} for k, count in counts.items() for n in range(count)
        ]
        return {"path": service.records(records), "expand": {"column": "lang"}, "columns": ["id"]}

    def weights():
        return {name: source["weight"] for name, source in service.status(job)["sources"].items()}

    sources = {
        "web": languages(de=90, fr=10) | {"weight": 8},
        "a": {"path": service.rows("a", 5), "weight": 2},
    }
    job = service.job(temperature=2, sources=sources)
    assert weights() == pytest.approx({"web/de": 6, "web/fr": 2, "a": 2})
    service.reweight(job, web=4, a=1)
    assert weights() == pytest.approx({"web/de": 3, "web/fr": 1, "a": 1})
    with service.loader(job) as loader:
        loader.change(sources={"web": languages(de=4, sw=4)})
        assert weights() == pytest.approx({"web/de": 2, "web/sw": 2, "a": 1})
        loader.change(sources={"web": None})
        assert weights() == {"a": 1}


@pytest.mark.parametrize("mode", ["pad", "binpack"])
def test_a_chat_beside_plain_text_is_labelled_on_its_answer_only(service, mode):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chat = [{"role": "user", "content": "Two and two?"}, {"role": "assistant", "content": "Four."}]
    sources = {
        "chat": {"path": service.records([{"chat": chat}]), "messages": "chat"},
        "text": {"path": service.records([{"text": "Once upon a time"}])},
    }
    job = service.job(mode=mode, seq_len=64, batch_size=2, tokenizer=name, sources=sources)
    with service.loader(job) as loader:
        labels, last = next(loader)["labels"], loader.last
    decode = AutoTokenizer.from_pretrained(name).decode
    assert dict(zip(last.sources, (decode(row[row >= 0]) for row in labels), strict=True)) == {
        "chat": "Four.<|im_end|>",
        "text": " upon a time<|im_end|>",
    }
    assert last.tokens == (labels >= 0).sum()
