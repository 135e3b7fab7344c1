"""The rules for a custom tool, whose one argument is text that follows a regex or a Lark grammar.

The tool's grammar describes the text itself. Where a format of calls writes it as a quoted
string, each literal and regex is rewritten to match the escaped text.
"""

import json
import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from kvgrove.chat.replies.formats import Notation
from kvgrove.errors import InvalidRequest
from kvgrove.grammar.escaping import Escaper
from kvgrove.grammar.lark import Lark, quoted, regex_terminal
from kvgrove.grammar.limits import (
    MOST_OPERATORS,
    MOST_REGEX_CHARACTERS,
    check_limit,
    count_operators,
)

_SUBJECT = "A custom tool's grammar"
_IGNORED = "%ignore"  # The name under which all that a grammar ignores is defined.
_STRING = r'"(?:\\.|[^"\\\n])*"'
_TOKEN = re.compile(
    rf"""(?P<blank>[ \t\r]+|(?://|\#)[^\n]*)
    |(?P<range>{_STRING}[ ]*\.\.[ ]*{_STRING})
    |(?P<string>{_STRING}i?)
    |(?P<regex>/(?:\\.|[^/\\])+/[imsux]*)
    |(?P<name>[A-Za-z_](?:\w|-(?!>))*)
    |(?P<repeat>[?*+]|~[ ]*\d+(?:[ ]*\.\.[ ]*\d+)?|\{{\d*,?\d*\}})
    |(?P<mark>->|%import|%ignore|\.-?\d+|[\n()\[\]|:,.!])""",
    re.VERBOSE | re.ASCII,
)
_INT, _EXPONENT = "[0-9]+", "[eE][+-]?[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:{_DECIMAL}(?:{_EXPONENT})?|{_INT}{_EXPONENT})"
# What `%import common.NAME` gives.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": _INT,
    "SIGNED_INT": f"[+-]?{_INT}",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|{_INT}",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|{_INT})",
    "ESCAPED_STRING": r'"(?:\\.|[^"\\\n])*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}


class _Item(NamedTuple):
    """A token of a Lark grammar. Once read, a string holds its text and a regex has no slashes."""

    kind: str  # A group of `_TOKEN`.
    text: str


_Definitions = dict[str, list[_Item]]


def custom_arguments(lark: Lark, syntax: str, definition: str, notation: Notation) -> str:
    """Add the rules for the arguments of a custom tool, and return their body."""
    check_limit(_SUBJECT, len(definition), MOST_REGEX_CHARACTERS, "characters")
    lark.spend(len(definition))
    if syntax not in ("lark", "regex"):
        raise _invalid(f"its syntax must be 'lark' or 'regex', not {syntax[:40]!r}")
    rules = {"start": [_Item("regex", definition)]} if syntax == "regex" else _read(definition)
    text = _add_rules(lark, rules, Escaper(lark, notation.quote) if notation.escapes else None)
    (before, after), (opening, closing) = notation.key, notation.brackets
    ending = notation.quote or notation.after_value
    if text.isupper() and not notation.escapes:
        text = lark.through(lark.terminal(f"{text} & {lark.without([ending.strip()])}"), ending)
    else:
        text = f"{text} {lark.literal(ending)}"
    head = lark.literal(f"{opening}{before}input{after}{notation.quote}")
    return f"{head} {text} {lark.literal(closing)}"


def _add_rules(lark: Lark, rules: _Definitions, escaper: Escaper | None) -> str:
    """Add `rules` under new names, and return that of the start.

    A grammar without recursion becomes one terminal, which can end exactly where its closing
    tag begins.
    """
    if _IGNORED in rules:
        rules = _with_gaps(rules)
    uses = {name: {i.text for i in body if i.kind == "name"} for name, body in rules.items()}
    if missing := {"start"}.union(*uses.values()) - rules.keys():
        raise _invalid(f"it does not define {min(missing)[:40]!r}")
    terminals = set(rules)
    if _most_operators(rules, uses, terminals) > MOST_OPERATORS:
        terminals = {name for name in rules if not _is_rule(name)}
        operators = max(_most_operators(rules, uses, terminals), *map(_inline, rules.values()))
        check_limit(f"{_SUBJECT} has a terminal that", operators, MOST_OPERATORS, "repeats")
    names = {name: lark.new_name(is_terminal=name in terminals) for name in rules}

    def written(kind: str, text: str) -> str:
        if kind == "string":
            return quoted(escaper.text(text) if escaper else text)
        if kind == "regex":
            text = _without_anchors(text)
            return regex_terminal(escaper.regex(text) if escaper else text)
        return names[text] if kind == "name" else text

    for name, body in rules.items():
        lark.rule(" ".join(written(*item) for item in body), names[name])
    return names["start"]


def _most_operators(rules: _Definitions, uses: dict[str, set[str]], terminals: set[str]) -> int:
    """The groups and repeats of the largest terminal when written out. Too many, if recursive."""
    counts: dict[str, int] = {}
    try:
        for name in TopologicalSorter({name: uses[name] for name in terminals}).static_order():
            counts[name] = sum(
                counts.get(text, 0) if kind == "name" else _operators(kind, text)
                for kind, text in rules[name]
            )
            if counts[name] > MOST_OPERATORS:
                break
    except CycleError:
        return MOST_OPERATORS + 1
    return max(counts.values(), default=0)


def _operators(kind: str, text: str) -> int:
    if kind == "regex":
        return count_operators(text)
    return kind == "repeat" or (kind == "mark" and text in "([|")


def _inline(body: list[_Item]) -> int:
    """The groups and repeats of the largest regex in `body`."""
    return max((count_operators(text) for kind, text in body if kind == "regex"), default=0)


def _is_rule(name: str) -> bool:
    return name != _IGNORED and not name.isupper()


def _with_gaps(rules: _Definitions) -> _Definitions:
    """`rules` with the ignored text allowed at the start and after each terminal."""
    gap = [_Item("name", _IGNORED), _Item("repeat", "*")]

    def spaced(item: _Item) -> list[_Item]:
        if item.kind in ("string", "regex") or (item.kind == "name" and not _is_rule(item.text)):
            return [_Item("mark", "("), item, *gap, _Item("mark", ")")]
        return [_Item("name", "%start")] if item == ("name", "start") else [item]

    spaced_rules = {
        "%start" if name == "start" else name: [new for item in body for new in spaced(item)]
        for name, body in rules.items()
        if _is_rule(name)
    }
    return rules | spaced_rules | {"start": [*gap, _Item("name", "%start")]}


def _read(definition: str) -> _Definitions:
    """The body of each rule and terminal of a Lark grammar."""
    rules: _Definitions = {}
    for items in _statements(definition):
        words = [item.text for item in items]
        if items[0] == ("mark", "%import"):
            rules |= _imported(words[1:])
        elif items[0] == ("mark", _IGNORED):
            ignored = rules.setdefault(_IGNORED, [])
            ignored += [_Item("mark", "|")] * bool(ignored) + _body(items[1:])
        else:
            colon = words.index(":") if ":" in words else 0
            # `?`, `!` and a priority only shape a tree of the parse.
            head = re.fullmatch(r"[?!]*([\w-]+)(\.-?\d+)?", "".join(words[:colon]))
            if head is None or head[1] in rules:
                raise _invalid(f"{' '.join(words)[:60]!r} does not define a new rule or terminal")
            rules[head[1]] = _body(items[colon + 1 :])
    return rules


def _statements(definition: str) -> Iterator[list[_Item]]:
    """The tokens of each line, with those of the following lines that begin with `|`."""
    items: list[_Item] = []
    position, is_new_line = 0, False
    while position < len(definition):
        if (token := _TOKEN.match(definition, position)) is None:
            raise _invalid(f"{definition[position : position + 30]!r} is not supported")
        position = token.end()
        if token[0] == "\n":
            is_new_line = True
        elif token.lastgroup != "blank":
            if is_new_line and items and token[0] != "|":
                yield items
                items = []
            items.append(_Item(str(token.lastgroup), token[0]))
            is_new_line = False
    if items:
        yield items


def _imported(words: list[str]) -> _Definitions:
    """The terminals of `common.A`, `common.A -> B` or `common (A, B)`."""
    names = [word for word in words[1:] if word not in ".(),"]
    renamed = {names[2]: names[0]} if names[1:2] == ["->"] and len(names) == 3 else {}
    sources = renamed or {name: name for name in names}
    if words[:1] != ["common"] or not _COMMON.keys() >= set(sources.values()):
        raise _invalid(f"it cannot import {''.join(words)[:60]!r}")
    return {name: [_Item("regex", _COMMON[source])] for name, source in sources.items()}


def _body(items: list[_Item]) -> list[_Item]:
    body, remaining = [], iter(items)
    for kind, text in remaining:
        if text == "->":
            next(remaining, None)  # An alias names a node of the tree.
        elif kind == "range":
            first, last = (_regex_for(_unquoted(end)) for end in re.findall(_STRING, text))
            body.append(_Item("regex", f"[{first}-{last}]"))
        elif kind == "string" and text.endswith("i"):
            body.append(_Item("regex", f"(?i:{_regex_for(_unquoted(text[:-1]))})"))
        elif kind == "string":
            body.append(_Item(kind, _unquoted(text)))
        elif kind == "regex":
            regex, _, flags = text[1:].rpartition("/")
            body.append(_Item(kind, f"(?{flags}:{_without_anchors(regex)})" if flags else regex))
        elif kind == "mark" and text not in "()[]|":
            raise _invalid(f"{text!r} cannot stand inside a rule")
        else:
            body.append(_Item(kind, text))
    return body


def _unquoted(literal: str) -> str:
    as_json = re.sub(r"\\(.)", lambda escape: r"\u00" if escape[1] == "x" else escape[0], literal)
    try:
        return str(json.loads(as_json, strict=False))
    except ValueError:
        raise _invalid(f"the string {literal[:40]} has an unknown escape") from None


def _regex_for(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def _without_anchors(regex: str) -> str:
    """A terminal matches all of its text anyway."""
    regex = regex.removeprefix("^")
    backslashes = len(regex) - 1 - len(regex[:-1].rstrip("\\"))
    return regex.removesuffix("$") if backslashes % 2 == 0 else regex


def _invalid(cause: str) -> InvalidRequest:
    return InvalidRequest(f"Cannot follow a custom tool's grammar: {cause}.")
