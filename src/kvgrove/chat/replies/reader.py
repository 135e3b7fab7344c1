"""Splitting a reply into thinking, content and calls, as it streams."""

import re
from typing import Protocol

from kvgrove.chat.replies.calls import read_block
from kvgrove.chat.replies.cursor import Cursor, Malformed, Reading
from kvgrove.chat.replies.formats import CallFormat
from kvgrove.chat.replies.parts import Parts
from kvgrove.chat.replies.turn import Part, Turn


class Reader(Protocol):
    """Reads one reply. The parts add up to the same message however the text is cut."""

    def push(self, text: str) -> list[Part]:
        """Take more of the reply, and return the parts that have become certain."""

    def finish(self, *, cut: bool) -> list[Part]:
        """Return the rest. If the reply was `cut` short, a call that is not closed is content."""


def new_reader(turn: Turn) -> Reader:
    if turn.response_template is None:
        return _FormatReader(turn)
    from kvgrove.chat.replies.declared import DeclaredReader  # Few models need its imports.

    return DeclaredReader(turn, turn.response_template)


def read_reply(turn: Turn, text: str, *, cut: bool) -> list[Part]:
    reader = new_reader(turn)
    return reader.push(text) + reader.finish(cut=cut)


class _FormatReader:
    """Reads a reply by the formats that we know. What is no valid call stays content."""

    def __init__(self, turn: Turn) -> None:
        self._turn, self._cursor, self._parts = turn, Cursor(), Parts(turn)
        self._forms = turn.forms if turn.tools else ()
        self._cut = False
        self._reading = self._read()

    def push(self, text: str) -> list[Part]:
        self._cursor.text += text
        next(self._reading, None)
        return self._parts.take()

    def finish(self, *, cut: bool) -> list[Part]:
        self._cursor.ended, self._cut = True, cut
        return self.push("")

    def _read(self) -> Reading[None]:
        turn, cursor, parts = self._turn, self._cursor, self._parts
        markers = [*turn.thinking.framing, *(form.tag for form in self._forms)]
        prose = _run_without("".join(marker[:1] for marker in markers))
        if turn.stage == "thinking":
            yield from self._thinking()
        elif turn.drops_space:
            yield from cursor.take(" ")
        while letter := (yield from cursor.peek()):
            if letter.isspace() or not (yield from self._marked_part()):
                cursor.position += 1
                parts.add_content(letter)
                if parts.has_content:
                    parts.add_content(cursor.take_ready(prose))
        parts.end()

    def _marked_part(self) -> Reading[bool]:
        """Read the thinking, the calls or the framing that begins here, if any does."""
        cursor, thinking, is_first = self._cursor, self._turn.thinking, not self._parts.has_content
        if is_first and (yield from cursor.take(thinking.opening.strip())):
            self._parts.begin_thinking()
            yield from self._thinking()
            return True
        for form in self._forms:
            if (is_first or not form.only_first) and (yield from self._calls(form)):
                return True
        for framing in thinking.framing:
            if (yield from cursor.take(framing)):
                return True
        return False

    def _thinking(self) -> Reading[None]:
        cursor, closing = self._cursor, self._turn.thinking.closing.strip()
        prose = _run_without(closing[0])
        while (letter := (yield from cursor.peek())) and not (yield from cursor.take(closing)):
            cursor.position += 1
            self._parts.add_thinking(letter + cursor.take_ready(prose))

    def _calls(self, form: CallFormat) -> Reading[bool]:
        cursor, start = self._cursor, self._cursor.position
        if not form.tag and self._parts.calls:  # Bare objects have only this between them.
            _ = (yield from cursor.take(";")) or (yield from cursor.take(","))
        try:
            if not (yield from cursor.take(form.tag)):
                return False
            calls, is_closed = yield from read_block(cursor, form, self._turn.tools)
            if not is_closed and self._cut:
                raise Malformed
        except Malformed:
            cursor.position = start
            return False
        self._parts.add_calls(calls, cursor.text[start : cursor.position])
        return True


def _run_without(letters: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(letters)}]*" if letters else "(?s).*")
