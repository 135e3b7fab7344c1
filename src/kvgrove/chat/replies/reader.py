"""Splitting a reply into thinking, content and calls, as it streams."""

import re
from typing import Protocol

from kvgrove.chat.replies.calls import ToolCall, read_block
from kvgrove.chat.replies.cursor import SPACE, Cursor, Malformed, Reading
from kvgrove.chat.replies.formats import CallFormat
from kvgrove.chat.replies.parts import Part, PartCollector
from kvgrove.chat.replies.turn import Turn

_HEADER_WORDS = re.compile(r"[\w /]*")  # A channel and a format. A call's header has "to=".


class Reader(Protocol):
    """Reads one reply. The parts add up to the same message however the text is cut."""

    def push(self, text: str) -> list[Part]:
        """Take more of the reply, and return the parts that have become certain."""

    def finish(self, *, cut: bool, ending: str = "") -> list[Part]:
        """Return the rest. `ending` is the text of the token that ended the reply, if one did.

        If the reply was `cut` short, a call that is not closed is content.
        """


def new_reader(turn: Turn) -> Reader:
    if turn.response_template is None:
        return _FormatReader(turn)
    from kvgrove.chat.replies.declared import DeclaredReader  # Few models need its imports.

    return DeclaredReader(turn, turn.response_template)


def read_reply(turn: Turn, text: str, *, cut: bool, ending: str = "") -> list[Part]:
    reader = new_reader(turn)
    return reader.push(text) + reader.finish(cut=cut, ending=ending)


class _FormatReader:
    """Reads a reply by the formats that we know. What is no valid call stays content."""

    def __init__(self, turn: Turn) -> None:
        self._turn, self._cursor, self._parts = turn, Cursor(), PartCollector(turn)
        self._forms = turn.forms if turn.tools else ()
        self._cut = self._ends_turn = False
        self._is_first = not self._parts.has_content  # No content since the start or the thinking.
        # Where the last broken call ends. What looks like a call before that is a part of it.
        self._broken_until = 0
        self._reading = self._read()

    def push(self, text: str) -> list[Part]:
        self._cursor.text += text
        next(self._reading, None)
        return self._parts.take()

    def finish(self, *, cut: bool, ending: str = "") -> list[Part]:
        self._cursor.ended, self._cut, self._ends_turn = True, cut, bool(ending)
        return self.push("")

    def _read(self) -> Reading[None]:
        turn, cursor, parts = self._turn, self._cursor, self._parts
        markers = [*turn.thinking.framing, *(form.tag for form in self._forms)]
        markers += [form.call for form in self._forms if form.may_lack_tag]
        prose = _run_without("".join(marker[:1] for marker in markers))
        if turn.stage == "thinking":
            yield from self._thinking()
        elif turn.drops_space:
            yield from cursor.take(" ")
        while letter := (yield from cursor.peek()):
            if letter.isspace():
                parts.add_content(cursor.take_ready(SPACE))
            elif not (yield from self._marked_part()):
                cursor.position += 1
                parts.add_content(letter + cursor.take_ready(prose))
                self._is_first = False
        parts.end()

    def _marked_part(self) -> Reading[bool]:
        """Read the thinking, the calls or the framing that begins here, if any does."""
        cursor, thinking, start = self._cursor, self._turn.thinking, self._cursor.position
        if start < self._broken_until:
            return False
        channel = yield from self._channel()
        if channel == "analysis" or (
            channel is None
            and (self._is_first or thinking.anywhere)
            and (yield from cursor.take(thinking.opening.strip()))
        ):
            self._parts.begin_thinking()
            yield from self._thinking()
            return True
        if channel is not None:
            self._parts.begin_paragraph()
            return True
        if block := (yield from self._block()):
            self._parts.add_calls(block[0], cursor.text[start : cursor.position])
            return True
        for framing in thinking.framing:
            if (yield from cursor.take(framing)):
                return True
        return False

    def _channel(self) -> Reading[str | None]:
        """Step over a header of gpt-oss that is not a call's, and return its channel's name."""
        cursor, start = self._cursor, self._cursor.position
        if self._turn.thinking.answer and (yield from cursor.take("<|channel|>")):
            words = yield from cursor.run(_HEADER_WORDS)
            if (yield from cursor.take("<|constrain|>")):
                yield from cursor.run(_HEADER_WORDS)
            if words.strip() and (yield from cursor.take("<|message|>")):
                return words.split()[0]
        cursor.position = start
        return None

    def _thinking(self) -> Reading[None]:
        cursor, closing = self._cursor, self._turn.thinking.closing.strip()
        prose = _run_without(closing[0] + "".join(form.tag[:1] for form in self._forms))
        start, parts = cursor.position, self._parts
        while (letter := (yield from cursor.peek())) and not (yield from cursor.take(closing)):
            if not (yield from self._final_calls(closing)):
                cursor.position += 1
                parts.add_thinking(letter + cursor.take_ready(prose))
        if not letter and self._ends_turn and not parts.calls and not parts.has_content:
            # SmolLM3 answers a tool's result inside thinking that it never closes.
            parts.add_content(cursor.text[start:].strip())
        self._is_first, self._broken_until = True, 0

    def _final_calls(self, closing: str) -> Reading[bool]:
        """Read whole calls inside the thinking, if they end the turn. Otherwise they are drafts."""
        cursor, start = self._cursor, self._cursor.position
        blocks, end = [], start
        while (block := (yield from self._block(in_thinking=True))) and block[1]:
            source = cursor.text[end : cursor.position]
            if closing in source:
                break
            blocks.append((block[0], source))
            yield from cursor.space()
            end = cursor.position
            if not (yield from cursor.peek()) and not self._cut:
                for calls, source in blocks:
                    self._parts.add_calls(calls, source)
                return True
        cursor.position, self._broken_until = start, max(self._broken_until, cursor.position)
        return False

    def _block(self, *, in_thinking: bool = False) -> Reading[tuple[list[ToolCall], bool] | None]:
        """Read the block of calls that begins here, if one does, and say whether it is closed."""
        cursor, start = self._cursor, self._cursor.position
        if start < self._broken_until:
            return None
        for form in self._forms:
            if form.only_first and (in_thinking or not self._is_first):
                continue
            if not form.tag and self._parts.calls:  # Bare objects have only this between them.
                _ = (yield from cursor.take(";")) or (yield from cursor.take(","))
            has_tag = yield from cursor.take(form.tag)
            try:
                if has_tag or (not in_thinking and (yield from self._at_untagged_call(form))):
                    calls, is_closed = yield from read_block(cursor, form, self._turn.tools)
                    # JSON with neither of its tags may be mere content.
                    if is_closed or (not self._cut and (has_tag or not form.is_object)):
                        return calls, is_closed
            except Malformed:
                pass
            cursor.position, self._broken_until = start, max(self._broken_until, cursor.position)
        return None

    def _at_untagged_call(self, form: CallFormat) -> Reading[bool]:
        return form.may_lack_tag and (yield from self._cursor.at_words(form.pieces[0]))


def _run_without(letters: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(letters)}]*" if letters else "(?s).*")
