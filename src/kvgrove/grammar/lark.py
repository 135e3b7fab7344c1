"""A grammar in llguidance's Lark syntax, built rule by rule.

llguidance's lexer is greedy and never goes back. So free text and the tag that ends it must be
one terminal, which is what `through` makes.
"""

import json
import re
from collections.abc import Iterable, Mapping

from kvgrove.grammar.limits import MOST_CHARACTERS, check_limit
from kvgrove.text.tokenizer import check_text

ANY = "/(?s:.*)/"


class Lark:
    """The rules of one grammar. `controls` has the ids of the control tokens, by their text."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._lines: dict[str, str] = {}
        self._terminals: dict[str, str] = {}
        self._shared: dict[str, str] = {}
        longest_first = sorted(controls, key=len, reverse=True)
        self._any_control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._characters = 0
        self.forces_little = True  # See `forcing.py`.

    def spend(self, characters: int) -> None:
        """Count work towards the limit on the grammar's size, so that building it soon ends."""
        self._characters += characters
        check_limit("The grammar of these tools", self._characters, MOST_CHARACTERS, "characters")

    def source(self, start: str) -> str:
        lines = {"start": start, **self._lines}
        return "".join(f"{name}: {body}\n" for name, body in lines.items())

    def new_name(self, *, is_terminal: bool = False) -> str:
        """The name of a rule or a terminal, which `rule` fills in later."""
        return self.rule("", f"{'T' if is_terminal else 'r'}{len(self._lines)}")

    def rule(self, body: str, name: str | None = None) -> str:
        """Add a rule and return its name."""
        name = name or f"r{len(self._lines)}"
        self.spend(len(name) + len(body))
        self._lines[name] = body.strip() or '""'
        return name

    def shared_rule(self, body: str) -> str:
        """`rule`, but equal bodies are compiled once."""
        if body in self._shared:
            self.spend(len(body) // 10)  # It was built all the same.
        else:
            self._shared[body] = self.rule(body)
        return self._shared[body]

    def either(self, choices: Iterable[str]) -> str:
        return self.rule(" | ".join(choice.strip() or '""' for choice in choices))

    def terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = self.rule(body, f"T{len(self._lines)}")
        return self._terminals[body]

    def literal(self, text: str) -> str:
        """Exactly `text`, with the control tokens that it spells as such."""
        return " ".join(
            f"<[{self._controls[piece]}]>" if piece in self._controls else quoted(piece)
            for piece in self._split(text)
        )

    def without(self, texts: Iterable[str]) -> str:
        """A terminal for any text that has none of `texts` in it."""
        options = " | ".join(quoted(text) for text in dict.fromkeys(texts) if text)
        return self.terminal(f"{ANY} & ~({ANY} ({options}) {ANY})" if options else ANY)

    def through(self, terminal: str, text: str) -> str:
        """`terminal`, and then `text`."""
        first, *rest = self._split(text) or [""]
        if not first or first in self._controls:
            return f"{terminal} {self.literal(text)}"
        return f"{self.terminal(f'{terminal} {quoted(first)}')} {self.literal(''.join(rest))}"

    def _split(self, text: str) -> list[str]:
        return [piece for piece in self._any_control.split(text) if piece]


def quoted(text: str) -> str:
    """A literal for text that stays text, even if it spells a control token."""
    return json.dumps(text, ensure_ascii=False)


def regex_terminal(regex: str, ascii_classes: str = "d") -> str:
    """A regex in Lark's syntax. Whoever writes \\d wants 0 to 9, not every script's digits."""
    from llguidance import regex_to_lark

    check_text(regex)
    return f"/{regex_to_lark(regex or '(?:)', ascii_classes)}/"
