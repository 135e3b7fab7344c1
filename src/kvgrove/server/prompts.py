"""The prompts of kvgrove's own routes, as contexts in the tenant's scope. These calls block."""

from collections.abc import Sequence
from typing import Any

from kvgrove import Context
from kvgrove.checks import blaming
from kvgrove.server.chats import ToolUse
from kvgrove.server.dialects.chat import ChatFields, ChatMessages
from kvgrove.server.fields import Items, RouteRequest, prompt_bytes, split_prompts
from kvgrove.server.service import Call
from kvgrove.server.stored import ResponseStore
from kvgrove.server.wire import Refusal, unsupported


class Prompted(RouteRequest, ChatFields):
    """A request that gives a `prompt`, or `messages` in its place, and only looks at the cache."""

    computes = False

    prompt: str | Items[int] | None = None
    messages: ChatMessages | None = None

    def contexts(self, call: Call) -> list[Context]:
        call.service.check_model(self.model)
        if self.messages is not None and self.prompt is None:
            return [self.chat_of(self.messages, ToolUse()).context(call)]
        if self.messages is not None or self.prompt is None:
            raise Refusal(400, "Give either 'prompt' or 'messages'.", param="prompt")
        if chat := self.model_dump(include=set(ChatFields.model_fields), exclude_defaults=True):
            raise unsupported(next(iter(chat)), "it goes with 'messages', not with 'prompt'.")
        return prompt_contexts(call, split_prompts(self.prompt)[0])

    def places(self, queue: int) -> int:
        return len(split_prompts(self.prompt or "")[0]) if self.computes else 0

    def prefix(self, responses: ResponseStore) -> bytes:
        if self.messages is None:
            return prompt_bytes(self.prompt or "")
        return self.chat_of(self.messages, ToolUse()).prefix()


def prompt_contexts(call: Call, prompts: Sequence[Any]) -> list[Context]:
    contexts = []
    for index, prompt in enumerate(prompts):
        with blaming(f"Prompt {index}" if len(prompts) > 1 else None):
            contexts.append(call.engine.context(prompt, prefill=False, scope=call.tenant.scope))
    return contexts
