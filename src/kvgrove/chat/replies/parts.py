"""Collecting the parts of a reply, without the white space that only sets them apart."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from kvgrove.chat.replies.calls import ToolCall
from kvgrove.chat.replies.turn import Turn


@dataclass(frozen=True)
class Part:
    """A piece of a reply: some of its thinking or content in `text`, or one whole `call`.

    The call is the dict that the reply's message lists under "tool_calls".
    """

    kind: Literal["thinking", "content", "tool_call"]
    text: str = ""
    call: dict[str, Any] | None = None


class PartCollector:
    """Takes a reply's thinking, content and calls in order, and hands on what is certain.

    White space is held until it is known whether text follows. Content that has no thinking and
    no call beside it keeps all of its own.
    """

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._ready: list[Part] = []
        self._space = ""  # Held back, of the content.
        self._gap = ""  # What was held back when a call came.
        self._thought_space = ""
        self._has_thought = turn.stage == "thinking" and not turn.prompt.rstrip().endswith(
            turn.thinking.opening.strip()
        )
        self._trims_start = turn.stage == "thinking"
        self.has_content = turn.stage == "content"
        self.calls = 0

    def begin_thinking(self) -> None:
        self._trims_start = True
        self._thought_space = "\n\n" * self._has_thought

    def begin_paragraph(self) -> None:
        """Keep the content that follows apart from the content so far."""
        self._gap = self._gap or "\n\n"

    def add_thinking(self, text: str) -> None:
        if self._has_thought and not text.strip():
            self._thought_space += text
            return
        text = self._thought_space + text if self._has_thought else text.lstrip()
        words = text.rstrip()
        self._thought_space = text[len(words) :]
        if words:
            self._has_thought = True
            self._ready.append(Part("thinking", words))

    def add_content(self, text: str) -> None:
        if not text.strip():  # A model may loop on white space, so do not look at it all again.
            self._space += "" if self._trims_start and not self.has_content else text
            return
        text = self._space + text
        if self._trims_start and not self.has_content:
            text = text.lstrip()
        words = text.rstrip()
        self._space = text[len(words) :]
        gap = "" if words[0].isspace() or not self.has_content else self._gap
        self._ready.append(Part("content", gap + words))
        self.has_content, self._gap = True, ""

    def add_calls(self, calls: Iterable[ToolCall], source: str) -> None:
        """Take the calls that were read from the text `source`."""
        for call in calls:
            if self._turn.parallel or not self.calls:
                call = self._turn.with_id(call, self.calls, source)
                self._ready.append(Part("tool_call", call=call.as_dict()))
            self.calls += 1
        self._gap, self._space, self._trims_start = self._space or self._gap, "", True

    def end(self) -> None:
        if self._space and not self.calls:
            self._ready.append(Part("content", self._space))
        self._space = ""

    def take(self) -> list[Part]:
        """The parts that have become certain, with neighbouring texts of one kind joined."""
        ready, self._ready = self._ready, []
        parts: list[Part] = []
        for kind, run in groupby(ready, lambda part: part.kind):
            if kind == "tool_call":
                parts += run
            else:
                parts.append(Part(kind, "".join(part.text for part in run)))
        return parts


def as_message(parts: Sequence[Part]) -> dict[str, Any]:
    """An assistant's message in transformers' shape, without the keys that would be empty."""
    message = {
        "content": "".join(part.text for part in parts if part.kind == "content"),
        "reasoning_content": "".join(part.text for part in parts if part.kind == "thinking"),
        "tool_calls": [part.call for part in parts if part.kind == "tool_call"],
    }
    return {"role": "assistant"} | {key: value for key, value in message.items() if value}
