"""`/v1/responses`: text, thinking and function calls, in conversations that the server keeps."""

# ruff: noqa: RUF012  # Pydantic copies a default for each request.

import itertools
import time
from collections.abc import AsyncIterator, Iterable
from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from kvgrove import Reply
from kvgrove.calls.reply import thinking_tokens
from kvgrove.chat.keywords import Effort
from kvgrove.chat.replies.parts import Part
from kvgrove.server.chats import ChatPrompt, Mode, ToolUse, requested_keywords
from kvgrove.server.dialects.response_input import (
    InputItem,
    InputMessage,
    InputTools,
    ItemReference,
    as_input,
    as_messages,
)
from kvgrove.server.dialects.response_output import ItemEvent, ResponseOutput, response_id_of
from kvgrove.server.dialects.response_tools import (
    DeclaredTool,
    ResponseTool,
    declared_tools,
    flat_name,
)
from kvgrove.server.fields import (
    GenerationRequest,
    Items,
    NamedSchema,
    RequestObject,
    TokenCount,
    schema_keywords,
)
from kvgrove.server.jobs import Jobs, sampling_keywords
from kvgrove.server.service import AnyCall, Call, CurrentCall
from kvgrove.server.stored import ResponseStore, StoredResponse, not_stored
from kvgrove.server.wire import Json, Refusal, event, event_stream, json_response, unsupported

router = APIRouter()

_NOT_ECHOED = {"input", "stream", "include", "chat_template_kwargs", "max_thinking_tokens"}


class ToolName(RequestObject):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    @property
    def flat(self) -> str:
        return flat_name(self.namespace, self.name)


class ToolSubset(RequestObject):
    type: Literal["allowed_tools"]
    mode: Mode
    tools: Items[ToolName]


class ReasoningOptions(RequestObject):
    effort: Effort | None = None
    summary: str | None = None  # The thinking itself is sent, and no summary.


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(RequestObject):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] = "medium"


class ResponseRequest(GenerationRequest):
    input: str | Annotated[Items[InputItem], Field(min_length=1)]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    max_thinking_tokens: TokenCount | None = None
    store: bool = True
    text: TextOptions = TextOptions()
    tools: Items[ResponseTool] = []
    tool_choice: Mode | ToolName | ToolSubset = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: Json = {}
    truncation: Literal["disabled", "auto"] = "disabled"
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    include: Items[str] = []
    # These are only echoed.
    metadata: dict[str, str] = {}
    user: str | None = None

    def keywords(self) -> Json:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "logprobs come only from /v1/chat/completions.")
        wanted = self.text.format
        return {
            **super().keywords(),
            **schema_keywords(wanted.type, wanted, "text.format"),
            "max_tokens": self.max_output_tokens,
            "max_thinking_tokens": self.max_thinking_tokens,
        }

    def stored_ids(self) -> set[str]:
        named = (item.id for item in self._items() if isinstance(item, ItemReference))
        return {*map(response_id_of, named), *filter(None, [self.previous_response_id])}

    def prefix(self, responses: ResponseStore) -> bytes:
        return self.chat(self.history(responses)).prefix()

    def history(self, responses: ResponseStore) -> list[Json]:
        """The conversation so far, without the instructions."""
        previous = self.previous_response_id
        earlier = (
            [] if previous is None else responses.get(previous, "previous_response_id").messages
        )
        return earlier + as_messages(
            _stored_item(responses, item.id) if isinstance(item, ItemReference) else item
            for item in self._items()
        )

    def all_tools(self) -> list[DeclaredTool]:
        """The request's `tools`, and then the new ones that items of its input declare."""
        tools = list(declared_tools(self.tools))
        later = (tool for one in self._items() if isinstance(one, InputTools) for tool in one.tools)
        by_name = {tool.offered.name: tool for tool in declared_tools(later)}
        return [by_name.pop(tool.offered.name, tool) for tool in tools] + list(by_name.values())

    def chat(self, history: list[Json]) -> ChatPrompt:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return ChatPrompt(
            system + history,
            [tool.offered for tool in self.all_tools()],
            self._tool_use(),
            requested_keywords(self.reasoning.effort, self.chat_template_kwargs),
            {"overflow": "drop"} if self.truncation == "auto" else {},
        )

    def _items(self) -> list[InputItem]:
        if isinstance(self.input, str):
            return [InputMessage(role="user", content=self.input)]
        return self.input

    def _tool_use(self) -> ToolUse:
        wanted, is_given = self.tool_choice, "parallel_tool_calls" in self.model_fields_set
        parallel = self.parallel_tool_calls if is_given else None
        if isinstance(wanted, ToolName):
            return ToolUse("required", [wanted.flat], parallel=False)
        if isinstance(wanted, ToolSubset):
            return ToolUse(wanted.mode, [tool.flat for tool in wanted.tools], parallel)
        return ToolUse(wanted, parallel=parallel)


def _stored_item(responses: ResponseStore, item_id: str) -> InputItem:
    response = responses.find(response_id_of(item_id))
    for item in response.body["output"] if response else ():
        if item["id"] == item_id:
            return as_input(item)
    raise not_stored(f"item '{item_id}'", "input")


@router.post("/v1/responses")
async def create_response(request: ResponseRequest, call: CurrentCall) -> Response:
    """Answer `input`, after the conversation that `previous_response_id` ended."""
    call.service.check_model(request.model)
    history = request.history(call.tenant.responses)
    jobs = await Jobs.start_chat(call, request, lambda: request.chat(history))
    answer = _ResponseBuilder(call, request, history, jobs)
    if request.stream:
        return event_stream(answer.events(), answer.failure)
    [reply] = await jobs.replies()
    answer.add(await jobs.parts(0))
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


class _ResponseBuilder:
    """Builds the response to one request, whole or as the events of a stream."""

    def __init__(
        self, call: Call, request: ResponseRequest, history: list[Json], jobs: Jobs
    ) -> None:
        self._call, self._history, self._jobs = call, history, jobs
        self._numbers = itertools.count()
        self._output = ResponseOutput(request.all_tools())
        sampling = sampling_keywords(call, request)
        text_format = request.text.format.model_dump(by_alias=True, exclude_unset=True)
        self._begun: Json = request.model_dump(exclude={*_NOT_ECHOED, "tools"}) | {
            "id": self._output.response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": call.service.name,
            "temperature": sampling["temperature"],
            "top_p": sampling["top_p"],
            "tools": [tool.model_dump() for tool in request.tools],
            "text": {"format": text_format, "verbosity": request.text.verbosity},
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def add(self, parts: Iterable[Part]) -> list[ItemEvent]:
        """Take more of the reply, and return the events that it gives."""
        return [each for part in parts for each in self._output.add(part)]

    def finish(self, reply: Reply) -> tuple[list[ItemEvent], Json]:
        """Return the last events and the whole response, and store that if the request asks."""
        prompt, cached, generated = self._jobs.token_counts()
        status = "completed" if reply.finish_reason == "stop" else "incomplete"
        events = list(self._output.finish(status))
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
                "output_tokens_details": {"reasoning_tokens": thinking_tokens(reply)},
                "total_tokens": prompt + generated,
            },
        }
        if body["store"]:
            said = as_messages(map(as_input, self._output.items))
            self._call.tenant.responses.put(StoredResponse(body, self._history + said))
        return events, body

    async def events(self) -> AsyncIterator[str]:
        yield self._event("created", response=self._begun)
        yield self._event("in_progress", response=self._begun)
        async for _, update in self._jobs.updates():
            events: list[ItemEvent]
            if (
                update is None
            ):  # Not a comment, since a client may count only events as signs of life.
                events = [("in_progress", {"response": self._begun})]
            elif isinstance(update, Reply):
                events, body = self.finish(update)
                events.append((body["status"], {"response": body}))
            else:
                events = self.add(update.parts)
            for kind, fields in events:
                yield self._event(kind, **fields)

    def failure(self, refusal: Refusal) -> str:
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": str(refusal)}}
        return self._event("failed", response=self._begun | failed)

    def _event(self, kind: str, **fields: object) -> str:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(self._numbers)} | fields, name)
