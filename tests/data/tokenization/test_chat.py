"""Chats: the ids that transformers gives, labelled on the assistant's turns."""

import json
from itertools import groupby

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from feedline_server.data import open_dataset
from feedline_server.data.tokenization.chat.labeller import Labeller
from feedline_server.data.tokenization.chat.messages import Chat
from feedline_server.data.tokenization.chat.template import ChatTemplate
from feedline_server.data.tokenization.tokenizer import open_tokenizer
from feedline_server.errors import DataError
from tests.data.served import mask_of, tokens_of

TURN = "<{{ m.role }}>{{ m.content | trim }}<end>{{ '\\n' }}"
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def answers(source, messages):
    found = Labeller(source, {}, ["<end>", "<eos>"]).label(Chat(messages))
    return [found.text[start:end] for start, end in found.spans]


def prepare(bench, chats, template=each(TURN) + PROMPT, **source):  # noqa: B008
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    bench.write("model/tokenizer.json", tokenizer.to_str())
    bench.write("model/tokenizer_config.json", json.dumps(config | {"chat_template": template}))
    return labelled(bench, chats, "model", **source)


def labelled(bench, chats, tokenizer, **source):
    """The ids, the text of each run of labelled ones, and the skips."""
    path = bench.write("chats.jsonl", [{"chat": messages} for messages in chats])
    sources = {"a": {"path": path, "messages": "chat", **source}}
    batch_schema, manifests = bench.job(sources, mode="pack", seq_len=4096, tokenizer=tokenizer)
    samples = open_dataset(bench.cache, batch_schema, manifests["a"])
    ids, decode = (
        tokens_of(samples).tolist(),
        open_tokenizer(bench.cache, batch_schema.tokenizer_key).decode,
    )
    runs = groupby(zip(ids, mask_of(samples), strict=True), key=lambda pair: pair[1])
    return ids, [decode([id_ for id_, _ in run]) for on, run in runs if on], manifests["a"].skipped


@pytest.mark.parametrize(
    "source",
    [
        each(TURN) + PROMPT,
        each(TURN),
        each(TURN) + "{% if add_generation_prompt %}<assistant>{% else %}<eos>{% endif %}",
        each("{% if loop.revindex == 2 %}[system]{% endif %}" + TURN) + PROMPT,
        each(
            "<{{ m.role }}>{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{%- generation %}{{ m.content | trim }}{% endgeneration -%}{% endif %}<end> "
        ),
    ],
    ids=["plain", "no prompt", "last token", "moving system text", "generation tags"],
)
def test_the_answers_are_found_whatever_the_template(source):
    messages = chat("say assistant", " assistant ", "<assistant>x<end>", "x", "thanks")
    assert answers(source, messages) == ["assistant<end>", "x<end>"]


def test_a_tool_call_is_part_of_the_answer():
    call = "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
    messages = [*chat("?"), {"role": "assistant", "tool_calls": [{"name": "<é", "arguments": {}}]}]
    source = each("<{{ m.role }}>" + call + "{{ m.content }}<end>") + PROMPT
    assert answers(source, messages) == ['[{"name": "<é", "arguments": {}}]<end>']


def test_the_date_is_always_the_same():
    template = ChatTemplate("{{ strftime_now('%d %b %Y') }}", {})
    assert template.render(Chat(chat("?"))) == "26 Jul 2024"


def test_both_styles_give_the_same_labels(bench):
    shared = [{"from": "human", "value": "é?"}, {"from": "gpt", "value": "да 🙂"}]
    styles = [chat("é?", "да 🙂"), shared, json.dumps(shared), None, []]
    _, runs, skipped = prepare(bench, styles)
    assert (runs, skipped) == (["да 🙂<end>"] * 3, {"null": 1, "empty": 1})


BAD = [
    ("hello", "not a list of messages"),
    (chat("alone"), "no turn by 'assistant'"),
    (chat("?", None), "no text"),
    (chat("?", 5), "no text"),
    ([{"from": "robot", "value": "x"}], "from 'robot'"),
    (chat([{"type": "image", "url": "a.png"}], "!"), "more than text"),
]


@pytest.mark.parametrize(("bad", "cause"), BAD)
def test_a_bad_chat_is_an_error_with_its_line(bench, bad, cause):
    with pytest.raises(DataError, match=f"chats.jsonl, line 2: .*{cause}"):
        prepare(bench, [chat("?", "!"), bad])


def test_bad_chats_can_be_skipped_and_are_counted(bench):
    chats = [*(bad for bad, _ in BAD), chat("?", "\ud800"), chat("?", "!")]
    _, runs, skipped = prepare(bench, chats, on_bad_record="skip")
    assert (runs, sum(skipped.values())) == (["!<end>"], len(chats) - 1)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "needs a chat template"),
        (
            each("{% if m.role == 'user' %}" + TURN + "{% endif %}") + PROMPT,
            "lose the text of message 2",
        ),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{% if messages[2] %}{{ raise_exception('too long') }}{% endif %}", "line 1: .*too long"),
    ],
)
def test_a_template_that_cannot_label_is_refused(bench, template, message):
    with pytest.raises(DataError, match=message):
        prepare(bench, [chat("a", "b", "c", "d")], template)


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_ids_are_those_of_auto_tokenizer(bench, name):
    from transformers import AutoTokenizer

    try:
        theirs = AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} is out of reach")
    texts = ["In 2024,  1234.5 km\n\n  x²", " naïve 東京 🙂\t", f"a{theirs.eos_token}b", "\n- 10"]
    samples, _ = bench.pack(bench.write("a.jsonl", [{"text": t} for t in texts]), tokenizer=name)
    end = [] if "t5" in name else [theirs.eos_token_id]
    assert tokens_of(samples).tolist() == [id_ for t in texts for id_ in theirs(t).input_ids + end]

    if theirs.chat_template is None:
        theirs.chat_template = each("{{ m.role }}: {{ m.content }}{{ eos_token }}")
        theirs.save_pretrained(bench.folder / "model")
        name, theirs = "model", AutoTokenizer.from_pretrained(bench.folder / "model")
    chats = [chat(*texts), [{"role": "system", "content": "Be brief."}, *chat("2+2?", "It is 4.")]]
    ids, runs, _ = labelled(bench, chats, name)
    expected = theirs.apply_chat_template(chats, return_dict=False)
    assert ids == expected[0] + expected[1]
    assert (len(runs), runs[-1].strip()) == (3, f"It is 4.{theirs.eos_token}")
