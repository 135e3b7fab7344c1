"""The rules for a custom tool, whose one argument is text that follows a regex or a Lark grammar.

The tool's grammar describes the text itself. Where a format of calls writes it as a quoted
string, each literal and regex is rewritten to match the escaped text.
"""

import math
import re
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

from kvgrove.chat.replies.formats import Notation
from kvgrove.grammar.escaping import Escaper
from kvgrove.grammar.forcing import MOST_FORCED, regex_length
from kvgrove.grammar.lark import Lark, quoted, regex_terminal
from kvgrove.grammar.lark_reader import (
    Definitions,
    Item,
    bad_grammar,
    is_rule,
    read_lark,
    without_anchors,
)
from kvgrove.grammar.limits import (
    MOST_OPERATORS,
    MOST_REGEX_CHARACTERS,
    check_limit,
    check_regex,
    count_operators,
)

_SUBJECT = "A custom tool's grammar"
_MOST_UNROLLED = 64
_NOTHING = Item("regex", r"[^\s\S]")


def custom_arguments(lark: Lark, syntax: str, definition: str, notation: Notation) -> str:
    """Add the rules for the arguments of a custom tool, and return their body."""
    check_limit(_SUBJECT, len(definition), MOST_REGEX_CHARACTERS, "characters")
    lark.spend(5 * len(definition))  # Reading it takes that much longer than writing rules.
    if syntax not in ("lark", "regex"):
        raise bad_grammar(f"its syntax must be 'lark' or 'regex', not {syntax[:40]!r}")
    rules = {"start": [Item("regex", definition)]} if syntax == "regex" else read_lark(definition)
    text = _add_rules(lark, rules, Escaper(lark, notation.quote) if notation.escapes else None)
    (before, after), (opening, closing) = notation.key, notation.brackets
    ending = notation.quote or notation.after_value
    if text.isupper() and not notation.escapes:
        text = lark.through(lark.terminal(f"{text} & {lark.without([ending.strip()])}"), ending)
    else:
        text = f"{text} {lark.literal(ending)}"
    head = lark.literal(f"{opening}{before}input{after}{notation.quote}")
    return f"{head} {text} {lark.literal(closing)}"


def _add_rules(lark: Lark, rules: Definitions, escaper: Escaper | None) -> str:
    """Add `rules` under new names, and return that of the start.

    llguidance's lexer never goes back, so it may run on from one terminal into the closing tag,
    or into the backslash of the next terminal's escape. One terminal for all has neither fault.
    """
    if missing := {"start"}.union(*map(_uses, rules.values())) - rules.keys():
        raise bad_grammar(f"it does not define {min(missing)[:40]!r}")
    terminals = {name: body for name, body in rules.items() if not is_rule(name)}
    check_limit(_SUBJECT, _most_operators(terminals), MOST_OPERATORS, "repeats in one terminal")
    rules = {name: [_as_written(item, escaper) for item in body] for name, body in rules.items()}
    if escaper and escaper.is_ambiguous and _most_operators(rules) > MOST_OPERATORS:
        rules = _unrolled(lark, rules)
    is_one = _most_operators(rules) <= MOST_OPERATORS
    lark.forces_little &= is_one and _longest_text(rules) <= MOST_FORCED
    names = {name: lark.new_name(is_terminal=is_one or not is_rule(name)) for name in rules}
    for name, body in rules.items():
        texts = (names[item.text] if item.kind == "name" else item.text for item in body)
        lark.rule(" ".join(texts), names[name])
    return names["start"]


def _as_written(item: Item, escaper: Escaper | None) -> Item:
    """A string or a regex in llguidance's syntax, for the text as the model writes it."""
    if item.kind == "string":
        return item._replace(text=quoted(escaper.text(item.text) if escaper else item.text))
    if item.kind != "regex":
        return item
    check_regex(regex := without_anchors(item.text), "A custom tool's regex")
    return item._replace(text=regex_terminal(escaper.regex(regex) if escaper else regex))


def _unrolled(lark: Lark, rules: Definitions) -> Definitions:
    """`rules` without recursion: a copy for each level of nesting, as many as a terminal holds."""
    order = {name: place for place, name in enumerate(rules) if is_rule(name)}

    def at(level: int, owner: str, item: Item) -> Item:
        if item.kind != "name" or item.text not in order:
            return item
        level -= order[item.text] <= order[owner]  # Every circle has such a step back.
        return Item("name", f"{item.text}@{level}") if level >= 0 else _as_written(_NOTHING, None)

    unrolled = {name: body for name, body in rules.items() if name not in order}
    for level in range(_MOST_UNROLLED):
        deeper = unrolled | {f"{n}@{level}": [at(level, n, i) for i in rules[n]] for n in order}
        deeper["start"] = [Item("name", f"start@{level}")]
        lark.spend(sum(map(len, deeper.values())))
        if _most_operators(deeper) > MOST_OPERATORS:
            break
        unrolled = deeper
    return unrolled if level > 2 else rules


def _uses(body: list[Item]) -> set[str]:
    return {item.text for item in body if item.kind == "name"}


def _parts_first(rules: Definitions) -> Iterable[str]:
    return TopologicalSorter({name: _uses(body) for name, body in rules.items()}).static_order()


def _longest_text(rules: Definitions) -> float:
    """A bound on the text that rules without recursion can force."""
    lengths: dict[str, float] = {}
    for name in _parts_first(rules):
        length = sum(lengths[t] if kind == "name" else regex_length(t) for kind, t in rules[name])
        counts = (re.search("[1-9][0-9]*", text) for kind, text in rules[name] if kind == "repeat")
        lengths[name] = length * math.prod(float(count[0]) for count in counts if count)
    return lengths["start"]


def _most_operators(rules: Definitions) -> int:
    """The most groups and repeats in a row, once names are written out. Too many if recursive."""
    counts: dict[str, int] = {}
    try:
        for name in _parts_first(rules):
            counts[name] = min(_operators(rules.get(name, []), counts), MOST_OPERATORS + 1)
    except CycleError:
        return MOST_OPERATORS + 1
    return max(counts.values(), default=0)


def _operators(body: list[Item], counts: dict[str, int]) -> int:
    groups = [[0]]  # For each open bracket, the count of each of its alternatives.
    for kind, text in body:
        if kind == "name":
            groups[-1][-1] += counts[text]
        elif kind == "regex":
            groups[-1][-1] += count_operators(text)
        elif kind == "repeat":
            groups[-1][-1] += 1
        elif text == "|":
            groups[-1].append(0)
        elif text in ("(", "["):
            groups.append([0])
        elif text in (")", "]") and len(groups) > 1:
            inner = max(groups.pop())
            groups[-1][-1] += inner + 1
    return max(groups[0]) + (len(groups[0]) > 1)
