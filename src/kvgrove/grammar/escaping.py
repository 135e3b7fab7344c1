"""Rewrites text and regexes to match what is written between the quotes of an escaped string."""

import json
import re
from functools import cache
from typing import TYPE_CHECKING

from kvgrove.errors import InvalidRequest
from kvgrove.grammar.lark import Lark, regex_terminal

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_CLASS_COST = 1_000  # In the characters of a grammar: asking llguidance about one takes as long.
_PIECE = re.compile(
    r"""(?P<flags>\(\?[a-zA-Z-]*[:)])
    |(?P<syntax>\(\?P?<\w+>|[()|?*+^$]|\{[\d,\ ]*\}|\\[AzbB])
    |(?P<set>\[\^?\]?(?:\\.|\[(?:\\.|[^\]\[\\])*\]|[^\]\[\\])*\]
        |\\[pPxuU]\{[^}]{1,80}\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\.)
    |.""",
    re.VERBOSE | re.DOTALL,
)


class Escaper:
    """Escapes for strings between two `quote`s, as JSON and Python write them."""

    def __init__(self, lark: Lark, quote: str) -> None:
        self._lark, self._quote = lark, quote
        self._escapes = {"\n": "n", "\r": "r", "\t": "t", "\\": "\\", quote: quote}
        self._rewritten: dict[str, str] = {}
        self._seen: set[str] = set()  # For each text and set, the characters that it escapes.

    @property
    def is_ambiguous(self) -> bool:
        """Whether a backslash may begin escapes of different texts or sets, among those so far."""
        return bool(self._rewritten) and len(self._seen - {""}) > 1

    def text(self, text: str) -> str:
        self._seen.add("".join(c for c in self._escapes if c in text))
        escaped = json.dumps(text, ensure_ascii=False)[1:-1]
        return escaped if self._quote == '"' else escaped.replace('\\"', '"').replace("'", "\\'")

    def regex(self, regex: str) -> str:
        """`regex` with each character or set replaced by the ways to write it."""
        pieces, dot_all = [], [False]  # For each open group, whether `.` matches a line break.
        for piece in _PIECE.finditer(regex):
            text = piece[0]
            if piece.lastgroup == "flags":
                on, _, off = text.partition("-")
                if "x" in on:
                    raise InvalidRequest("A custom tool's regex cannot use the flag x.")
                dot_all += dot_all[-1:] * text.endswith(":")
                dot_all[-1] = "s" in on or (dot_all[-1] and "s" not in off)
            elif text.startswith("("):
                dot_all.append(dot_all[-1])
            elif text == ")":
                dot_all = dot_all[:-1] or dot_all
            elif text == ".":
                text = self._set(r"[\s\S]" if dot_all[-1] else r"[^\n]")
            elif text == "[":
                raise InvalidRequest("A custom tool's regex has a [ that is open or nested deeply.")
            elif piece.lastgroup == "set" or text in self._escapes:
                text = self._set(text)
            pieces.append(text)
        return "".join(pieces)

    def _set(self, characters: str) -> str:
        if characters not in self._rewritten:
            from llguidance import LLMatcher

            self._lark.spend(_CLASS_COST + len(characters))
            matcher = LLMatcher(_bytes(), f"start: {regex_terminal(characters)}", log_level=0)
            if matcher.is_error():
                raise InvalidRequest(f"A custom tool's regex has the bad set {characters[:40]!r}.")
            ways = [rf"[[{characters}]&&[^{self._quote}\\\x00-\x1f]]"]
            escaped = "".join(c for c in self._escapes if matcher.validate_tokens([ord(c)]))
            self._seen.add(escaped)
            if letters := "".join(rf"\x{ord(self._escapes[c]):02x}" for c in escaped):
                ways.append(rf"\\(?-i:[{letters}])")
            self._rewritten[characters] = f"(?:{'|'.join(ways)})" if letters else ways[0]
        return self._rewritten[characters]


@cache
def _bytes() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
