"""`Job`: a reply that is being written."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from kvgrove.api.context import reply_context
from kvgrove.api.prompts import Prompt
from kvgrove.api.reply import Reply
from kvgrove.config import real_number
from kvgrove.errors import CacheFull
from kvgrove.runtime.generation import Generation

if TYPE_CHECKING:
    import asyncio

    from kvgrove.api.engine import Engine


class Event(NamedTuple):
    """What a reply has gained since the last event."""

    text: str
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]


class Job:
    """It runs whether or not it is read, and each iteration starts from its beginning.

    Leaving its `with` block cancels it, as does a Ctrl-C while waiting for it.
    """

    def __init__(self, engine: Engine, prompt: Prompt, work: Generation) -> None:
        self._engine = engine
        self._runtime = engine._core.runtime
        self._prompt = prompt
        self._work = work
        self._reply: Reply | None = None

    def done(self) -> bool:
        return self._work.done.is_set()

    def cancel(self) -> None:
        """End it within a step. Does not wait; `result` then gives the part so far."""
        if not self.done():
            self._runtime.cancel([self._work])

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
        runtime, hurried = self._runtime, kind in (KeyboardInterrupt, GeneratorExit)
        if not hurried and not runtime.forked and not runtime.on_own_thread:
            self._work.done.wait()

    async def __aenter__(self) -> Job:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()
        await self._afinish()

    def _progress(self) -> tuple[int, int]:
        """Prompt tokens that are done, and how many there are."""
        return self._work.prompt_done, self._work.prompt_length

    def _events(self) -> Iterator[Event]:
        """One for each step that wrote a token."""
        changed, seen = threading.Event(), 0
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
        self._runtime.check_process()
        try:
            yield
        except BaseException:
            self.cancel()
            raise

    @contextlib.contextmanager
    def _listening(
        self, callback: Callable[[], None], *lists: set[Callable[[], None]]
    ) -> Iterator[None]:
        self._runtime.check_process()
        for listeners in lists:
            listeners.add(callback)
        try:
            yield
        finally:
            for listeners in lists:
                listeners.discard(callback)

    def _event(self, start: int, stop: int) -> Event:
        work = self._work
        new = slice(work.updates[start - 1][1] if start else 0, work.updates[stop - 1][1])
        text = "".join(text for text, _ in work.updates[start:stop])
        return Event(text, work.reply[new], work.logprobs[new], work.top_logprobs[new])

    def _build_reply(self) -> Reply:
        work, options = self._work, self._work.options
        safe = work.stream.safe_tokens
        tokens, with_top = work.reply[:safe], options.top_logprobs is not None
        return Reply(
            text=work.stream.text,
            tokens=tokens,
            logprobs=work.logprobs[:safe],
            finish_reason=work.finish_reason or "cancelled",
            stopped_by=work.stopped_by,
            prompt_tokens=len(self._prompt.tokens),
            cached_tokens=work.cached_tokens,
            dropped_tokens=work.dropped_tokens,
            top_logprobs=work.top_logprobs[:safe] if with_top else None,
            prompt_logprobs=[n.logprob for n in work.notes] if options.prompt_logprobs else None,
            prompt_top_logprobs=work.rivals if options.prompt_logprobs and with_top else None,
            make_context=partial(
                reply_context, self._engine, self._prompt, tuple(tokens), work.stream.remainder
            ),
        )


def _loop_event() -> tuple[asyncio.Event, Callable[[], None]]:
    """An event of the running loop, and a way to set it from another thread."""
    import asyncio  # Only async callers pay for the import.

    loop, event = asyncio.get_running_loop(), asyncio.Event()

    def notify() -> None:
        with contextlib.suppress(RuntimeError):  # The loop was closed without us.
            loop.call_soon_threadsafe(event.set)

    return event, notify
