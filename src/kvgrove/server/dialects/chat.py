"""The messages and tools of OpenAI's chat completions, which kvgrove's own routes take too."""

# ruff: noqa: RUF012  # Pydantic copies a default for each request.

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from kvgrove.chat.keywords import Effort
from kvgrove.server.chats import (
    ChatPrompt,
    OfferedTool,
    ToolUse,
    requested_keywords,
    tool_call,
)
from kvgrove.server.fields import Items, OnlyText, RequestObject, joined, only_text
from kvgrove.server.wire import Json


class TextPart(RequestObject):
    type: Annotated[Literal["text"], OnlyText]
    text: str


class FunctionCall(RequestObject):
    name: str
    arguments: str | Json = "{}"


class ChatToolCall(RequestObject):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(RequestObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Annotated[TextPart, OnlyText]] = ""
    name: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""  # Other servers' name for it.
    tool_calls: Items[ChatToolCall] = []
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _no_images(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("images"):  # As Ollama's clients send them.
            only_text("image")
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
            message["tool_calls"] = [
                tool_call(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls
            ]
        return message


ChatMessages = Annotated[Items[ChatMessage], Field(min_length=1)]


class Function(RequestObject):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def offered(self) -> OfferedTool:
        return OfferedTool(self.name, self.description, self.parameters, self.strict)


class ChatTool(RequestObject):
    type: Literal["function"]
    function: Function


class ChatFields(RequestObject):
    """All that goes into the prompt of a chat, besides its messages."""

    tools: Items[ChatTool] = []
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def chat_of(self, messages: ChatMessages, tool_use: ToolUse) -> ChatPrompt:
        return ChatPrompt(
            [message.for_template() for message in messages],
            [tool.function.offered() for tool in self.tools],
            tool_use,
            requested_keywords(self.reasoning_effort, self.chat_template_kwargs),
            self.model_dump(include={"add_generation_prompt", "continue_final_message"}),
        )


def template_role(role: str) -> str:
    return "system" if role == "developer" else role
