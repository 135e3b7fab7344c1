"""Start a request's jobs and follow them to their end, whether or not the client keeps up."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from kvgrove import Context, Job, Reply
from kvgrove.errors import CacheFull
from kvgrove.frontend import Event, async_events, check_lengths, start_samples
from kvgrove.server.service import Call
from kvgrove.server.wire import Json, Refusal

Update = tuple[int, Event | Reply]


class Jobs:
    """`samples` jobs for each prompt, numbered as OpenAI numbers its choices."""

    def __init__(self, call: Call, prompts: list[Context], jobs: list[Job], live: bool) -> None:
        self.prompts = prompts
        self.samples = len(jobs) // len(prompts)
        self._call, self._live = call, live
        self._replies: dict[int, Reply] = {}
        self._unfinished = len(jobs)
        # Without a bound, so the engine never waits for a reader. `max_tokens` is the bound.
        self._updates: asyncio.Queue[Update | Exception] = asyncio.Queue()
        self._followers = [asyncio.create_task(self._follow(*pair)) for pair in enumerate(jobs)]

    @classmethod
    async def start(
        cls,
        call: Call,
        make_prompts: Callable[[], list[Context]],
        keywords: Json,
        *,
        prompt_count: int = 1,
        samples: int = 1,
        echo: bool = False,
        live: bool,
    ) -> "Jobs":
        """Raise what is wrong with the request now, while it can still get a status."""

        def start_jobs() -> tuple[list[Context], list[Job]]:
            prompts = check_lengths(make_prompts())
            given = prompts if len(prompts) > 1 else prompts[0]  # Errors name a batch's items.
            echoed = samples * sum(map(len, prompts)) if echo else 0
            bounded = _within_answer_limit(call, keywords, echoed, samples * len(prompts))
            return prompts, start_samples(call.engine, given, samples=samples, **bounded)

        call.enter_queue(prompt_count * samples)
        return cls(call, *await call.run(start_jobs), live)

    async def updates(self) -> AsyncIterator[Update]:
        """Yield each choice's events, if `live`, and then its reply."""
        remaining = len(self._followers)
        while remaining:
            update = await self._updates.get()
            self._call.check_connected()
            if isinstance(update, Exception):
                raise update
            remaining -= isinstance(update[1], Reply)
            yield update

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
        async for event in async_events(job):
            if is_first and event.tokens:
                is_first, self._call.has_tokens = False, True
                waited = time.perf_counter() - self._call.began
                self._call.service.metrics.first_token.observe(waited)
            if self._live:
                if event.tokens or event.text:
                    self._updates.put_nowait((index, event))
            elif not is_first:
                return  # Nobody needs to wake for each of the other tokens.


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
