"""`POST /v1/chat/completions`."""

# ruff: noqa: RUF012  # Pydantic copies a default for each request.

from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from kvgrove import Context, Reply
from kvgrove.chat.replies import calls
from kvgrove.chat.replies.parts import as_message
from kvgrove.chat.replies.reader import new_reader
from kvgrove.chat.replies.tools import ToolChoice
from kvgrove.chat.replies.turn import Part, Text, Turn
from kvgrove.frontend import Event, turn_of
from kvgrove.server.choices import heading, stream_choices
from kvgrove.server.fields import Fields, Items, NamedSchema, SamplingRequest, schema_keywords
from kvgrove.server.jobs import Jobs, finish_reason
from kvgrove.server.logprobs import chat_logprobs
from kvgrove.server.messages import ChatFields, FunctionName, Messages
from kvgrove.server.prompts import answerable, request_context
from kvgrove.server.service import Call, CurrentCall
from kvgrove.server.settings import MAX_TOP_LOGPROBS
from kvgrove.server.tools import Mode, arguments_text, tool_choice
from kvgrove.server.wire import Json, json_response, unsupported

router = APIRouter()


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class NamedTool(Fields):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Fields):
    mode: Mode
    tools: Items[NamedTool]


class SomeTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(SamplingRequest, ChatFields):
    messages: Messages
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    tool_choice: Mode | NamedTool | SomeTools = "auto"
    parallel_tool_calls: bool | None = None
    modalities: Items[Literal["text"]] = ["text"]
    # These cannot change the answer here.
    store: bool = False
    verbosity: Literal["low", "medium", "high"] = "medium"
    prediction: Json = {}

    def choice(self) -> ToolChoice:
        functions, wanted = [tool.function for tool in self.tools], self.tool_choice
        if isinstance(wanted, NamedTool):
            return tool_choice(functions, "required", [wanted.function.name], parallel=False)
        if isinstance(wanted, str):
            return tool_choice(functions, wanted, parallel=self.parallel_tool_calls)
        some = wanted.allowed_tools
        names = [tool.function.name for tool in some.tools]
        return tool_choice(functions, some.mode, names, parallel=self.parallel_tool_calls)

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
            **({"max_tokens": limits.pop()} if limits else {}),
            "top_logprobs": self.top_logprobs or None,
        }


@router.post("/v1/chat/completions")
async def create_chat_completion(request: ChatRequest, call: CurrentCall) -> Response:
    """Answer a conversation, through the model's chat template."""
    call.service.check_model(request.model)
    choice = request.choice()

    def make_prompts() -> list[Context]:
        return [answerable(request_context(call, request, request.messages, choice))]

    keywords = {"max_tokens": call.service.engine.context_size} | request.keywords()
    jobs = await Jobs.start(call, make_prompts, keywords, samples=request.n, live=request.stream)
    turn = turn_of(jobs.prompts[0])
    choices = [_Choice(call, request, index, turn) for index in range(request.n)]
    if request.stream:
        head = heading(call, "chatcmpl", "chat.completion.chunk")
        return stream_choices(head, request, jobs, _pieces(jobs, choices))
    replies = await jobs.replies()

    def answer() -> Response:
        whole = [choice.whole(reply) for choice, reply in zip(choices, replies, strict=True)]
        head = heading(call, "chatcmpl", "chat.completion")
        return json_response(head | {"choices": whole, "usage": jobs.usage()})

    return await call.run(answer) if request.logprobs or turn.tools else answer()


class _Choice:
    """One of a request's replies, as a message or as the chunks of a stream."""

    def __init__(self, call: Call, request: ChatRequest, index: int, turn: Turn) -> None:
        self._tokenizer = call.service.tokenizer
        self._request, self._index, self._reader = request, index, new_reader(turn)
        self._calls = 0

    def opening(self) -> Json:
        return self._choice(delta={"role": "assistant", "content": ""})

    def pieces(self, new: Event) -> list[Json]:
        logprobs = self._logprobs(new)
        deltas = self._deltas(self._reader.push(new.text)) or [{"content": ""}] * bool(logprobs)
        pieces = [self._choice(delta=delta) for delta in deltas]
        return [piece | {"logprobs": logprobs} for piece in pieces[:1]] + pieces[1:]

    def closing(self, reply: Reply) -> list[Json]:
        pieces = [self._choice(delta=delta) for delta in self._deltas(self._rest(reply))]
        return [*pieces, self._choice(delta={}, finish_reason=self._reason(reply))]

    def whole(self, reply: Reply) -> Json:
        parts = self._reader.push(reply.text) + self._rest(reply)
        made = [self._call(part) for part in parts if not isinstance(part, Text)]
        message: Json = {"role": "assistant", "content": None if made else "", "refusal": None}
        message |= as_message(parts) | ({"tool_calls": made} if made else {})
        logprobs, reason = self._logprobs(reply), self._reason(reply)
        return self._choice(message=message, logprobs=logprobs, finish_reason=reason)

    def _rest(self, reply: Reply) -> list[Part]:
        return self._reader.finish(cut=reply.finish_reason != "stop")

    def _deltas(self, parts: list[Part]) -> list[Json]:
        deltas: list[Json] = []
        for part in parts:
            if not isinstance(part, Text):
                deltas.append({"tool_calls": [{"index": self._calls, **self._call(part)}]})
            else:
                deltas.append({part.key: part.text})
        return deltas

    def _call(self, call: calls.Call) -> Json:
        self._calls += 1
        return call.as_dict() | {"function": {"name": call.name, "arguments": arguments_text(call)}}

    def _reason(self, reply: Reply) -> str:
        reason = finish_reason(reply)
        return "tool_calls" if self._calls and reason == "stop" else reason

    def _logprobs(self, new: Event | Reply) -> Json | None:
        if not self._request.logprobs:
            return None
        return chat_logprobs(self._tokenizer, new.tokens, new.logprobs, new.top_logprobs)

    def _choice(self, **fields: object) -> Json:
        return {"index": self._index, "logprobs": None, "finish_reason": None} | fields


async def _pieces(jobs: Jobs, choices: list[_Choice]) -> AsyncIterator[Json]:
    for choice in choices:
        yield choice.opening()
    async for index, update in jobs.updates():
        if isinstance(update, Event):
            pieces = choices[index].pieces(update)
        else:
            pieces = choices[index].closing(update)
        for piece in pieces:
            yield piece
