"""Reads the Lark grammar of a custom tool into plain definitions, with nothing but text in them.

What llguidance adds to Lark, such as token ids and options, is refused.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from kvgrove.errors import InvalidRequest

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


class Item(NamedTuple):
    """A token of a Lark grammar. Once read, a string holds its text and a regex has no slashes."""

    kind: str  # A group of `_TOKEN`.
    text: str


Definitions = dict[str, list[Item]]


def read_lark(definition: str) -> Definitions:
    """The body of each rule and terminal of a Lark grammar."""
    rules: Definitions = {}
    for items in _statements(definition):
        words = [item.text for item in items]
        if items[0] == ("mark", "%import"):
            rules |= _imported(words[1:])
        elif items[0] == ("mark", _IGNORED):
            ignored = rules.setdefault(_IGNORED, [])
            ignored += [Item("mark", "|")] * bool(ignored) + _body(items[1:])
        else:
            colon = words.index(":") if ":" in words else 0
            # `?`, `!` and a priority only shape a tree of the parse.
            head = re.fullmatch(r"[?!]*([\w-]+)(\.-?\d+)?", "".join(words[:colon]))
            if head is None or head[1] in rules:
                raise bad_grammar(
                    f"{' '.join(words)[:60]!r} does not define a new rule or terminal"
                )
            rules[head[1]] = _body(items[colon + 1 :])
    return _with_gaps(rules) if _IGNORED in rules else rules


def is_rule(name: str) -> bool:
    return name != _IGNORED and not name.isupper()


def _with_gaps(rules: Definitions) -> Definitions:
    """`rules` with the ignored text allowed at the start and after each terminal."""
    gap = [Item("name", _IGNORED), Item("repeat", "*")]

    def spaced(item: Item) -> list[Item]:
        if item.kind in ("string", "regex") or (item.kind == "name" and not is_rule(item.text)):
            return [Item("mark", "("), item, *gap, Item("mark", ")")]
        return [Item("name", "%start")] if item == ("name", "start") else [item]

    spaced_rules = {
        "%start" if name == "start" else name: [new for item in body for new in spaced(item)]
        for name, body in rules.items()
        if is_rule(name)
    }
    return rules | spaced_rules | {"start": [*gap, Item("name", "%start")]}


def _statements(definition: str) -> Iterator[list[Item]]:
    """The tokens of each line, with those of the following lines that begin with `|`."""
    items: list[Item] = []
    position, is_new_line = 0, False
    while position < len(definition):
        if (token := _TOKEN.match(definition, position)) is None:
            raise bad_grammar(f"{definition[position : position + 30]!r} is not supported")
        position = token.end()
        if token[0] == "\n":
            is_new_line = True
        elif token.lastgroup != "blank":
            if is_new_line and items and token[0] != "|":
                yield items
                items = []
            items.append(Item(str(token.lastgroup), token[0]))
            is_new_line = False
    if items:
        yield items


def _imported(words: list[str]) -> Definitions:
    """The terminals of `common.A`, `common.A -> B` or `common (A, B)`."""
    names = [word for word in words[1:] if word not in ".(),"]
    renamed = {names[2]: names[0]} if names[1:2] == ["->"] and len(names) == 3 else {}
    sources = renamed or {name: name for name in names}
    if words[:1] != ["common"] or not _COMMON.keys() >= set(sources.values()):
        raise bad_grammar(f"it cannot import {''.join(words)[:60]!r}")
    return {name: [Item("regex", _COMMON[source])] for name, source in sources.items()}


def _body(items: list[Item]) -> list[Item]:
    body, remaining = [], iter(items)
    for kind, text in remaining:
        if text == "->":
            next(remaining, None)  # An alias names a node of the tree.
        elif kind == "range":
            first, last = (_regex_for(_unquoted(end)) for end in re.findall(_STRING, text))
            body.append(Item("regex", f"[{first}-{last}]"))
        elif kind == "string" and text.endswith("i"):
            body.append(Item("regex", f"(?i:{_regex_for(_unquoted(text[:-1]))})"))
        elif kind == "string":
            body.append(Item(kind, _unquoted(text)))
        elif kind == "regex":
            regex, _, flags = text[1:].rpartition("/")
            body.append(Item(kind, f"(?{flags}:{without_anchors(regex)})" if flags else regex))
        elif kind == "mark" and text not in "()[]|":
            raise bad_grammar(f"{text!r} cannot stand inside a rule")
        else:
            body.append(Item(kind, text))
    return body


def _unquoted(literal: str) -> str:
    as_json = re.sub(r"\\(.)", lambda escape: r"\u00" if escape[1] == "x" else escape[0], literal)
    try:
        return str(json.loads(as_json, strict=False))
    except ValueError:
        raise bad_grammar(f"the string {literal[:40]} has an unknown escape") from None


def _regex_for(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def without_anchors(regex: str) -> str:
    """A terminal matches all of its text anyway."""
    regex = regex.removeprefix("^")
    backslashes = len(regex) - 1 - len(regex[:-1].rstrip("\\"))
    return regex.removesuffix("$") if backslashes % 2 == 0 else regex


def bad_grammar(cause: str) -> InvalidRequest:
    return InvalidRequest(f"Cannot follow a custom tool's grammar: {cause}.")
