"""Make a request's prompts into contexts in its tenant's scope. These calls block."""

from collections.abc import Sequence
from typing import Any

from kvgrove import Context, frontend
from kvgrove.chat.replies.tools import ToolChoice
from kvgrove.checks import blaming
from kvgrove.errors import InvalidRequest
from kvgrove.server.fields import ForModel, Items, split_prompts
from kvgrove.server.messages import ChatFields, Function, Messages
from kvgrove.server.service import Call
from kvgrove.server.tools import tool_choice
from kvgrove.server.wire import Json, Refusal, unsupported


class Prompted(ForModel, ChatFields):
    """A request of one of our own routes, which take `messages` in place of `prompt`."""

    prompt: str | Items[int] | None = None
    messages: Messages | None = None

    def contexts(self, call: Call) -> list[Context]:
        call.service.check_model(self.model)
        if self.messages is not None and self.prompt is None:
            choice = tool_choice([tool.function for tool in self.tools])
            return [request_context(call, self, self.messages, choice)]
        if self.messages is not None or self.prompt is None:
            raise Refusal(400, "Give either 'prompt' or 'messages'.", param="prompt")
        if chat := self.model_dump(include=set(ChatFields.model_fields), exclude_defaults=True):
            raise unsupported(next(iter(chat)), "it goes with 'messages', not with 'prompt'.")
        return prompt_contexts(call, split_prompts(self.prompt)[0])


def prompt_contexts(call: Call, prompts: Sequence[Any]) -> list[Context]:
    contexts = []
    for index, prompt in enumerate(prompts):
        with blaming(f"Prompt {index}" if len(prompts) > 1 else None):
            contexts.append(call.engine.context(prompt, prefill=False, scope=call.tenant.scope))
    return contexts


def request_context(
    call: Call, request: ChatFields, messages: Messages, choice: ToolChoice
) -> Context:
    """The prompt of a request in the shape of a chat completion."""
    return chat_context(
        call,
        [message.for_template() for message in messages],
        [tool.function for tool in request.tools],
        request.template_keywords(request.reasoning_effort),
        choice,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
    )


def chat_context(
    call: Call,
    messages: list[Json],
    functions: Sequence[Function],
    keywords: Json,
    choice: ToolChoice,
    **ending: Any,
) -> Context:
    """The prompt of a chat. `keywords` reach only the template."""
    if functions:
        keywords = keywords | {"tools": [function.for_template() for function in functions]}
    scope = call.tenant.scope
    return frontend.chat(call.engine, messages, keywords, choice=choice, scope=scope, **ending)


def answerable(context: Context) -> Context:
    """The prompt of a chat, if the model can do with its tools what the request asks."""
    try:
        frontend.turn_of(context)
    except InvalidRequest as error:
        raise unsupported("tools", str(error)) from None
    return context
