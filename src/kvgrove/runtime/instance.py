"""`Instance`: the running model behind an `Engine`."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol, TypeVar, cast

from kvgrove.backends.base import ArenaBackend, LoadedModel, RecurrentBackend, Variant
from kvgrove.batch import PAGE_SIZE
from kvgrove.cache import views
from kvgrove.cache.lease import Lease
from kvgrove.cache.snapshots import snapshots_along
from kvgrove.cache.tree import Snapshot, Tree
from kvgrove.errors import CacheFull, Closed, ContextOverflow, Error, InvalidRequest
from kvgrove.grammar.constraint import Grammars
from kvgrove.runtime.loop import Loop
from kvgrove.runtime.scheduler import Request
from kvgrove.runtime.work import Pinning, Work

T = TypeVar("T")
W = TypeVar("W", bound=Work)

# A call keeps this many steps' worth of sequences queued, so that a slow one leaves no row empty.
_WINDOW_STEPS = 4
_WINDOW_TOKENS_A_ROW = 16384  # Each request holds its own list of tokens.


class TierCounts(NamedTuple):
    hit_tokens: int
    failures: Mapping[str, int]  # By cause.


class Stored(NamedTuple):
    """What the tiers hold of some tokens."""

    matched: int = 0  # Leading tokens.
    resumable: int = 0  # Where a request for the next token could start with their help, or 0.


class TierLink(Protocol):
    """State outside memory. `counts`, `stored` and `flush` are called off the loop's thread."""

    def counts(self) -> dict[str, TierCounts]:
        """Running totals, for "disk" and for "shared" where there is such a tier."""

    def ready(self, request: Request) -> bool:
        """Asked before each admission. May install state; after False, it must wake the loop."""

    def computed(self, request: Request, start: int, stop: int) -> None:
        """The state of `request.tokens[:stop]` is cached, and from `start` on it is new."""

    def finished(self, request: Request) -> None:
        """The request ends, or slides to other tokens. If it has a lease, that is still held."""

    def stored(self, tokens: Sequence[int], scope: Hashable, resumed: int) -> Stored:
        """What the tier holds, for a request that memory lets start at `resumed`."""

    def flush(self) -> None:
        """Wait until what has been computed is written, or the tier is stuck."""

    def close(self) -> None:
        """Hand over the rest. For the loaded engine, which closes last, wait as `flush` does."""


class Instance:
    """One variant of a model at work: its backend, its prefix tree and its counters.

    Any thread may call the methods down to `call`. Those after it are for the loop's thread.
    A scope is a str, None, or a private hashable object.
    """

    def __init__(
        self,
        name: str,
        model: LoadedModel,
        variant: Variant,
        loop: Loop,
        speculate: bool,
        open_tier: Callable[[Instance], TierLink | None] = lambda _: None,
        grammars: Grammars | None = None,
    ) -> None:
        self.name, self.variant, self.loop, self.speculate = name, variant, loop, speculate
        # These outlive `model`, so that a closed engine holds no weights.
        self.tokenizer, self.vocab_size = model.tokenizer, model.vocab_size
        self.eos_ids, self.exact, self.kernels = model.eos_ids, model.exact, model.kernels
        self.grammars = grammars or Grammars(model.tokenizer, model.vocab_size, model.eos_ids)
        self.backend, self.context_size, own = model.open(variant, loop.budget.limit)
        state_bytes = self.backend.layout.snapshot_bytes
        if self.backend.page_bytes + state_bytes > loop.budget.limit:
            recurrent = f", and the recurrent state {state_bytes:,}" if state_bytes else ""
            raise InvalidRequest(
                f"memory is {loop.budget.limit:,} bytes, but one page of {PAGE_SIZE} tokens takes "
                f"{self.backend.page_bytes:,}{recurrent}. Load with more, such as memory='512MB'."
            )
        parts = {"tokenizer": model.tokenizer.digest, "layers": _describe(variant.layers)}
        if variant.adapter is not None:
            parts["adapter"] = variant.adapter.digest
        self.fingerprint = own.with_parts(parts)
        self.layout = self.backend.layout
        self.window = _WINDOW_STEPS * self.backend.max_rows  # Sequences worth having in flight.
        loop.scheduler.max_rows = self.backend.max_rows
        self.tree = Tree(loop.budget, self.backend.page_bytes, state_bytes)
        if isinstance(self.backend, ArenaBackend):
            self.backend.watch_free(self.tree.pages.dirty, self.tree.slots.dirty)
        self.computed_tokens = self.cached_tokens = 0
        # A weak reference to the Engine, which closes when it is collected. Contexts and jobs
        # take a strong one from here.
        self.owner: Callable[[], object] = lambda: None
        self._model: LoadedModel | None = model
        self._version = model.watch and model.watch()
        self._watching = threading.local()
        self._open_tier = open_tier
        self.tier = open_tier(self)

    @property
    def closed(self) -> bool:
        return self._model is None

    @property
    def model(self) -> LoadedModel:
        if (model := self._model) is None:
            raise Closed
        return model

    def start(self) -> Instance:
        """Join the loop."""
        return self.call(lambda: self.loop.instances.setdefault(self.tree, self))

    def vary(self, variant: Variant) -> Instance:
        """Another instance on the same weights, loop and budget."""
        shared = self.loop, self.speculate, self._open_tier, self.grammars
        return Instance(self.name, self.model, variant, *shared).start()

    def check_open(self) -> None:
        self.loop.check_process()
        if self.closed:
            raise Closed

    def check_length(self, length: int, subject: str = "The prompt", remedy: str = "") -> None:
        if length > self.context_size:
            raise ContextOverflow(
                f"{subject} has {length} tokens, but context_size is {self.context_size}. "
                f"Shorten it{remedy and ', or ' + remedy}."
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
                    error = self.too_large(len(work.tokens))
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
            return views.probe(self.tree, tokens, scope)

    def stored(self, tokens: Sequence[int], scope: Hashable, resumed: int) -> Stored:
        return Stored() if self.tier is None else self.tier.stored(tokens, scope, resumed)

    def replayed(self, tokens: Sequence[int], scope: Hashable) -> int:
        """How many cached tokens before the last a request would compute again, for its state."""
        if not self.tree.slots.size or not tokens:
            return 0
        with self.loop.lock:
            limit = min(self.match(tokens, scope), len(tokens) - 1)
            return limit - max(self.snapshot_positions(tokens[:limit], scope), default=0)

    def branches(self, scope: Hashable, limit: int) -> list[views.Branch]:
        """At most `limit` branches of the scope's tree."""
        self.check_open()
        with self.loop.lock:
            owners = self.tree.pins.items()
            pins = [(end, len(by.tokens)) for by, end in owners if isinstance(by, Pinning)]
            return views.branches(self.tree, scope, limit, pins)

    def tier_counts(self) -> dict[str, TierCounts]:
        return {} if self.tier is None else self.tier.counts()

    def too_large(self, tokens: int) -> CacheFull:
        budget = self.tree.budget
        room = max(budget.limit - budget.pinned - self.tree.slots.size, 0)
        room = room // self.tree.page_bytes * PAGE_SIZE
        beside = f" beside the {budget.pinned:,} that are pinned" if budget.pinned else ""
        return CacheFull(
            f"The state of {tokens:,} tokens does not fit: memory is {budget.limit:,} bytes, which "
            f"hold {room:,} tokens{beside}. Load with more memory"
            f"{', release a pin' if budget.pinned else ''} or use fewer tokens."
        )

    def call(self, function: Callable[[], T]) -> T:
        """Run `function` on the loop's thread, and wait for it. Raises if closed by then."""

        def if_open() -> T:
            self.check_open()
            return function()

        return self.loop.call(if_open)

    def match(self, tokens: Sequence[int], scope: Hashable) -> int:
        return self.tree.match(tokens, scope)[1]

    def read_state(self, tokens: Sequence[int], scope: Hashable, start: int = 0) -> memoryview:
        """The state of `tokens` from `start` on, which must be cached."""
        path, cached = self.tree.match(tokens, scope)
        if cached < len(tokens):
            raise Error(
                f"Only {cached} of {len(tokens)} tokens to read are cached. Pin them first."
            )
        return self.backend.read_state([node.page for node in path], range(start, cached))

    def write_state(
        self, tokens: Sequence[int], scope: Hashable, start: int, runs: Sequence[memoryview]
    ) -> int:
        """Cache the state of `runs` of tokens that follow each other from `start` on.

        Returns the position where it ends, or 0 if the tokens before `start` are not cached. What
        is cached already stays as it is. Raises CacheFull if the rest does not fit now.
        """
        size = self.layout.bytes_per_token  # 0 if all layers are recurrent: any runs hold all.
        counts = [len(run) // size if size else 0 for run in runs]
        tokens = tokens[: start + sum(counts)] if size else tokens
        with contextlib.closing(Lease(self.tree, scope)) as lease:
            lease.follow(tokens)
            if lease.length < start:
                return 0
            if not lease.reserve(len(tokens)):
                raise self.too_large(len(tokens))
            if lease.copy is not None:
                self.backend.copy_page(*lease.copy)
            for run, count in zip(runs, counts, strict=True):
                missing = range(max(start, lease.length), min(start + count, len(tokens)))
                self.backend.write_state(lease.pages, missing, run, start)
                start += count
            lease.commit(tokens, len(tokens))
        return len(tokens)

    def snapshot_positions(self, tokens: Sequence[int], scope: Hashable) -> list[int]:
        """In rising order. The snapshot at p is the recurrent state after `tokens[:p]`."""
        return [snapshot.position for snapshot in self._snapshots(tokens, scope)][::-1]

    def read_snapshot(self, tokens: Sequence[int], scope: Hashable) -> memoryview:
        """The snapshot after all of `tokens`, which must be there."""
        snapshot = next(self._snapshots(tokens, scope), None)
        if snapshot is None or snapshot.position < len(tokens):
            raise Error(f"There is no snapshot after these {len(tokens)} tokens.")
        return cast(RecurrentBackend, self.backend).read_snapshot(snapshot.page)

    def write_snapshot(self, tokens: Sequence[int], scope: Hashable, state: memoryview) -> bool:
        """Cache the snapshot after `tokens`. False if they are not cached, or it does not fit."""
        slots, full = self.tree.slots, len(tokens) // PAGE_SIZE
        with contextlib.closing(Lease(self.tree, scope)) as lease:
            lease.follow(tokens)
            if not 0 < len(tokens) <= lease.length or slots.size > self.tree.budget.available:
                return False
            slot = slots.take()
            try:
                cast(RecurrentBackend, self.backend).write_snapshot(slot, state)
            except BaseException:
                slots.give_back(slot)
                raise
            tail = tuple(tokens[full * PAGE_SIZE :])
            self.tree.add_snapshot(lease.nodes[full], tail, len(tokens), slot)
        return True

    def clear(self) -> None:
        self.tree.clear()
        self.trim(slack=0)

    def trim(self, slack: int, idle: bool = True) -> None:
        """Give the memory of free pages and slots back. Never between a plan and its launch."""
        pages, slots, budget = self.tree.pages, self.tree.slots, self.tree.budget
        if len(pages.dirty) * pages.size > slack:
            self.backend.release_pages(pages.dirty)
            pages.dirty.clear()
        # One slot is larger than the slack, and a busy loop will soon need it again.
        spare = 0 if idle else budget.limit - budget.used
        if len(slots.dirty) * slots.size > max(slack, spare):
            cast(RecurrentBackend, self.backend).release_snapshots(slots.dirty)
            slots.dirty.clear()

    def free(self) -> None:
        """Finish writing to the tiers, and let go of the pages and the weights."""
        self._model = None
        try:
            if self.tier is not None:
                self.tier.close()
        finally:
            self._drop_all()
            self.backend.close()

    def _forget(self, version: object) -> None:
        """The model has changed, so drop all state, pinned too, once what runs has ended."""

        def drop() -> list[Work]:
            busy = [work for work in self.loop.works if work.tree is self.tree]
            if not busy and version != self._version:
                self._drop_all()
                self._version = version
            return busy if version != self._version else []

        while busy := self.call(drop):
            busy[-1].done.wait()

    def _drop_all(self) -> None:
        for owner in list(self.tree.pins):
            self.tree.unpin(owner)
        self.clear()

    def _snapshots(self, tokens: Sequence[int], scope: Hashable) -> Iterator[Snapshot]:
        path, cached = self.tree.match(tokens, scope)
        if cached:
            yield from snapshots_along([self.tree.roots[scope], *path], tokens, 0, cached)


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


def _describe(layers: Sequence[int]) -> str:
    """Like "0-19,10-29"."""
    runs = (
        [layer for _, layer in run]
        for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])
    )
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
