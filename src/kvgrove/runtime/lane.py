"""One model's place in the runtime: its backend, its tree and its counters."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvgrove.backends import Backend
from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.budget import Budget
from kvgrove.cache.lease import Lease
from kvgrove.cache.node import Node
from kvgrove.cache.tree import Tree
from kvgrove.errors import CacheFull, Error
from kvgrove.scheduling.request import Request

# Free pages that keep their memory, so that a busy loop does not fault the same ones in again.
_SLACK_BYTES = 8 << 20


class TierCounts(NamedTuple):
    hit_tokens: int
    failures: Mapping[str, int]  # By cause.


class TierLink(Protocol):
    """State outside memory. Only `counts` and `stored` are called off the runtime's thread."""

    def counts(self) -> dict[str, TierCounts]:
        """Running totals, for "disk" and for "shared" where there is such a tier."""

    def ready(self, request: Request) -> bool:
        """Asked before each admission. May install state; after False, it must wake the runtime."""

    def computed(self, request: Request, start: int, stop: int) -> None:
        """The state of `request.tokens[:stop]` is cached, and from `start` on it is new."""

    def finished(self, request: Request) -> None:
        """The request ends, or slides to other tokens. If it has a lease, that is still held."""

    def stored(self, tokens: Sequence[int], scope: Hashable) -> int:
        """How many leading tokens the tier holds."""

    def close(self) -> None:
        """Finish writing."""


class Lane:
    """An engine has one, and so has each of its variants. Only the runtime's thread changes it."""

    def __init__(self, backend: Backend, budget: Budget) -> None:
        self.backend = backend
        self.tree = Tree(budget, backend.page_bytes)
        self.tier: TierLink | None = None
        self.pins: dict[object, Node] = {}
        self.closed = False
        self.computed_tokens = 0
        self.cached_tokens = 0

    def match(self, tokens: Sequence[int], scope: Hashable) -> int:
        return self.tree.match(tokens, scope)[1]

    def read_kv(
        self, tokens: Sequence[int], scope: Hashable, start: int, stop: int
    ) -> NDArray[np.uint16]:
        """[layers, 2, heads, stop - start, head_dim], of tokens that are cached."""
        path, cached = self.tree.match(tokens[:stop], scope)
        if cached < stop:
            raise Error(f"Only {cached} of the {stop} tokens to read are cached. Pin them first.")
        kv = self.backend.kv
        state = np.empty((kv.layers, 2, kv.heads, stop - start, kv.head_dim), np.uint16)
        for first, end in _page_runs(start, stop):
            part = state[:, :, :, first - start : end - start]
            self.backend.read_slots(path[first // PAGE_SIZE].page, first % PAGE_SIZE, part)
        return state

    def write_kv(
        self, tokens: Sequence[int], scope: Hashable, start: int, state: NDArray[np.uint16]
    ) -> bool:
        """Cache `state` for the tokens from `start` on. False if those before are not cached.

        What is cached already stays as it is. Raises CacheFull if the rest does not fit now.
        """
        kv, stop = self.backend.kv, start + state.shape[3]
        if state.shape != (kv.layers, 2, kv.heads, stop - start, kv.head_dim) or stop > len(tokens):
            raise Error(f"State of the shape {state.shape} does not fit this model and its tokens.")
        tokens = tokens[:stop]
        lease = Lease(self.tree, scope)
        try:
            lease.follow(tokens)
            if lease.length < start:
                return False
            if not lease.reserve(stop):
                raise self.too_large(stop)
            if lease.copy is not None:
                self.backend.copy_page(*lease.copy)
            for first, end in _page_runs(lease.length, stop):
                part = state[:, :, :, first - start : end - start]
                self.backend.write_slots(lease.pages[first // PAGE_SIZE], first % PAGE_SIZE, part)
            lease.commit(tokens, stop)
            return True
        finally:
            lease.close()

    def too_large(self, tokens: int) -> CacheFull:
        budget = self.tree.budget
        room = (budget.limit - budget.pinned) // self.tree.page_bytes * PAGE_SIZE
        beside = f" beside the {budget.pinned:,} that are pinned" if budget.pinned else ""
        return CacheFull(
            f"The state of {tokens:,} tokens does not fit: memory is {budget.limit:,} bytes, which "
            f"hold {room:,} tokens{beside}. Load with more memory"
            f"{', release a pin' if budget.pinned else ''} or use fewer tokens."
        )

    def unpin(self, owner: object) -> None:
        if (node := self.pins.pop(owner, None)) is not None:
            self.tree.budget.unpin(node)

    def clear(self) -> None:
        self.tree.clear()
        self.trim(slack=0)

    def trim(self, slack: int = _SLACK_BYTES) -> None:
        """Give the memory of free pages back. Never between a plan and its step."""
        if len(self.tree.dirty_pages) * self.tree.page_bytes > slack:
            self.backend.release_pages(self.tree.dirty_pages)
            self.tree.dirty_pages.clear()

    def close(self) -> None:
        self.closed = True
        try:
            if self.tier is not None:
                self.tier.close()
        finally:
            for owner in list(self.pins):
                self.unpin(owner)
            self.clear()
            self.backend.close()


def _page_runs(start: int, stop: int) -> Iterator[tuple[int, int]]:
    while start < stop:
        end = min(start - start % PAGE_SIZE + PAGE_SIZE, stop)
        yield start, end
        start = end
