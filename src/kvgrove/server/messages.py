"""The messages and tools of a chat as OpenAI's clients send them, and as a template takes them."""

# ruff: noqa: RUF012  # Pydantic copies a default for each request.

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import PydanticCustomError

from kvgrove.chat.render import medium_of
from kvgrove.server.fields import Fields, Items
from kvgrove.server.wire import Json, unsupported

MAX_TOOLS = 128

Empty = Annotated[list[Any], Field(max_length=0)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")


def _only_text(given: Any) -> Any:
    """Refuse a part's type, or a part that has none, if it is an image or the like."""
    medium = medium_of({"type": given} if isinstance(given, str) else given)
    if medium and not (isinstance(given, dict) and "type" in given):
        raise PydanticCustomError("not_text", f"Only text is supported, and this is {medium}")
    return given


OnlyText = BeforeValidator(_only_text)


class TextPart(Fields):
    type: Annotated[Literal["text"], OnlyText]
    text: str


class FunctionCall(Fields):
    name: str
    arguments: str | Json = "{}"
    parsed_arguments: Any = None  # The official client's copy, which it sends back.


class ToolCall(Fields):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int = 0  # Clients that join streamed pieces send it back.


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Annotated[TextPart, OnlyText]] = ""
    name: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""  # Other servers' name for it.
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    annotations: Empty = []  # Clients send our own back.
    parsed: Any = None  # The official client's copy of the content, likewise.

    @model_validator(mode="before")
    @classmethod
    def _no_images(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("images"):  # As Ollama's clients send them.
            _only_text("image")
        return given

    def for_template(self) -> Json:
        message: Json = {
            "role": template_role(self.role),
            "content": joined(self.content),
            **self.model_dump(include={"name", "tool_call_id"}, exclude_none=True),
        }
        if thought := self.reasoning_content or self.reasoning:
            message["reasoning_content"] = thought
        if self.tool_calls:
            message["tool_calls"] = [template_call(c.id, c.function) for c in self.tool_calls]
        return message


Messages = Annotated[Items[Message], Field(min_length=1)]


class FunctionName(Fields):
    name: str


class Function(FunctionName):
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def for_template(self) -> Json:
        function = self.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        return {"type": "function", "function": function}


class Tool(Fields):
    type: Literal["function"]
    function: Function


class TemplateFields(Fields):
    """What a request says to the chat template, besides its messages and tools."""

    chat_template_kwargs: Json = {}

    def template_keywords(self, effort: str | None) -> Json:
        if taken := [name for name in _OWN_VARIABLES if name in self.chat_template_kwargs]:
            raise unsupported("chat_template_kwargs", f"'{taken[0]}' is not given here.")
        thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return (thinking if effort else {}) | self.chat_template_kwargs


class ChatFields(TemplateFields):
    """All that goes into the prompt of a chat, besides its messages."""

    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = []
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


def template_call(call_id: str, function: FunctionCall) -> Json:
    described = {"name": function.name, "arguments": function.arguments}
    return {"id": call_id, "type": "function", "function": described}


def template_role(role: str) -> str:
    return "system" if role == "developer" else role


def joined(content: str | list[Any]) -> str:
    """The text of a string, or of a list of parts."""
    return content if isinstance(content, str) else "".join(part.text for part in content)
