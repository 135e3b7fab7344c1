"""Strings that know which of their parts are plain text, in which no control token is parsed.

A `Marked` string knows that exactly, but Python's formatting and `join` give an ordinary `str`.
So `plain` also puts an invisible mark after each bracket that could begin a control token.
`resolve_marks` takes the marks out before a text is tokenized, and makes those brackets plain.
A mark can only make text plain, so it does no harm if a stranger's text holds one.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import SupportsIndex

from kvgrove.errors import InvalidRequest

Span = tuple[int, int]

_MARK = "\U000e0001"  # LANGUAGE TAG: it is not displayed, and Unicode has withdrawn its use.
# `<` and `[`, what a tokenizer may normalize to them, and the brackets that a few models use.
_BRACKETS = "<[\uff1c\ufe64\u226e\uff3b\ufe47\u2329\u3008\u25c1"
_UNMARKED_BRACKET = re.compile(f"[{re.escape(_BRACKETS)}](?!{_MARK})")
_MARKS = re.compile(f"(?<=[{re.escape(_BRACKETS)}]){_MARK}+")


class Marked(str):
    """A string in whose `spans` no control token is parsed. `+` and slices keep the spans.

    The spans are in order, not empty, and do not overlap. It equals its text without marks.
    """

    spans: tuple[Span, ...]

    def __new__(cls, text: str = "", spans: tuple[Span, ...] = ()) -> Marked:
        marked = super().__new__(cls, text)
        marked.spans = spans
        return marked

    @classmethod
    def whole(cls, text: str) -> Marked:
        """All of `text` as plain, with no mark added. For text that is only joined with `+`."""
        return cls(text, ((0, len(text)),) if text else ())

    def __eq__(self, other: object) -> bool:
        return (
            without_marks(self) == without_marks(other)
            if isinstance(other, str)
            else NotImplemented
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(without_marks(self))

    def __add__(self, other: str) -> Marked:
        return concatenate(self, other) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: str) -> Marked:
        return concatenate(other, self) if isinstance(other, str) else NotImplemented

    def __getitem__(self, index: SupportsIndex | slice) -> str:
        if not isinstance(index, slice) or index.step not in (None, 1):
            return super().__getitem__(index)
        first, end, _ = index.indices(len(self))
        # A cut between a bracket and its mark moves past the mark.
        first, end = (m.end() if (m := _MARKS.match(self, at)) else at for at in (first, end))
        text = super().__getitem__(slice(first, end))
        later = self.spans[bisect_right(self.spans, first, key=_stop) :]
        cut = ((max(start, first) - first, min(stop, end) - first) for start, stop in later)
        return Marked(text, tuple(span for span in cut if span[0] < span[1]))


def plain(text: str) -> str:
    """Mark `text` so that no part of it becomes a control token, whatever is joined to it.

    The mark survives `+`, slices, f-strings, `format`, `%`, `join` and methods such as `strip`.
    For that, the result has an invisible character after each `<` and `[`. The model never sees it.
    """
    if not isinstance(text, str):
        raise InvalidRequest(f"plain() takes a str, not {type(text).__name__}: call str() first.")
    return Marked.whole(_UNMARKED_BRACKET.sub(rf"\g<0>{_MARK}", text))


def resolve_marks(text: str) -> str:
    """`text` without the marks of `plain`, and with each bracket that had one in a plain span."""
    if _MARK not in text:
        return text
    marks = [match.span() for match in _MARKS.finditer(text)]
    removed = [0, *accumulate(stop - start for start, stop in marks)]

    def moved(position: int) -> int:
        before = bisect_left(marks, (position,))
        inside = max(marks[before - 1][1] - position, 0) if before else 0
        return position - removed[before] + inside

    brackets = [
        (start - 1, start) for start, _ in marks if not touches_plain(text, start - 1, start)
    ]
    spans = ((moved(start), moved(stop)) for start, stop in sorted([*plain_spans(text), *brackets]))
    return Marked(without_marks(text), tuple(span for span in spans if span[0] < span[1]))


def plain_spans(text: str) -> tuple[Span, ...]:
    return text.spans if isinstance(text, Marked) else ()


def concatenate(*texts: str) -> Marked:
    spans: list[Span] = []
    offset = 0
    for text in texts:
        own = plain_spans(text)
        spans += [(start + offset, stop + offset) for start, stop in own] if offset else own
        offset += len(text)
    return Marked("".join(texts), tuple(spans))


def touches_plain(text: str, start: int, stop: int) -> bool:
    """Whether any character of `text[start:stop]` is plain."""
    spans = plain_spans(text)
    index = bisect_right(spans, start, key=_stop)
    return index < len(spans) and spans[index][0] < stop


def without_marks(text: str) -> str:
    return str.__str__(_MARKS.sub("", text) if _MARK in text else text)


def _stop(span: Span) -> int:
    return span[1]
