"""`POST /v1/chat/completions`."""

# ruff: noqa: RUF012  # Pydantic copies a default for each request.

from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from kvgrove import Reply
from kvgrove.calls.job import Event
from kvgrove.chat.replies.parts import Part
from kvgrove.server.chats import ChatPrompt, Mode, ToolUse, arguments_text
from kvgrove.server.dialects.chat import ChatFields, ChatMessages
from kvgrove.server.fields import (
    Items,
    NamedSchema,
    RequestObject,
    SamplingRequest,
    TokenCount,
    schema_keywords,
)
from kvgrove.server.jobs import Jobs, finish_reason, heading, stream_choices
from kvgrove.server.logprobs import chat_logprobs
from kvgrove.server.service import Call, CurrentCall
from kvgrove.server.settings import MAX_TOP_LOGPROBS
from kvgrove.server.stored import ResponseStore
from kvgrove.server.wire import Json, json_response, unsupported

router = APIRouter()

_KEYS = {"thinking": "reasoning_content", "content": "content"}  # By the kind of a part.


class ResponseFormat(RequestObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class FunctionName(RequestObject):
    name: str


class NamedTool(RequestObject):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(RequestObject):
    mode: Mode
    tools: Items[NamedTool]


class SomeTools(RequestObject):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(SamplingRequest, ChatFields):
    messages: ChatMessages
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    max_thinking_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    tool_choice: Mode | NamedTool | SomeTools = "auto"
    parallel_tool_calls: bool | None = None
    modalities: Items[Literal["text"]] = ["text"]

    def chat(self) -> ChatPrompt:
        wanted, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(wanted, NamedTool):
            use = ToolUse("required", [wanted.function.name], parallel=False)
        elif isinstance(wanted, SomeTools):
            some = wanted.allowed_tools
            use = ToolUse(some.mode, [tool.function.name for tool in some.tools], parallel)
        else:
            use = ToolUse(wanted, parallel=parallel)
        return self.chat_of(self.messages, use)

    def prefix(self, responses: ResponseStore) -> bytes:
        return self.chat().prefix()

    def keywords(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise unsupported("top_logprobs", "it needs 'logprobs' to be true.")
        limits = {self.max_completion_tokens, self.max_tokens} - {None}
        if len(limits) > 1:
            raise unsupported("max_tokens", "it differs from 'max_completion_tokens'. Give one.")
        wanted = self.response_format
        return {
            **super().keywords(),
            **schema_keywords(wanted.type, wanted.json_schema, "response_format"),
            "max_tokens": limits.pop() if limits else None,
            "max_thinking_tokens": self.max_thinking_tokens,
            "top_logprobs": self.top_logprobs or None,
        }


@router.post("/v1/chat/completions")
async def create_chat_completion(request: ChatRequest, call: CurrentCall) -> Response:
    """Answer a conversation, through the model's chat template."""
    call.service.check_model(request.model)
    jobs = await Jobs.start_chat(call, request, request.chat)
    choices = [_ChatChoice(call, request, index) for index in range(request.n)]
    if request.stream:
        head = heading(call, "chatcmpl", "chat.completion.chunk")
        return stream_choices(head, request, jobs, _pieces(jobs, choices))
    replies = await jobs.replies()
    parts = [await jobs.parts(index) for index in range(request.n)]

    def answer() -> Response:
        whole = list(map(_ChatChoice.whole, choices, replies, parts))
        head = heading(call, "chatcmpl", "chat.completion")
        return json_response(head | {"choices": whole, "usage": jobs.usage()})

    return await call.run(answer) if request.logprobs else answer()


class _ChatChoice:
    """One of a request's replies, as a message or as the chunks of a stream."""

    def __init__(self, call: Call, request: ChatRequest, index: int) -> None:
        self._tokenizer = call.service.tokenizer
        self._request, self._index = request, index
        self._calls = 0

    def opening(self) -> Json:
        return self._choice(delta={"role": "assistant", "content": ""})

    def pieces(self, new: Event) -> list[Json]:
        logprobs = self._logprobs(new) if new.tokens else None
        deltas = list(map(self._delta, new.parts)) or [{"content": ""}] * bool(logprobs)
        pieces = [self._choice(delta=delta) for delta in deltas]
        return [piece | {"logprobs": logprobs} for piece in pieces[:1]] + pieces[1:]

    def closing(self, reply: Reply) -> Json:
        return self._choice(delta={}, finish_reason=self._reason(reply))

    def whole(self, reply: Reply, parts: Sequence[Part]) -> Json:
        made = [self._call(part.call) for part in parts if part.call is not None]
        message: Json = {"role": "assistant", "content": None if made else "", "refusal": None}
        for kind, key in _KEYS.items():
            if text := "".join(part.text for part in parts if part.kind == kind):
                message[key] = text
        message |= {"tool_calls": made} if made else {}
        logprobs, reason = self._logprobs(reply), self._reason(reply)
        return self._choice(message=message, logprobs=logprobs, finish_reason=reason)

    def _delta(self, part: Part) -> Json:
        if part.call is None:
            return {_KEYS[part.kind]: part.text}
        return {"tool_calls": [{"index": self._calls, **self._call(part.call)}]}

    def _call(self, call: Json) -> Json:
        self._calls += 1
        return call | {"function": call["function"] | {"arguments": arguments_text(call)}}

    def _reason(self, reply: Reply) -> str:
        reason = finish_reason(reply)
        return "tool_calls" if self._calls and reason == "stop" else reason

    def _logprobs(self, new: Event | Reply) -> Json | None:
        if not self._request.logprobs:
            return None
        return chat_logprobs(self._tokenizer, new.tokens, new.logprobs, new.top_logprobs)

    def _choice(self, **fields: object) -> Json:
        return {"index": self._index, "logprobs": None, "finish_reason": None} | fields


async def _pieces(jobs: Jobs, choices: list[_ChatChoice]) -> AsyncIterator[Json | None]:
    for choice in choices:
        yield choice.opening()
    async for index, update in jobs.updates():
        if update is None:
            yield None
        elif isinstance(update, Reply):
            yield choices[index].closing(update)
        else:
            for piece in choices[index].pieces(update):
                yield piece
