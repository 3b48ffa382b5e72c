"""Prompts and completions get the ids and labels of trl's SFTTrainer."""

from itertools import chain, permutations

import numpy as np
import pytest

from feedline_server.data.tokenization.completion import CompletionEncoder
from feedline_server.errors import DataError
from tests.data.served import mask_of, tokens_of
from tests.data.tokenization.chat import tiny
from tests.data.tokenization.chat.tiny import PLAIN, TOOLS, assistant, tool_round, user

END = tiny.backend().token_to_id("<end>")
TEXTS = [
    {"prompt": "Two and two? ", "completion": "four"},
    {"prompt": "Sky:", "completion": " blue<end>"},
    {"prompt": "é", "completion": "🙂"},
]
TOOL = '[{"type": "function", "function": {"name": "tide"}}]'
MESSAGES = [
    {
        "prompt": [user("A"), assistant("B"), user("C")],
        "completion": [assistant("D")],
        "tools": "[]",
    },
    {"prompt": tool_round()[:1], "completion": tool_round()[1:], "tools": TOOL},
]


def pairs(cache, records, prompt="prompt", template=PLAIN, **keys):
    encoder = CompletionEncoder(prompt, "completion", tiny.pin(cache, template), END, **keys)
    return tiny.encode(cache, encoder, records, skip_bad=len(records) > 1)


@pytest.mark.parametrize("records", [TEXTS, MESSAGES], ids=["text", "messages"])
def test_ids_and_labels_are_those_of_trl_in_every_mode(bench, records):
    import datasets
    from tokenizers.processors import TemplateProcessing
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    backend = tiny.backend(merges=[("Ġ", "f")])
    start = [("<system>", backend.token_to_id("<system>"))]
    backend.post_processor = TemplateProcessing(single="<system> $A", special_tokens=start)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<tool>", chat_template=TOOLS
    )
    tokenizer.save_pretrained(bench.folder / "model")
    theirs = SFTTrainer(
        GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1)),
        SFTConfig(str(bench.folder / "out"), use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(records, on_mixed_types="use_json"),
        processing_class=tokenizer,
    ).train_dataset
    source = {
        "path": bench.write("a.jsonl", records),
        "prompt": "prompt",
        "completion": "completion",
    }
    expected = [list(zip(row["input_ids"], row["labels"], strict=True)) for row in theirs]
    for mode in ("pack", "binpack", "pad", "bucket"):
        shape = {"buckets": {256: 1}} if mode == "bucket" else {"seq_len": 256}
        samples, _ = bench.open(source, mode=mode, tokenizer="model", **shape)
        labels = np.where(mask_of(samples), tokens_of(samples).astype(int), -100)
        served = list(zip(tokens_of(samples).tolist(), labels.tolist(), strict=True))
        assert any(served == list(chain(*order)) for order in permutations(expected)), mode


def test_a_template_makes_the_prompt_and_each_record_is_counted_once(cache):
    records = [
        {"n": 2, "completion": "B"},
        {"n": None, "completion": None},
        {"n": 3, "completion": ""},
    ]
    encoded = pairs(cache, records, prompt="Q{n}: ")
    assert (encoded.shown, encoded.findings.skipped) == (["Q2: ⟦B<end>⟧"], {"null": 1, "empty": 1})


def test_bytes_can_be_the_tokenizer(cache):
    encoder = CompletionEncoder("prompt", "completion", "bytes", 256)
    assert tiny.encode(cache, encoder, TEXTS[2:]).shown == ["é⟦🙂<256>⟧"]


def test_records_keep_their_order_whatever_their_kind(cache):
    chat = {"prompt": [user("A")], "completion": [assistant("B")], "system": "S"}
    mixed = {"prompt": "A", "completion": [assistant("B")]}
    encoded = pairs(cache, [TEXTS[2], chat, mixed, TEXTS[1]])
    said = "<system>S<end><user>A<end><assistant>⟦B<end>⟧"
    assert encoded.shown == ["é⟦🙂<end>⟧", said, "Sky:⟦ blue<end>⟧"]
    assert encoded.findings.skipped == {"bad": 1}


def test_a_message_with_no_weight_is_not_labelled(cache):
    record = {"prompt": [user("A")], "completion": [assistant("B", weight=0), assistant("C")]}
    shown = pairs(cache, [record]).shown
    assert shown == ["<user>A<end><assistant>B<end>⟦<assistant>C<end>⟧"]


def test_a_loss_is_a_bad_record(cache):
    with pytest.raises(DataError, match=r"row 0: .*would lose the tool call"):
        pairs(cache, MESSAGES[1:], tools=False)


def test_a_prompt_that_changes_once_it_is_answered_gets_a_warning(cache):
    template = PLAIN.replace("<assistant>{% endif %}", "<assistant>Hm{% endif %}")
    encoded = pairs(cache, MESSAGES[:1], template=template)
    assert encoded.shown[0].endswith("<user>C<end><assistant>⟦D<end>⟧")
    assert ["other ids alone" in each for each in encoded.findings.warnings] == [True]


def test_plain_text_has_no_place_for_a_system_column(cache):
    record = TEXTS[0] | {"system": "S"}
    [warning] = pairs(cache, [record]).findings.warnings
    assert "Write {system} into the `prompt` template" in warning
    assert not pairs(cache, [record], prompt="{system} {prompt}").findings.warnings
    with pytest.raises(DataError, match="`system` needs a prompt and a completion of messages"):
        pairs(cache, [record], system="system")


def test_messages_as_json_text_beside_plain_text_get_a_warning(cache):
    record = {"prompt": '[{"role": "user", "content": "Hi"}]', "completion": "Yes?"}
    [warning] = pairs(cache, [record]).findings.warnings
    assert "the JSON itself is trained on" in warning
