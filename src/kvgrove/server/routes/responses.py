"""`/v1/responses`: text, thinking and function calls, in conversations that the server keeps."""

# ruff: noqa: RUF012  # Pydantic copies a default for each request.

import itertools
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import Field, field_validator
from pydantic_core import PydanticCustomError
from starlette.responses import Response

from kvgrove import Context, Reply
from kvgrove.chat.replies.parts import as_message
from kvgrove.chat.replies.reader import new_reader
from kvgrove.chat.replies.tools import ToolChoice
from kvgrove.chat.replies.turn import Part
from kvgrove.frontend import Event, turn_of
from kvgrove.server.fields import (
    Fields,
    Generating,
    Items,
    NamedSchema,
    StreamOptions,
    schema_keywords,
)
from kvgrove.server.jobs import Jobs
from kvgrove.server.messages import MAX_TOOLS, Effort, Function, FunctionName, TemplateFields
from kvgrove.server.prompts import answerable, chat_context
from kvgrove.server.response_items import InputItem, ItemEvent, Output, as_messages, new_id
from kvgrove.server.service import AnyCall, Call, CurrentCall
from kvgrove.server.tools import Mode, tool_choice
from kvgrove.server.wire import Json, event, event_stream, json_response, unsupported

router = APIRouter()


class FunctionTool(Function):
    type: Literal["function"]


class NamedTool(FunctionName):
    type: Literal["function"]


class SomeTools(Fields):
    type: Literal["allowed_tools"]
    mode: Mode
    tools: Items[NamedTool]


class Reasoning(Fields):
    effort: Effort | None = None
    summary: str | None = None  # The thinking itself is sent, and no summary.
    generate_summary: str | None = None


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Fields):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] = "medium"


class ResponseRequest(Generating, TemplateFields):
    input: str | Annotated[Items[InputItem], Field(min_length=1)]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    store: bool = True
    text: TextOptions = TextOptions()
    tools: Annotated[Items[FunctionTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Mode | NamedTool | SomeTools = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    # These cannot change the answer here. The last one counts only calls to built-in tools.
    include: Items[Literal["reasoning.encrypted_content"]] = []
    stream_options: StreamOptions = StreamOptions()
    max_tool_calls: int | None = None

    @field_validator("tools", mode="before")
    @classmethod
    def _only_functions(cls, tools: Any) -> Any:
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and tool.get("type") != "function":
                raise PydanticCustomError(
                    "tool_type", "Only tools of the type 'function' work here"
                )
        return tools

    def keywords(self) -> Json:
        wanted = self.text.format
        return super().keywords() | schema_keywords(wanted.type, wanted, "text.format")

    def choice(self) -> ToolChoice:
        wanted = self.tool_choice
        is_given = "parallel_tool_calls" in self.model_fields_set
        parallel = self.parallel_tool_calls if is_given else None
        if isinstance(wanted, NamedTool):
            return tool_choice(self.tools, "required", [wanted.name], parallel=False)
        if isinstance(wanted, str):
            return tool_choice(self.tools, wanted, parallel=parallel)
        names = [tool.name for tool in wanted.tools]
        return tool_choice(self.tools, wanted.mode, names, parallel=parallel)

    def messages(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return as_messages(self.input)


@router.post("/v1/responses")
async def create_response(request: ResponseRequest, call: CurrentCall) -> Response:
    """Answer `input`, after the conversation that `previous_response_id` ended."""
    call.service.check_model(request.model)
    messages = request.messages()
    if request.previous_response_id is not None:
        previous = call.tenant.responses.get(request.previous_response_id, "previous_response_id")
        messages = previous.messages + messages
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    limit = {"max_tokens": request.max_output_tokens or call.service.engine.context_size}
    choice, keywords = request.choice(), request.template_keywords(request.reasoning.effort)

    def make_prompts() -> list[Context]:
        return [answerable(chat_context(call, system + messages, request.tools, keywords, choice))]

    jobs = await Jobs.start(call, make_prompts, request.keywords() | limit, live=request.stream)
    answer = _Answer(call, request, messages, jobs)
    if request.stream:
        return event_stream(answer.events(), answer.failure)
    [reply] = await jobs.replies()
    answer.push(reply.text)
    return json_response(answer.finish(reply)[1])


@router.get("/v1/responses/{response_id}")
async def retrieve_response(response_id: str, call: AnyCall, stream: bool = False) -> Response:
    if stream:
        raise unsupported("stream", "a stored response is sent whole.")
    return json_response(call.tenant.responses.get(response_id).body)


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, call: AnyCall) -> Response:
    call.tenant.responses.delete(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


class _Answer:
    """The response to one request, whole or as the events of a stream."""

    def __init__(
        self, call: Call, request: ResponseRequest, messages: list[Json], jobs: Jobs
    ) -> None:
        self._call, self._messages, self._jobs = call, messages, jobs
        self._numbers = itertools.count()
        self._turn = turn_of(jobs.prompts[0])
        self._reader, self._output = new_reader(self._turn), Output()
        self._parts: list[Part] = []
        unechoed = {"input", "stream", "stream_options", "include", "text", "prompt_cache_options"}
        echoed = set(ResponseRequest.model_fields) - unechoed - set(TemplateFields.model_fields)
        text_format = request.text.format.model_dump(by_alias=True, exclude_unset=True)
        self._begun: Json = request.model_dump(include=echoed) | {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": call.service.name,
            "text": {"format": text_format, "verbosity": request.text.verbosity},
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def push(self, text: str) -> list[ItemEvent]:
        """Take more of the reply, and return the events that it gives."""
        return self._add(self._reader.push(text))

    def finish(self, reply: Reply) -> tuple[list[ItemEvent], Json]:
        """Return the last events and the whole response, and store that if the request asks."""
        prompt, cached, generated = self._jobs.token_counts()
        status = "completed" if reply.finish_reason == "stop" else "incomplete"
        events = self._add(self._reader.finish(cut=status != "completed"))
        events += self._output.finish(status)
        message = as_message(self._parts)
        body = self._begun | {
            "status": status,
            "incomplete_details": None
            if status == "completed"
            else {"reason": "max_output_tokens"},
            "output": self._output.items,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {
                    "cached_tokens": cached,
                    "cache_write_tokens": prompt - cached,
                },
                "output_tokens": generated,
                "output_tokens_details": {
                    "reasoning_tokens": self._thinking_tokens(reply, message)
                },
                "total_tokens": prompt + generated,
            },
        }
        if body["store"]:
            self._call.tenant.responses.put(body, [*self._messages, {"content": ""} | message])
        return events, body

    async def events(self) -> AsyncIterator[str]:
        yield self._event("created", response=self._begun)
        yield self._event("in_progress", response=self._begun)
        async for _, update in self._jobs.updates():
            if isinstance(update, Event):
                events = self.push(update.text)
            else:
                events, body = self.finish(update)
                events.append((body["status"], {"response": body}))
            for kind, fields in events:
                yield self._event(kind, **fields)

    def failure(self, error: Json) -> str:
        code = "server_error" if error["type"] == "server_error" else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": error["message"]}}
        return self._event("failed", response=self._begun | failed)

    def _event(self, kind: str, **fields: object) -> str:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(self._numbers)} | fields, name)

    def _add(self, parts: list[Part]) -> list[ItemEvent]:
        self._parts += parts
        return [each for part in parts for each in self._output.add(part)]

    def _thinking_tokens(self, reply: Reply, message: Json) -> int:
        """How many of the reply's tokens come before the end of its thinking."""
        if "reasoning_content" not in message:
            return 0
        size = len("".join(reply.text.partition(self._turn.thinking.closing.strip())[:2]).encode())
        lengths = (len(self._call.service.tokenizer.token_bytes(token)) for token in reply.tokens)
        return sum(end <= size for end in itertools.accumulate(lengths))
