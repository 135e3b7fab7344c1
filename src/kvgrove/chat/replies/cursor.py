"""A place in a text that is still arriving.

Its methods are generators that yield until enough text is there to decide. So a parser built on
them reads each character once, and its result cannot depend on how the text was cut.
"""

import re
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what the parser tried to read it as."""


class Cursor:
    """A text, how far it has been read, and whether more will come."""

    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.text, self.ended = text, ended
        self.position = 0

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.position >= len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def at(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next."""
        while (
            not self.ended
            and len(self.text) - self.position < len(literal)
            and literal.startswith(self.text[self.position :])
        ):
            yield
        return self.text.startswith(literal, self.position)

    def take(self, literal: str) -> Reading[bool]:
        """Step over `literal` if it comes next."""
        found = yield from self.at(literal)
        self.position += len(literal) * found
        return found

    def take_words(self, literal: str) -> Reading[bool]:
        """Step over `literal` if it comes next, with any white space before each of its words."""
        start = self.position
        for word in literal.split():
            yield from self.space()
            if not (yield from self.take(word)):
                self.position = start
                return False
        return True

    def at_words(self, literal: str) -> Reading[bool]:
        """Whether `take_words` would find `literal`."""
        start = self.position
        found = yield from self.take_words(literal)
        self.position = start
        return found

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.take_words(literal)):
            raise Malformed

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Take the longest run of `characters`, a pattern of the form `[...]*`."""
        start = self.position
        while True:
            self.take_ready(characters)
            if self.position < len(self.text) or self.ended:
                return self.text[start : self.position]
            yield

    def take_ready(self, characters: re.Pattern[str]) -> str:
        """Take as much of a run of `characters` as has arrived."""
        found = characters.match(self.text, self.position)
        assert found is not None
        self.position = found.end()
        return found[0]

    def space(self) -> Reading[str]:
        return self.run(SPACE)

    def until(self, literal: str) -> Reading[str]:
        """Take the text up to the next `literal`, and step over that."""
        start = searched = self.position
        while (found := self.text.find(literal, searched)) < 0:
            if self.ended:
                self.position = len(self.text)
                raise Malformed
            searched = max(start, len(self.text) - len(literal) + 1)
            yield
        self.position = found + len(literal)
        return self.text[start:found]


def read_whole(reading: Reading[T]) -> T:
    """The result of a parser whose cursor has ended, so that it never waits."""
    try:
        next(reading)
    except StopIteration as result:
        value: T = result.value
        return value
    raise AssertionError("A parser waited for text after the end.")
