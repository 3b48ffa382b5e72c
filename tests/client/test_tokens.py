"""Packed tokens, as the model gets them."""

import numpy as np
import pytest


def packed(service, documents, seq_len, batch_size=1, **keys):
    path = service.records({"ids": ids} for ids in documents)
    sources = {"s": {"path": path, "tokens": "ids"}}
    job = service.job(
        sources=sources, mode="pack", seq_len=seq_len, batch_size=batch_size, shuffle=False, **keys
    )
    with service.loader(job) as loader:
        batch = next(loader)
        assert all(value.dtype == np.int64 and value.flags.writeable for value in batch.values())
        assert loader.last.tokens == (batch["labels"] != -100).sum()
    return {name: value.tolist() for name, value in batch.items()}


def test_masks_come_from_lengths_and_never_from_ids(service):
    batch = packed(service, [[5, 6, 2]], 5, pad_id=2, eos_id=2)
    assert batch["input_ids"] == [[5, 6, 2, 2, 2]]
    assert batch["labels"] == [[-100, 6, 2, -100, -100]]


def test_an_inner_end_id_starts_no_document(service):
    assert packed(service, [[5, 2, 6, 2]], 4, eos_id=2)["position_ids"] == [[0, 1, 2, 3]]


def test_positions_and_labels_start_again_with_each_document(service):
    assert packed(service, [[5, 6, 2], [7, 2]], 5) == {
        "input_ids": [[5, 6, 2, 7, 2]],
        "labels": [[-100, 6, 2, -100, 2]],
        "position_ids": [[0, 1, 2, 0, 1]],
    }


def test_a_long_document_keeps_all_its_tokens(service):
    batch = packed(service, [list(range(1, 12))], 4, batch_size=3)
    assert batch["input_ids"] == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 0]]


@pytest.mark.parametrize("world_size", [1, 2])
def test_sources_of_narrow_and_wide_ids_mix_unchanged(service, world_size):
    rows = {"narrow": [1, 65_535, 3], "wide": [65_535, 65_536, 128_000]}
    sources = {
        name: {"path": service.records([{"ids": ids}]), "tokens": "ids", "weight": 1}
        for name, ids in rows.items()
    }
    job = service.job(sources=sources, mode="pack", seq_len=4, batch_size=2)
    with service.ranks(job, world_size) as ranks:
        for rank in ranks * 12:
            assert next(rank)["input_ids"].tolist() == [[*rows[s], 0] for s in rank.last.sources]
            assert rank.last.tokens == 4


def test_empty_and_null_texts_are_counted(service):
    sources = {"s": {"path": service.records({"text": text} for text in ("", None, "a"))}}
    job = service.job(sources=sources, mode="pack", seq_len=3, batch_size=1, tokenizer="bytes")
    with service.loader(job) as loader:
        assert next(loader)["input_ids"].tolist() == [[97, 256, 257]]
    assert sum(service.status(job)["sources"]["s"]["skipped"].values()) == 2
