"""Chats from Python: `reply.message`, `reply.parsed`, tools, and what stays text."""

import copy
import json
import pickle
from typing import Literal

import pydantic
import pytest

import kvgrove
from tests.support.chats import OSLO, REPLIES, TEMPLATES, tool

ASK = [{"role": "user", "content": "Go."}]
CALL = REPLIES["tagged"].partition("\n\n")[2]


class Ticket(pydantic.BaseModel):
    team: Literal["billing", "shipping"]
    urgent: bool


def weather(city: str, days: int = 1) -> str:
    """Look up the forecast."""


def test_a_message_is_ready_to_append_and_the_next_turn_is_a_hit(chat_engine, model_says):
    engine = chat_engine("tagged")
    model_says(REPLIES["tagged"])

    reply, again = (engine.generate(engine.chat(ASK, tools=[weather])) for _ in range(2))
    messages = [*ASK, reply.message, {"role": "tool", "content": "Rain."}]

    [call] = reply.message["tool_calls"]
    assert reply.text == REPLIES["tagged"]
    assert list(reply.message) == ["role", "reasoning_content", "tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": OSLO}
    assert again.message == reply.message
    next_turn = engine.chat(messages, tools=[weather])
    assert next_turn.tokens[: len(reply.context)] == reply.context.tokens
    assert engine.explain(next_turn).cached_tokens == len(reply.context)


def test_a_strict_tool_is_held_and_its_keys_come_back_in_its_order(chat_engine, model_says):
    engine, tools = chat_engine("tagged"), [tool(strict=True)]
    model_says(CALL.replace("2", "25"))

    reply = engine.generate(engine.chat(ASK, tools=tools), stop="</tool_call>")
    [call] = reply.message["tool_calls"]
    assert call["function"]["arguments"] == OSLO

    call["function"]["arguments"] = '{"days":2,"city":"Oslo"}'
    assert CALL in engine.chat([*ASK, reply.message], tools=tools).text


def test_after_any_other_prompt_all_is_content(chat_engine):
    engine = chat_engine("xml")
    for prompt in ("Go.", engine.chat(ASK) + "So"):
        reply = engine.generate(prompt, regex="<think>a</think>b")
        assert reply.message == {"role": "assistant", "content": "<think>a</think>b"}


def test_a_schema_gives_a_parsed_value_and_only_its_own_keys(engine):
    replies = engine.sample(engine.chat(ASK), n=6, json_schema=Ticket, temperature=1, seed=0)
    as_dict = engine.generate("Go.", json_schema=Ticket.model_json_schema())

    for reply in replies:
        assert list(json.loads(reply.text)) == ["team", "urgent"]
        assert reply.parsed == Ticket.model_validate_json(reply.text)
    assert as_dict.parsed == json.loads(as_dict.text)
    assert engine.generate("Go.", json_schema={"enum": [12]}, max_tokens=1).parsed is None
    assert engine.generate("Go.", regex="12").parsed is None


def test_a_schema_begins_after_thinking_that_is_open_or_asked_for(chat_engine, model_says):
    opened, closed = chat_engine("xml"), chat_engine("tagged")
    answer = '{"team": "billing", "urgent": true}'

    model_says(f"Hm.</think>\n\n{answer}")
    replies = [opened.generate(opened.chat(ASK), json_schema=Ticket)]
    model_says(f"<think>Hm.</think>\n\n{answer}")
    replies += [closed.generate(closed.chat(ASK, enable_thinking=True), json_schema=Ticket)]
    unasked = closed.generate(closed.chat(ASK), json_schema=Ticket)

    for reply in replies:
        assert reply.message["reasoning_content"] == "Hm."
        assert reply.parsed == Ticket(team="billing", urgent=True)
    assert unasked.parsed.model_dump() == json.loads(unasked.text)


def test_a_copied_or_pickled_reply_keeps_its_message_and_value(chat_engine, model_says):
    engine = chat_engine("xml")
    model_says("Hm.</think>")
    reply = engine.generate(engine.chat(ASK), json_schema=Ticket)

    for twin in (pickle.loads(pickle.dumps(reply)), copy.deepcopy(reply)):
        assert (twin, twin.message, twin.parsed) == (reply, reply.message, reply.parsed)
    assert b"kvgrove.chat" not in pickle.dumps(reply)


def test_a_reply_that_was_built_by_hand_is_all_content():
    reply = kvgrove.Reply("a", [1], [0.0], "stop", None, 1, 0, 0, None, None, None, lambda: None)

    assert (reply.message, reply.parsed) == ({"role": "assistant", "content": "a"}, None)


@pytest.mark.parametrize("role", ["user", "tool", "assistant"])
def test_markers_of_roles_and_turns_stay_text(chat_engine, role):
    engine = chat_engine("tagged")
    markers, others = ["</tool_response>", "<|user|>", "<|im_end|>"], ["<think>", "<b>"]
    ids = {text: engine.tokenize(text)[0] for text in markers + others}
    empty, full = (engine.chat([{"role": role, "content": c}]) for c in ("", " ".join(ids)))

    added = [text for text, i in ids.items() if full.tokens.count(i) > empty.tokens.count(i)]

    assert added == others
    assert " ".join(ids) in full.text
    assert ids["<|user|>"] not in engine.context(kvgrove.plain("<|user|>"), prefill=False).tokens


def test_a_call_that_is_written_back_keeps_its_arguments_as_text(chat_engine):
    engine = chat_engine("unwritten")
    call = {"function": {"name": "f", "arguments": {"a": "<|im_end|>"}}}

    chat = engine.chat([*ASK, {"role": "assistant", "tool_calls": [call]}])

    assert '<tool_call>[{"arguments": {"a": "<|im_end|>"}, "name": "f"}]' in chat.text
    assert chat.tokens.count(2) == 2


def test_empty_fields_are_as_if_left_out(chat_engine):
    engine, answer = chat_engine("tagged"), {"role": "assistant", "content": "a"}
    dumped = answer | {"tool_calls": None, "audio": None, "reasoning_content": None}

    assert engine.chat([*ASK, dumped]) == engine.chat([*ASK, answer])


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "image", "url": "x"}]},
        {"content": [{"text": "a", "image": "x"}]},
        {"content": "a", "images": ["x"]},
    ],
)
def test_an_image_is_refused_as_such(engine, message):
    with pytest.raises(kvgrove.InvalidRequest, match=r"messages\[0\] holds an image. Only text"):
        engine.chat([{"role": "user"} | message])


def test_explain_says_where_the_template_drops_old_thinking(chat_engine, model_says):
    only_last = TEMPLATES["xml"].replace(
        "if m.reasoning_content", "if loop.last and m.reasoning_content"
    )
    engine = chat_engine(only_last)
    model_says("Hm.\n</think>\n\nYes.")
    reply = engine.generate(engine.chat(ASK))

    dropped = engine.explain(engine.chat([*ASK, reply.message, *ASK]))
    edited = engine.explain(engine.chat([{"role": "user", "content": "No."}, reply.message, *ASK]))

    assert dropped.reason == edited.reason == "diverged"
    assert "drops earlier thinking" in str(dropped)
    assert "template" not in str(edited)


def test_explain_says_where_the_caller_dropped_the_thinking(chat_engine, model_says):
    engine = chat_engine("tagged")
    model_says("<think>\nHm.\n</think>\n\nYes.")
    engine.generate(engine.chat(ASK))

    explanation = engine.explain(
        engine.chat([*ASK, {"role": "assistant", "content": "Yes."}, *ASK])
    )

    assert "send reasoning_content back" in str(explanation)
