"""A job's entries are made again under its keys, unless a correction alters what it has counted."""

import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from feedline_server.data import PathResolver, open_dataset
from feedline_server.data.packing.build_samples import LayoutConfig
from feedline_server.data.packing.subsets import Subset
from feedline_server.data.prepare.expand import packing_config
from feedline_server.data.prepare.rebuild import PinnedSource, correction_warnings
from feedline_server.data.preprocess.build_shard import FileHash
from feedline_server.data.preprocess.config import shard_config
from feedline_server.errors import DataError
from feedline_server.spec.source import SourceSpec
from tests.data.served import tokens_of

SPEC = SourceSpec(path="a.txt")


def rebuild(bench, schema, manifest):
    source = PinnedSource("a", SPEC, {"a": manifest})
    bench.preparer.rebuild(schema, source, PathResolver(bench.folder), lambda _: None)
    return source


def test_preparing_a_job_file_builds_damaged_entries_again(own_bench):
    dataset, _ = own_bench.pack(own_bench.write("a.txt", "ab\n"), tokenizer="bytes")
    for path in own_bench.cache.root.glob("*/*/*.arrow"):
        path.write_bytes(path.read_bytes().replace(b"a\0b\0", b"a\0c\0"))
    del dataset
    dataset, _ = own_bench.pack("a.txt", tokenizer="bytes")
    assert tokens_of(dataset).tolist() == [97, 98, 256]


def test_a_file_that_is_gone_is_named_and_a_layout_needs_none(own_bench):
    keys = {"mode": "pack", "seq_len": 8, "tokenizer": "bytes"}
    schema, manifests = own_bench.job({"a": own_bench.write("a.txt", "ab\n")}, **keys)
    (own_bench.folder / "a.txt").unlink()
    shutil.rmtree(own_bench.cache.root / "layouts")
    rebuild(own_bench, schema, manifests["a"])
    assert tokens_of(open_dataset(own_bench.cache, schema, manifests["a"])).tolist() == [
        97,
        98,
        256,
    ]
    shutil.rmtree(own_bench.cache.root / "shards")
    with pytest.raises(DataError, match=r"a\.txt has vanished"):
        rebuild(own_bench, schema, manifests["a"])


def test_an_old_job_gets_a_correction_only_if_its_counts_hold(own_bench):
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<end>"])
    keys = {"mode": "pack", "seq_len": 8, "eos_id": 1}
    keys["tokenizer"] = own_bench.write("tokenizer.json", tokenizer.to_str())
    schema, manifests = own_bench.job({"a": own_bench.write("a.txt", "a<end>\n")}, **keys)
    (new,), (file,) = manifests["a"].files, PathResolver(own_bench.folder).files(SPEC)
    shard = FileHash(new.hash, ()).key(shard_config(schema, SPEC, file))
    layout = LayoutConfig((shard,), Subset(), packing_config(schema.shaping, SPEC)).key
    files = (new.model_copy(update={"shard": shard, "hash": None}),)
    old = manifests["a"].model_copy(
        update={"files": files, "layout": layout, "fingerprint": layout}
    )

    with pytest.raises(DataError, match=r"a\.txt than it has after a correction \(a text that"):
        rebuild(own_bench, schema, old.model_copy(update={"tokens": 3}))
    assert not own_bench.cache.has("layouts", layout)

    (warning,) = correction_warnings(own_bench.cache, rebuild(own_bench, schema, old))
    assert "gets no second one" in warning
    assert tokens_of(open_dataset(own_bench.cache, schema, old)).tolist() == [0, 1]
    assert own_bench.job({"a": "a.txt"}, **keys)[1] == manifests
