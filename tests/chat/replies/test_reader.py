"""Reading replies: each format, what stays content, and any cutting of the stream."""

import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgrove.chat.replies.calls import ToolCall, write_calls
from kvgrove.chat.replies.formats import BARE, FAMILIES, THINK, THINKING, UNWRITTEN
from kvgrove.chat.replies.parts import as_message
from kvgrove.chat.replies.reader import new_reader
from kvgrove.chat.replies.tools import read_tools
from kvgrove.chat.replies.turn import Turn
from tests.support.chats import DECLARED, tool

TYPES = {"text": {"type": "string"}, "n": {"anyOf": [{"type": "number"}, {"type": "null"}]}}
TOOLS = read_tools([tool("f", {"properties": TYPES}), tool("f.g-2", None)], None)
CHANNELS = THINKING[0]
TURNS = [
    Turn(tools=TOOLS, forms=forms, thinking=CHANNELS if "$note" in forms[0].call else THINK)
    for forms in (*FAMILIES, *(forms for _, forms in UNWRITTEN[:2]))
]
TAGGED, XML = TURNS[:2]
LLAMA = next(turn for turn in TURNS if turn.forms[0] is BARE)
OPEN = replace(TAGGED, prompt="<think>\n", stage="thinking")
OWN = [
    Turn(tools=TOOLS, forms=turn.forms, response_template=DECLARED[name])
    for name, turn in (("json", TAGGED), ("xml", XML))
]
OBJECT = '{"name": "f", "arguments": {"n": 1}}'
CALL = f"<tool_call>\n{OBJECT}\n</tool_call>"
FUNCTION = "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"
UNCLOSED = "<tool_call>\n<function=f>\n<parameter=text>\n"
HARMONY = next(turn for turn in TURNS if turn.thinking is CHANNELS)
NEXT = CHANNELS.closing
ONE = [("f", {"n": 1})]


def read(turn, *pieces, cut=False):
    reader = new_reader(turn)
    parts = [part for piece in pieces for part in reader.push(piece)]
    return as_message(parts + reader.finish(cut=cut))


def summary(message):
    calls = [tuple(call["function"].values()) for call in message.get("tool_calls", [])]
    return message.get("reasoning_content"), message.get("content"), calls


def name_of(turn):
    return (
        turn.forms[0].opening + turn.forms[0].call[:8] + " declared" * bool(turn.response_template)
    )


@pytest.mark.parametrize(
    ("turn", "text", "expected"),
    [
        (TAGGED, f"<think>\nOr {CALL}?\n</think>\n\n{CALL}", (f"Or {CALL}?", None, ONE)),
        (OWN[0], f"<think>\nOr {CALL}?\n</think>\n\n{CALL}", (f"Or {CALL}?", None, ONE)),
        (OPEN, f"So:\n{CALL}\n{CALL}\n", ("So:", None, ONE * 2)),
        (OPEN, f"Or {CALL} no. {CALL}", (f"Or {CALL} no.", None, ONE)),
        (OPEN, f"Or {CALL}?", (f"Or {CALL}?", None, [])),
        (OPEN, f"Or {CALL}\n</think>No.", (f"Or {CALL}", "No.", [])),
        (OPEN, f"Or <tool_call>{OBJECT}", (f"Or <tool_call>{OBJECT}", None, [])),
        (XML, f"<think>{UNCLOSED}</think>{FUNCTION}", (UNCLOSED.strip(), None, ONE)),
        (XML, f"I look.\n{FUNCTION.removeprefix('<tool_call>')}", (None, "I look.", ONE)),
        (TAGGED, f"I look.\n{OBJECT}\n</tool_call>", (None, "I look.", ONE)),
        (TAGGED, f"Like {OBJECT}", (None, f"Like {OBJECT}", [])),
        (XML, "Write <function=f></function>.", (None, "Write <function=f></function>.", [])),
        (
            XML,
            f"{UNCLOSED}Use <parameter=x>.\n</parameter></function></tool_call>",
            (None, None, [("f", {"text": "Use <parameter=x>."})]),
        ),
        (HARMONY, "<|channel|>final json<|message|>{}", (None, "{}", [])),
        (HARMONY, "<|channel|>final <|constrain|>JSON<|message|>{}<|end|>", (None, "{}", [])),
        (
            HARMONY,
            f"<|channel|>commentary<|message|>a{NEXT}<|channel|>analysis code<|message|>b{NEXT}"
            "<|channel|>final<|message|>c",
            ("b", "a\n\nc", []),
        ),
        (
            HARMONY,
            f"<|channel|>commentary<|message|>a{NEXT}<|channel|>analysis<|message|>b{NEXT}"
            ' to=functions.f<|channel|>commentary json<|message|>{"n": 1}',
            ("b", "a", ONE),
        ),
        (OPEN, " a\n</think>\n\nb </think>\n", ("a", "b </think>\n", [])),
        (TAGGED, "Use <think>a</think>", (None, "Use <think>a</think>", [])),
        (TAGGED, f"One:\n{CALL}\nTwo:\n{CALL}\n", (None, "One:\nTwo:", ONE * 2)),
        (TAGGED, f"<tool_call>oops {CALL}", (None, "<tool_call>oops", ONE)),
        (TAGGED, f"<tool_call>{OBJECT}\n{OBJECT}</tool_call>", (None, None, ONE * 2)),
        (TAGGED, f"<tool_call>{OBJECT}", (None, None, ONE)),
        (TAGGED, '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}', (None, None, ONE)),
        (LLAMA, OBJECT, (None, None, ONE)),
        (LLAMA, f"{OBJECT}; {OBJECT}", (None, None, ONE * 2)),
        (LLAMA, f"<|python_tag|>{OBJECT};{OBJECT}", (None, None, ONE * 2)),
        (LLAMA, f"Like {OBJECT}", (None, f"Like {OBJECT}", [])),
        (
            XML,
            "<tool_call><function=f><parameter=text>\n 12\n\n</parameter><parameter=n>None"
            "</parameter></function></tool_call>",
            (None, None, [("f", {"text": " 12\n", "n": None})]),
        ),
        (
            HARMONY,
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>b<|end|><|start|>assistant<|channel|>commentary to=functions.f "
            '<|constrain|>json<|message|>{"n":1}<|call|>',
            ("a", "b", ONE),
        ),
        (replace(TAGGED, drops_space=True), "  a ", (None, " a ", [])),
    ],
)
def test_what_models_write(turn, text, expected):
    assert summary(read(turn, text)) == summary(read(turn, *text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "a < b and <tool",
        "\n ends in space \n",
        '<tool_call>{"name": "f", "argu',
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", "args": {"n": 1}}</tool_call>',
        '<tool_call>{"name": ["f"]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"text": "\\ud800"}}</tool_call>',
        '{"name": "f", "parameters": {"n": NaN}}',
        '{"name": "f", "parameters": {"n": 1e999}}',
        '{"answer": 1}',
        f"{UNCLOSED}a\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
        f"{UNCLOSED}a<parameter=n>1</parameter></function></tool_call>",
        f"{UNCLOSED}a\n</function>\n</tool_call>",
        '<tool_call>{"a": ' + "[" * 5000,
    ],
    ids=lambda text: text[:30],
)
def test_what_is_no_valid_call_stays_content(text):
    for turn in TURNS + OWN:
        assert read(turn, text) == {"role": "assistant", "content": text}


def test_a_call_inside_the_argument_of_a_broken_one_is_no_call():
    text = f"{UNCLOSED}For example:\n{FUNCTION}\nThat is all."

    assert read(XML, text) == read(XML, *text) == {"role": "assistant", "content": text}


TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("parameters", "written", "expected"),
    [
        ({"oneOf": [{"properties": {"b": TEXT}}, {"properties": {"a": TEXT}}]}, "12", "12"),
        ({"$ref": "#/$defs/x", "$defs": {"x": {"allOf": [{"properties": {"a": TEXT}}]}}}, "1", "1"),
        ({"properties": {"a": {"anyOf": [{"const": str(n)} for n in range(50)]}}}, "42", "42"),
        ({"properties": {"a": {"allOf": [TEXT, {"description": "A code."}]}}}, "42", "42"),
        ({"properties": {"a": {"anyOf": [TEXT, {"$ref": "#/properties/a"}] * 9}}}, "4", "4"),
        ({"additionalProperties": TEXT}, "true", "true"),
        ({"properties": {"a": {"type": ["string", "number"]}}}, "3.10", "3.10"),
        ({"properties": {"a": {"type": ["string", "number"]}}}, "3.5", 3.5),
        ({"properties": {"a": {"type": "number"}}}, "3.10", 3.1),
    ],
)
def test_the_schema_gives_the_type_of_a_value_without_quotes(parameters, written, expected):
    turn = replace(XML, tools=read_tools([tool("f", parameters)], None))

    message = read(turn, FUNCTION.replace("n>\n1", f"a>\n{written}"))

    assert summary(message) == (None, None, [("f", {"a": expected})])


@pytest.mark.parametrize("piece", [" ", UNCLOSED, '<tool_call>{"a":["', f"{CALL}\n", "<think>"])
@pytest.mark.parametrize("turn", [TAGGED, XML, OPEN], ids=["tagged", "xml", "thinking"])
def test_a_reply_that_loops_is_read_in_linear_work(turn, piece):
    def steps(count):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            read(turn, piece * count + "x")
        finally:
            sys.setprofile(None)
        return len(events)

    assert steps(200) < 5 * steps(50)


@pytest.mark.parametrize("turn", TURNS + OWN, ids=name_of)
def test_no_call_that_is_cut_short_is_a_call_and_none_of_it_is_lost(turn):
    text = write_calls([ToolCall("f", {"text": "a", "n": 12}, "abcdefghi")], turn.forms[0])

    for end in range(1, len(text)):
        assert read(turn, text[:end], cut=True) == {"role": "assistant", "content": text[:end]}


HARD = ["</tool_call>", "<tool_call>", "</think>", "<|message|>", "[TOOL_CALLS]", "</parameter>x"]
HARD += ['"', "'", "\\", "\n", " ", "}", ")]", ", n=", "1", "null", "é", "天気", "שלום", "🦒"]
TEXTS = st.lists(st.sampled_from(HARD), max_size=5).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.just(-1.5e-7) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("aé"), inner),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={"text": TEXTS, "n": st.none() | st.integers(), "more": st.lists(VALUES, max_size=2)},
)


def cut_up(data, text):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    return [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


@settings(max_examples=150)
@given(st.sampled_from(TURNS + OWN[:1]), st.lists(ARGUMENTS, min_size=1, max_size=2), st.data())
def test_written_calls_are_read_back_however_the_stream_is_cut(turn, arguments, data):
    form, thinking = data.draw(st.sampled_from(turn.forms)), turn.thinking
    is_single = form.between is None and form.separator is None
    calls = [ToolCall("f", each, "abcdefghi") for each in arguments[: 1 if is_single else 2]]
    text = f"{thinking.opening}Hm 天.{thinking.closing}{write_calls(calls, form)}"

    whole = read(turn, text)

    assert summary(whole) == ("Hm 天.", None, [call[:2] for call in calls])
    assert read(turn, *cut_up(data, text)) == read(turn, *text) == whole


@settings(max_examples=150)
@given(st.sampled_from([*TURNS, *OWN, OPEN]), st.booleans(), st.data())
def test_any_text_reads_the_same_however_it_is_cut(turn, cut, data):
    calls = [write_calls([ToolCall("f.g-2", {"text": "é"})], form) for form in turn.forms]
    thinking = [turn.thinking.opening, turn.thinking.closing, *turn.thinking.framing]
    pieces = [*HARD[:3], *" \n;{a", *thinking, *calls, *(call[:-9] for call in calls)]
    text = "".join(data.draw(st.lists(st.sampled_from(pieces), max_size=6)))

    whole = read(turn, text, cut=cut)

    assert read(turn, *cut_up(data, text), cut=cut) == read(turn, *text, cut=cut) == whole


def test_content_and_thinking_are_handed_on_as_they_come():
    for turn in (TAGGED, OWN[0]):
        reader = new_reader(turn)
        pieces = ["<think>", "a b", "</think>c", " <", "d", CALL]
        assert [[part.text or part.kind for part in reader.push(piece)] for piece in pieces] == [
            *([], ["a b"], ["c"], [], [" <d"]),
            ["tool_call"],
        ]


@pytest.mark.parametrize(
    ("text", "ending", "content"),
    [
        ("<think>\nIt snows.", "<|im_end|>", "It snows."),
        ("<think>\nIt snows.", "", None),  # A limit or a stop string ended it.
        ("<think>\nIt snows.</think>", "<|im_end|>", None),
        (f"<think>\nIt snows.{CALL}", "<|im_end|>", None),
    ],
)
def test_a_turn_that_ends_in_open_thinking_has_answered_there(text, ending, content):
    reader = new_reader(TAGGED)

    parts = [part for letter in text for part in reader.push(letter)]
    message = as_message(parts + reader.finish(cut=False, ending=ending))

    assert (message["reasoning_content"], message.get("content")) == ("It snows.", content)
