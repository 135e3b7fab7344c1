"""Turns a call of `generate`, `sample` or `stream` into jobs, and runs them."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from kvgrove.calls.context import Prompt, Prompts, run_each
from kvgrove.calls.job import Job
from kvgrove.calls.reply import Reply
from kvgrove.chat.conversation import Conversation
from kvgrove.errors import CacheFull, Closed, ContextOverflow, InvalidRequest
from kvgrove.runtime.generation import Generation
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.options import DEFAULT_MAX_TOKENS, Options, read_options, read_seeds
from kvgrove.text.thinking import ThinkingTags

_GRAMMARS = ("regex", "json_schema")
_LONG_OPENING = 256  # Tokens of a chat's system text and tools that are worth a hybrid's snapshot.


def prepare(
    instance: Instance, prompts: Prompts, samples: int, keywords: Mapping[str, Any]
) -> Iterator[Job]:
    """Check a call now. Its jobs, `samples` for each prompt, are made as they are drawn."""
    keywords = {name: value for name, value in keywords.items() if value is not None}
    grammar = {name: keywords[name] for name in _GRAMMARS if name in keywords}
    options = read_options(instance, {**keywords, **dict.fromkeys(_GRAMMARS)})
    seeds = read_seeds(keywords.get("seed"), len(prompts))
    schema = keywords.get("json_schema")
    schema = schema if schema is None or isinstance(schema, type) else dict

    @cache
    def for_text(scope: Hashable) -> Options:
        if not grammar:
            return options
        return replace(options, constraint=instance.grammars.compile(**grammar, scope=scope))

    def options_for(prompt: Prompt) -> Options:
        if prompt.chat is None:
            own = for_text(prompt.scope)
        else:
            own = _for_chat(instance, prompt.chat, options, grammar | {"scope": prompt.scope})
        if "max_tokens" not in keywords and (prompt.chat or schema):
            own = replace(own, max_tokens=instance.context_size)  # It has an end of its own.
        if prompt.chat and own.keep is not None and "keep" not in keywords:
            own = replace(own, keep=_system_tokens(instance, prompt.chat, prompt.tokens))
        return own

    def check(prompt: Prompt) -> None:
        if prompt.chat is None and options.max_thinking_tokens is not None:
            raise InvalidRequest("max_thinking_tokens needs a prompt straight from engine.chat.")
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
            own, warnings = options_for(prompt), _warnings(instance, prompt, keywords)
            opening = prompt.chat.opening_tokens(prompt.tokens) if prompt.chat else 0
            for n in range(samples):
                work = Generation(instance, prompt.tokens, prompt.scope, own, seed, n)
                work.wants_snapshot = len(prompts) == 1 or is_chat
                work.forks_at = opening if opening >= _LONG_OPENING else 0
                work.warnings = warnings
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
    except CacheFull as error:
        if begun and begun[0]._work.error is error:
            begun[0].result()  # It raises the error with the reply so far.
        raise
    except Closed:
        # Closing the engine cancels its jobs, and those that had begun return what they have.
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
    instance: Instance, chat: Conversation, options: Options, grammar: Mapping[str, Any]
) -> Options:
    """`options` for a chat: the grammar and the stops begin after the thinking, and tools hold."""
    turn = chat.turn
    thinking = None
    if turn.stage in ("start", "thinking") and (
        options.stop or options.max_thinking_tokens is not None
    ):
        tags = turn.thinking
        thinking = ThinkingTags(tags.opening, tags.closing, tags.answer, turn.stage == "thinking")
    return replace(
        options, thinking=thinking, constraint=instance.grammars.for_turn(turn, **grammar)
    )


def _system_tokens(instance: Instance, chat: Conversation, tokens: tuple[int, ...]) -> int:
    """How many tokens a sliding window keeps of a chat: its system message and its tools."""
    length = chat.opening_tokens(tokens)
    if length >= instance.context_size:
        raise ContextOverflow(
            f"The system message and the tools have {length} tokens, but context_size is "
            f"{instance.context_size}. Shorten them, or give keep."
        )
    return length


def _warnings(instance: Instance, prompt: Prompt, keywords: Mapping[str, Any]) -> dict[str, str]:
    """What to tell the caller if the reply is "cut" or "empty", where that would surprise."""
    warnings = {}
    if "max_tokens" not in keywords and (prompt.chat or "json_schema" in keywords):
        warnings["cut"] = (
            f"The reply was cut short by context_size, which is {instance.context_size} tokens. "
            "Shorten the prompt, load with a larger context, or give max_thinking_tokens."
        )
    elif "max_tokens" not in keywords and "regex" in keywords:
        warnings["cut"] = (
            f"The reply was cut short at {DEFAULT_MAX_TOKENS} tokens or at the context's end, and "
            "may not match its regex. Give max_tokens, or bound the regex's repeats."
        )
    tokenizer, transcript = instance.tokenizer, prompt.transcript
    is_text = transcript.typed and transcript.framed and "regex" not in keywords
    own_tokens = prompt.tokens[len(tokenizer.opening) :]
    if (
        is_text
        and tokenizer.chat_templates
        and tokenizer.controls.texts.keys().isdisjoint(own_tokens)
    ):
        warnings["empty"] = (
            "The reply is empty. This is a chat model, so give it the prompt as a message: "
            'engine.generate(engine.chat([{"role": "user", "content": "..."}])).'
        )
    return warnings
