"""Each answer is labelled up to and with its stop token, and nothing else is."""

import re
from collections import Counter

import pytest

from benchmarks import chat_labels
from tests.data.tokenization.chat.tiny import (
    NO_END,
    PLAIN,
    PROMPT,
    assistant,
    chats,
    each,
    tool_round,
    user,
)

SAID = "{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}"
STRICT = each(
    "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}"
    "<{{ m.role }}>" + SAID + "<end>"
)
INLINE_RESULT = PROMPT.join(
    [
        each(
            "{% if m.role != 'tool' %}<{{ m.role }}>" + SAID + "{% if m.tool_calls and not "
            "loop.last %}<tool>{{ loop.nextitem.content }}{% endif %}<end>{% endif %}"
        ),
        "",
    ]
)
BLOCKS = each(
    "<{{ m.role }}>{% if m.role == 'user' %}{{ m.content }}<end>{% else %}{% generation %}"
    "{{ m.content }}{% endgeneration %}{% generation %}<end>{% endgeneration %}{% endif %}"
)
TWO_TURNS = [user("A"), assistant("B"), user("C"), assistant("D")]


def labels(*args, **keys):
    [shown] = chats(*args, **keys).shown
    return re.findall("⟦(.*?)⟧", shown)


@pytest.mark.parametrize(
    ("template", "chat", "expected"),
    [
        (STRICT, tool_round(), ["tide<end>", "High.<end>"]),
        (INLINE_RESULT, tool_round(), ["tide<tool>", "High.<end>"]),
        (NO_END, TWO_TURNS, ["B<user>", "D<user>"]),
        (NO_END.replace("{{ m.content }}", SAID), tool_round(), ["tide<tool>", "High.<user>"]),
        (NO_END.replace("{{ m.content }}", SAID), tool_round()[:2], ["tide<tool>"]),
    ],
)
def test_an_answer_ends_with_the_token_that_stops_it(cache, template, chat, expected):
    assert labels(cache, template, [chat]) == expected


@pytest.mark.parametrize("template", [PLAIN, STRICT, BLOCKS])
def test_weights_and_train_on_pick_the_turns(cache, template):
    assert labels(cache, template, [TWO_TURNS], train_on="last") == ["D<end>"]
    for key in ("weight", "loss_mask"):
        chat = [user("A"), assistant("B", **{key: 1}), user("C"), assistant("D", **{key: 0})]
        assert labels(cache, template, [chat]) == ["B<end>"]
    chat = [user("A", weight=0), assistant("B", weight=0), *TWO_TURNS[2:]]
    assert chats(cache, template, [chat], train_on="all").shown == [
        "⟦<user>⟧A<end>⟦<assistant>⟧B<end>⟦<user>C<end><assistant>D<end>⟧"
    ]


def test_no_result_is_labelled_where_a_call_changes_how_the_next_is_written(cache):
    numbered = "{{ messages[:loop.index] | selectattr('tool_calls') | list | length }}"
    said = "{% if m.tool_calls %}" + numbered + "{% endif %}" + SAID
    chat = tool_round()[:3] + tool_round()[1:]
    template = each("<{{ m.role }}>" + said + "<end>")
    assert labels(cache, template, [chat]) == ["1tide<end>", "2tide<end>", "High.<end>"]


def test_labels_agree_with_trls_training_templates():
    verdicts = Counter()
    for name, kind, verdict, ours, theirs in chat_labels.compare():
        verdicts[verdict] += 1
        if verdict == "bad record":
            assert "tool call" in kind, (name, ours)
            continue
        assert not re.search(r"Name a bird|Another|How is the sea|1\.4 m", str(ours)), name
        answers = [m["content"] for m in chat_labels.CHATS[kind] if m["role"] == "assistant"]
        assert all(answer in str(ours) for answer in answers), name
        # Gemma 4 writes the text of a call after its result, which splits that turn.
        assert len(ours) == len(answers) or ("gemma" in name and kind.endswith("text")), name
        if verdict == "differs":
            tags = re.compile("^(<think>)?</think>")
            bare = [[tags.sub("", run).strip() for run in each] for each in (ours, theirs)]
            assert bare[0] == bare[1], name
    assert verdicts["differs"] < verdicts.total() / 40
    assert verdicts["agrees"] > verdicts.total() / 2
