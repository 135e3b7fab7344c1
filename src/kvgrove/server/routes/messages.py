"""`POST /v1/messages` and `/v1/messages/count_tokens`: Anthropic's Messages API."""

# ruff: noqa: RUF012  # Pydantic copies a default for each request.

import itertools
import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from kvgrove import Reply
from kvgrove.chat.keywords import Effort
from kvgrove.chat.replies.parts import Part
from kvgrove.frontend import turn_of
from kvgrove.server.chats import (
    ChatPrompt,
    ToolUse,
    arguments_text,
    leave_out_hosted_tool,
    requested_keywords,
)
from kvgrove.server.dialects.messages import (
    BlockMessage,
    ClientTool,
    MessagesTool,
    TextBlock,
    withdrawn_tools,
)
from kvgrove.server.fields import GenerationRequest, Items, RequestObject, Skipped, TokenCount
from kvgrove.server.jobs import Jobs
from kvgrove.server.service import Call, CurrentCall
from kvgrove.server.settings import MAX_STOPS
from kvgrove.server.stored import ResponseStore
from kvgrove.server.wire import Json, Refusal, event, event_stream, json_response, unsupported

router = APIRouter()

_CLIENTS_DEFAULT_MODELS = "claude-"  # Claude Code names several, and each stands for ours.
_SIGNATURE = "unsigned"  # Some clients drop thinking that has no signature.


class MessagesToolChoice(RequestObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def tool_use(self, available: list[str]) -> ToolUse:
        if (self.type == "tool") != (self.name is not None):
            raise unsupported(
                "tool_choice", "the type 'tool' needs a 'name', and no other has one."
            )
        if self.name is not None:
            return ToolUse("required", [self.name], parallel=False)
        single = self.disable_parallel_tool_use
        parallel = None if single is None else not single
        return ToolUse(
            "required" if self.type in ("any", "tool") else self.type, available, parallel
        )


class ThinkingOptions(RequestObject):
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: TokenCount | None = None


class OutputFormat(RequestObject):
    type: Literal["json_schema"]
    value: Annotated[Json, Field(alias="schema")]


class OutputConfig(RequestObject):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ThreadOptions(RequestObject):
    """Asks the server to keep the conversation. We keep none, so the client sends all again."""

    type: Literal["create", "continue"] = "create"
    previous_message_id: str | None = None


class MessagesRequest(GenerationRequest):
    messages: Annotated[Items[BlockMessage], Field(min_length=1)]
    system: str | Items[TextBlock] = ""
    tools: Items[MessagesTool] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputConfig = OutputConfig()
    thread: ThreadOptions = ThreadOptions()
    chat_template_kwargs: Json = {}
    max_tokens: TokenCount | None = None
    stop_sequences: Annotated[Items[str], Field(max_length=MAX_STOPS)] = []
    top_k: TokenCount | None = None

    def check_model(self, call: Call) -> None:
        if not self.model.startswith(_CLIENTS_DEFAULT_MODELS):
            call.service.check_model(self.model)

    def chat(self) -> ChatPrompt:
        if self.thread.type == "continue":
            message = "This server keeps no threads. Send the whole conversation."
            raise Refusal(404, message, param="thread", code="thread_not_found")
        given = [BlockMessage.model_construct(role="system", content=self.system), *self.messages]
        messages = [each for message in given for each in message.for_template()]
        for tool in self.tools:
            if isinstance(tool, Skipped):
                leave_out_hosted_tool(tool.type)
        tools = [tool.offered() for tool in self.tools if isinstance(tool, ClientTool)]
        withdrawn = withdrawn_tools(self.messages)
        available = [tool.name for tool in tools if tool.name not in withdrawn]
        effort = "none" if self.thinking.type == "disabled" else self.output_config.effort
        asked = {"enable_thinking": True} if self.thinking.type == "enabled" else {}
        # In this API a last message of the assistant is the start of the reply.
        last = messages[-1] if messages else {}
        continues = last.get("role") == "assistant" and "tool_calls" not in last
        return ChatPrompt(
            messages,
            tools,
            self.tool_choice.tool_use(available),
            requested_keywords(effort, asked | self.chat_template_kwargs),
            {"continue_final_message": continues},
        )

    def keywords(self) -> Json:
        wanted = self.output_config.format
        return super().keywords() | {
            "max_tokens": self.max_tokens,
            "max_thinking_tokens": self.thinking.budget_tokens,
            "stop": [stop for stop in self.stop_sequences if stop],
            "top_k": self.top_k,
            "json_schema": wanted.value if wanted else None,
        }

    def prefix(self, responses: ResponseStore) -> bytes:
        return self.chat().prefix()


class CountRequest(MessagesRequest):
    computes = False


@router.post("/v1/messages")
async def create_message(request: MessagesRequest, call: CurrentCall) -> Response:
    """Answer a conversation in Anthropic's format."""
    request.check_model(call)
    jobs = await Jobs.start_chat(call, request, request.chat)
    begun: Json = {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": call.service.name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(len(jobs.prompts[0]), 0, 0),
    }
    if request.stream:
        return event_stream(_events(begun, jobs), lambda refusal: refusal.event("/v1/messages"))
    [reply] = await jobs.replies()
    parts = await jobs.parts(0) or [Part("content")]
    ending = _ending(reply, has_calls=any(part.call for part in parts))
    usage = _usage(*jobs.token_counts())
    return json_response(begun | ending | {"content": list(_blocks(parts)), "usage": usage})


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: CountRequest, call: CurrentCall) -> Response:
    """The length of the prompt that `/v1/messages` would make of this request."""
    request.check_model(call)
    call.enter_queue(1)

    def count() -> int:
        context = request.chat().context(call)
        call.service.check_token_count(turn_of(context).prompt, "messages")
        return len(context)

    return json_response({"input_tokens": await call.run(count)})


def _blocks(parts: list[Part]) -> Iterator[Json]:
    for kind, run in itertools.groupby(parts, lambda part: part.kind):
        if kind == "tool_call":
            yield from map(_block, run)
        else:
            yield _block(Part(kind, "".join(part.text for part in run)))


def _block(part: Part) -> Json:
    if part.call is not None:
        name, arguments = part.call["function"]["name"], part.call["function"]["arguments"]
        return {"type": "tool_use", "id": part.call["id"], "name": name, "input": arguments}
    if part.kind == "thinking":
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE}
    return {"type": "text", "text": part.text}


def _ending(reply: Reply, *, has_calls: bool) -> Json:
    if reply.finish_reason != "stop":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if isinstance(reply.stopped_by, str) and not has_calls:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stopped_by}
    return {"stop_reason": "tool_use" if has_calls else "end_turn", "stop_sequence": None}


def _usage(prompt: int, cached: int, generated: int) -> Json:
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }


async def _events(begun: Json, jobs: Jobs) -> AsyncIterator[str]:
    yield _event("message_start", message=begun)
    blocks = _BlockStream()
    async for _, update in jobs.updates():
        if update is None:
            yield _event("ping")
        elif isinstance(update, Reply):
            ending, usage = _ending(update, has_calls=blocks.has_calls), jobs.token_counts()
            yield "".join(blocks.finish())
            yield _event("message_delta", delta=ending, usage=_usage(*usage))
            yield _event("message_stop")
        else:
            for part in update.parts:
                yield "".join(blocks.add(part))


class _BlockStream:
    """The events that stream a reply's parts as content blocks."""

    def __init__(self) -> None:
        self.has_calls = False
        self._index = -1
        self._kind: str | None = None  # That of the parts in the block which is open.

    def add(self, part: Part) -> Iterator[str]:
        if part.kind != self._kind or part.call is not None:
            yield from self._close()
            self._index, self._kind = self._index + 1, part.kind
            block = _block(part)
            empty = {"text": "", "thinking": "", "signature": "", "input": {}}
            block = {key: empty.get(key, value) for key, value in block.items()}
            yield _event("content_block_start", index=self._index, content_block=block)
        if part.call is not None:
            self.has_calls = True
            yield self._delta("input_json_delta", partial_json=arguments_text(part.call))
        elif part.kind == "thinking":
            yield self._delta("thinking_delta", thinking=part.text)
        else:
            yield self._delta("text_delta", text=part.text)

    def finish(self) -> Iterator[str]:
        if self._kind is None:
            yield from self.add(Part("content"))
        yield from self._close()

    def _close(self) -> Iterator[str]:
        if self._kind == "thinking":
            yield self._delta("signature_delta", signature=_SIGNATURE)
        if self._kind is not None:
            yield _event("content_block_stop", index=self._index)

    def _delta(self, kind: str, **fields: str) -> str:
        return _event("content_block_delta", index=self._index, delta={"type": kind} | fields)


def _event(kind: str, **fields: object) -> str:
    return event({"type": kind} | fields, kind)
