"""The items of `/v1/responses`: input as a chat's messages, and a reply's parts as output."""

# ruff: noqa: RUF012  # Pydantic copies a default for each request.

import secrets
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from kvgrove.chat.replies.calls import Call
from kvgrove.chat.replies.turn import Part
from kvgrove.server.fields import Fields, Items
from kvgrove.server.messages import (
    Empty,
    FunctionCall,
    OnlyText,
    joined,
    template_call,
    template_role,
)
from kvgrove.server.tools import arguments_text
from kvgrove.server.wire import Json

ItemEvent = tuple[str, Json]  # Its type without "response.", and its fields.


class InputText(Fields):
    type: Annotated[
        Literal["input_text", "output_text", "reasoning_text", "summary_text"], OnlyText
    ]
    text: str
    annotations: Empty = []
    logprobs: Empty = []
    parsed: Any = None  # The official client's copy of the text, which it sends back.


Texts = Items[Annotated[InputText, OnlyText]]


class Item(Fields):
    """What an item has if it comes from the output of an earlier response."""

    id: str | None = None
    status: str | None = None


class InputMessage(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Texts
    phase: str | None = None


class InputReasoning(Item):
    type: Literal["reasoning"]
    content: Texts = []
    summary: Texts = []  # We write none, and another model's is not this one's thinking.
    encrypted_content: str | None = None


class InputCall(Item, FunctionCall):
    type: Literal["function_call"]
    call_id: str


class InputResult(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Texts
    name: str | None = None


InputItem = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[InputReasoning, Tag("reasoning")]
    | Annotated[InputCall, Tag("function_call")]
    | Annotated[InputResult, Tag("function_call_output")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else "message",
        custom_error_type="item_type",
        custom_error_message="Its type must be message, reasoning, function_call or "
        "function_call_output",
    ),
]


def as_messages(items: Iterable[InputItem]) -> list[Json]:
    """The items as a chat. The thinking, text and calls of one reply make one message."""
    messages: list[Json] = []
    for item in items:
        if isinstance(item, InputResult):
            result = {"role": "tool", "content": joined(item.output), "tool_call_id": item.call_id}
            messages.append(result | ({"name": item.name} if item.name else {}))
            continue
        if isinstance(item, InputMessage) and item.role != "assistant":
            messages.append({"role": template_role(item.role), "content": joined(item.content)})
            continue
        last: Json = messages[-1] if messages else {"role": None}
        is_over = last.get("content") and "tool_calls" not in last
        if last["role"] != "assistant" or (is_over and not isinstance(item, InputCall)):
            messages.append(last := {"role": "assistant", "content": ""})
        if isinstance(item, InputCall):
            last.setdefault("tool_calls", []).append(template_call(item.call_id, item))
        elif text := joined(item.content):
            key = "content" if isinstance(item, InputMessage) else "reasoning_content"
            last[key] = last.get(key, "") + text
    return messages


class Output:
    """The output items of one reply, built from its parts, with the events that stream them."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self._key: str | None = None  # That of the text in the item which is open.
        self._item: Json = {}
        self._texts: list[str] = []

    def add(self, part: Part) -> Iterator[ItemEvent]:
        if isinstance(part, Call):
            yield from self._close("completed")
            yield from self._call(part)
            return
        if part.key != self._key:
            yield from self._close("completed")
            yield from self._open(part.key)
        self._texts.append(part.text)
        yield self._text_event("delta", delta=part.text)

    def finish(self, status: str) -> Iterator[ItemEvent]:
        if not self.items and self._key is None:
            yield from self._open("content")
        yield from self._close(status)

    def _open(self, key: str) -> Iterator[ItemEvent]:
        self._key, self._texts = key, []
        if key == "content":
            self._item = {"id": new_id("msg"), "type": "message", "role": "assistant"}
        else:
            self._item = {"id": new_id("rs"), "type": "reasoning", "summary": []}
        yield self._item_event("added", self._item | {"status": "in_progress", "content": []})
        yield "content_part.added", self._place() | {"part": self._part("")}

    def _close(self, status: str) -> Iterator[ItemEvent]:
        if self._key is not None:
            text = "".join(self._texts)
            item = self._item | {"status": status, "content": [self._part(text)]}
            yield self._text_event("done", text=text)
            yield "content_part.done", self._place() | {"part": self._part(text)}
            yield self._item_event("done", item)
            self.items.append(item)
            self._key = None

    def _call(self, call: Call) -> Iterator[ItemEvent]:
        text = arguments_text(call)
        item = {"id": new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        place = {"item_id": item["id"], "output_index": len(self.items)}
        yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        yield "function_call_arguments.delta", place | {"delta": text}
        yield "function_call_arguments.done", place | {"name": call.name, "arguments": text}
        item |= {"arguments": text, "status": "completed"}
        yield self._item_event("done", item)
        self.items.append(item)

    def _item_event(self, kind: str, item: Json) -> ItemEvent:
        return f"output_item.{kind}", {"output_index": len(self.items), "item": item}

    def _text_event(self, kind: str, **fields: str) -> ItemEvent:
        if self._key == "content":
            return f"output_text.{kind}", self._place() | fields | {"logprobs": []}
        return f"reasoning_text.{kind}", self._place() | fields

    def _place(self) -> Json:
        return {"item_id": self._item["id"], "output_index": len(self.items), "content_index": 0}

    def _part(self, text: str) -> Json:
        if self._key == "content":
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        return {"type": "reasoning_text", "text": text}


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"
