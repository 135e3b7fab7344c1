"""`Runner`: one variant's backend and cache, which only the loop's thread changes."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol, cast

from kvgrove.backends.base import (
    ArenaBackend,
    Backend,
    LoadedModel,
    Pages,
    RecurrentBackend,
    WindowedBackend,
    page_runs,
)
from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.lease import Lease
from kvgrove.cache.snapshots import snapshots_along
from kvgrove.cache.tree import Budget, Snapshot, Tree, WindowShape
from kvgrove.cache.windows import first_missing_state, last_whole_window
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
        self,
        model: LoadedModel,
        backend: Backend,
        fingerprint: Fingerprint,
        budget: Budget,
        chunk_size: int,
    ) -> None:
        self.model: LoadedModel | None = model  # None once it is closed.
        self.backend, self.layout, self.fingerprint = backend, backend.layout, fingerprint
        state_bytes, window = self.layout.snapshot_bytes, WindowShape()
        if self.layout.window:
            window = WindowShape(self.layout.window, self._windows.page_bytes, chunk_size)
        self.tree = tree = Tree(budget, backend.page_bytes, state_bytes, window)
        if tree.bytes_for(1) > budget.limit:
            recurrent = f", and the recurrent state {state_bytes:,}" if state_bytes else ""
            raise InvalidRequest(
                f"memory is {budget.limit:,} bytes, but one page of {PAGE_SIZE} tokens takes "
                f"{tree.whole_page_bytes:,}{recurrent}. Load with more, such as memory='512MB'."
            )
        if isinstance(backend, ArenaBackend):
            backend.watch_free(tree.pages.dirty, tree.slots.dirty, tree.window_pages.dirty)
        self._full_bytes = self.layout.part(windowed=False).bytes_per_token
        self.tier: TierLink | None = None
        self.computed_tokens = self.cached_tokens = 0

    @property
    def counts(self) -> TokenCounts:
        return TokenCounts(self.computed_tokens, self.cached_tokens, self.tree.evicted_tokens)

    def too_large(self, tokens: int) -> CacheFull:
        budget = self.tree.budget
        room = self.tree.tokens_within(budget.limit - budget.pinned)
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
        path, cached = self.tree.match(tokens, scope)
        limit = min(cached, limit)
        if self.layout.snapshot_bytes:
            return max(self.snapshot_positions(tokens[:limit], scope), default=0)
        if self.layout.window:
            return last_whole_window(self.tree, [node.page for node in path], limit)
        return limit

    def readable(self, tokens: Sequence[int], scope: Hashable, start: int) -> int:
        """How far from `start` on memory has the state of `tokens` for all layers."""
        path, cached = self.tree.match(tokens, scope)
        if not self.layout.window or start >= cached:
            return cached
        return first_missing_state(self.tree, [node.page for node in path], start, cached)

    def read_state(self, tokens: Sequence[int], scope: Hashable, start: int = 0) -> memoryview:
        """The state of `tokens` from `start` on, which must be `readable`."""
        parts = self.read_pages(tokens, scope, start), self.read_windows(tokens, scope, start)
        return self.layout.join(*parts)

    def read_pages(self, tokens: Sequence[int], scope: Hashable, start: int = 0) -> memoryview:
        """`read_state` for the layers that have no window."""
        return self.backend.read_state(self._pages_of(tokens, scope), range(start, len(tokens)))

    def read_windows(self, tokens: Sequence[int], scope: Hashable, start: int) -> memoryview:
        """`read_state` for the windowed layers."""
        if not self.layout.window:
            return memoryview(b"")
        pages, first = self._pages_of(tokens, scope), start // PAGE_SIZE
        pages[first:] = [self.tree.windows[page].page for page in pages[first:]]
        return self._windows.read_state(pages, range(start, len(tokens)))

    def write_state(
        self,
        tokens: Sequence[int],
        scope: Hashable,
        start: int,
        runs: Sequence[memoryview],
        resumed_at: int | None = None,
    ) -> int:
        """Cache the state of `runs` of tokens that follow each other from `start` on.

        Returns the position where it ends, or 0 if the tokens before `start` are not cached. What
        is cached already stays as it is. Raises CacheFull if the rest does not fit now. The window
        that is kept longest is that before `resumed_at`, or else before the end.
        """
        size = self.layout.bytes_per_token  # 0 if all layers are recurrent: any runs hold all.
        counts = [len(run) // (size or 1) for run in runs]
        tokens = tokens[: start + sum(counts)] if size else tokens
        parts = [self.layout.split(run) for run in runs]
        if not self.write_pages(tokens, scope, start, [full for full, _ in parts]):
            return 0
        for first, (_, windowed) in zip(accumulate(counts, initial=start), parts, strict=False):
            self.write_windows(tokens, scope, first, windowed, resumed_at or len(tokens))
        return len(tokens)

    def write_pages(
        self, tokens: Sequence[int], scope: Hashable, start: int, runs: Sequence[memoryview]
    ) -> bool:
        """`write_state` for the layers that have no window. The runs must reach the last token."""
        with contextlib.closing(Lease(self.tree, scope, computes=False)) as lease:
            lease.follow(tokens)
            if lease.length < start:
                return False
            if not lease.reserve(len(tokens)):
                raise self.too_large(len(tokens))
            if lease.copy is not None:
                self.backend.copy_page(*lease.copy)
            for run in runs if self._full_bytes else ():
                stop = start + len(run) // self._full_bytes
                missing = range(max(start, lease.length), min(stop, len(tokens)))
                self.backend.write_state(lease.pages, missing, run, start)
                start = stop
            lease.commit(tokens, len(tokens))
        return True

    def write_windows(
        self, tokens: Sequence[int], scope: Hashable, start: int, run: memoryview, resumed_at: int
    ) -> None:
        """`write_state` for the windowed layers of cached tokens, as far as there is room.

        The run must begin with a page.
        """
        if not self.layout.window:
            return
        tree, count = self.tree, len(run) // (self.layout.bytes_per_token - self._full_bytes)
        with contextlib.closing(Lease(tree, scope, computes=False)) as lease:
            lease.follow(tokens)
            for first, stop in page_runs(range(start, min(start + count, lease.length))):
                owner = lease.pages[first // PAGE_SIZE]
                if (window := tree.windows.get(owner)) is not None:
                    tree.budget.hold_window(window)
                elif tree.window_pages.size <= tree.budget.available:
                    window = tree.add_window(owner)
                else:
                    return
                try:
                    missing = range(window.length, stop - first)
                    self._windows.write_state([window.page], missing, run, start - first)
                    window.length = max(window.length, stop - first)
                    window.is_kept |= first < resumed_at < first + PAGE_SIZE + tree.reach
                finally:
                    tree.release_window(window)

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
        with contextlib.closing(Lease(self.tree, scope, computes=False)) as lease:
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
        windows = self.tree.window_pages
        if len(windows.dirty) * windows.size > slack:
            self._windows.release_pages(windows.dirty)
            windows.dirty.clear()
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

    @property
    def _windows(self) -> Pages:
        return cast(WindowedBackend, self.backend).windows

    def _pages_of(self, tokens: Sequence[int], scope: Hashable) -> list[int]:
        path, cached = self.tree.match(tokens, scope)
        if cached < len(tokens):
            raise Error(
                f"Only {cached} of {len(tokens)} tokens to read are cached. Pin them first."
            )
        return [node.page for node in path]

    def _snapshots(self, tokens: Sequence[int], scope: Hashable) -> Iterator[Snapshot]:
        path, cached = self.tree.match(tokens, scope)
        if cached:
            yield from snapshots_along([self.tree.roots[scope], *path], tokens, 0, cached)
