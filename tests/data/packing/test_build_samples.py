import numpy as np
import pytest

from feedline_server.data.cache import shard_files
from feedline_server.errors import DataError
from tests.data.served import rows_of, tokens_of


def pack_ids(bench, documents, seq_len, **sample_spec):
    name = bench.write("ids.jsonl", [{"ids": ids} for ids in documents])
    return bench.pack({"path": name, "tokens": "ids"}, seq_len, **sample_spec)


def segments(samples):
    return [
        samples.rows(np.array([sample])).segments["length"].tolist()
        for sample in range(samples.manifest.samples)
    ]


@pytest.mark.parametrize(
    ("documents", "seq_len", "expected"),
    [
        ([[5, 6, 2]], 5, [[3]]),
        ([[5, 2, 6, 2]], 5, [[4]]),
        ([[5, 6, 2], [7, 2]], 5, [[3, 2]]),
        ([list(range(11))], 4, [[4], [4], [3]]),
        ([[65_535], [65_536, 128_000]], 2, [[1, 1], [1]]),
    ],
)
def test_pieces_come_from_lengths_and_ids_are_unchanged(bench, documents, seq_len, expected):
    samples, _ = pack_ids(bench, documents, seq_len, eos_id=2, pad_id=2)
    assert segments(samples) == expected
    assert tokens_of(samples).tolist() == [id_ for ids in documents for id_ in ids]
    assert rows_of(samples).totals("labelled").tolist() == [sum(row) - len(row) for row in expected]


@pytest.mark.parametrize("seed", range(8))
def test_every_token_is_served_once_and_traced_to_its_record(bench, seed):
    random = np.random.default_rng(seed)
    seq_len, ids, owners = int(random.integers(1, 12)), [], []
    for file in range(4):
        lengths = random.integers(0, 15, random.integers(1, 6))
        documents = [random.integers(0, 20_000 * (file + 1), n).tolist() for n in lengths]
        name = bench.write(f"{file}.jsonl", [{"ids": document} for document in documents])
        for row, document in enumerate(documents):
            ids += document
            owners += [(str(bench.folder / name), row)] * len(document)
    samples, manifest = bench.pack({"path": "*.jsonl", "tokens": "ids"}, seq_len)
    assert (tokens_of(samples).tolist(), manifest.tokens) == (ids, len(ids))
    assert manifest.samples == len(rows_of(samples).counts) == -(-len(ids) // seq_len)
    for sample, lengths in enumerate(segments(samples)):
        window = owners[sample * seq_len :][:seq_len]
        assert samples.records(sample) == list(dict.fromkeys(window))
        assert lengths == [window.count(owner) for owner in dict.fromkeys(window)]


def test_a_stream_larger_than_a_part_is_one_document(bench):
    ids = np.arange(9_000_001, dtype=">u4")
    np.save(bench.folder / "a.npy", ids)
    samples, manifest = bench.pack("a.npy", 1000)
    assert manifest.tokens * ids.itemsize > shard_files.PART_BYTES
    assert np.array_equal(tokens_of(samples), ids)
    assert set(rows_of(samples).counts) == {1}
    assert samples.records(9000) == [(str(bench.folder / "a.npy"), 0)]


def test_a_matrix_is_one_document_a_row(bench):
    np.save(bench.folder / "a.npy", np.asfortranarray(np.arange(6).reshape(2, 3)))
    samples, _ = bench.pack("a.npy", 4)
    assert (segments(samples), samples.preview(0)) == ([[3, 1], [2]], "0 1 2 3")
    assert tokens_of(samples).dtype == np.uint16


@pytest.mark.parametrize("bad", [[-100], [2**32], [1.5], [None], "12"])
def test_what_is_not_an_id_is_refused(bench, bad):
    with pytest.raises(DataError, match="line 2"):
        pack_ids(bench, [[1], bad], 4)
