"""The input items of `/v1/responses`, and their translation into a chat's messages."""

# ruff: noqa: RUF012  # Pydantic copies a default for each request.

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Discriminator, Tag, TypeAdapter

from kvgrove.server.chats import tool_call
from kvgrove.server.dialects.chat import FunctionCall, template_role
from kvgrove.server.dialects.response_tools import CUSTOM_ARGUMENT, ResponseTool, flat_name
from kvgrove.server.fields import Items, OnlyText, RequestObject, Skipped, joined, type_of
from kvgrove.server.wire import Json


class InputText(RequestObject):
    type: Annotated[
        Literal["input_text", "output_text", "reasoning_text", "summary_text"], OnlyText
    ]
    text: str


Texts = Items[Annotated[InputText, OnlyText]]


class InputMessage(RequestObject):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Texts


class InputReasoning(RequestObject):
    """Earlier thinking. Its `summary` is not read: we write none, so it is another model's."""

    type: Literal["reasoning"]
    content: Texts = []


class InputCall(FunctionCall):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None


class InputCustomCall(RequestObject):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    @property
    def arguments(self) -> Json:
        return {CUSTOM_ARGUMENT: self.input}


class InputResult(RequestObject):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | Texts
    name: str | None = None
    namespace: str | None = None


class InputTools(RequestObject):
    """Tools that are declared in the middle of a conversation."""

    type: Literal["additional_tools", "tool_search_output"]
    role: str = "developer"
    tools: Items[ResponseTool]


class ItemReference(RequestObject):
    """An output item of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: str


_KINDS = {
    "message": "message",
    "reasoning": "reasoning",
    "function_call": "call",
    "custom_tool_call": "custom call",
    "function_call_output": "result",
    "custom_tool_call_output": "result",
    "additional_tools": "more tools",
    "tool_search_output": "more tools",
    "item_reference": "reference",
    "web_search_call": "hosted call",
    "tool_search_call": "hosted call",
}


def _kind_of_item(item: object) -> str | None:
    has_only_id = isinstance(item, dict) and item.keys() - {"type"} == {"id"}
    return _KINDS.get(type_of(item) or ("item_reference" if has_only_id else "message"))


InputItem = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[InputReasoning, Tag("reasoning")]
    | Annotated[InputCall, Tag("call")]
    | Annotated[InputCustomCall, Tag("custom call")]
    | Annotated[InputResult, Tag("result")]
    | Annotated[InputTools, Tag("more tools")]
    | Annotated[ItemReference, Tag("reference")]
    | Annotated[Skipped, Tag("hosted call")],
    Discriminator(
        _kind_of_item,
        custom_error_type="item_type",
        custom_error_message=f"Its type must be one of {', '.join(_KINDS)}",
    ),
]

_ITEM: TypeAdapter[InputItem] = TypeAdapter(InputItem)


def as_input(output_item: Json) -> InputItem:
    """An item of our own output, as a client would send it back."""
    return _ITEM.validate_python(output_item)


def as_messages(items: Iterable[InputItem]) -> list[Json]:
    """The items as a chat. References must have been replaced by their items."""
    messages: list[Json] = []
    for item in items:
        if isinstance(item, InputResult):
            result = {"role": "tool", "content": joined(item.output), "tool_call_id": item.call_id}
            named = {"name": flat_name(item.namespace, item.name)} if item.name else {}
            messages.append(result | named)
        elif isinstance(item, InputMessage) and item.role != "assistant":
            messages.append({"role": template_role(item.role), "content": joined(item.content)})
        elif isinstance(item, InputCall | InputCustomCall):
            call = tool_call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
            _reply_for(messages, is_call=True).setdefault("tool_calls", []).append(call)
        elif isinstance(item, InputMessage | InputReasoning):
            key = "content" if isinstance(item, InputMessage) else "reasoning_content"
            reply = _reply_for(messages, is_call=False)
            if text := joined(item.content):
                reply[key] = reply.get(key, "") + text
    return messages


def _reply_for(messages: list[Json], *, is_call: bool) -> Json:
    """The assistant's message that the next item belongs to. One reply's items share a message."""
    last: Json = messages[-1] if messages else {"role": None}
    is_over = last.get("content") and "tool_calls" not in last
    if last["role"] != "assistant" or (is_over and not is_call):
        messages.append(last := {"role": "assistant", "content": ""})
    return last
