import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline_server.errors import DataError
from tests.data.served import mask_of, rows_of, tokens_of

IDS = [5, 6, 7, 8]


def source(bench, *records, **keys):
    records = [{"ids": IDS} | record for record in records]
    return {"path": bench.write("a.jsonl", records), "tokens": "ids"} | keys


def labels(samples):
    mask = 1 if mask_of(samples) is None else mask_of(samples)
    return np.where(mask, tokens_of(samples).astype(int), -100).tolist()


def corrections(bench, manifest):
    return bench.cache.meta("shards", manifest.files[0].shard)["corrections"]


@pytest.mark.parametrize("mode", ["pad", "pack", "binpack"])
@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ({"labels": [-100, -100, 7, 8]}, {}),
        ({"completion_mask": [0, 1, 1, 1], "assistant_masks": [True, False, True, True]}, {}),
        ({"mine": [-100, -100, 7, 8], "labels": 1}, {"labels": "mine"}),
        ({"mine": [0, 0, 1.0, 1.0], "completion_mask": [0] * 4}, {"loss_mask": "mine"}),
    ],
)
def test_only_what_the_record_asks_for_is_labelled(bench, mode, record, keys):
    samples, manifest = bench.open(source(bench, record, **keys), mode=mode, seq_len=8)
    assert labels(samples) == [-100, -100, 7, 8]
    assert rows_of(samples).totals("labelled").tolist() == [2]
    assert corrections(bench, manifest)


def test_padding_is_removed_on_either_side(bench):
    masks = [0, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]
    table = pa.table({"ids": [IDS] * 4, "attention_mask": [*masks, None]})
    pq.write_table(table, bench.folder / "a.parquet")
    samples, manifest = bench.pack({"path": "a.parquet", "tokens": "ids"})
    assert labels(samples) == [6, 7, 8, 5, 6, *IDS]
    assert manifest.skipped == {"empty": 1}
    assert corrections(bench, manifest)


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ({"labels": IDS, "attention_mask": [1] * 4}, {}),
        ({"labels": [-100, 6, 7, 8]}, {}),
        ({"labels": 3, "completion_mask": [0] * 4}, {"labels": False, "loss_mask": False}),
    ],
)
def test_masks_that_hide_nothing_leave_the_source_as_it_was(bench, record, keys):
    samples, manifest = bench.open(source(bench, record, **keys), mode="pad", seq_len=2)
    assert (mask_of(samples), manifest.samples, corrections(bench, manifest)) == (None, 2, [])


def test_files_and_records_without_masks_are_labelled_throughout(bench):
    plain = bench.write("0.jsonl", [{"ids": [1, 2]}])
    masked = source(bench, {}, {"completion_mask": [0, 0, 0, 1]})
    samples, _ = bench.pack(masked | {"path": [plain, masked["path"]]})
    assert labels(samples) == [1, 2, *IDS, -100, -100, -100, 8]


def test_a_masked_source_is_truncated_by_default(bench):
    masked = source(bench, {"completion_mask": [0, 0, 1, 1]}, {"completion_mask": [0, 0, 0, 1]})
    samples, manifest = bench.open(masked, mode="pad", seq_len=3)
    assert labels(samples) == [-100, -100, 7]
    assert manifest.skipped == {"truncated": 1, "unlabelled": 1}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"labels": [6, 7, 8, -100]}, "has 6 at position 0, where the id is 5.*shifted"),
        ({"labels": 1}, "holds 1, and not a number for each id.*`labels: false`"),
        ({"labels": [5, None, 7, 8]}, "not a number for each id"),
        ({"assistant_masks": [1, 1]}, "has 2 values for 4 ids"),
        ({"completion_mask": [0, 0.5, 1, 1]}, "holds 0.5, and a mask has only 0 and 1"),
    ],
)
def test_a_mask_that_does_not_fit_is_a_bad_record(bench, record, message):
    with pytest.raises(DataError, match=f"line 2: column .*{message}"):
        bench.pack(source(bench, {}, record))
    samples, manifest = bench.pack(source(bench, {}, record, on_bad_record="skip"))
    assert (labels(samples), manifest.skipped) == (IDS, {"bad": 1})
    assert corrections(bench, manifest)


def test_a_loss_mask_that_is_not_named_gets_a_warning(bench):
    samples, manifest = bench.pack(source(bench, {"loss_mask": [0, 0, 1, 1]}))
    assert labels(samples) == IDS
    assert "`loss_mask: loss_mask`" in manifest.warnings[0]
