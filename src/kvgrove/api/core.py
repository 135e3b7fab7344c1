"""The private inside of an Engine, which contexts, scores, templates and saved state build on."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakMethod

import numpy as np
from numpy.typing import NDArray

from kvgrove.batch import PAGE_SIZE
from kvgrove.cache import views
from kvgrove.cache.views import Branch, Probe
from kvgrove.checkpoint.fingerprint import Fingerprint
from kvgrove.errors import ContextOverflow, Error
from kvgrove.runtime.lane import Lane, TierCounts
from kvgrove.runtime.thread import Closed, Runtime
from kvgrove.runtime.work import Picking, Pinning, Work
from kvgrove.sampling.constraint import Grammars
from kvgrove.text.tokenizer import Tokenizer

__all__ = ["Branch", "Core", "Counters", "Evaluation", "Pin", "Probe", "Query", "Setup"]


class Query(NamedTuple):
    """`picks` has the ids to score after each of the last `len(picks)` tokens."""

    tokens: Sequence[int]
    scope: Hashable = None
    picks: Sequence[Sequence[int]] = ()


class Evaluation(NamedTuple):
    logprobs: list[NDArray[np.float32]]  # Like the picks.
    greedy: list[tuple[int, float]]  # The likeliest id at each of those places, and its logprob.
    cached_tokens: int


class Counters(NamedTuple):
    waiting: int
    running: int
    memory_hits: int  # In tokens.
    disk_hits: int
    shared_hits: int
    tier_failures: dict[tuple[str, str], int]  # By tier and cause.


@dataclass(frozen=True)
class Setup:
    """The facts of an engine or of a variant."""

    name: str
    runtime: Runtime
    tokenizer: Tokenizer
    grammars: Grammars
    vocab_size: int
    context_size: int
    eos_ids: frozenset[int]
    speculate: bool
    exact: bool
    weights_check: "WeakMethod[Callable[[], None]]"  # Weak: a closed engine holds no weights.


class Pin:
    """Keeps a context's state in memory until it is released, or its `with` block ends."""

    def __init__(self, core: "Core", work: Pinning) -> None:
        self._core = core
        self._work = work

    def release(self) -> None:
        self._release(wait=True)

    def __enter__(self) -> "Pin":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self._release(wait=kind is not GeneratorExit)

    def _release(self, wait: bool) -> None:
        """The collector may end a generator on any thread, and under any lock."""
        lane, runtime = self._core.lane, self._core.runtime
        if not wait or runtime.on_own_thread:
            runtime.post(lambda: lane.unpin(self._work))
        elif not runtime.forked:
            with contextlib.suppress(Closed):
                runtime.call(lane, lambda: lane.unpin(self._work))


class Core:
    """Every method is thread-safe. A scope is a str, None, or a private hashable object."""

    page_size = PAGE_SIZE

    def __init__(self, setup: Setup, lane: Lane, fingerprint: Fingerprint) -> None:
        self.setup = setup
        self.lane = lane
        self.fingerprint = fingerprint
        self.name = setup.name
        self.runtime = setup.runtime
        self.tokenizer = setup.tokenizer
        self.grammars = setup.grammars
        self.vocab_size = setup.vocab_size
        self.context_size = setup.context_size
        self.eos_ids = setup.eos_ids
        self.kv = lane.backend.kv
        self._watching = threading.local()

    def check_open(self) -> None:
        self.runtime.check_process()
        if self.lane.closed:
            raise Closed

    def check_weights(self) -> None:
        """Raise StateError if the caller has changed the weights of a model that was lent to us."""
        if check := self.setup.weights_check():
            check()

    def check_length(self, length: int, subject: str = "The prompt") -> None:
        if length > self.context_size:
            raise ContextOverflow(
                f"{subject} has {length} tokens, but context_size is {self.context_size}. "
                "Shorten it, or generate with overflow='slide'."
            )

    def submit(self, works: Sequence[Work]) -> None:
        """Start all of `works`, or none if one can never fit."""
        self.check_open()
        for index, work in enumerate(works):
            self.check_length(len(work.tokens))
            with self.runtime.lock:
                if not self.lane.tree.can_ever_hold(work.tokens, work.scope):
                    error = self.lane.too_large(len(work.tokens))
                    raise type(error)(f"Prompt {index}: {error}") if len(works) > 1 else error
        self.runtime.submit(works)
        if watcher := getattr(self._watching, "callback", None):
            watcher(lambda: self.runtime.cancel(works, Error("The request was cancelled.")))

    def run(self, works: Sequence[Work], wait: Callable[[int], object] | None = None) -> None:
        """Submit `works` and `wait` for each, by index. A failure or a Ctrl-C cancels them all."""
        try:
            self.submit(works)
            for index, work in enumerate(works):
                if wait is None:
                    _wait_for_result(work)
                else:
                    wait(index)
        except BaseException:
            self.runtime.cancel(works)
            raise

    @contextlib.contextmanager
    def on_submit(self, callback: Callable[[Callable[[], None]], object]) -> Iterator[None]:
        """Give `callback` a way to cancel each batch that this thread submits inside the block."""
        self._watching.callback = callback
        try:
            yield
        finally:
            self._watching.callback = None

    def evaluate(self, queries: Sequence[Query]) -> list[Evaluation]:
        """Run the queries as one batch. One with no picks only prefills."""
        works = [Picking(self.lane, query.tokens, query.scope, query.picks) for query in queries]
        self.run(works)
        return [Evaluation(work.logprobs, work.greedy, work.cached_tokens) for work in works]

    def pin(self, tokens: Sequence[int], scope: Hashable) -> Pin:
        """Computes what is missing."""
        work = Pinning(self.lane, tokens, scope)
        try:
            self.run([work])
            return Pin(self, work)
        except BaseException:
            self.runtime.post(lambda: self.lane.unpin(work))
            raise

    def probe(self, tokens: Sequence[int], scope: Hashable) -> Probe:
        self.check_open()
        with self.runtime.lock:
            probe = views.probe(self.lane.tree, tokens, scope)
        if self.lane.tier is not None:
            probe.stored = self.lane.tier.stored(tokens, scope)
        return probe

    def snapshot(self, scope: Hashable, limit: int) -> list[Branch]:
        """At most `limit` branches of the scope's tree."""
        self.check_open()
        with self.runtime.lock:
            pins = [
                (node, len(owner.tokens))
                for owner, node in self.lane.pins.items()
                if isinstance(owner, Pinning)
            ]
            return views.snapshot(self.lane.tree, scope, limit, pins)

    def counters(self) -> Counters:
        self.check_open()
        scheduler, lane = self.runtime.stepper.scheduler, self.lane
        with self.runtime.lock:
            tiers = self.tier_counts()
            disk, shared = (tiers[t].hit_tokens if t in tiers else 0 for t in ("disk", "shared"))
            queues = len(scheduler.waiting), len(scheduler.running)
            memory = max(lane.cached_tokens - disk - shared, 0)
        failures = {
            (tier, cause): count
            for tier, counts in tiers.items()
            for cause, count in counts.failures.items()
        }
        return Counters(*queues, memory, disk, shared, failures)

    def tier_counts(self) -> dict[str, TierCounts]:
        return {} if self.lane.tier is None else self.lane.tier.counts()

    def read_kv(
        self, tokens: Sequence[int], scope: Hashable, start: int, stop: int
    ) -> NDArray[np.uint16]:
        return self.runtime.call(self.lane, lambda: self.lane.read_kv(tokens, scope, start, stop))

    def write_kv(
        self, tokens: Sequence[int], scope: Hashable, start: int, state: NDArray[np.uint16]
    ) -> bool:
        return self.runtime.call(self.lane, lambda: self.lane.write_kv(tokens, scope, start, state))

    def drop_scope(self, scope: Hashable) -> None:
        """Does not wait."""
        self.runtime.post(lambda: self.lane.tree.drop_scope(scope))


def _wait_for_result(work: Work) -> None:
    work.done.wait()
    if work.error is not None:
        raise work.error
    if work.cancelled:
        raise Closed
