"""Token files give their documents exactly, in place or copied, or are refused by name."""

import os

import numpy as np
import pytest

from feedline_server.data import PathResolver, open_dataset
from feedline_server.data.cache.entries import size_of
from feedline_server.data.formats import ReadOptions, token_files
from feedline_server.data.formats.token_files import bare, datatrove, megatron
from feedline_server.data.prepare.preview import preview_source, trial_schema
from feedline_server.errors import DataError, Forbidden
from feedline_server.spec.samples import SampleSpec
from feedline_server.spec.source import SourceSpec
from tests.data.served import mask_of, rows_of, tokens_of
from tests.data.token_files import write_bin, write_datatrove, write_megatron

DOCUMENTS = [[5, 6, 7, 8, 9, 10, 11, 0], [12, 0], [13, 14, 15, 0], [0], [16, 17]]
BIN = {"path": "a.bin", "format": "bin", "dtype": "uint16"}


def documents_of(bench, source):
    dataset, manifest = bench.open(source, mode="pad", seq_len=16)
    return [dataset.ids(dataset.rows(np.array([n])).segments) for n in range(manifest.samples)]


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u2", "i4", "i8"])
def test_megatron_documents_have_all_their_sequences(bench, dtype, in_place):
    write_megatron(bench.folder / "a", [*DOCUMENTS[:2], [], *DOCUMENTS[2:]], dtype)
    source = {"path": "a.bin", "in_place": in_place}
    assert documents_of(bench, source) == DOCUMENTS
    dataset, manifest = bench.open(source, mode="pad", seq_len=16)
    assert (manifest.skipped, manifest.max_id) == ({"empty": 1}, 17)
    assert dataset.records(2) == [(str(bench.folder / "a.bin"), 3)]


@pytest.mark.parametrize("path", ["d/a.v1", "d/a.v1.idx", "d/a.v1.bin", "d", "d/*", "d/*.idx"])
def test_a_pair_is_one_file_however_it_is_named(bench, path):
    (bench.folder / "d").mkdir()
    write_megatron(bench.folder / "d/a.v1", DOCUMENTS)
    assert documents_of(bench, path) == DOCUMENTS


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize(("dtype", "shift"), [("u2", 0), ("u4", 70_000)])
def test_datatrove_has_its_width_and_its_loss_mask(bench, dtype, shift, in_place):
    documents = [[id_ + shift for id_ in ids] for ids in DOCUMENTS]
    loss = [[id_ % 2 for id_ in ids] for ids in documents]
    write_datatrove(bench.folder / "d/a", documents, dtype, loss)
    dataset, _ = bench.pack({"path": "d", "in_place": in_place}, 64)
    assert np.array_equal(tokens_of(dataset), np.concatenate(documents))
    assert np.array_equal(mask_of(dataset), np.concatenate(loss))
    assert rows_of(dataset).segments["labelled"].tolist() == [sum(each[1:]) for each in loss]


def test_bare_ids_are_one_document_or_what_split_on_cuts(bench):
    write_bin(bench.folder / "a.bin", DOCUMENTS, header=b"odd")
    np.save(bench.folder / "a.npy", np.concatenate(DOCUMENTS).astype(">i4"))
    source = BIN | {"header_bytes": 3}
    assert rows_of(bench.pack(source)[0]).segments["length"].tolist() == [17]
    assert documents_of(bench, source | {"split_on": 0}) == DOCUMENTS
    assert documents_of(bench, {"path": "a.npy", "split_on": 0}) == DOCUMENTS
    assert "no id 99" in bench.pack(source | {"split_on": 99})[1].warnings[0]


@pytest.mark.parametrize("name", ["a.bin", "a.ds", "b.bin"])
def test_no_document_is_lost_between_blocks(tmp_path, monkeypatch, name):
    write_megatron(tmp_path / "a", DOCUMENTS, longest_sequence=1)
    write_datatrove(tmp_path / "a", DOCUMENTS)
    write_bin(tmp_path / "b.bin", DOCUMENTS)
    for module, size in ((megatron, "BLOCK"), (datatrove, "BLOCK"), (bare, "SCANNED_IDS")):
        monkeypatch.setattr(module, size, 2)
    file = PathResolver(tmp_path).local_file(tmp_path / name, "bin" if name == "b.bin" else None)
    tokens = token_files.open_tokens(file, ReadOptions(dtype="uint16", split_on=0))
    found = [span for block in tokens.documents for span in zip(*block, strict=True)]
    assert [(row, tokens.ids(*span).tolist()) for row, *span in found] == [*enumerate(DOCUMENTS)]


@pytest.mark.parametrize("name", ["a.bin", "a.idx", "a.ds", "a.ds.index", "a.ds.loss"])
@pytest.mark.parametrize("change", [-8, -1, 16])
def test_a_truncated_or_mismatched_set_is_refused_by_name(bench, name, change):
    write_megatron(bench.folder / "a", DOCUMENTS)
    write_datatrove(bench.folder / "a", DOCUMENTS, loss=[[1] * 17])
    os.truncate(path := bench.folder / name, path.stat().st_size + change)
    with pytest.raises(DataError, match=f"{path} .*cut short"):
        bench.pack(name)


@pytest.mark.parametrize(("place", "cause"), [(0, "start as"), (38, "follow"), (-16, "order")])
def test_a_damaged_index_is_refused(bench, place, cause):
    index = write_megatron(bench.folder / "a", DOCUMENTS).with_suffix(".idx")
    content = bytearray(index.read_bytes())
    content[place] += 9
    index.write_bytes(content)
    with pytest.raises(DataError, match=f"{index} .*{cause}"):
        bench.pack("a")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"path": "a.bin"}, r"no .*a\.idx beside it.*`format: bin`"),
        (BIN | {"dtype": "int32"}, "34 bytes.*`dtype`"),
        (BIN | {"text": "x"}, "Remove `text`"),
        (BIN | {"tokens": "x"}, "Remove `tokens`"),
        ({"path": "a.txt", "in_place": False}, "`in_place` is for"),
        ({"path": "a.txt", "split_on": 0}, "`split_on` is for"),
        ({"path": "a.npy", "split_on": 0}, "in each row already"),
        (BIN | {"path": "a.npy"}, "`format: npy`"),
    ],
)
def test_a_slip_is_named(bench, source, message):
    write_bin(bench.folder / "a.bin", DOCUMENTS)
    np.save(bench.folder / "a.npy", np.ones((2, 2), int))
    bench.write("a.txt", "a\n")
    with pytest.raises(DataError, match=message):
        bench.pack(source)


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("number", [-1, 2**32])
def test_a_number_that_is_no_id_stops_or_skips_its_document(bench, number, in_place):
    write_megatron(bench.folder / "a", [[1, 2], [3, number], [4]], "i8")
    source = {"path": "a", "in_place": in_place}
    with pytest.raises(DataError, match=rf"a\.bin, row 1: {number} is not a token id"):
        bench.pack(source)
    assert documents_of(bench, source | {"on_bad_record": "skip"}) == [[1, 2], [4]]


def test_a_companion_may_not_lead_out_of_the_roots(tmp_path):
    write_bin(tmp_path / "root/a.bin", DOCUMENTS)
    write_megatron(tmp_path / "a", DOCUMENTS)
    (tmp_path / "root/a.idx").symlink_to(tmp_path / "a.idx")
    with pytest.raises(Forbidden):
        PathResolver.within([tmp_path / "root"]).files(SourceSpec(path="a.bin"))


def test_the_same_documents_are_held_out_in_every_format(bench):
    documents = np.arange(120).reshape(40, 3)
    write_megatron(bench.folder / "a", documents, "i4")
    np.save(bench.folder / "a.npy", documents)
    held = []
    for path in ("a.bin", "a.npy"):
        schema, made = bench.job({"a": path}, mode="pack", seq_len=4, eval_fraction=0.3)
        held.append(tokens_of(open_dataset(bench.cache, schema, made["a"].eval)).tolist())
    assert held[0] == held[1]
    assert 0 < len(held[0]) < 120


def test_check_shows_the_first_document(own_bench):
    write_datatrove(own_bench.folder / "a", DOCUMENTS[1:], loss=[[1, 0], [1] * 7])
    cache, resolver = own_bench.cache, PathResolver(own_bench.folder)
    schema = trial_schema(cache, SampleSpec(mode="binpack", seq_len=8), resolver)
    found = preview_source(cache, schema, "a", SourceSpec(path="a.ds"), resolver)
    assert (found.problem, found.sample, found.labelled) == (None, "12 0", "12")


@pytest.mark.parametrize(("path", "most"), [("a.npy", 1.15), ("a.bin", 0.1)])
def test_tokens_are_stored_once_or_not_at_all(own_bench, path, most):
    documents = np.arange(500_000).astype("u2").reshape(-1, 500)
    np.save(own_bench.folder / "a.npy", documents)
    write_megatron(own_bench.folder / "a", documents, longest_sequence=500)
    own_bench.pack(path, 64)
    first = size_of(own_bench.cache.root)
    own_bench.pack(path, 2048)
    assert first < most * documents.nbytes
    assert size_of(own_bench.cache.root) - first < 0.06 * documents.nbytes


@pytest.mark.parametrize(
    ("documents", "records"), [([[1]] * 4, [1, 3]), ([[1], [], [1], [1]], [2])]
)
def test_rows_lead_to_their_records(bench, documents, records):
    write_megatron(bench.folder / "a", documents)
    assert bench.pack("a")[0].records_at(0, np.array([3, 1, 4])).tolist() == records
