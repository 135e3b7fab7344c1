"""Strings that know which of their parts are plain text."""

from __future__ import annotations

from bisect import bisect_right

from kvgrove.errors import InvalidRequest

Span = tuple[int, int]


class Marked(str):
    """A string in whose `spans` no control token is parsed. `+` keeps the spans.

    The spans are in order, not empty, and do not overlap.
    """

    spans: tuple[Span, ...]

    def __new__(cls, text: str = "", spans: tuple[Span, ...] = ()) -> Marked:
        marked = super().__new__(cls, text)
        marked.spans = spans
        return marked

    def __add__(self, other: str) -> Marked:
        return concatenate(self, other) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: str) -> Marked:
        return concatenate(other, self) if isinstance(other, str) else NotImplemented


def plain(text: str) -> str:
    """Mark `text` so that no part of it becomes a control token, whatever is joined to it.

    The mark survives `+`. An f-string, `format` and `join` make ordinary strings and lose it.
    """
    if not isinstance(text, str):
        raise InvalidRequest(f"plain() takes a str, not {type(text).__name__}: call str() first.")
    return Marked(text, ((0, len(text)),) if text else ())


def plain_spans(text: str) -> tuple[Span, ...]:
    return text.spans if isinstance(text, Marked) else ()


def concatenate(left: str, right: str) -> Marked:
    moved = tuple((start + len(left), stop + len(left)) for start, stop in plain_spans(right))
    return Marked("".join((left, right)), plain_spans(left) + moved)


def tail(text: str, first: int) -> Marked:
    """`text[first:]` with its marks."""
    spans = plain_spans(text)
    later = spans[bisect_right(spans, first, key=_stop) :]
    moved = tuple((max(start - first, 0), stop - first) for start, stop in later)
    return Marked(text[first:], moved)


def touches_plain(text: str, start: int, stop: int) -> bool:
    """Whether any character of `text[start:stop]` is plain."""
    spans = plain_spans(text)
    index = bisect_right(spans, start, key=_stop)
    return index < len(spans) and spans[index][0] < stop


def _stop(span: Span) -> int:
    return span[1]
