"""The output items of `/v1/responses`, built from a reply's parts."""

import secrets
from collections.abc import Iterable, Iterator

from kvgrove.chat.replies.parts import Part
from kvgrove.server.chats import arguments_text
from kvgrove.server.dialects.response_tools import CUSTOM_ARGUMENT, CustomTool, DeclaredTool
from kvgrove.server.wire import Json

ItemEvent = tuple[str, Json]  # Its type without "response.", and its fields.

_ID_DIGITS = 44


def response_id_of(item_id: str) -> str:
    """The response that an item belongs to. An item's id begins with its response's digits."""
    return f"resp_{item_id.partition('_')[2][:_ID_DIGITS]}"


class ResponseOutput:
    """The output items of one reply, with the events that stream them."""

    def __init__(self, tools: Iterable[DeclaredTool]) -> None:
        self._digits = secrets.token_hex(_ID_DIGITS // 2)
        self.response_id = f"resp_{self._digits}"
        self.items: list[Json] = []
        self._tools = {tool.offered.name: tool for tool in tools}
        self._kind: str | None = None  # That of the parts in the item which is open.
        self._item: Json = {}
        self._texts: list[str] = []

    def add(self, part: Part) -> Iterator[ItemEvent]:
        if part.kind != self._kind:
            yield from self._close("completed")
        if part.call is not None:
            yield from self._call(part.call)
            return
        if self._kind is None:
            yield from self._open(part.kind)
        self._texts.append(part.text)
        yield self._text_event("delta", delta=part.text)

    def finish(self, status: str) -> Iterator[ItemEvent]:
        if not self.items and self._kind is None:
            yield from self._open("content")
        yield from self._close(status)

    def _open(self, kind: str) -> Iterator[ItemEvent]:
        self._kind, self._texts = kind, []
        if kind == "content":
            self._item = {"id": self._item_id("msg"), "type": "message", "role": "assistant"}
        else:
            self._item = {"id": self._item_id("rs"), "type": "reasoning", "summary": []}
        yield self._item_event("added", self._item | {"status": "in_progress", "content": []})
        yield "content_part.added", self._place() | {"part": self._part("")}

    def _close(self, status: str) -> Iterator[ItemEvent]:
        if self._kind is not None:
            text = "".join(self._texts)
            item = self._item | {"status": status, "content": [self._part(text)]}
            yield self._text_event("done", text=text)
            yield "content_part.done", self._place() | {"part": self._part(text)}
            yield self._item_event("done", item)
            self.items.append(item)
            self._kind = None

    def _call(self, call: Json) -> Iterator[ItemEvent]:
        tool, namespace, _ = self._tools[call["function"]["name"]]
        if isinstance(tool, CustomTool):
            prefix, kind, key = "ctc", "custom_tool_call", "input"
            text = str(call["function"]["arguments"].get(CUSTOM_ARGUMENT, ""))
        else:
            prefix, kind, key, text = "fc", "function_call", "arguments", arguments_text(call)
        item = {"id": self._item_id(prefix), "type": kind, "call_id": call["id"], "name": tool.name}
        item |= {"namespace": namespace} if namespace else {}
        place = {"item_id": item["id"], "output_index": len(self.items)}
        yield self._item_event("added", item | {key: "", "status": "in_progress"})
        yield f"{kind}_{key}.delta", place | {"delta": text}
        yield f"{kind}_{key}.done", place | {"name": tool.name, key: text}
        item |= {key: text, "status": "completed"}
        yield self._item_event("done", item)
        self.items.append(item)

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self._digits}{len(self.items):04x}"

    def _item_event(self, kind: str, item: Json) -> ItemEvent:
        return f"output_item.{kind}", {"output_index": len(self.items), "item": item}

    def _text_event(self, kind: str, **fields: str) -> ItemEvent:
        if self._kind == "content":
            return f"output_text.{kind}", self._place() | fields | {"logprobs": []}
        return f"reasoning_text.{kind}", self._place() | fields

    def _place(self) -> Json:
        return {"item_id": self._item["id"], "output_index": len(self.items), "content_index": 0}

    def _part(self, text: str) -> Json:
        if self._kind == "content":
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        return {"type": "reasoning_text", "text": text}
