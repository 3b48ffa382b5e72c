import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from feedline_server.data import open_dataset
from feedline_server.errors import DataError
from tests.data.served import tokens_of


def words(size=5, template=None):
    names = ["<s>", "</s>", "?", *(f"w{number}" for number in range(3, size))]
    tokenizer = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if template:
        specials = [("<s>", 0), ("</s>", 1)]
        tokenizer.post_processor = processors.TemplateProcessing(template, None, specials)
    return tokenizer


def ids_of(bench, tokenizer, text):
    tokenizer.save(str(bench.folder / "words.json"))
    samples, _ = bench.pack(bench.write("a.txt", text), tokenizer="words.json", eos_id=1)
    return tokens_of(samples).tolist()


def test_empty_and_null_texts_are_counted(bench):
    name = bench.write("a.jsonl", [{"text": ""}, {"text": None}, {"text": "a"}])
    samples, manifest = bench.pack(name, tokenizer="bytes")
    assert (tokens_of(samples).tolist(), samples.preview(0)) == ([97, 256], "a<256>")
    assert manifest.skipped == {"empty": 1, "null": 1}


def test_truncation_and_padding_in_the_file_do_not_apply(bench):
    tokenizer = words()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=8)
    assert ids_of(bench, tokenizer, "w3 w4 w3") == [3, 4, 3, 1]


def test_start_and_end_tokens_come_once(bench):
    assert ids_of(bench, words(template="<s> $A </s>"), "<s> w3\nw4") == [0, 3, 1, 0, 4, 1]


def test_a_token_added_past_16_bits_is_unchanged(bench):
    tokenizer = words(65_536)
    tokenizer.add_tokens(["extra"])
    assert ids_of(bench, tokenizer, "w65535 extra") == [65_535, 65_536, 1]


def test_a_changed_vocabulary_is_prepared_afresh(bench):
    assert ids_of(bench, words(5), "w5") == [2, 1]
    assert ids_of(bench, words(6), "w5") == [5, 1]


def test_a_folder_gives_the_ids_of_transformers_and_is_needed_only_once(bench):
    from transformers import AutoTokenizer

    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    bench.write("model/tokenizer_config.json", json.dumps(config))
    bench.write("model/tokenizer.json", words(template="<s> $A").to_str())
    expected = AutoTokenizer.from_pretrained(bench.folder / "model")("w3 x</s>w4").input_ids
    sources = {"a": bench.write("a.txt", "w3 x</s>w4")}
    batch_schema, manifests = bench.job(sources, mode="pack", seq_len=9, tokenizer="model")
    (bench.folder / "model/tokenizer.json").unlink()
    samples = open_dataset(bench.cache, batch_schema, manifests["a"])
    assert tokens_of(samples).tolist() == [*expected, 1]
    assert (batch_schema.pad_id, samples.preview(0)) == (1, "<s> w3 ? </s> w4 </s>")


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [(None, "no `tokenizer`"), ("words.json", "`eos_id`"), ("a.txt", "Cannot load tokenizer")],
)
def test_text_needs_a_whole_tokenizer(bench, tokenizer, message):
    bench.write("words.json", words().to_str())
    with pytest.raises(DataError, match=message):
        bench.pack(bench.write("a.txt", "w3"), tokenizer=tokenizer)
