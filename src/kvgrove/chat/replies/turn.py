"""What is known of a reply before it is written: all that its reader and its grammar need."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from blake3 import blake3

from kvgrove.chat.replies.calls import ToolCall, spelling_of
from kvgrove.chat.replies.formats import THINK, CallFormat, Thinking
from kvgrove.chat.replies.tools import Tool


@dataclass(frozen=True)
class Turn:
    """The assistant's turn that a chat's prompt opens or continues."""

    prompt: str = ""
    thinking: Thinking = THINK
    # Where the prompt ends: before any thinking, inside it, after it, or inside the content.
    stage: Literal["start", "thinking", "answer", "content"] = "start"
    may_think: bool = False  # Whether a grammar lets the model open its thinking at the start.
    drops_space: bool = False  # Whether a space at the very start is the tokenizer's, and no text.
    tools: Mapping[str, Tool] = field(default_factory=dict)
    forms: tuple[CallFormat, ...] = ()  # The template's own comes first.
    required: bool = False  # Whether the reply must be a call.
    parallel: bool = True  # Whether it may hold several.
    calls_beside_schema: bool = False  # Whether a call may come in place of constrained content.
    response_template: Mapping[str, Any] | None = None

    @property
    def holds_calls(self) -> bool:
        """Whether calls need a grammar even if the content has none."""
        return bool(self.forms) and (self.required or any(t.strict for t in self.tools.values()))

    def with_id(self, call: ToolCall, number: int, source: str) -> ToolCall:
        """`call` with an id, unless the model wrote one. Equal tokens give equal ids."""
        if call.id:
            return call
        digest = blake3(f"{self.prompt}\0{number}\0{source}".encode()).hexdigest(12)
        return call._replace(id=f"call_{digest}{spelling_of(call, source, self.forms)}")
