"""A new job reuses a shard from the first release only if no correction touches it."""

import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from feedline_server.data import PathResolver
from feedline_server.data.preprocess.build_shard import hash_file
from feedline_server.data.preprocess.config import shard_config
from feedline_server.spec.source import SourceSpec
from tests.data.served import tokens_of


@pytest.fixture
def prepare(own_bench):
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<end>"])

    def prepare(text, *, adds_end=False):
        if adds_end:
            tokenizer.post_processor = processors.TemplateProcessing(
                "$A <end>", special_tokens=[("<end>", 1)]
            )
        keys = {"tokenizer": own_bench.write("tokenizer.json", tokenizer.to_str()), "eos_id": 1}
        return own_bench.pack(own_bench.write("a.txt", text), **keys)

    return prepare


@pytest.mark.parametrize("adds_end", [False, True])
def test_a_text_that_ends_in_the_end_token_gets_no_second(prepare, adds_end):
    dataset, _ = prepare("a<end>\na<end>a\n", adds_end=adds_end)
    assert tokens_of(dataset).tolist() == [0, 1, 0, 1, 0, 1]


def test_an_untouched_shard_is_checked_once_and_keeps_its_key(own_bench, prepare):
    _, first = prepare("a a\n")
    meta = own_bench.cache.folder("shards", first.files[0].shard) / "meta.json"
    released = own_bench.cache.meta("shards", first.files[0].shard)
    del released["rules"]
    meta.write_text(json.dumps(released))
    for stages in (1, 0):
        own_bench.progress.clear()
        assert prepare("a a\n")[1].fingerprint == first.fingerprint
        assert len({each.stage for each in own_bench.progress} & {"reading"}) == stages


def test_a_shard_with_a_wrong_result_is_left_to_the_jobs_that_have_it(own_bench, prepare):
    _, first = prepare("a<end>\n")
    (file,) = PathResolver(own_bench.folder).files(spec := SourceSpec(path="a.txt"))
    keys = {"mode": "pack", "seq_len": 64, "tokenizer": "tokenizer.json", "eos_id": 1}
    config = shard_config(own_bench.job({"a": "a.txt"}, **keys)[0], spec, file)
    released_key = hash_file(file, lambda _: None).key(config)
    assert first.files[0].shard != released_key
    own_bench.cache.build("shards", released_key, lambda _: {"parts": "wrong"})
    assert prepare("a<end>\n")[1].fingerprint == first.fingerprint
    assert own_bench.cache.meta("shards", released_key) == {"version": 1, "parts": "wrong"}
