"""`Runner`: the half of a running model that belongs to the loop's thread."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, cast

from kvgrove.backends.base import ArenaBackend, Backend, LoadedModel, RecurrentBackend
from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.lease import Lease
from kvgrove.cache.snapshots import snapshots_along
from kvgrove.cache.tree import Budget, Snapshot, Tree
from kvgrove.checkpoint.fingerprint import Fingerprint
from kvgrove.errors import CacheFull, Error, InvalidRequest
from kvgrove.runtime.request import Request


class TokenCounts(NamedTuple):
    """Running totals of tokens."""

    computed: int = 0
    cached: int = 0
    evicted: int = 0

    def plus(self, other: "TokenCounts") -> "TokenCounts":
        return TokenCounts(*map(sum, zip(self, other, strict=True)))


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


class Runner:
    """One variant's backend, its prefix tree, its tiers and its counters.

    Only the loop's thread changes it. Another thread may read it under the loop's lock.
    """

    def __init__(
        self, model: LoadedModel, backend: Backend, fingerprint: Fingerprint, budget: Budget
    ) -> None:
        state_bytes = backend.layout.snapshot_bytes
        if backend.page_bytes + state_bytes > budget.limit:
            recurrent = f", and the recurrent state {state_bytes:,}" if state_bytes else ""
            raise InvalidRequest(
                f"memory is {budget.limit:,} bytes, but one page of {PAGE_SIZE} tokens takes "
                f"{backend.page_bytes:,}{recurrent}. Load with more, such as memory='512MB'."
            )
        self.model: LoadedModel | None = model  # None once it is closed.
        self.backend, self.layout, self.fingerprint = backend, backend.layout, fingerprint
        self.tree = Tree(budget, backend.page_bytes, state_bytes)
        if isinstance(backend, ArenaBackend):
            backend.watch_free(self.tree.pages.dirty, self.tree.slots.dirty)
        self.tier: TierLink | None = None
        self.computed_tokens = self.cached_tokens = 0

    @property
    def counts(self) -> TokenCounts:
        return TokenCounts(self.computed_tokens, self.cached_tokens, self.tree.evicted_tokens)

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

    def match(self, tokens: Sequence[int], scope: Hashable) -> int:
        return self.tree.match(tokens, scope)[1]

    def resumable(self, tokens: Sequence[int], scope: Hashable, limit: int) -> int:
        """The last position up to `limit` from which memory lets a request for `tokens` start."""
        limit = min(self.match(tokens, scope), limit)
        if self.layout.snapshot_bytes:
            return max(self.snapshot_positions(tokens[:limit], scope), default=0)
        return limit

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
        self.model = None
        try:
            if self.tier is not None:
                self.tier.close()
        finally:
            self.drop_all()
            self.backend.close()

    def drop_all(self) -> None:
        """Drop all state that no request is using, pinned state too."""
        for owner in list(self.tree.pins):
            self.tree.unpin(owner)
        self.clear()

    def _snapshots(self, tokens: Sequence[int], scope: Hashable) -> Iterator[Snapshot]:
        path, cached = self.tree.match(tokens, scope)
        if cached:
            yield from snapshots_along([self.tree.roots[scope], *path], tokens, 0, cached)
