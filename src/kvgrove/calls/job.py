"""`Job`: a reply that is being written."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from kvgrove import system
from kvgrove.calls.context import Context, Prompt
from kvgrove.calls.notices import warn_once
from kvgrove.calls.reply import Reply
from kvgrove.chat.replies.parts import Part
from kvgrove.chat.replies.reader import new_reader
from kvgrove.checks import real_number
from kvgrove.errors import CacheFull
from kvgrove.runtime.generation import Generation
from kvgrove.runtime.instance import Instance
from kvgrove.text.marked import plain

if TYPE_CHECKING:
    import asyncio

_LONG_TEXT = 2_000  # Characters. Reading more at once could hold up an event loop.


class Event(NamedTuple):
    """What a reply has gained since the last event."""

    text: str
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    parts: Sequence[Part] = ()  # Those that have become certain. They may lag behind `text`.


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
        lazy_prompt: Callable[[], Context],
        schema: Any = None,
    ) -> None:
        self._loop = instance.loop
        self._prompt = Context(instance, prompt)
        self._lazy_prompt = lazy_prompt  # The reply keeps this, and no copy of the tokens.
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
            if self._work.error is None and (warning := self._work.warning):
                warn_once(self._prompt._instance, warning)
        if (error := self._work.error) is not None:
            if isinstance(error, CacheFull) and self._work.reply:
                error.reply = self._reply
            raise error
        return self._reply

    def tokens(self) -> Iterator[int]:
        """The ids, as they come."""
        return (token for event in self._steps() for token in event.tokens)

    def parts(self) -> PartStream:
        """The thinking, the content and the tool calls, as they come. Use `for` or `async for`.

        After a prompt that `chat` did not make, all is content.
        """
        return PartStream(self)

    def __iter__(self) -> Iterator[str]:
        """The text, as it comes: whole characters, and no part of a stop string."""
        return (event.text for event in self._steps() if event.text)

    async def __aiter__(self) -> AsyncIterator[str]:
        async for event in self._asteps():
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
        """`_steps` with their parts. A last event may have only parts."""
        reader = _EventReader(self)
        yield from map(reader.read, self._steps(raises=False))
        yield from reader.finish()
        self.result()

    async def _aevents(self) -> AsyncIterator[Event]:
        """`_asteps` with their parts. A last event may have only parts."""
        from asyncio import to_thread

        reader = _EventReader(self)
        async with contextlib.aclosing(self._asteps(raises=False)) as steps:
            async for event in steps:
                is_long = len(event.text) > _LONG_TEXT
                yield await to_thread(reader.read, event) if is_long else reader.read(event)
        is_long = len(self._work.stream.text) > _LONG_TEXT
        for event in await to_thread(reader.finish) if is_long else reader.finish():
            yield event
        self.result()

    def _steps(self, *, raises: bool = True) -> Iterator[Event]:
        """An event without parts for each step that wrote a token. `raises` the job's error."""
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
        if raises:
            self.result()

    async def _asteps(self, *, raises: bool = True) -> AsyncGenerator[Event, None]:
        """Like `_steps`, but whatever is ready comes as one event."""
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
        if raises:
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
            make_context=partial(_extend, self._lazy_prompt, tuple(tokens), work.stream.remainder),
        )
        reply._chat, reply._schema = self._prompt._prompt.chat, self._schema
        return reply


class PartStream:
    """The parts of a job's reply, for `for` and for `async for`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._parts = (part for event in job._events() for part in event.parts)

    def __iter__(self) -> PartStream:
        return self

    def __next__(self) -> Part:
        return next(self._parts)

    async def __aiter__(self) -> AsyncIterator[Part]:
        async for event in self._job._aevents():
            for part in event.parts:
                yield part


class _EventReader:
    """Adds to each of a job's events the parts that its text completes."""

    def __init__(self, job: Job) -> None:
        self._chat, self._work = job._prompt._prompt.chat, job._work
        self._reader = None if self._chat is None else new_reader(self._chat.turn)

    def read(self, event: Event) -> Event:
        if self._reader is None:
            return event._replace(parts=[Part("content", event.text)] if event.text else [])
        return event._replace(parts=self._reader.push(event.text))

    def finish(self) -> list[Event]:
        """An event for the parts that only the reply's end makes certain, if there are any."""
        if self._chat is None or self._reader is None:
            return []
        cut, ending = self._work.finish_reason != "stop", self._chat.ending(self._work.stopped_by)
        parts = self._reader.finish(cut=cut, ending=ending)
        return [Event("", [], [], [], parts)] if parts else []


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
