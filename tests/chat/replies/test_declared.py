"""A tokenizer's own `response_template`."""

import pytest

import kvgrove
from kvgrove.chat.replies.parts import as_message
from kvgrove.chat.replies.reader import read_reply
from kvgrove.chat.replies.tools import read_tools
from kvgrove.chat.replies.turn import Turn
from tests.support.chats import DECLARED, OSLO, REPLIES, tool

ASK = [{"role": "user", "content": "Go."}]
OWN_TAGS = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "((", "close": "))"},
        "tool_calls": DECLARED["json"]["fields"]["tool_calls"] | {"open": "<<", "close": ">>"},
        "content": {},
    },
}


def test_its_own_tags_are_read_and_a_strict_call_is_held_in_them(chat_engine, model_says):
    engine = chat_engine("no tools", response_template=OWN_TAGS)
    model_says('((Hm.))Well. <<{"name": "weather", "arguments": {"city": "Oslo", "days": 25}}>>')

    reply = engine.generate(engine.chat(ASK, tools=[tool(strict=True)]), stop=">>")

    assert (reply.message["reasoning_content"], reply.message["content"]) == ("Hm.", "Well.")
    assert reply.message["tool_calls"][0]["function"]["arguments"] == OSLO


@pytest.mark.parametrize(
    "template", [{"fields": 3}, {"fields": {"content": {"open_pattern": "("}}}]
)
def test_a_damaged_one_is_named(chat_engine, template):
    engine = chat_engine("no tools", response_template=template)

    with pytest.raises(kvgrove.ModelError, match="response_template"):
        _ = engine.generate(engine.chat(ASK), max_tokens=1).message


def read(name, text, prompt):
    turn = Turn(prompt, tools=read_tools([tool()], None), response_template=DECLARED[name])
    message = as_message(read_reply(turn, text, cut=False))
    for call in message["tool_calls"]:
        del call["id"]
    return message


CASES = [
    ("json", REPLIES["tagged"], ""),
    ("xml", REPLIES["xml"], "<think>\n"),
    ("gemma", REPLIES["gemma"], ""),
    ("python", "<think>Hm.</think>" + REPLIES["python"], ""),
    ("lines", "<think>Hm.</think>CALL weather\ncity: Oslo\ndays: 2\nEND", ""),
]


@pytest.mark.parametrize(("name", "text", "opened"), CASES)
def test_each_kind_of_content_is_parsed(name, text, opened):
    call = {"type": "function", "function": {"name": "weather", "arguments": OSLO}}

    message = read(name, text, f"<think><|im_start|>assistant\n{opened}")

    assert message == {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "text", "opened"), CASES)
def test_the_message_is_the_one_that_transformers_reads(name, text, opened):
    from transformers.utils.chat_parsing import parse_response

    prompt = f"<|im_start|>assistant\n{opened}"
    expected = parse_response(text, DECLARED[name], prefix=prompt, tools=[tool()])

    assert read(name, text, prompt) == expected


NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
QUOTED = {"name": "json", "args": {"string_delims": [["'", "'"]], "allow_non_json": True}}
TAGGED_CONTENT = {"thinking": {"open": "<a>", "close": "</a>"}, "content": {"open": "<b>"}}
CLOSED_BY_END = {"open_pattern": r"@(?P<name>\w+)", "close": ";<|im_end|>", "content": "json"}
KEYWORDS = {
    "open_pattern": r"(?P<name>weather)\(",
    "close": ")",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"(?P<key>\w+)=(?P<value>[^,]*)", "value_parser": QUOTED},
}


@pytest.mark.parametrize(
    ("fields", "text", "content", "arguments"),
    [
        (TAGGED_CONTENT, "<a>Hm.</a><gap><b>Yes.", "Yes.", []),
        (TAGGED_CONTENT, "Yes.", "Yes.", []),
        ({"tool_calls": CLOSED_BY_END | {"transform": NAMED}}, "@weather{};", None, [{}]),
        ({"tool_calls": CLOSED_BY_END | {"transform": NAMED}}, "@weather{", "@weather{", []),
        (
            {"tool_calls": KEYWORDS | {"transform": NAMED}},
            "weather(city='Oslo',days=2)",
            None,
            [OSLO],
        ),
    ],
)
def test_framing_the_end_token_and_quotes_stay_out_of_the_message(
    chat_engine, model_says, fields, text, content, arguments
):
    engine = chat_engine("no tools", response_template={"fields": fields})
    model_says(text)

    job = engine.stream(engine.chat(ASK, tools=[tool()]))

    message, parts = job.result().message, list(job.parts())
    assert message.get("content") == content
    assert [call["function"]["arguments"] for call in message.get("tool_calls", [])] == arguments
    assert [part.call for part in parts if part.call] == message.get("tool_calls", [])
