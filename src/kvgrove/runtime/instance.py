"""`Instance`: the running model behind an `Engine`."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from datetime import date
from typing import TypeVar

from kvgrove.backends.base import LoadedModel, Variant
from kvgrove.cache import views
from kvgrove.errors import Closed, ContextOverflow, Error
from kvgrove.grammar.constraint import Grammars
from kvgrove.runtime.loop import Loop
from kvgrove.runtime.runner import Runner, Stored, TierCounts, TierLink
from kvgrove.runtime.work import Pinning, Work
from kvgrove.text.tokenizer import Tokenizer

T = TypeVar("T")
W = TypeVar("W", bound=Work)

# A call keeps this many steps' worth of sequences queued, so that a slow one leaves no row empty.
_WINDOW_STEPS = 4
_WINDOW_TOKENS_A_ROW = 16384  # Each request holds its own list of tokens.


class Instance:
    """One variant of a model as its callers see it. Any thread may use it to run requests.

    Its `runner` has the cache. A scope is a str, None, or a private hashable object.
    """

    def __init__(
        self,
        name: str,
        model: LoadedModel,
        variant: Variant,
        loop: Loop,
        speculate: bool,
        open_tier: Callable[[Runner, Loop], TierLink | None] = lambda *_: None,
        grammars: Grammars | None = None,
        today: date | None = None,
    ) -> None:
        self.name, self.variant, self.loop, self.speculate = name, variant, loop, speculate
        self.today = today  # The date that `load` was given for chat templates.
        # These outlive `model`, so that a closed engine holds no weights.
        self.tokenizer, self.vocab_size = model.tokenizer, model.vocab_size
        if variant.adapter is not None and variant.adapter.chat_template is not None:
            self.tokenizer = _with_template(model.tokenizer, variant.adapter.chat_template)
        self.differences = variant.differences(model.layer_count)
        self.eos_ids, self.exact, self.kernels = model.eos_ids, model.exact, model.kernels
        self.grammars = grammars or Grammars(model.tokenizer, model.vocab_size, model.eos_ids)
        self.backend, self.context_size, own = model.open(variant, loop.budget.limit)
        parts = {"tokenizer": model.tokenizer.digest, **variant.fingerprint_parts()}
        self.fingerprint = own.with_parts(parts)
        self.runner = Runner(model, self.backend, self.fingerprint, loop.budget, loop.chunk_size)
        self.tree, self.layout = self.runner.tree, self.runner.layout
        self.window = _WINDOW_STEPS * self.backend.max_rows  # Sequences worth having in flight.
        loop.scheduler.max_rows = self.backend.max_rows
        # A weak reference to the Engine, which closes when it is collected. Contexts and jobs
        # take a strong one from here.
        self.owner: Callable[[], object] = lambda: None
        self._version = model.watch and model.watch()
        self._watching = threading.local()
        self._open_tier = open_tier
        self.runner.tier = open_tier(self.runner, loop)

    @property
    def closed(self) -> bool:
        return self.runner.model is None

    @property
    def model(self) -> LoadedModel:
        if (model := self.runner.model) is None:
            raise Closed
        return model

    def start(self) -> Instance:
        """Join the loop."""
        self.call(lambda: self.loop.runners.setdefault(self.tree, self.runner))
        return self

    def vary(self, variant: Variant) -> Instance:
        """Another instance on the same weights, loop and budget."""
        shared = self.loop, self.speculate, self._open_tier, self.grammars, self.today
        return Instance(self.name, self.model, variant, *shared).start()

    def check_open(self) -> None:
        self.loop.check_process()
        if self.closed:
            raise Closed

    def check_length(self, length: int, subject: str = "The prompt", remedy: str = "") -> None:
        if length > self.context_size:
            raise ContextOverflow(
                f"{subject} has {length} tokens, but context_size is {self.context_size}. "
                f"Shorten it{remedy and ', ' + remedy}, or load with a larger context_size if the "
                "model allows one."
            )

    def submit(self, works: Sequence[Work], first: int = 0) -> None:
        """Start all of `works`, or none if one can never fit. Errors number them from `first`."""
        self.check_open()
        if (watch := self.model.watch) and (version := watch()) != self._version:
            self._forget(version)
        for index, work in enumerate(works, first):
            self.check_length(len(work.tokens))
            with self.loop.lock:
                if not self.tree.can_ever_hold(work.tokens, work.scope):
                    error = self.runner.too_large(len(work.tokens))
                    is_batch = first + len(works) > 1
                    raise type(error)(f"Prompt {index}: {error}") if is_batch else error
        with self.cancelling(works):
            self.loop.submit(works)
            if watcher := getattr(self._watching, "callback", None):
                watcher(lambda: self.loop.cancel(works, Error("The request was cancelled.")))

    def run(self, works: Iterable[Work]) -> None:
        """Run `works` and wait for them. A failure or a Ctrl-C cancels them all."""
        for _ in self.each(works):
            pass

    def each(self, works: Iterable[W]) -> Iterator[W]:
        """Run `works`, a window of them at a time, and give them in order as they finish.

        It raises the first error. What is in flight then, or when the caller leaves, is cancelled.
        """
        self.check_open()
        source, submitted = iter(works), 0
        window: deque[tuple[W, int]] = deque()
        most_tokens, tokens = self.window // _WINDOW_STEPS * _WINDOW_TOKENS_A_ROW, 0
        try:
            while True:
                # In bulk, so that the scheduler sees the prefixes that they share.
                if 2 * len(window) <= self.window and 2 * tokens <= most_tokens:
                    fresh = []
                    for work in source:
                        fresh.append(work)
                        window.append((work, len(work.tokens)))
                        tokens += len(work.tokens)
                        if len(window) >= self.window or tokens >= most_tokens:
                            break
                    if fresh:
                        self.submit(fresh, submitted)
                        submitted += len(fresh)
                    del fresh
                if not window:
                    return
                work = window[0][0]
                work.done.wait()
                if work.error is not None or work.cancelled:
                    raise work.error or Closed
                tokens -= window.popleft()[1]
                yield work
        except BaseException:
            self.loop.cancel([work for work, _ in window])
            raise

    @contextlib.contextmanager
    def cancelling(self, works: Sequence[Work]) -> Iterator[None]:
        """A block in which any exception cancels `works`."""
        try:
            yield
        except BaseException:
            self.loop.cancel(works)
            raise

    @contextlib.contextmanager
    def on_submit(self, callback: Callable[[Callable[[], None]], object]) -> Iterator[None]:
        """Give `callback` a way to cancel each batch that this thread submits inside the block."""
        self._watching.callback = callback
        try:
            yield
        finally:
            self._watching.callback = None

    def pin(self, tokens: Sequence[int], scope: Hashable) -> Pin:
        """Compute what is missing of `tokens`, and keep it from eviction."""
        work = Pinning(self.tree, tokens, scope)
        try:
            self.run([work])
            return Pin(self, work)
        except BaseException:
            self.loop.post(lambda: self.tree.unpin(work))
            raise

    def probe(self, tokens: Sequence[int], scope: Hashable) -> views.Probe:
        """How much of `tokens` memory has, and what follows it there."""
        self.check_open()
        with self.loop.lock:
            resumable = self.runner.resumable(tokens, scope, len(tokens) - 1)
            return views.probe(self.tree, tokens, scope, resumable)

    def stored(self, tokens: Sequence[int], scope: Hashable, resumed: int) -> Stored:
        tier = self.runner.tier
        return Stored() if tier is None else tier.stored(tokens, scope, resumed)

    def branches(self, scope: Hashable, limit: int) -> list[views.Branch]:
        """At most `limit` branches of the scope's tree."""
        self.check_open()
        with self.loop.lock:
            owners = self.tree.pins.items()
            pins = [(end, len(by.tokens)) for by, end in owners if isinstance(by, Pinning)]
            return views.branches(self.tree, scope, limit, pins)

    def clear(self) -> None:
        """Drop the state that is not pinned or in use, and all of a draft model's."""

        def clear_both() -> None:
            self.runner.clear()
            if self.loop.drafter is not None:
                self.loop.drafter.clear()

        self.call(clear_both)

    def tier_counts(self) -> dict[str, TierCounts]:
        return {} if self.runner.tier is None else self.runner.tier.counts()

    def call(self, function: Callable[[], T]) -> T:
        """Run `function` on the loop's thread, and wait for it. Raises if closed by then."""

        def if_open() -> T:
            self.check_open()
            return function()

        return self.loop.call(if_open)

    def _forget(self, version: object) -> None:
        """The model has changed, so drop all state, pinned too, once what runs has ended."""

        def drop() -> list[Work]:
            busy = [work for work in self.loop.works if work.tree is self.tree]
            if not busy and version != self._version:
                self.runner.drop_all()
                self._version = version
            return busy if version != self._version else []

        while busy := self.call(drop):
            busy[-1].done.wait()


def _with_template(tokenizer: Tokenizer, template: str) -> Tokenizer:
    """A tokenizer with this chat template. The given one, which others share, stays as it is."""
    if template == tokenizer.chat_templates.get("default"):
        return tokenizer
    own = copy.copy(tokenizer)
    own.controls = copy.copy(tokenizer.controls)
    own.controls.texts = dict(own.controls.texts)
    own.replace_chat_template(template)
    return own


class Pin:
    """Keeps a context's state in memory until it is released, or its `with` block ends."""

    def __init__(self, instance: Instance, work: Pinning) -> None:
        self._instance = instance
        self._work = work

    def release(self) -> None:
        self._release(wait=True)

    def __enter__(self) -> Pin:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self._release(wait=kind is not GeneratorExit)

    def _release(self, wait: bool) -> None:
        """Unpin. The collector may end a generator under any lock, so that must not wait."""
        tree, loop = self._instance.tree, self._instance.loop
        if not wait or loop.on_own_thread:
            loop.post(lambda: tree.unpin(self._work))
        elif not loop.forked:
            with contextlib.suppress(Closed):
                loop.call(lambda: tree.unpin(self._work))
