"""Start a request's jobs and follow them to their end, whether or not the client keeps up."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable

from starlette.responses import Response

from kvgrove import Context, Job, Reply
from kvgrove.calls.job import Event
from kvgrove.chat.replies.parts import Part
from kvgrove.errors import CacheFull
from kvgrove.frontend import async_events, start_samples
from kvgrove.server.chats import ChatPrompt
from kvgrove.server.fields import GenerationRequest, SamplingRequest
from kvgrove.server.service import Call
from kvgrove.server.wire import END_OF_STREAM, PING, Json, Refusal, event, event_stream

# A choice's number, and what it has gained or its whole reply. None asks for a ping.
Update = tuple[int, Event | Reply | None]


class Jobs:
    """`samples` jobs for each prompt, numbered as OpenAI numbers its choices."""

    def __init__(self, call: Call, prompts: list[Context], jobs: list[Job], live: bool) -> None:
        self.prompts = prompts
        self.samples = len(jobs) // len(prompts)
        self._call, self._jobs, self._live = call, jobs, live
        self._replies: dict[int, Reply] = {}
        self._unfinished = len(jobs)
        # Without a bound, so the engine never waits for a reader. `max_tokens` is the bound.
        self._updates: asyncio.Queue[Update | Exception] = asyncio.Queue()
        self._followers = [asyncio.create_task(self._follow(*pair)) for pair in enumerate(jobs)]

    @classmethod
    async def start(
        cls,
        call: Call,
        request: GenerationRequest,
        make_prompts: Callable[[], list[Context]],
        *,
        echo: bool = False,
        live: bool,
    ) -> "Jobs":
        """Start the jobs. Raises what is wrong with the request, while that can still get a status.

        `make_prompts` blocks, and checks the prompts' lengths. `live` asks for each event.
        """
        keywords, samples = sampling_keywords(call, request), request.samples

        def start_jobs() -> tuple[list[Context], list[Job]]:
            prompts = make_prompts()
            given = prompts if len(prompts) > 1 else prompts[0]  # Errors name a batch's items.
            echoed = samples * sum(map(len, prompts)) if echo else 0
            bounded = _within_answer_limit(call, keywords, echoed, samples * len(prompts))
            return prompts, start_samples(call.engine, given, samples=samples, **bounded)

        call.enter_queue(request.places(call.service.limits.queue))
        return cls(call, *await call.run(start_jobs), live)

    @classmethod
    async def start_chat(
        cls, call: Call, request: GenerationRequest, make_chat: Callable[[], ChatPrompt]
    ) -> "Jobs":
        return await cls.start(
            call, request, lambda: [make_chat().context_to_answer(call)], live=request.stream
        )

    async def updates(self) -> AsyncIterator[Update]:
        """Yield each choice's events, if `live`, then its reply, and a ping after each silence.

        A long prompt is such a silence, and so is a long call, which is sent only when it is whole.
        """
        loop, patience = asyncio.get_running_loop(), self._call.service.limits.ping_seconds
        remaining, ping_at = len(self._followers), loop.time() + patience
        while remaining:
            timer = loop.call_at(ping_at, self._updates.put_nowait, (0, None))
            update = await self._updates.get()
            timer.cancel()
            self._call.check_connected()
            if isinstance(update, Exception):
                raise update
            if not isinstance(update[1], Event) or update[1].parts:
                ping_at = loop.time() + patience
            self._call.has_output = True
            remaining -= isinstance(update[1], Reply)
            yield update

    async def parts(self, index: int) -> list[Part]:
        """The thinking, content and calls of a choice that has ended."""
        parts: list[Part] = []
        with contextlib.suppress(CacheFull):
            async for new in async_events(self._jobs[index]):
                parts += new.parts
        return parts

    async def replies(self) -> list[Reply]:
        async for _ in self.updates():
            pass
        return [self._replies[index] for index in range(len(self._replies))]

    def token_counts(self) -> tuple[int, int, int]:
        """Prompt, cached and generated tokens. A prompt counts once, however many samples."""
        prompt = cached = 0
        for first in range(0, len(self._replies), self.samples):
            samples = [self._replies[first + number] for number in range(self.samples)]
            prompt += samples[0].prompt_tokens
            cached += min(reply.cached_tokens for reply in samples)
        return prompt, cached, sum(len(reply.tokens) for reply in self._replies.values())

    def usage(self) -> Json:
        prompt, cached, generated = self.token_counts()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    async def _follow(self, index: int, job: Job) -> None:
        try:
            reply = self._replies[index] = await self._read(index, job)
            self._updates.put_nowait((index, reply))
        except Exception as error:
            self._updates.put_nowait(error)
        self._unfinished -= 1
        if not self._unfinished:
            self._call.leave_queue()
            if len(self._replies) == len(self._followers):
                self._call.tenant.count(*self.token_counts()[:2])

    async def _read(self, index: int, job: Job) -> Reply:
        try:
            await self._pass_on_events(index, job)
            reply: Reply = await job
        except CacheFull as error:
            if error.reply is None:
                raise
            reply = error.reply  # To a client this is one more limit on the length.
        return reply

    async def _pass_on_events(self, index: int, job: Job) -> None:
        is_first = True
        async for new in async_events(job):
            if is_first and new.tokens:
                is_first = False
                waited = time.perf_counter() - self._call.began
                self._call.service.metrics.first_token.observe(waited)
            if self._live:
                if new.tokens or new.text or new.parts:
                    self._updates.put_nowait((index, new))
            elif not is_first:
                return  # Nobody needs to wake for each of the other tokens.


def sampling_keywords(call: Call, request: GenerationRequest) -> Json:
    """The request's keywords of `Engine.generate`, with the model's own where it gives none."""
    given = {name: value for name, value in request.keywords().items() if value is not None}
    keywords = {"max_tokens": call.engine.context_size} | call.service.sampling | given
    return keywords | {"top_k": keywords.get("top_k") or None}  # To clients, 0 is no limit.


def _within_answer_limit(call: Call, keywords: Json, echoed: int, choices: int) -> Json:
    """`keywords`, with no more `max_tokens` than the answer has room for.

    Most replies stop long before their `max_tokens`, so only what is sure to be listed is refused.
    """
    limit, top = call.service.limits.answer_tokens, keywords.get("top_logprobs") or 0
    listed = echoed * (1 + top)
    room = (limit - listed) // (choices * (1 + top))
    if room < min(1, keywords["max_tokens"]):
        raise Refusal(
            400,
            f"The answer would list over {listed:,} tokens, with their alternatives, and the "
            f"limit is {limit:,}. Ask for fewer prompts, a smaller 'n' or fewer 'logprobs'.",
            code="answer_too_large",
        )
    return keywords | {"max_tokens": min(keywords["max_tokens"], room)} if top else keywords


def finish_reason(reply: Reply) -> str:
    return "stop" if reply.finish_reason == "stop" else "length"


def heading(call: Call, id_prefix: str, kind: str) -> Json:
    """The fields that stand beside the choices of a completion or a chat completion."""
    return {
        "id": f"{id_prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": call.service.name,
        # Equal fingerprints and seeds give equal answers, which is what clients use it for.
        "system_fingerprint": f"fp_{call.engine.fingerprint[:16]}",
    }


def stream_choices(
    head: Json, request: SamplingRequest, jobs: Jobs, pieces: AsyncIterator[Json | None]
) -> Response:
    """Send each piece of a choice as a chunk, and a ping for each None."""
    with_usage = request.stream_options.include_usage
    head = head | {"usage": None} if with_usage else head

    async def events() -> AsyncIterator[str]:
        async for piece in pieces:
            yield PING if piece is None else event(head | {"choices": [piece]})
        if with_usage:
            yield event(head | {"choices": [], "usage": jobs.usage()})
        yield END_OF_STREAM

    return event_stream(events(), lambda refusal: refusal.event("/v1/completions"))
