"""Markers: runs of digits that are sent through a template, to see whether and where they land."""

import re
import secrets
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

_NUMBER_DIGITS = 8


class Markers(Generic[T]):
    """Makes markers that each stand for a value.

    They are digits, so no escaping or change of case alters them, and random, so no text has them.
    """

    def __init__(self) -> None:
        self._stem = f"{secrets.randbelow(10**18):018d}"
        self.values: list[T] = []

    def new(self, value: T) -> str:
        self.values.append(value)
        return f"{self._stem}{len(self.values) - 1:0{_NUMBER_DIGITS}d}"

    def split(self, text: str) -> Iterator[tuple[str, int | None]]:
        """Each piece of `text` between markers, with the number of the marker that follows it."""
        first, *rest = text.split(self._stem)
        for piece in rest:
            yield first, int(piece[:_NUMBER_DIGITS])
            first = piece[_NUMBER_DIGITS:]
        yield first, None

    def missing(self, text: str) -> list[T]:
        """The values whose markers are not in `text`."""
        found = set(map(int, re.findall(f"{self._stem}([0-9]{{{_NUMBER_DIGITS}}})", text)))
        return [value for number, value in enumerate(self.values) if number not in found]
