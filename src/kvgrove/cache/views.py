"""Copies of what the tree holds, for people. Nothing here changes it."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count, groupby

from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.tree import Node, Tokens, Tree, continuation, shared_length

_CONTINUATIONS = 8
_CONTINUATION_TOKENS = 24

_PinEnds = dict[Node, list[int]]  # The slots before which pins end.


@dataclass
class Probe:
    cached: int  # Leading tokens that are in memory.
    resumable: int  # Where a request for the next token would start. It replays any after that.
    continuations: list[Tokens]  # Cached runs that follow them, most recently used first.
    evicted: bool  # The part after them was cached not long ago.
    fits: bool  # All the tokens would fit in memory, beside what is pinned.


@dataclass
class Branch:
    """A run of tokens with no fork and no end of a pin in it. `hits` are those of its start."""

    tokens: Tokens
    hits: int
    reused: int  # How many of its tokens, from the first on, have had a hit.
    pinned: bool
    in_use: bool
    bytes: int  # Of its own tokens. The pages that hold them may take more.
    children: list["Branch"] = field(default_factory=list)
    omitted: int = 0  # Children that are left out.


def probe(tree: Tree, tokens: Sequence[int], scope: Hashable, resumable: int) -> Probe:
    path, cached = tree.match(tokens, scope)
    full, slot = divmod(cached, PAGE_SIZE)
    parent = path[full - 1] if full else tree.roots.get(scope)
    page = tuple(tokens[full * PAGE_SIZE : (full + 1) * PAGE_SIZE])
    fits = tree.can_ever_hold(tokens, scope)
    if parent is None:
        return Probe(0, 0, [], tree.was_evicted(hash((hash(scope), ())), page, 0), fits)
    followers = parent.children_after(page[:slot], 256)[:_CONTINUATIONS]
    runs = [tuple(continuation(node, slot, _CONTINUATION_TOKENS)) for node in followers]
    return Probe(cached, resumable, runs, tree.was_evicted(parent.place_below, page, slot), fits)


def branches(
    tree: Tree, scope: Hashable, limit: int, pins: Iterable[tuple[Node, int]]
) -> list[Branch]:
    """The tree split at tokens, not pages. Held and much used branches come first.

    `pins` has each pin's last node and its length in tokens.
    """
    pin_ends: _PinEnds = {}
    for node, length in pins:
        pin_ends.setdefault(node, []).append((length - 1) % PAGE_SIZE + 1)
    top = Branch((), 0, 0, False, False, 0)
    queue: list[tuple[tuple[bool, int, int, int], int, Branch, _Siblings]] = []
    order = count()

    def offer(parent: Branch, groups: list[_Siblings]) -> None:
        parent.omitted = len(groups)
        for group in groups:
            heappush(queue, (group.rank(), next(order), parent, group))

    if scope in tree.roots:
        offer(top, _Siblings.below(tree.roots[scope]))
    for _ in range(limit):
        if not queue:
            break
        *_, parent, group = heappop(queue)
        branch, forks = group.follow(tree, pin_ends)
        parent.children.append(branch)
        parent.omitted -= 1
        offer(branch, forks)
    return top.children


@dataclass
class _Siblings:
    """Sibling pages, in sorted order, that agree up to and including the token at `slot`."""

    nodes: list[Node]
    slot: int

    @staticmethod
    def below(parent: Node) -> list["_Siblings"]:
        return _Siblings.split([parent.children[key] for key in parent.order], 0)

    @staticmethod
    def split(nodes: list[Node], slot: int) -> list["_Siblings"]:
        longer = (node for node in nodes if len(node.tokens) > slot)
        return [
            _Siblings(list(same), slot) for _, same in groupby(longer, lambda n: n.tokens[slot])
        ]

    @property
    def hits(self) -> int:
        return sum(node.hits_at(self.slot) for node in self.nodes)

    def first_without_hits(self, end: int) -> int:
        """The first slot from `slot` on that has had no hit, or else `end`."""
        changes = {at for node in self.nodes for at in node.hits if self.slot < at < end}
        slots = sorted({self.slot, *changes})
        return next((at for at in slots if _Siblings(self.nodes, at).hits <= 0), end)

    def is_pinned(self, pin_ends: _PinEnds) -> bool:
        """Whether a pin covers the token at `slot`."""
        return any(
            node.pins > sum(end <= self.slot for end in pin_ends.get(node, ()))
            for node in self.nodes
        )

    def rank(self) -> tuple[bool, int, int, int]:
        return (
            not any(node.holds for node in self.nodes),
            -self.hits,
            -len(self.nodes),
            -max(node.used_at for node in self.nodes),
        )

    def follow(self, tree: Tree, pin_ends: _PinEnds) -> tuple[Branch, list["_Siblings"]]:
        """The run up to the next fork or the end of a pin, and the groups that come after it."""
        tokens: list[int] = []
        reused = size = 0
        group, pinned = self, self.is_pinned(pin_ends)
        while True:
            nodes = group.nodes
            stops = (end for node in nodes for end in pin_ends.get(node, ()) if end > group.slot)
            end = min([shared_length(nodes[0].tokens, nodes[-1].tokens), *stops])
            if reused == len(tokens):
                reused += group.first_without_hits(end) - group.slot
            tokens += nodes[0].tokens[group.slot : end]
            has_window = any(node.page in tree.windows for node in nodes)
            size += (end - group.slot) * (tree.whole_page_bytes if has_window else tree.page_bytes)
            forks = self.below(nodes[0]) if end == PAGE_SIZE else self.split(nodes, end)
            if len(forks) != 1 or forks[0].is_pinned(pin_ends) != pinned:
                break
            group = forks[0]
        in_use = any(node.holds > node.pins for node in nodes)
        return Branch(tuple(tokens), self.hits, reused, pinned, in_use, size // PAGE_SIZE), forks
