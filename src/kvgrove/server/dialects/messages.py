"""The content blocks and tools of Anthropic's Messages API, and their translation into a chat."""

# ruff: noqa: RUF012  # Pydantic copies a default for each request.

import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Discriminator, Tag

from kvgrove.server.chats import OfferedTool, tool_call
from kvgrove.server.fields import Items, RequestObject, Skipped, only_text, type_of
from kvgrove.server.wire import Json, unsupported

# Claude Code begins its system prompt with this. It changes, so it would end every match.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")
_OnlyText = BeforeValidator(only_text)


class ClientTool(RequestObject):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: Items[Json] = []
    strict: bool = False

    def offered(self) -> OfferedTool:
        examples = [
            f"Example: {json.dumps(one, ensure_ascii=False)}" for one in self.input_examples
        ]
        about = "\n".join([self.description or "", *examples]) if examples else self.description
        return OfferedTool(self.name, about, self.input_schema, self.strict)


MessagesTool = Annotated[
    Annotated[ClientTool, Tag("own")] | Annotated[Skipped, Tag("hosted")],
    Discriminator(lambda tool: "own" if type_of(tool) in ("", "custom") else "hosted"),
]


class TextBlock(RequestObject):
    type: Literal["text"]
    text: str


class ThinkingBlock(RequestObject):
    type: Literal["thinking"]
    thinking: str


class RedactedThinking(RequestObject):
    """Another model's thinking, which only that model's owner can read."""

    type: Literal["redacted_thinking"]
    data: str = ""


class ToolUseBlock(RequestObject):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolReference(RequestObject):
    """A tool that a search has found. It is in the prompt already, as all declared tools are."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


class ChangedTool(RequestObject):
    type: Literal["tool_reference"]
    name: str


class ToolChange(RequestObject):
    """Offers or withdraws a declared tool, from this point of the conversation on."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    @property
    def text(self) -> str:
        when = "now" if self.type == "tool_addition" else "no longer"
        return f"The tool {self.tool.name} is {when} available."


class ToolResultBlock(RequestObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[TextBlock | ToolReference, Discriminator("type"), _OnlyText]] = (
        ""
    )
    is_error: bool = False

    def for_template(self) -> Json:
        text = "Error: " * self.is_error + _paragraphs(self.content)
        return {"role": "tool", "content": text, "tool_call_id": self.tool_use_id}


ContentBlock = Annotated[
    TextBlock
    | ThinkingBlock
    | RedactedThinking
    | ToolUseBlock
    | ToolResultBlock
    | ToolReference
    | ToolChange,
    Discriminator("type"),
    _OnlyText,
]


class BlockMessage(RequestObject):
    role: Literal["system", "user", "assistant"]
    content: str | Items[ContentBlock]

    @property
    def blocks(self) -> Sequence[ContentBlock]:
        if isinstance(self.content, str):
            return [TextBlock(type="text", text=self.content)]
        return self.content

    def for_template(self) -> Iterator[Json]:
        """The message as a chat has it. Each result of a tool is a message of its own there."""
        texts, thoughts, calls, results = [], [], [], []
        is_reply = self.role == "assistant"
        for block in self.blocks:
            if isinstance(block, TextBlock | ToolReference | ToolChange):
                texts.append(block.text)
            elif isinstance(block, ThinkingBlock) and is_reply:
                thoughts.append(block.thinking)
            elif isinstance(block, ToolUseBlock) and is_reply:
                calls.append(tool_call(block.id, block.name, block.input))
            elif isinstance(block, ToolResultBlock) and self.role == "user":
                results.append(block.for_template())
            elif not isinstance(block, RedactedThinking):
                raise unsupported("messages", f"the {self.role} cannot send a '{block.type}'.")
        yield from results
        if is_reply:  # Its texts are pieces of what the model wrote, with their own white space.
            more = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
            given = {key: value for key, value in more.items() if value}
            yield {"role": "assistant", "content": "".join(texts), **given}
        elif self.role == "system":
            if text := "\n\n".join(filter(None, (_BILLING_LINE.sub("", one) for one in texts))):
                yield {"role": "system", "content": text}
        elif texts or not results:
            yield {"role": "user", "content": "\n\n".join(texts)}


def withdrawn_tools(messages: Sequence[BlockMessage]) -> set[str]:
    """The names of the tools whose last change in the conversation is a removal."""
    blocks = (block for message in messages for block in message.blocks)
    last = {block.tool.name: block.type for block in blocks if isinstance(block, ToolChange)}
    return {name for name, change in last.items() if change == "tool_removal"}


def _paragraphs(content: str | Sequence[TextBlock | ToolReference]) -> str:
    return content if isinstance(content, str) else "\n\n".join(block.text for block in content)
