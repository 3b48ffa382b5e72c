"""Shifted labels, and one row of a fixed length, in every token mode."""

from itertools import islice

import numpy as np
import pytest

from feedline import InvalidError

PAD = 1
MODES = {
    "pack": {"seq_len": 12, "batch_size": 4},
    "binpack": {"seq_len": 12, "batch_size": 4},
    "pad": {"seq_len": 12, "batch_size": 4},
    "bucket": {"buckets": {3: 12, 14: 4}, "batch_size": None},
}


@pytest.fixture(scope="module", params=MODES)
def job(request, service):
    """Documents of 2 to 10 ids that count up, some with one unlabelled. No two could be joined."""
    documents = [list(range(20 * n + 2, 20 * n + 4 + n % 9)) for n in range(150)]
    records = ({"ids": ids, "loss_mask": [int(i % 20 != 5) for i in ids]} for ids in documents)
    source = {"path": service.records(records), "tokens": "ids", "loss_mask": "loss_mask"}
    keys = MODES[request.param] | {"mode": request.param, "pad_id": PAD, "eval_fraction": 0.1}
    return service.job(sources={"s": source}, **keys)


def read(service, job, split, **options):
    """Each batch, with what `last` says of it, of two ranks in two micro-batches."""
    options |= {"observe": True, "split": split, "micro_batches": 2}
    with service.ranks(job, 2, **options) as ranks:
        return [(batch, rank.last) for rank in ranks for batch in islice(rank, 24)]


@pytest.mark.parametrize("split", ["train", "eval"])
def test_a_shifted_label_is_the_next_token_of_its_own_document(service, job, split):
    counted, reported = {}, {}
    for batch, last in read(service, job, split, shift=True):
        ids = batch["input_ids"]
        following = np.pad(ids[:, 1:], [(0, 0), (0, 1)])
        labelled = (following == ids + 1) & (following % 20 != 5) & last.valid[:, None]
        assert np.array_equal(batch["labels"], np.where(labelled, following, -100))
        counted[last.step] = counted.get(last.step, 0) + labelled.sum()
        reported[last.step] = last.tokens
    assert counted == reported


@pytest.mark.parametrize(("split", "shift"), [("train", True), ("eval", False)])
def test_a_fixed_row_is_the_flat_one_with_padding_in_segments_of_its_own(
    service, job, split, shift
):
    flat, fixed = (read(service, job, split, flatten=how, shift=shift) for how in (True, "fixed"))
    plain = read(service, job, split, shift=shift)
    size = 14 if service.loader(job).outlook().mode == "bucket" else 12
    for (rows, _), (short, _), (batch, _) in zip(plain, flat, fixed, strict=True):
        real = batch["input_ids"] != PAD
        for name in ("input_ids", "labels", "position_ids"):
            assert batch[name].shape == (1, size)
            assert np.array_equal(batch[name][real][None], short[name])
        assert np.array_equal(short["labels"][0], rows["labels"][rows["input_ids"] != PAD])
        assert (batch["labels"][~real] == -100).all()
        bounds = batch["cu_seq_lens_q"]
        lengths = np.diff(bounds)
        assert batch["position_ids"][0].tolist() == [n for each in lengths for n in range(each)]
        assert batch["max_length_q"] == lengths.max()
        assert all(len(set(part)) == 1 for part in np.split(real[0], bounds[1:-1]))


def test_any_token_job_gives_positions_and_a_mask_when_asked(service, job):
    fields = ["input_ids", "position_ids", "attention_mask"]
    for batch, _ in read(service, job, "eval", fields=fields):
        assert np.array_equal(batch["attention_mask"], batch["input_ids"] != PAD)
        assert (batch["position_ids"][batch["input_ids"] % 20 == 2] == 0).all()


def test_what_makes_no_sense_is_refused_by_name(service):
    source = {"path": service.records([{"text": "ab", "kind": 1}]), "label": "kind"}
    classes = service.job(sources={"s": source}, mode="pad", seq_len=8, tokenizer="bytes")
    rows = service.job()
    for job, options, advice in [
        (rows, {"shift": True}, "shift needs a job in a token mode"),
        (rows, {"flatten": "fixed"}, "flatten needs a job in a token mode"),
        (classes, {"shift": True}, "shift .* `target` or a `label`"),
        (classes, {"flatten": "fixed"}, "flatten would join rows"),
        (classes, {"shift": True, "fields": ["input_ids"]}, "shift moves the labels"),
        (rows, {"shift": 1}, "shift must be True or False"),
        (rows, {"flatten": "padded"}, "flatten must be True, False or 'fixed'"),
    ]:
        with pytest.raises(InvalidError, match=advice):
            next(service.loader(job, observe=True, **options))
