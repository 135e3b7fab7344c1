"""`POST /v1/completions`."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from kvgrove import Reply
from kvgrove.calls.job import Event
from kvgrove.frontend import check_lengths
from kvgrove.server.fields import Prompts, SamplingRequest, TokenCount, prompt_bytes, split_prompts
from kvgrove.server.jobs import Jobs, finish_reason, heading, stream_choices
from kvgrove.server.logprobs import CompletionLogprobs, text_offsets
from kvgrove.server.prompts import prompt_contexts
from kvgrove.server.service import Call, CurrentCall
from kvgrove.server.settings import MAX_TOP_LOGPROBS
from kvgrove.server.stored import ResponseStore
from kvgrove.server.wire import Json, json_response, unsupported

router = APIRouter()


class CompletionRequest(SamplingRequest):
    prompt: Prompts
    max_tokens: TokenCount = 16
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    best_of: int = 1
    suffix: str = ""

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    def places(self, queue: int) -> int:
        return len(split_prompts(self.prompt)[0]) * self.n

    def prefix(self, responses: ResponseStore) -> bytes:
        return prompt_bytes(self.prompt)

    def keywords(self) -> Json:
        if self.best_of not in (1, self.n):
            raise unsupported("best_of", "ask for 'n' choices with 'logprobs', and pick one.")
        if self.suffix:
            raise unsupported("suffix", "the model writes only after the prompt.")
        return super().keywords() | {
            "max_tokens": self.max_tokens,
            "top_logprobs": self.logprobs or None,
            "prompt_logprobs": self.scores_prompt,
        }


@router.post("/v1/completions")
async def create_completion(request: CompletionRequest, call: CurrentCall) -> Response:
    """Continue one prompt or several, given as text or as token ids."""
    call.service.check_model(request.model)
    prompts, _ = split_prompts(request.prompt)
    jobs = await Jobs.start(
        call,
        request,
        lambda: check_lengths(prompt_contexts(call, prompts)),
        echo=request.echo,
        # A prompt's logprobs come with the reply, and must be sent before any new token's.
        live=request.stream and not request.scores_prompt,
    )
    head = heading(call, "cmpl", "text_completion")
    choices = [
        _CompletionChoice(call, request, jobs, index, prompts[index // request.n])
        for index in range(len(prompts) * request.n)
    ]
    if request.stream:
        return stream_choices(head, request, jobs, _pieces(call, jobs, choices))
    replies = await jobs.replies()

    def answer() -> Response:
        whole = [choice.whole(reply) for choice, reply in zip(choices, replies, strict=True)]
        return json_response(head | {"choices": whole, "usage": jobs.usage()})

    return answer() if request.logprobs is None else await call.run(answer)


class _CompletionChoice:
    """One of a request's completions, whole or as the chunks of a stream."""

    def __init__(
        self,
        call: Call,
        request: CompletionRequest,
        jobs: Jobs,
        index: int,
        given: object,
    ) -> None:
        self.request = request
        self._call, self._index = call, index
        self._tokenizer = call.service.tokenizer
        self._prompt = jobs.prompts[index // request.n]
        self._given_as_text = isinstance(given, str)
        needs_text = request.echo or request.logprobs is not None
        text = given if isinstance(given, str) else self._prompt.text if needs_text else ""
        self._unsent = text if request.echo else ""
        self._text = text
        self._logprobs = CompletionLogprobs(self._tokenizer, len(text))

    def piece(self, new: Event) -> Json:
        if self.request.logprobs is not None:
            self._logprobs.add(new.tokens, new.logprobs, new.top_logprobs)
        return self._take(new.text, None)

    def end(self, reply: Reply) -> Json:
        return self._take("", finish_reason(reply))

    def whole(self, reply: Reply) -> Json:
        """The whole choice for a finished reply. May block: see `_add_stop_token`."""
        if self.request.scores_prompt:
            self._add_prompt(reply)
        if self.request.logprobs is not None:
            self._logprobs.add(reply.tokens, reply.logprobs, reply.top_logprobs)
        if self.request.scores_prompt and isinstance(reply.stopped_by, int):
            self._add_stop_token(reply, reply.stopped_by)
        return self._take(reply.text, finish_reason(reply))

    def _add_prompt(self, reply: Reply) -> None:
        tokens = self._prompt.tokens
        starts = text_offsets(self._tokenizer, tokens, self._text, self._given_as_text)
        logprobs = reply.prompt_logprobs or ()
        self._logprobs.add_prompt(tokens, starts, logprobs, reply.prompt_top_logprobs)

    def _add_stop_token(self, reply: Reply, token: int) -> None:
        """List the token that ended the reply: lm-eval drops the last entry, whatever it is.

        A reply leaves that token out. Forcing it gives its logprob, which no bias changes.
        """
        forced = self._call.engine.generate(
            self._prompt + list(reply.tokens),
            max_tokens=1,
            ignore_eos=True,
            logit_bias={token: 1e30},
            top_logprobs=self.request.logprobs or None,
        )
        self._logprobs.add(forced.tokens, forced.logprobs, forced.top_logprobs)

    def _take(self, text: str, reason: str | None) -> Json:
        text, self._unsent = self._unsent + text, ""
        logprobs = None if self.request.logprobs is None else self._logprobs.take()
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}


async def _pieces(
    call: Call, jobs: Jobs, choices: list[_CompletionChoice]
) -> AsyncIterator[Json | None]:
    async for index, update in jobs.updates():
        choice = choices[index]
        if update is None:
            yield None
        elif isinstance(update, Event):
            if update.tokens or update.text:
                yield choice.piece(update)
        elif choice.request.scores_prompt:
            yield await call.run(partial(choice.whole, update))
        else:
            yield choice.end(update)
