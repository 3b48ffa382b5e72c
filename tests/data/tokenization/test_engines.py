import json
import sys
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from feedline_server.data import Cache, Preparer
from feedline_server.data.cache import shard_files
from feedline_server.data.formats import encoding
from feedline_server.data.tokenization import engines
from feedline_server.data.tokenization.engines import FastEngine, reference_ids
from tests.data.conftest import Bench
from tests.data.tokenization.trained import END, FAMILIES, START, TEXT, train

pytest.importorskip("fastokens")
RECORDS = [
    {"text": f"{START * (n % 3 == 0)}{n} {TEXT[n * 20 :][:400]}{END * (n % 5 == 0)}", "q": f"{n}?"}
    for n in range(600)
]


def engine_of(reference):
    return FastEngine.if_faithful(reference.to_str(), reference)


def assert_same_ids(engine, reference, texts, add_special_tokens=True):
    found = engine.ids(texts, add_special_tokens)
    np.testing.assert_equal(found, reference_ids(reference, texts, add_special_tokens))


@pytest.mark.parametrize("split_special_tokens", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_fast_engine_serves_the_open_models_with_the_same_ids(family, split_special_tokens):
    reference = train(family)
    reference.encode_special_tokens = split_special_tokens
    engine = engine_of(reference)
    pieces = st.text(max_size=8) | st.sampled_from([START, END, " ", "\n", "'s", "1234", "the"])

    @settings(max_examples=15, derandomize=True, deadline=None)
    @given(st.lists(st.lists(pieces).map("".join), min_size=1), st.booleans())
    def check(texts, add_special_tokens):
        assert_same_ids(engine, reference, texts, add_special_tokens)

    check()
    assert_same_ids(engine, reference, [TEXT * 4])


@pytest.mark.parametrize("change", ["normalizer", "lstrip", "single_word", "post_processor"])
def test_the_probe_refuses_an_engine_that_overlooks_a_setting(change):
    reference = train("llama3")
    reference.add_tokens(["quux"])
    without = reference.to_str()
    if change == "normalizer":
        reference.normalizer = normalizers.NFC()
    elif change == "post_processor":
        reference.post_processor = None
    else:
        reference.add_tokens([AddedToken("quux", **{change: True})])
    assert FastEngine.if_faithful(without, reference) is None


def test_a_platform_without_the_engine_has_the_reference(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastokens", None)
    assert engine_of(train("gpt2")) is None


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Prepares the records into a new cache in this process, and counts the fast batches."""
    reference, real, batches = train("llama3"), FastEngine.ids, []
    reference.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    monkeypatch.setattr(FastEngine, "ids", lambda *given: batches.append(1) or real(*given))
    monkeypatch.setattr(encoding, "CHUNK_BYTES", 100_000)
    monkeypatch.setattr(shard_files, "PART_BYTES", 1)

    def run(source, *, fast):
        batches.clear()
        monkeypatch.setenv("FEEDLINE_NO_FAST_TOKENIZER", "0" if fast else "1")
        cache = Cache(tmp_path / f"cache-{fast}")
        keys = {"tokenizer": "tokenizer.json", "eos_id": reference.token_to_id(END)}
        with closing(Preparer(cache, workers=0)) as preparer:
            sources = {"a": {"path": "a.jsonl", **source}}
            made = Bench(tmp_path, cache, preparer).job(sources, mode="pack", seq_len=64, **keys)
        parts = {p.relative_to(cache.root): p.read_bytes() for p in cache.root.rglob("*.arrow")}
        assert parts
        assert bool(batches) == fast
        return made[1]["a"], parts

    return run


@pytest.mark.parametrize("source", [{}, {"streaming": True}, {"prompt": "q", "completion": "text"}])
def test_keys_fingerprints_and_bytes_do_not_depend_on_the_engine(prepare, source):
    assert prepare(source, fast=True) == prepare(source, fast=False)


@pytest.mark.parametrize("source", [{}, {"streaming": True}])
def test_a_file_on_which_the_engines_differ_is_redone_with_a_warning(prepare, monkeypatch, source):
    real = FastEngine._encode

    def wrong_in_a_later_batch(self, texts, add_special_tokens):
        ids, lengths = real(self, texts, add_special_tokens)
        return ids + (RECORDS[301]["text"] in texts), lengths

    expected, parts = prepare(source, fast=False)
    monkeypatch.setattr(FastEngine, "_encode", wrong_in_a_later_batch)
    monkeypatch.setattr(engines, "_COMPARE_EVERY", 16)
    manifest, redone = prepare(source, fast=True)
    assert (manifest.fingerprint, redone) == (expected.fingerprint, parts)
    (warning,) = set(manifest.warnings) - set(expected.warnings)
    assert "--no-fast-tokenizer" in warning
