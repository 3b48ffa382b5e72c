"""A chat comes out the same however it was stored, and however its template wants it."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline_server.data import open_dataset
from feedline_server.data.tokenization.chat import ChatEncoder
from feedline_server.data.tokenization.tokenizer import open_tokenizer
from feedline_server.errors import DataError
from tests.data.served import tokens_of
from tests.data.tokenization.chat import tiny
from tests.data.tokenization.chat.tiny import PLAIN, TOOLS, assistant, call, chats, tool_round, user

ARGUMENTS = {"port": "Oslo"}
FUNCTION = {"name": "tide", "arguments": ARGUMENTS}
ROUND = '<user>Sea?<end><assistant>⟦tide({"port": "Oslo"})<end>⟧<tool>2 m<end>'
ROUND += "<assistant>⟦High.<end>⟧"
HELLO = [user("Hi"), assistant("Yes?")]


@pytest.mark.parametrize(
    "template", [PLAIN, TOOLS, PLAIN.replace("m.content", "m.content[0].text")]
)
@pytest.mark.parametrize(
    "content",
    [
        "A wren.",
        [{"type": "text", "text": "A wren."}],
        [{"type": "output_text", "text": "A wren."}],
        [{"type": "text", "content": "A wren."}],
        [{"text": "A wren."}],
        ["A wren."],
    ],
)
def test_text_parts_are_text(cache, template, content):
    shown = chats(cache, template, [[user(content), assistant(content)]]).shown
    assert shown == ["<user>A wren.<end><assistant>⟦A wren.<end>⟧"]


@pytest.mark.parametrize("template", [PLAIN, TOOLS, PLAIN.replace("'' + ", "")])
def test_several_parts_are_joined(cache, template):
    shown = chats(cache, template, [[user("?"), assistant(["A ", "wren."])]]).shown
    assert shown == ["<user>?<end><assistant>⟦A wren.<end>⟧"]


def test_the_usual_names_of_roles_are_known(cache):
    chat = [{"role": role, "content": "x"} for role in ("developer", "Human", "model")]
    assert chats(cache, TOOLS, [chat]).shown == ["<system>x<end><user>x<end><assistant>⟦x<end>⟧"]


@pytest.mark.parametrize(
    "arguments",
    [
        "{{ c.function.arguments | tojson }}",
        "{{ '' + c.function.arguments }}",
        "{{ c.function.arguments }}",
    ],
    ids=["wants an object", "wants text", "prints anything"],
)
@pytest.mark.parametrize(
    "asks",
    [
        assistant("", tool_calls=[call(ARGUMENTS)]),
        assistant(None, tool_calls=[call(json.dumps(ARGUMENTS))]),
        assistant(None, tool_calls=json.dumps([FUNCTION])),
        assistant(None, function_call=FUNCTION | {"arguments": json.dumps(ARGUMENTS)}),
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        {"role": "tool_call", "content": "", "tool_calls": [FUNCTION]},
    ],
)
def test_every_spelling_of_a_call_suits_every_template(cache, arguments, asks):
    chat = [user("Sea?"), asks, {"from": "observation", "value": "2 m"}, assistant("High.")]
    assert chats(cache, tiny.with_calls(arguments), [chat]).shown == [ROUND]


def test_a_result_gets_the_name_of_its_call_if_the_template_needs_it(cache):
    template = TOOLS.replace(
        "<{{ m.role }}>", "<{{ m.role }}>{{ m.name + ':' if m.role == 'tool' }}"
    )
    assert chats(cache, template, [tool_round()]).shown == [ROUND.replace("2 m", "tide:2 m")]


@pytest.mark.parametrize("result", [{"height": 2}, ["low", "high"], [{"text": "low"}], [], 2.5])
def test_a_result_that_is_data_is_written_as_json(cache, result):
    chat = tool_round()
    chat[2]["content"] = result
    assert chats(cache, TOOLS, [chat]).shown == [ROUND.replace("2 m", json.dumps(result))]


def test_a_null_argument_is_kept_unless_a_struct_added_it(cache):
    records = [{"messages": tool_round()}, {"messages": tool_round({"hour": 6})}]
    assert chats(cache, TOOLS, pa.Table.from_pylist(records)).shown[0] == ROUND
    assert 'tide({"hour": null})' in chats(cache, TOOLS, [tool_round({"hour": None})]).shown[0]


def test_a_parquet_file_of_json_messages_is_read_with_its_other_columns(bench):
    stored = pa.array(map(json.dumps, tool_round()), pa.string()).cast(pa.json_())
    columns = {"messages": pa.ListArray.from_arrays([0, 4], stored), "system": ["Be brief."]}
    pq.write_table(pa.table(columns), bench.folder / "a.parquet")
    schema, manifests = bench.job(
        {"a": {"path": "a.parquet", "messages": "messages"}},
        mode="pack",
        seq_len=256,
        tokenizer=bench.write("tokenizer.json", tiny.backend().to_str()),
        chat_template=bench.write("chat.jinja", "{{ opening }}" + TOOLS),
        template_args={"opening": "Go:"},
        eos_id=0,
    )
    ids = tokens_of(open_dataset(bench.cache, schema, manifests["a"])).tolist()
    text = open_tokenizer(bench.cache, schema.tokenizer_key).decode(ids)
    assert text == "Go:<system>Be brief.<end>" + ROUND.replace("⟦", "").replace("⟧", "")


def test_content_of_the_json_type_is_not_trained_on_with_its_quotes(bench):
    texts = [json.dumps('Say "4"'), "4", json.dumps([{"type": "text", "text": "Hi"}]), '{"a": 1}']
    content = pa.array(texts).cast(pa.json_())
    stored = pa.StructArray.from_arrays([["user", "assistant"] * 2, content], ["role", "content"])
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 4], stored)})
    pq.write_table(table, bench.folder / "a.parquet")
    schema, manifests = bench.job(
        {"a": {"path": "a.parquet", "messages": "messages"}},
        mode="pack",
        seq_len=256,
        tokenizer=bench.write("tokenizer.json", tiny.backend().to_str()),
        chat_template=bench.write("chat.jinja", PLAIN),
        eos_id=0,
    )
    ids = tokens_of(open_dataset(bench.cache, schema, manifests["a"])).tolist()
    text = open_tokenizer(bench.cache, schema.tokenizer_key).decode(ids)
    assert text == '<user>Say "4"<end><assistant>4<end><user>Hi<end><assistant>{"a": 1}<end>'


def test_tools_and_system_prompts_are_used_by_name_unless_turned_off(cache):
    record = {"messages": HELLO, "tools": '[{"name": "tide"}]', "system": "Hm.", "other": "So."}
    hello = "<user>Hi<end><assistant>⟦Yes?<end>⟧"
    both = '<system>[{"name": "tide"}]<end><system>Hm.<end>'
    assert chats(cache, TOOLS, [record, {"messages": HELLO}]).shown == [both + hello, hello]
    named = chats(cache, TOOLS, [record], tools=False, system="other")
    assert named.shown == ["<system>So.<end>" + hello]


def test_tools_pick_the_template_named_for_them(cache):
    records = [{"messages": HELLO, "tools": [{"name": "tide"}]}, {"messages": HELLO}]
    shown = chats(cache, {"default": "Plain" + PLAIN, "tool_use": TOOLS}, records).shown
    assert [text[:8] for text in shown] == ["<system>", "Plain<us"]


def test_a_records_own_switches_go_over_the_jobs(cache):
    key = tiny.pin(cache, "{{ mood }}" + PLAIN, template_args={"mood": "A"})
    records = [{"messages": HELLO}, {"messages": HELLO, "chat_template_kwargs": {"mood": "B"}}]
    shown = tiny.encode(cache, ChatEncoder("messages", key), records).shown
    assert [text[0] for text in shown] == ["A", "B"]


def test_a_switch_that_the_template_never_reads_is_refused(cache):
    key = tiny.pin(cache, PLAIN, template_args={"enable_thinking": False})
    with pytest.raises(DataError, match="never reads 'enable_thinking'"):
        tiny.encode(cache, ChatEncoder("messages", key), [{"messages": HELLO}])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (tool_round("{port"), "arguments are not JSON"),
        ([user("?"), assistant("", tool_calls=[{"arguments": {}}])], "each call a `name`"),
        ([user("?"), assistant("!", weight=0.5)], "`weight` is 0.5"),
        ([user("?"), assistant("!", train=False)], "weight of 0 on every turn"),
        ([user("?"), assistant("!", weight=0)], "weight of 0 on every turn"),
        ({"messages": HELLO, "tools": "tide"}, "not a list of definitions"),
        ({"messages": [{"role": "system", "content": "A"}, *HELLO], "system": "B"}, "another in a"),
    ],
)
def test_what_cannot_be_used_is_a_bad_record(cache, record, cause):
    with pytest.raises(DataError, match=f"a, row 1: .*{cause}"):
        chats(cache, TOOLS, [HELLO, record])
