"""Fitting a chat to its template: all of it reaches the prompt, or it is refused."""

import datetime
import json
from typing import Literal

import pydantic
import pytest

import kvgrove
from kvgrove.chat import time_limit
from kvgrove.chat.render import render_chat
from tests.support.chats import DATED, OSLO, TEMPLATES, tokenizer_with, tool, write_chat_model

ASK = [{"role": "user", "content": "Go."}]
EACH = "{% for m in messages %}"
LINE = "[{{ m.role }}]{{ m.content }}"
ANY_ORDER = EACH + LINE + "{% endfor %}"
OPENER = "{{ '>' if add_generation_prompt }}"
FIRST_SYSTEM = EACH + "{% if loop.first or m.role != 'system' %}" + LINE + "{% endif %}{% endfor %}"
ALTERNATING = (
    EACH + "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Alternate') }}"
    "{% endif %}" + LINE + "{% endfor %}"
)
# It writes the names of nested properties and the values of an enum, and follows no reference.
KNOWN_PARTS = (
    "{% macro show(s) %}{{ s.enum | join('/') }}{{ '=' + s.default if s.enum and s.default }}"
    "{% for key, part in s.properties | items %} {{ key }}({{ show(part) }}){% endfor %}"
    "{% endmacro %}{% for t in tools or [] %}{{ t.function.name + ':' + t.function.description }}"
    "{{ show(t.function.parameters) }};{% endfor %}"
)
# As gpt-oss's and Gemma 4's, it does not write content where the model did: before the calls.
NO_REMARKS = TEMPLATES["gemma"].replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")


def render(template, messages, **keywords):
    how = {"add_generation_prompt": True, "continue_final_message": False, "keywords": keywords}
    return render_chat(tokenizer_with(template), messages, **how)


def chat_of(text):
    """Messages from words like "s:Rule", each with its role's first letter."""
    roles = {role[0]: role for role in ("system", "developer", "user", "assistant", "tool")}
    return [{"role": roles[word[0]], "content": word[2:]} for word in text.split()]


def calling(*ids, arguments="{}", **fields):
    calls = [{"id": each, "function": {"name": f"f{each}", "arguments": arguments}} for each in ids]
    return {"role": "assistant", "tool_calls": calls, **fields}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.mark.parametrize(
    ("template", "chat", "expected"),
    [
        (ANY_ORDER + OPENER, "s:A d:B u:C s:D", "[system]A[system]B[user]C[system]D>"),
        (ANY_ORDER, "u:A s:B", "[user]A\n\n<system>\nB\n</system>"),
        (FIRST_SYSTEM, "s:A d:B u:C", "[system]A\n\nB[user]C"),
        (FIRST_SYSTEM, "u:A s:B s:", "[user]A\n\n<system>\nB\n</system>"),
        (FIRST_SYSTEM, "u:A a:B s:C u:D", "[user]A[assistant]B[user]<system>\nC\n</system>[user]D"),
        (FIRST_SYSTEM, "u:A a:B t:C s:D", "[user]A[assistant]B[tool]C\n\n<system>\nD\n</system>"),
        (ALTERNATING, "s:A u:B u:C a:D a:E t:F", "[user]A\n\nB\n\nC[assistant]D\n\nE[user]F"),
    ],
)
def test_a_message_that_may_not_stand_there_joins_the_turn_before(template, chat, expected):
    assert render(template, chat_of(chat)) == expected


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([result("b", "B"), result("a", "A")], "fa=A fb=B "),
        ([result("b", "B"), *chat_of("u:Wait"), result("a", "A")], "fa=A fb=B Wait "),
        ([result(None, "B"), result("a", "A")], "fa=A fb=B "),
        ([result("x", "A"), result(None, "B")], "fa=A fb=B "),
        ([result("b", "B")], "fa=(no result) fb=B "),
    ],
)
def test_results_come_in_the_order_of_their_calls_and_with_their_names(results, expected):
    named = "{% for m in messages[2:] %}{{ m.name + '=' if m.name }}{{ m.content }} {% endfor %}"

    text = render(TEMPLATES["tagged"] + "|||" + named, [*ASK, calling("a", "b"), *results])

    assert text.partition("|||")[2] == expected


def test_an_id_that_a_later_call_has_again_answers_the_later_call():
    messages = [*ASK, calling("a"), result("a", "First"), calling("a"), result("a", "Second")]

    text = render(TEMPLATES["tagged"], messages)

    assert text.index("First") < text.rindex("<tool_call>") < text.index("Second")


@pytest.mark.parametrize(
    ("arguments", "written"),
    [('{"a": "cut sho', '{"a": "cut sho'), ("[1]", "[1]"), ("null", "<function=fa>\n</function>")],
)
def test_earlier_arguments_that_are_no_object_are_written_all_the_same(arguments, written):
    assert written in render(TEMPLATES["xml"], [*ASK, calling("a", arguments=arguments)])


@pytest.mark.parametrize("apart", [False, True])
def test_content_beside_a_call_stands_where_the_model_wrote_it(apart):
    reply = [calling("a", content="I look.")]
    if apart:
        reply = [{"role": "assistant", "content": "I look."}, calling("a")]

    text = render(NO_REMARKS, [*ASK, *reply, result("a", "Rain")])

    assert "assistant\nI look.<|tool_call>call:fa{}<tool_call|><|im_end|>" in text


class Place(pydantic.BaseModel):
    town: str
    floor: Literal[1, 2] = 1


class Parcel(pydantic.BaseModel):
    to: Place | None


def test_references_are_put_in_place_for_a_template_that_follows_none():
    tools = [tool("send", Parcel.model_json_schema()), {"name": "wait"}]

    text = render(KNOWN_PARTS + ANY_ORDER, ASK, tools=tools)

    assert text == "send: to( town() floor(1/2=1));wait:;[user]Go."


@pytest.mark.parametrize(
    "properties",
    [{"a": {"anyOf": [{"const": "x"}, {"const": "y"}]}}, {"a": {"$ref": "#"}}, {"a": {"enum": 5}}],
    ids=["union", "circle", "failure"],
)
def test_a_schema_that_the_template_cannot_show_is_spelled_out(properties):
    parameters = {"type": "object", "properties": properties}

    assert json.dumps(parameters) in render(
        KNOWN_PARTS + ANY_ORDER, ASK, tools=[tool("f", parameters)]
    )


def test_references_that_double_at_each_level_give_a_bounded_prompt():
    def pair(level):
        return {"properties": {key: {"$ref": f"#/$defs/{level}"} for key in "abcd"}}

    parameters = pair(0) | {"$defs": {str(level): pair(level + 1) for level in range(40)}}

    assert len(render(KNOWN_PARTS + ANY_ORDER, ASK, tools=[tool("f", parameters)])) < 20_000


def test_a_template_that_writes_json_gets_the_tools_as_they_are():
    assert json.dumps([tool()]) in render(TEMPLATES["tagged"], ASK, tools=[tool()])


def test_an_empty_list_of_tools_is_no_tools():
    assert render("{{ tools is none }}" + ANY_ORDER, ASK, tools=[]) == "True[user]Go."


def test_a_template_without_tools_gets_them_in_its_system_message(chat_engine, model_says):
    engine = chat_engine("no tools")
    model_says(json.dumps({"name": "weather", "arguments": OSLO}))

    chat = engine.chat(chat_of("s:Rule u:Go."), tools=[tool()])

    assert json.dumps(tool()["function"]) in chat.text.partition("<|im_end|>")[0]
    assert engine.generate(chat).message["tool_calls"][0]["function"]["arguments"] == OSLO


@pytest.mark.parametrize(
    ("template", "keywords", "cause"),
    [
        (ANY_ORDER.replace("in messages", "in messages[-1:]"), {}, r"the content of messages\[0\]"),
        ("{{ (tools or [])[:1] }}" + ANY_ORDER, {"tools": [tool(), tool("b")]}, "the tool b"),
        (ANY_ORDER, {"documents": [{"text": "A"}]}, "has no documents"),
    ],
)
def test_what_never_reaches_the_prompt_is_refused_by_name(template, keywords, cause):
    with pytest.raises(kvgrove.InvalidRequest, match=cause):
        render(template, chat_of("u:A a:B u:C"), **keywords)


def test_a_template_that_shortens_every_message_is_taken_at_its_word():
    assert render("{{ messages[-1].content[:2] }}", chat_of("u:First a:Yes u:Last")) == "La"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "loops"),
        ("{% macro f(n) %}{{ n and f(n - 1) + f(n - 1) }}{% endmacro %}{{ f(60) }}", "loops"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{{ 'a' * 10 ** 10 }}", "too large"),
    ],
)
def test_a_template_cannot_run_for_ever(monkeypatch, template, cause):
    monkeypatch.setattr(time_limit, "SECONDS", 0.1)

    with pytest.raises(kvgrove.InvalidRequest, match=cause):
        render(template, ASK)


def test_a_chat_gets_the_engines_date_or_else_todays_and_explain_names_it(new_engine, tmp_path):
    model = write_chat_model(tmp_path, DATED)
    engine, earlier = new_engine(model), new_engine(model, today=datetime.date(2001, 2, 3))
    engine.context(earlier.chat(ASK))

    assert earlier.chat(ASK).text.startswith("2001, 03 February")
    assert engine.chat(ASK).text.startswith(str(datetime.date.today().year))
    assert "writes the date here" in str(engine.explain(engine.chat(ASK)))
    earlier.context(earlier.chat(ASK))
    assert "date" not in str(earlier.explain(earlier.chat(chat_of("u:Stop."))))


def test_labels_get_the_same_date_on_every_day(new_engine, tmp_path):
    model = write_chat_model(tmp_path, DATED)
    template = [*ASK, {"role": "assistant", "content": "{answer: a|b}"}]
    days = [None, datetime.date(2026, 1, 1), datetime.date(2026, 1, 2)]

    with pytest.warns(kvgrove.LowMassWarning):
        rows = [next(new_engine(model, today=day).fill(template, [{}])) for day in days]

    default, fixed, other = (row.scores["answer"].logprobs for row in rows)
    assert default == fixed != other


def test_the_opening_is_the_system_message_and_the_tools(chat_engine):
    chat = chat_engine("tagged").chat(chat_of("s:Go.Go. u:Go. a:Yes u:More"), tools=[tool()])

    opening = chat[: chat._prompt.chat.opening_tokens(chat.tokens)]

    assert opening.text.endswith("Go.Go.<|im_end|>\n<|im_start|>user\n")
