"""Turns a call of `generate`, `sample` or `stream` into jobs, and runs them."""

from __future__ import annotations

from collections import deque
from collections.abc import (
    Iterable,
    Iterator,
    Mapping,
)
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kvgrove.calls.context import Prompt, Prompts, run_each
from kvgrove.calls.job import Job
from kvgrove.calls.reply import Reply
from kvgrove.chat.conversation import Conversation
from kvgrove.errors import CacheFull, Closed, InvalidRequest
from kvgrove.runtime.generation import Generation, Options, read_options, read_seeds
from kvgrove.runtime.instance import Instance

if TYPE_CHECKING:
    pass


def prepare(
    instance: Instance, prompts: Prompts, samples: int, keywords: Mapping[str, Any]
) -> Iterator[Job]:
    """Check a call now. Its jobs, `samples` for each prompt, are made as they are drawn."""
    options = read_options(instance, keywords)
    seeds = read_seeds(keywords.get("seed"), len(prompts))
    schema = keywords.get("json_schema")
    schema = schema if schema is None or isinstance(schema, type) else dict

    def check(prompt: Prompt) -> None:
        if options.keep is None:
            instance.check_length(len(prompt.tokens), remedy="generate with overflow='slide'")
        elif options.prompt_logprobs and len(prompt.tokens) > instance.context_size:
            raise InvalidRequest(
                "prompt_logprobs needs the whole prompt, but overflow='slide' would cut it. "
                "Shorten it."
            )

    def jobs() -> Iterator[Job]:
        for index, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
            lazy_prompt = prompts.lazy_context(index, prompt)
            is_chat = prompt.transcript.typed and not prompt.transcript.framed
            own = _for_chat(instance, prompt.chat, options, keywords) if prompt.chat else options
            for n in range(samples):
                work = Generation(instance, prompt.tokens, prompt.scope, own, seed, n)
                work.wants_snapshot = len(prompts) == 1 or is_chat
                yield Job(instance, prompt, work, lazy_prompt, schema)

    prompts.check(check, bounded=options.keep is None)
    return jobs()


def launch(instance: Instance, jobs: Iterable[Job]) -> list[Job]:
    """Start all of `jobs` at once."""
    started = list(jobs)
    instance.submit([job._work for job in started])
    return started


def complete(instance: Instance, jobs: Iterator[Job], count: int, progress: bool) -> list[Reply]:
    """Run `count` jobs to their end, a window at a time. A failure or a Ctrl-C cancels them all."""
    begun: deque[Job] = deque()
    replies = []

    def works() -> Iterator[Generation]:
        for job in jobs:
            begun.append(job)
            yield job._work

    try:
        for _ in run_each(instance, works(), progress, count, unit="reply"):
            replies.append(begun.popleft().result())
    except (CacheFull, Closed):
        # A job has more to say: the reply so far, or that closing the engine cancelled it.
        if not begun or not begun[0].done():
            raise
        begun[0].result()
        if len(replies) + len(begun) < count:
            raise
        with instance.loop.lock:  # Closing ends all works under it.
            if not all(job.done() for job in begun):
                raise
        replies += [job.result() for job in begun]
    return replies


def _for_chat(
    instance: Instance, chat: Conversation, options: Options, keywords: Mapping[str, Any]
) -> Options:
    """`options`, with a grammar that begins after the thinking and holds the strict tools."""
    if options.constraint is None and not chat.tools:
        return options
    grammar = {name: keywords.get(name) for name in ("regex", "json_schema")}
    return replace(options, constraint=instance.grammars.for_turn(chat.turn, **grammar))
