"""A grammar in llguidance's Lark syntax, built rule by rule.

llguidance's lexer is greedy and never goes back. So free text and the tag that ends it must be
one terminal, which is what `through` makes.
"""

import json
import re
from collections.abc import Iterable, Mapping

ANY = "/(?s:.*)/"


class Lark:
    """The rules of one grammar. `controls` has the ids of the control tokens, by their text."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._lines: dict[str, str] = {}
        self._terminals: dict[str, str] = {}
        self._pieces: dict[str, list[str]] = {}

    def source(self, start: str) -> str:
        lines = {"start": start, **self._lines}
        return "".join(f"{name}: {body}\n" for name, body in lines.items())

    def rule(self, body: str = "", name: str | None = None) -> str:
        """Add a rule and return its name. Give that name again to fill the rule in later."""
        name = name or f"r{len(self._lines)}"
        self._lines[name] = body.strip() or '""'
        return name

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
        if text not in self._pieces:
            inside = sorted((c for c in self._controls if c in text), key=len, reverse=True)
            pattern = f"({'|'.join(map(re.escape, inside)) or '(?!)'})"
            self._pieces[text] = [piece for piece in re.split(pattern, text) if piece]
        return self._pieces[text]


def quoted(text: str) -> str:
    """A literal for text that stays text, even if it spells a control token."""
    return json.dumps(text, ensure_ascii=False)
