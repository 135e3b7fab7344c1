"""A reply: a `Job` while it is being written, and a `Reply` once it is finished."""

from __future__ import annotations

import contextlib
import json
import threading
from collections import deque
from collections.abc import (
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import InitVar, dataclass, field, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from kvgrove import system
from kvgrove.calls.context import Context, Prompt, Prompts, run_each
from kvgrove.chat.conversation import Conversation
from kvgrove.chat.replies.parts import as_message
from kvgrove.chat.replies.reader import read_reply
from kvgrove.chat.replies.turn import Text
from kvgrove.checks import real_number
from kvgrove.errors import CacheFull, Closed, Error, InvalidRequest
from kvgrove.runtime.generation import Generation, Options, read_options, read_seeds
from kvgrove.runtime.instance import Instance
from kvgrove.text.marked import plain

if TYPE_CHECKING:
    import asyncio


class _Origin:
    """What a reply answers. These are no fields: one that is built or pickled may lack them."""

    _chat: Conversation | None = None
    _schema: Any = None  # A pydantic class, or `dict` for any other schema.


@dataclass
class Reply(_Origin):
    """What a generation gave: the new part, without the stop.

    Logprobs are the model's own, before temperature, penalties and constraints. The lists that
    were not asked for are None.
    """

    text: str
    tokens: list[int]
    logprobs: list[float] = field(repr=False)
    finish_reason: Literal["stop", "length", "cancelled"]
    stopped_by: str | int | None
    prompt_tokens: int
    cached_tokens: int  # Prompt tokens that were not computed for this call.
    dropped_tokens: int  # By a sliding window.
    top_logprobs: list[dict[int, float]] | None = field(repr=False)
    prompt_logprobs: list[float] | None = field(repr=False)  # From the second token on.
    prompt_top_logprobs: list[dict[int, float]] | None = field(repr=False)
    make_context: InitVar[Callable[[], Context]]

    def __post_init__(self, make_context: Callable[[], Context]) -> None:
        self._context = _LazyContext(make_context)

    @property
    def context(self) -> Context:
        """The prompt and the reply, ready to extend."""
        return self._context.get()

    @cached_property
    def message(self) -> dict[str, Any]:
        """The reply as the assistant's next message: its content, its thinking and its calls.

        Keys that would be empty are left out. After a prompt that `chat` did not make, all is
        content.
        """
        if self._chat is None:
            return as_message([Text("content", self.text)])
        return as_message(read_reply(self._chat.turn, self.text, cut=self.finish_reason != "stop"))

    @cached_property
    def parsed(self) -> Any:
        """The value of a reply under `json_schema`: an instance, if that was a pydantic class.

        It is None if there was no schema, or the reply was cut short or is a call.
        """
        if self._schema is None or self.finish_reason != "stop":
            return None
        content = self.message.get("content", "")
        try:
            value = json.loads(content)
        except ValueError:  # A stop string ended it early.
            return None
        return value if self._schema is dict else self._schema.model_validate_json(content)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle keeps the message, since reading one needs the model's tokenizer."""
        state = self.__dict__ | ({} if self._chat is None else {"message": self.message})
        return {key: value for key, value in state.items() if key != "_chat"}


class _LazyContext:
    """A reply's context. It needs the engine, so a copy shares it and a pickle leaves it."""

    def __init__(self, make: Callable[[], Context] | None = None) -> None:
        self._make = None if make is None else cache(make)

    def get(self) -> Context:
        if self._make is None:
            raise Error("A reply that was pickled has no context. Add its tokens to the prompt's.")
        return self._make()

    def __deepcopy__(self, memo: object) -> _LazyContext:
        return self

    def __reduce__(self) -> tuple[type[_LazyContext], tuple[()]]:
        return _LazyContext, ()


class Event(NamedTuple):
    """What a reply has gained since the last event."""

    text: str
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]


class Job:
    """A reply that is being written. Iterate over it for the text, or wait for its `result`.

    It runs whether or not it is read, and each iteration starts from its beginning. Leaving its
    `with` block cancels it, as does a Ctrl-C while waiting for it.
    """

    def __init__(
        self,
        instance: Instance,
        prompt: Prompt,
        work: Generation,
        recall: Callable[[], Context],
        schema: Any = None,
    ) -> None:
        self._loop = instance.loop
        self._prompt = Context(instance, prompt)
        self._recall = recall  # The prompt for the reply to keep, without a copy of its tokens.
        self._work = work
        self._schema = schema
        self._reply: Reply | None = None

    def done(self) -> bool:
        return self._work.done.is_set()

    def cancel(self) -> None:
        """End it within a step. Does not wait; `result` then gives the part so far."""
        if not self.done():
            self._loop.cancel([self._work])

    def result(self, timeout: float | None = None) -> Reply:
        """Wait for the reply. After `timeout` seconds, raise TimeoutError and let it run on."""
        if timeout is not None and timeout != float("inf"):
            timeout = min(real_number("timeout", timeout), threading.TIMEOUT_MAX)
        else:
            timeout = None
        with self._waiting():
            finished = self._work.done.wait(timeout)
        if not finished:
            raise TimeoutError(
                f"The reply is not finished after {timeout:g} s. It is still running."
            )
        if self._reply is None:
            self._reply = self._build_reply()
        if (error := self._work.error) is not None:
            if isinstance(error, CacheFull) and self._work.reply:
                error.reply = self._reply
            raise error
        return self._reply

    def tokens(self) -> Iterator[int]:
        """The ids, as they come."""
        return (token for event in self._events() for token in event.tokens)

    def __iter__(self) -> Iterator[str]:
        """The text, as it comes: whole characters, and no part of a stop string."""
        return (event.text for event in self._events() if event.text)

    async def __aiter__(self) -> AsyncIterator[str]:
        async for event in self._aevents():
            if event.text:
                yield event.text

    def __await__(self) -> Generator[Any, None, Reply]:
        return self._aresult().__await__()

    def __enter__(self) -> Job:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.cancel()
        loop, hurried = self._loop, kind in (KeyboardInterrupt, GeneratorExit)
        if not hurried and not loop.forked and not loop.on_own_thread:
            self._work.done.wait()

    async def __aenter__(self) -> Job:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()
        await self._afinish()

    def _events(self) -> Iterator[Event]:
        """One for each step that wrote a token."""
        changed, seen = system.Event(), 0
        with self._listening(changed.set, self._work.on_update, self._work.on_done):
            while True:
                changed.clear()
                finished, count = self.done(), len(self._work.updates)
                for index in range(seen, count):
                    yield self._event(index, index + 1)
                seen = count
                if finished:
                    break
                with self._waiting():
                    changed.wait()
        self.result()

    async def _aevents(self) -> AsyncIterator[Event]:
        """Whatever is ready comes as one event."""
        changed, notify = _loop_event()
        seen = 0
        with self._listening(notify, self._work.on_update, self._work.on_done):
            while True:
                changed.clear()
                finished, count = self.done(), len(self._work.updates)
                if count > seen:
                    yield self._event(seen, count)
                seen = count
                if finished:
                    break
                with self._waiting():
                    await changed.wait()
        self.result()

    async def _afinish(self) -> None:
        finished, notify = _loop_event()
        with self._listening(notify, self._work.on_done), self._waiting():
            if not self.done():
                await finished.wait()

    async def _aresult(self) -> Reply:
        await self._afinish()
        return self.result()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """A wait that is interrupted, by Ctrl-C or by cancelling its task, cancels the job."""
        self._loop.check_process()
        try:
            yield
        except BaseException:
            self.cancel()
            raise

    @contextlib.contextmanager
    def _listening(
        self, callback: Callable[[], None], *lists: set[Callable[[], None]]
    ) -> Iterator[None]:
        self._loop.check_process()
        for listeners in lists:
            listeners.add(callback)
        try:
            yield
        finally:
            for listeners in lists:
                listeners.discard(callback)

    def _event(self, start: int, stop: int) -> Event:
        work = self._work
        new = slice(work.updates[start - 1] if start else 0, work.updates[stop - 1])
        text = "".join(work.update_texts[start:stop])
        return Event(text, work.reply[new], work.logprobs[new], work.top_logprobs[new])

    def _build_reply(self) -> Reply:
        work, options, scorer = self._work, self._work.options, self._work.scorer
        safe = work.stream.safe_tokens
        tokens, with_top = work.reply[:safe], options.top_logprobs is not None
        reply = Reply(
            text=work.stream.text,
            tokens=tokens,
            logprobs=work.logprobs[:safe],
            finish_reason=work.finish_reason or "cancelled",
            stopped_by=work.stopped_by,
            prompt_tokens=len(self._prompt),
            cached_tokens=work.cached_tokens,
            dropped_tokens=work.dropped_tokens,
            top_logprobs=work.top_logprobs[:safe] if with_top else None,
            prompt_logprobs=[each.logprob for each in scorer.scored] if scorer else None,
            prompt_top_logprobs=scorer.top if scorer and with_top else None,
            make_context=partial(_extend, self._recall, tuple(tokens), work.stream.remainder),
        )
        reply._chat, reply._schema = self._prompt._prompt.chat, self._schema
        return reply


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
            recall = prompts.recall(index, prompt)
            is_chat = prompt.transcript.typed and not prompt.transcript.framed
            own = _for_chat(instance, prompt.chat, options, keywords) if prompt.chat else options
            for n in range(samples):
                work = Generation(instance, prompt.tokens, prompt.scope, own, seed, n)
                work.goes_on = len(prompts) == 1 or is_chat
                yield Job(instance, prompt, work, recall, schema)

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


def _extend(prompt: Callable[[], Context], tokens: Sequence[int], remainder: str) -> Context:
    """The prompt, the generated tokens, and the text before a stop inside the next token."""
    start = prompt()
    rest = start._instance.tokenizer.encode_continuation(plain(remainder)) if remainder else []
    return start._with(start._prompt.transcript.add_ids([*tokens, *rest]))


def _loop_event() -> tuple[asyncio.Event, Callable[[], None]]:
    """An event of the running loop, and a way to set it from another thread."""
    import asyncio  # Only async callers pay for the import.

    loop, event = asyncio.get_running_loop(), asyncio.Event()

    def notify() -> None:
        with contextlib.suppress(RuntimeError):  # The loop was closed without us.
            loop.call_soon_threadsafe(event.set)

    return event, notify
