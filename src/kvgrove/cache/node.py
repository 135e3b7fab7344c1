"""A node of the prefix tree: the tokens of one page."""

from __future__ import annotations

from bisect import bisect_left, insort
from typing import TYPE_CHECKING, NamedTuple

from kvgrove.batch import shared_length

if TYPE_CHECKING:
    from kvgrove.cache.tree import Tree

Tokens = tuple[int, ...]


class Note(NamedTuple):
    """What the model made of a token, given those before it."""

    logprob: float
    best: int
    best_logprob: float


class Node:
    """Only a full node has children. A root has no tokens, and no page."""

    __slots__ = (
        "children",
        "growing",
        "hits",
        "holds",
        "notes",
        "order",
        "page",
        "parent",
        "pins",
        "place",
        "tokens",
        "tree",
        "used_at",
    )

    def __init__(
        self, tree: Tree, parent: Node | None, tokens: Tokens, page: int, place: int
    ) -> None:
        self.tree = tree
        self.parent = parent
        self.tokens = tokens
        self.page = page
        self.place = place  # A hash of the scope and of all tokens before this page.
        self.children: dict[Tokens, Node] = {}
        self.order: list[Tokens] = []  # The children's tokens, sorted, to match part of a page.
        self.holds = 0  # Leases that end here, plus children that are held.
        self.pins = 0  # Likewise for pins, which also hold.
        self.growing = False  # A lease is writing past `tokens` in this step.
        self.hits: dict[int, int] = {}  # By slot: how many more hits it had than the one before.
        self.used_at = 0
        self.notes: dict[int, Note] = {}  # By slot.

    @property
    def place_below(self) -> int:
        return hash((self.place, self.tokens))

    def hits_at(self, slot: int) -> int:
        return sum(change for first, change in self.hits.items() if first <= slot)

    def closest(self, tokens: Tokens) -> tuple[Node | None, int]:
        """The child that shares the longest start with `tokens`, and that length."""
        if (exact := self.children.get(tokens)) is not None:
            return exact, len(tokens)
        at = bisect_left(self.order, tokens)
        best, longest = None, 0
        for key in self.order[max(at - 1, 0) : at + 1]:
            shared = len(key) if tokens[: len(key)] == key else shared_length(key, tokens)
            if shared > longest:
                best, longest = self.children[key], shared
        return best, longest

    def children_after(self, start: Tokens, limit: int) -> list[Node]:
        """Of up to `limit` children that go on after `start`, the most recently used first."""
        at = bisect_left(self.order, (*start, -1))
        keys = [key for key in self.order[at : at + limit] if key[: len(start)] == start]
        return sorted((self.children[key] for key in keys), key=lambda node: -node.used_at)

    def adopt(self, child: Node) -> None:
        assert child.tokens not in self.children, "two pages would hold the same state"
        self.children[child.tokens] = child
        insort(self.order, child.tokens)

    def disown(self, child: Node) -> None:
        del self.children[child.tokens]
        del self.order[bisect_left(self.order, child.tokens)]
