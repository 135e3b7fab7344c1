"""A chat as the engine takes it. Each route translates its own API's request into one."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kvgrove import Context, frontend
from kvgrove.chat.keywords import template_keywords
from kvgrove.chat.replies.tools import ToolChoice
from kvgrove.errors import InvalidRequest
from kvgrove.server.service import Call
from kvgrove.server.settings import MAX_TOOLS
from kvgrove.server.unknown import log_ignored, near_miss
from kvgrove.server.wire import Json, unsupported

Mode = Literal["none", "auto", "required"]

_RUN_BY_CLIENT = ("apply_patch", "bash", "computer", "local_shell", "memory", "shell", "text_edit")


class OfferedTool(NamedTuple):
    """A function that a request offers to the model."""

    name: str
    description: str | None
    parameters: Json | None
    strict: bool = False
    input_grammar: tuple[str, str] | None = None  # A custom tool's syntax and definition.

    def for_template(self) -> Json:
        named = {"name": self.name, "description": self.description, "parameters": self.parameters}
        function = {key: value for key, value in named.items() if value is not None}
        return {"type": "function", "function": function}


class ToolUse(NamedTuple):
    """What a request's `tool_choice` asks for. `names` narrows down the tools that may be called.

    Unless `parallel` says, a model that chooses may make several calls, and a forced one makes one:
    a small model would repeat it up to its limit.
    """

    mode: Mode = "auto"
    names: Sequence[str] | None = None
    parallel: bool | None = None

    def among(self, tools: Sequence[OfferedTool]) -> ToolChoice:
        listed = Counter(tool.name for tool in tools)
        if len(tools) > MAX_TOOLS:
            raise unsupported("tools", f"there are {len(tools):,}, and the limit is {MAX_TOOLS:,}.")
        if len(listed) < len(tools):
            raise unsupported("tools", f"two of them are named '{listed.most_common(1)[0][0]}'.")
        allowed = set(listed if self.names is None else self.names)
        is_required = self.mode == "required"
        if not allowed <= listed.keys() or (is_required and not allowed):
            raise unsupported("tool_choice", "it asks for a function that is not in 'tools'.")
        return ToolChoice(
            allowed=set() if self.mode == "none" else allowed,
            strict={tool.name for tool in tools if tool.strict},
            required=is_required,
            parallel=not is_required if self.parallel is None else self.parallel,
            input_grammars={tool.name: tool.input_grammar for tool in tools if tool.input_grammar},
        )


@dataclass(frozen=True)
class ChatPrompt:
    """All that a request puts into the prompt of a chat."""

    messages: list[Json]
    tools: Sequence[OfferedTool]
    tool_use: ToolUse
    template_keywords: Json  # These reach only the template.
    options: Json = field(default_factory=dict)  # Keywords of `Engine.chat` itself.

    def context(self, call: Call) -> Context:
        """Render the chat in the tenant's scope. This blocks."""
        choice = self.tool_use.among(self.tools)
        keywords = _over_defaults(self.template_keywords, call.service.settings.template_keywords)
        if self.tools:
            keywords["tools"] = [tool.for_template() for tool in self.tools]
        scope, options = call.tenant.scope, self.options
        return frontend.chat(
            call.engine, self.messages, keywords, choice=choice, scope=scope, **options
        )

    def context_to_answer(self, call: Call) -> Context:
        """`context`, refused if the model cannot do with its tools what the request asks."""
        [context] = frontend.check_lengths([self.context(call)])
        try:
            frontend.turn_of(context)
        except InvalidRequest as error:
            raise unsupported("tools", str(error)) from None
        outline = self.messages, self.tools, self.template_keywords
        call.service.misses.note(call.tenant.scope, context, *outline)
        return context

    def prefix(self) -> bytes:
        """Bytes that begin alike where two chats' tokens do."""
        turns = (f"{turn['role']}\0{turn['content']}\0" for turn in self.messages)
        return (json.dumps(self.tools) + "".join(turns)).encode()


def requested_keywords(effort: str | None, given: Json) -> Json:
    """The template keywords for a request's effort and its `chat_template_kwargs`."""
    try:
        return template_keywords(effort, given)
    except InvalidRequest as error:
        raise unsupported("chat_template_kwargs", str(error)) from None


def leave_out_hosted_tool(kind: str) -> None:
    """Pass over a tool that the API's owner would run. Refuse one that the client would run."""
    if kind.startswith(_RUN_BY_CLIENT):
        reason = f"the model does not know the built-in tool '{kind}'. Declare it as a function."
        raise unsupported("tools", reason)
    if meant := near_miss(kind[:64], ["function", "custom", "namespace"]):
        raise unsupported("tools", f"there is no such type of tool. Did you mean '{meant}'?")
    log_ignored("hosted tool", kind)


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """An earlier call, as it stands in an assistant's message."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def arguments_text(call: Json) -> str:
    """A call's arguments as the JSON text that the APIs send."""
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def _over_defaults(given: Json, defaults: Mapping[str, Any]) -> Json:
    """A request's template keywords, over the operator's."""
    merged = dict(defaults)
    if given.get("enable_thinking", merged.get("enable_thinking")) != merged.get("enable_thinking"):
        merged.pop("reasoning_effort", None)  # It would contradict the request.
    return merged | given
