"""Tools whose one argument is text under a Lark grammar or a regex."""

import pytest

from kvgrove import InvalidRequest
from kvgrove.chat.replies.calls import ToolCall, write_calls
from kvgrove.chat.replies.formats import FAMILIES
from kvgrove.chat.replies.parts import as_message
from kvgrove.chat.replies.reader import read_reply
from kvgrove.chat.replies.tools import Tool
from kvgrove.chat.replies.turn import Turn

INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
EDITS = r"""
// Edits to files, line by line.
?start: "@@ open" LF edit+ "@@ close" LF?
edit: "new " path LF line+ -> created
    | "drop "i path LF
path: /(.+)/
line: ("+" | "-") /(.*)/ LF  # Any text.
%import common.LF
"""
SUMS = r"""
start: sum
sum: term ("+" term)*
term: NUMBER | "(" sum ")" | QUOTED | "a".."c"~2..3
%import common (NUMBER, WS)
%import common.ESCAPED_STRING -> QUOTED
%ignore WS
"""
# The syntax, the definition, texts that follow it and texts that do not.
GRAMMARS = {
    "edits": (
        "lark",
        EDITS,
        ["@@ open\nnew a/b.py\n+x = \"é\\n\" if a < b\n-\t'y'\nDROP c\n@@ close"],
        ["@@ open\nnew a\nx\n@@ close", "@@ open\\nnew a\\n+x\\n@@ close", "@@ open\n"],
    ),
    "sums": ("lark", SUMS, ['(((1.5)) + (2)\n+ "a\\"b")+ab'], ["(1", "1 2", "a", '"a"b"']),
    "lists": (
        "lark",
        'start: list\nlist: "[" (list | list "," list | "\\"" /[^"]*/ "\\"")? "]"',
        ['[[[[[["a\nb"]]]]],[]]'],
        ["[[]", '["a]'],
    ),
    "left": ("lark", 'start: start "-" start | /[0-9]+/', ["-".join("1" * 100)], ["1-"]),
    "anything": ("lark", "start: /.*/s", ["a\n<i>\n\\"], []),
    "regex": ("regex", r'^\d{2}/[^a-z]\n"(?s:.)$', ['12/\\\n"\t', '12/X\n"x'], ['12/a\n"x', "12/"]),
}
FORMS = [family[0] for family in FAMILIES] + [FAMILIES[5][2]]


def turn_with(form, syntax, definition, **keywords):
    tools = {"run": Tool(INPUT, True, (syntax, definition)), "other": Tool({}, False)}
    return Turn(tools=tools, forms=(form,), stage="answer", **keywords)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.opening + form.call[:9])
@pytest.mark.parametrize("name", GRAMMARS)
def test_the_input_follows_its_grammar_in_every_format(grammars, accepts, form, name):
    syntax, definition, good, bad = GRAMMARS[name]
    turn = turn_with(form, syntax, definition)

    def written(tool, text):
        return write_calls([ToolCall(tool, {"input": text}, "abcdefghi")], form)

    for text in good:
        assert accepts(grammars.for_turn(turn), written("run", text)), text
        (call,) = as_message(read_reply(turn, written("run", text), cut=False))["tool_calls"]
        assert call["function"]["arguments"] == {"input": text}
    for text in bad:
        assert not accepts(grammars.for_turn(turn), written("run", text)), text
    assert accepts(grammars.for_turn(turn), written("other", "any text"))


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("gbnf", "root ::= x", "'lark' or 'regex'"),
        ("lark", 'begin: "a"', "does not define 'start'"),
        ("lark", "start: word", "does not define 'word'"),
        ("lark", 'start: "a"\nstart: "b"', "a new rule"),
        ("lark", "start: <[1]>", "not supported"),
        ("lark", 'start: %json {"type": "string"}', "not supported"),
        ("lark", "start: A\n%import os.A", "cannot import"),
        ("lark", "start: A\nA: A A", "at most 2,000"),
        ("lark", 'start: ("a"', "Cannot follow"),
        ("regex", "a?" * 2001, "at most 2,000"),
        ("regex", "a" * 100_001, "at most 100,000"),
        ("regex", "[z-a]", "z-a"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_grammar_is_refused_with_its_cause(grammars, syntax, definition, cause):
    with pytest.raises(InvalidRequest, match=cause):
        grammars.for_turn(turn_with(FORMS[0], syntax, definition))
