"""The prefix tree: which tokens have state in which page, and which page is evicted next."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.resume_points import NEAR

_REMEMBERED_EVICTIONS = 2048

Tokens = tuple[int, ...]


class TokenLogprob(NamedTuple):
    """A token's logprob given those before it, and the likeliest token in its place."""

    logprob: float
    best: int
    best_logprob: float


class Node:
    """One page of state, and the up to 32 tokens that it is for. Only a full node has children."""

    __slots__ = (
        "children",
        "growing",
        "hits",
        "holds",
        "logprobs",
        "order",
        "page",
        "parent",
        "pins",
        "place",
        "size",
        "snapshots",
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
        self.size = tree.page_bytes
        self.place = place  # A hash of the scope and of all tokens before this page.
        self.children: dict[Tokens, Node] = {}
        self.order: list[Tokens] = []  # The children's tokens, sorted, to match part of a page.
        self.holds = 0  # Leases that end here, plus children that are held.
        self.pins = 0  # Likewise for pins, which also hold.
        self.growing = False  # A lease is writing past `tokens` in this step.
        self.hits: dict[int, int] = {}  # By slot: how many more hits it had than the one before.
        self.used_at = 0
        self.logprobs: dict[int, TokenLogprob] = {}  # By slot.
        self.snapshots: dict[Tokens, Snapshot] = {}  # By the up to 31 tokens after this page.

    @property
    def place_below(self) -> int:
        return hash((self.place, self.tokens))

    def hits_at(self, slot: int) -> int:
        return sum(change for first, change in self.hits.items() if first <= slot)

    def inherit(self, source: Node, shared: int) -> None:
        """Take what is known of the `shared` tokens from the sibling whose page this one copied."""
        self.logprobs = {slot: kept for slot, kept in source.logprobs.items() if slot < shared}
        if self.parent is not None and self.parent.children.get(source.tokens) is not source:
            self.inherit_hits(source, shared)

    def inherit_hits(self, sibling: Node, shared: int) -> None:
        """Take over the hits of an evicted sibling, on the `shared` tokens that both hold."""
        for slot in [slot for slot in sibling.hits if slot < shared]:
            change = sibling.hits.pop(slot)
            self.hits[slot] = self.hits.get(slot, 0) + change
            self.hits[shared] = self.hits.get(shared, 0) - change
            sibling.hits[shared] = sibling.hits.get(shared, 0) + change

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

    def lengthen(self, child: Node, tokens: Tokens) -> None:
        """Give `child` the longer `tokens`."""
        order, children = self.order, self.children
        if len(order) == 1:  # As for nearly every token of a reply.
            order[0] = tokens
            children.clear()
        else:
            at = bisect_left(order, child.tokens)
            del order[at], children[child.tokens]
            insort(order, tokens, at)
        child.tokens, children[tokens] = tokens, child

    def disown(self, child: Node) -> None:
        del self.children[child.tokens]
        del self.order[bisect_left(self.order, child.tokens)]


class Root(Node):
    """The start of one scope's sequences. It has no tokens, and no page."""

    __slots__ = ("scope",)

    def __init__(self, tree: Tree, scope: Hashable) -> None:
        super().__init__(tree, None, (), -1, hash(scope))
        self.scope = scope


class Snapshot(Node):
    """The state of a model's recurrent layers after `position` tokens. Its `page` is a slot.

    It hangs below the last full page before it, so all pages that share its `tokens` find it.
    """

    __slots__ = ("is_one_off", "position", "replayed")

    def __init__(self, parent: Node, tokens: Tokens, position: int, slot: int) -> None:
        super().__init__(parent.tree, parent, tokens, slot, 0)
        self.size = parent.tree.slots.size
        self.position = position
        self.is_one_off = False
        self.replayed = 0  # Tokens that its users had to compute again.


class WindowPage:
    """The windowed layers' state for the first `length` tokens of the tree's page `owner`."""

    __slots__ = ("holds", "is_kept", "length", "owner", "page", "pins", "size", "tree")

    def __init__(self, tree: Tree, owner: int, page: int) -> None:
        self.tree = tree
        self.owner = owner
        self.page = page
        self.size = tree.window_pages.size
        self.length = 0
        self.holds = 1  # Leases and pins. Each of them holds `owner` too.
        self.pins = 0
        self.is_kept = False  # It lies before a resume point, so it is not among the first to go.


class Budget:
    """The bytes that an engine and its variants share, and the order in which pages are evicted.

    Invariant: `used` is `held` plus the sizes of the nodes in `idle`.
    A node is let go after its children, so the first in `idle` is always a leaf.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.held = 0  # Nodes that leases hold, and pages reserved for this step.
        self.pinned = 0
        self.idle: OrderedDict[Node | WindowPage, None] = OrderedDict()  # The next to go first.
        self._clock = 0

    @property
    def available(self) -> int:
        """Bytes that are free, or can be freed."""
        return self.limit - self.held

    def hold(self, node: Node) -> None:
        """Keep `node`, and so all before it, from eviction."""
        self._clock += 1
        node.used_at = self._clock
        node.holds += 1
        while node.holds == 1 and node.parent is not None:
            del self.idle[node]
            self.held += node.size
            node = node.parent
            node.used_at = self._clock
            node.holds += 1

    def release(self, node: Node) -> None:
        node.holds -= 1
        while node.holds == 0 and node.parent is not None:
            self.idle[node] = None
            self.held -= node.size
            node = node.parent
            node.holds -= 1
        node.tree.forget_if_empty(node)

    def pin(self, node: Node) -> None:
        self.hold(node)
        node.pins += 1
        while node.pins == 1 and node.parent is not None:
            self.pinned += node.size
            node = node.parent
            node.pins += 1

    def unpin(self, end: Node) -> None:
        node = end
        node.pins -= 1
        while node.pins == 0 and node.parent is not None:
            self.pinned -= node.size
            node = node.parent
            node.pins -= 1
        self.release(end)

    def hold_window(self, window: WindowPage) -> None:
        window.holds += 1
        if window.holds == 1:
            del self.idle[window]
            self.held += window.size

    def make_room(self, size: int) -> None:
        """Evict until `size` more bytes fit. They must be `available`."""
        while self.used + size > self.limit:
            leaf = next(iter(self.idle))
            leaf.tree.evict(leaf)


class Slots:
    """The numbers of a backend's pages, or of its slots for recurrent state, under a budget."""

    def __init__(self, budget: Budget, size: int) -> None:
        self.size = size  # In bytes.
        self.count = 0  # Numbers from this one on have never been used.
        self.free: list[int] = []  # A heap: low numbers first keep the memory compact.
        self.dirty: set[int] = set()  # Free, but their memory is not yet given back.
        self._budget = budget

    def take(self) -> int:
        """A number that counts as held. The budget must have its bytes `available`."""
        self._budget.make_room(self.size)
        self._budget.used += self.size
        self._budget.held += self.size
        if not self.free:
            self.count += 1
            return self.count - 1
        number = heappop(self.free)
        self.dirty.discard(number)
        return number

    def give_back(self, number: int) -> None:
        """Undo `take`."""
        self._budget.held -= self.size
        self.drop(number)

    def drop(self, number: int) -> None:
        """Free a number that is not held."""
        self._budget.used -= self.size
        heappush(self.free, number)
        self.dirty.add(number)


class WindowShape(NamedTuple):
    """What a tree must know of a model's sliding windows."""

    tokens: int = 0  # The longest window.
    page_bytes: int = 0
    chunk_size: int = 0  # The most tokens of a step.

    @property
    def reach(self) -> int:
        """How many tokens a sequence holds: a little more, so that its last few can be undone."""
        return self.tokens + NEAR

    @property
    def most_pages(self) -> int:
        """The most window pages that a sequence holds at once."""
        return pages_for(self.reach + self.chunk_size) + 1


class Tree:
    """One model's cached sequences, with their pages and snapshots.

    Each scope has a root of its own, so no lookup can cross into another.
    """

    def __init__(
        self,
        budget: Budget,
        page_bytes: int,
        snapshot_bytes: int = 0,
        window: WindowShape | None = None,
    ) -> None:
        self.budget = budget
        self.page_bytes = page_bytes
        self.roots: dict[Hashable, Root] = {}
        self.pins: dict[object, Node] = {}  # Where each owner's pin ends.
        self.pinned_snapshots: dict[object, Snapshot] = {}
        self.evicted_tokens = 0
        self.pages = Slots(budget, page_bytes)
        self.slots = Slots(budget, snapshot_bytes)  # Of size 0 without recurrent layers.
        window = window or WindowShape()
        self.window, self.reach, self.most_window_pages = (
            window.tokens,
            window.reach,
            window.most_pages,
        )
        self.window_pages = Slots(budget, window.page_bytes)
        self.windows: dict[int, WindowPage] = {}  # By the number of the page that each is beside.
        self.pinned_windows: dict[object, Sequence[WindowPage]] = {}
        self._evicted: OrderedDict[tuple[int, Tokens], Tokens] = OrderedDict()

    @property
    def whole_page_bytes(self) -> int:
        """What a page takes together with its window page."""
        return self.page_bytes + self.window_pages.size

    def tokens_within(self, size: int) -> int:
        """The longest sequence that can run in `size` bytes."""
        size = max(size - self.slots.size, 0)
        beside_windows = size - self.most_window_pages * self.window_pages.size
        return max(size // self.whole_page_bytes, beside_windows // self.page_bytes) * PAGE_SIZE

    def root(self, scope: Hashable) -> Root:
        """The scope's root. Hold it at once: one that is empty and unheld is forgotten."""
        if scope not in self.roots:
            self.roots[scope] = Root(self, scope)
        return self.roots[scope]

    def forget_if_empty(self, node: Node) -> None:
        if isinstance(node, Root) and not (node.holds or node.children or node.snapshots):
            del self.roots[node.scope]

    def match(self, tokens: Sequence[int], scope: Hashable) -> tuple[list[Node], int]:
        """The nodes of the cached start of `tokens`, and its length. Changes nothing."""
        root = self.roots.get(scope)
        return ([], 0) if root is None else descend(root, tokens, 0)

    def can_ever_hold(self, tokens: Sequence[int], scope: Hashable) -> bool:
        """Whether `tokens` would fit if all but the pinned pages were gone."""
        room = self.budget.limit - self.budget.pinned
        if self.bytes_for(len(tokens)) <= room:
            return True
        path, length = self.match(tokens, scope)
        if path and length < len(tokens) and 0 < length % PAGE_SIZE < len(path[-1].tokens):
            path.pop()  # A fork inside this page takes a copy of it.
        windows = (self.windows.get(node.page) for node in path)
        pinned = sum(node.pins > 0 for node in path), sum(bool(w and w.pins) for w in windows)
        return self.bytes_for(len(tokens), *pinned) <= room

    def bytes_for(self, length: int, spared_pages: int = 0, spared_windows: int = 0) -> int:
        """The most that a sequence of this length holds, less pages that are paid for already."""
        pages = pages_for(length)
        windows = min(pages - spared_windows, self.most_window_pages) * self.window_pages.size
        return (pages - spared_pages) * self.page_bytes + windows + self.slots.size

    def add(self, parent: Node, tokens: Tokens, page: int) -> Node:
        """Publish a taken page. The node starts idle, so hold it at once."""
        node = Node(self, parent, tokens, page, parent.place_below)
        parent.adopt(node)
        self.budget.held -= self.page_bytes
        self.budget.idle[node] = None
        return node

    def add_snapshot(
        self, parent: Node, tokens: Tokens, position: int, slot: int
    ) -> Snapshot | None:
        """Publish a taken slot, or give it back if there is such a snapshot already."""
        if tokens in parent.snapshots:
            parent.snapshots[tokens].is_one_off = False
            self.slots.give_back(slot)
            return None
        snapshot = parent.snapshots[tokens] = Snapshot(parent, tokens, position, slot)
        self.budget.held -= snapshot.size
        self.budget.idle[snapshot] = None
        return snapshot

    def discard(self, snapshot: Snapshot) -> None:
        """Drop a snapshot, unless it is held or gone."""
        if snapshot in self.budget.idle:
            self._remove(snapshot)

    def claim_slot(self, snapshot: Snapshot) -> int:
        """Turn an idle snapshot back into a taken slot, with the state that it holds."""
        assert snapshot.parent is not None
        del self.budget.idle[snapshot], snapshot.parent.snapshots[snapshot.tokens]
        self.budget.held += snapshot.size
        return snapshot.page

    def pin(
        self,
        owner: object,
        end: Node,
        snapshot: Snapshot | None = None,
        windows: Sequence[WindowPage] = (),
    ) -> None:
        """Keep the path to `end`, a snapshot and windows from eviction, until `unpin(owner)`."""
        self.pins[owner] = end
        self.budget.pin(end)
        if snapshot is not None:
            self.pinned_snapshots[owner] = snapshot
            self.budget.pin(snapshot)
        self.pinned_windows[owner] = windows
        for window in windows:
            self.budget.hold_window(window)
            self.budget.pinned += 0 if window.pins else window.size
            window.pins += 1

    def unpin(self, owner: object) -> None:
        for window in self.pinned_windows.pop(owner, ()):
            window.pins -= 1
            self.budget.pinned -= 0 if window.pins else window.size
            self.release_window(window)
        for node in (self.pinned_snapshots.pop(owner, None), self.pins.pop(owner, None)):
            if node is not None:
                self.budget.unpin(node)

    def add_window(self, owner: int) -> WindowPage:
        """An empty window page beside the page `owner`. It starts held, and must be `available`."""
        window = self.windows[owner] = WindowPage(self, owner, self.window_pages.take())
        return window

    def release_window(self, window: WindowPage) -> None:
        window.holds -= 1
        if window.holds or self.windows.get(window.owner) is not window:
            return
        self.budget.held -= window.size
        self.budget.idle[window] = None
        if not window.length:
            self._drop_window(window.owner)
        elif not window.is_kept:
            self.budget.idle.move_to_end(window, last=False)

    def give_back(self, page: int) -> None:
        """Free a page that was taken and never published, and any window page beside it."""
        self._drop_window(page)
        self.pages.give_back(page)

    def evict(self, leaf: Node | WindowPage) -> None:
        """Free an idle leaf's page for other use. `Budget.make_room` chooses the leaf."""
        if isinstance(leaf, WindowPage):
            self._drop_window(leaf.owner)
            return
        if not isinstance(leaf, Snapshot):
            self.evicted_tokens += len(leaf.tokens)
        self._remove_and_remember(leaf)

    def clear(self) -> None:
        """Drop every node that is not held."""
        for node in [node for node in self.budget.idle if node.tree is self]:
            if isinstance(node, Node):
                self._remove_and_remember(node)
            else:
                self._drop_window(node.owner)

    def drop_scope(self, scope: Hashable) -> None:
        """Drop a scope's nodes that are not held, and keep no trace of them."""
        nodes: list[Node] = [self.roots[scope]] if scope in self.roots else []
        for node in nodes:
            nodes += [*node.children.values(), *node.snapshots.values()]
        for node in reversed(nodes[1:]):
            if not node.holds:
                self._remove(node)

    def was_evicted(self, place: int, tokens: Tokens, cached: int) -> bool:
        """Whether a page at `place` lately held more than the first `cached` of `tokens`."""
        pages = (self._evicted.get((place, tokens[: i + 1]), ()) for i in range(len(tokens)))
        return any(cached < min(len(p), len(tokens)) == shared_length(p, tokens) for p in pages)

    def _remove_and_remember(self, leaf: Node) -> None:
        parent = self._remove(leaf)
        if isinstance(leaf, Snapshot):
            return
        sibling, shared = parent.closest(leaf.tokens)
        if sibling is not None:
            sibling.inherit_hits(leaf, shared)
        # Up to where it left its siblings, so that they do not overwrite each other here.
        key = leaf.place, leaf.tokens[: shared + 1]
        self._evicted.pop(key, None)
        self._evicted[key] = leaf.tokens
        if len(self._evicted) > _REMEMBERED_EVICTIONS:
            self._evicted.popitem(last=False)

    def _drop_window(self, owner: int) -> None:
        if (window := self.windows.pop(owner, None)) is None:
            return
        if window in self.budget.idle:
            del self.budget.idle[window]
            self.window_pages.drop(window.page)
        else:  # Its lease is leaving the page, and will let go of it next.
            self.window_pages.give_back(window.page)

    def _remove(self, leaf: Node) -> Node:
        assert leaf.parent is not None
        assert not leaf.children
        assert not leaf.snapshots
        del self.budget.idle[leaf]
        if isinstance(leaf, Snapshot):
            del leaf.parent.snapshots[leaf.tokens]
            self.slots.drop(leaf.page)
        else:
            leaf.parent.disown(leaf)
            self._drop_window(leaf.page)
            self.pages.drop(leaf.page)
        self.forget_if_empty(leaf.parent)
        return leaf.parent


def descend(parent: Node, tokens: Sequence[int], start: int) -> tuple[list[Node], int]:
    """Match a prefix: the nodes below `parent` that hold `tokens[start:]`, and where they end."""
    path = []
    while start < len(tokens):
        child, shared = parent.closest(tuple(tokens[start : start + PAGE_SIZE]))
        if child is None:
            break
        path.append(child)
        parent, start = child, start + shared
        if shared < PAGE_SIZE:
            break  # Pages further down were computed after other tokens.
    return path, start


def continuation(node: Node, slot: int, limit: int) -> list[int]:
    """Up to `limit` cached tokens from `slot` of `node` on, along recently used children."""
    tokens = list(node.tokens[slot:])
    while len(tokens) < limit and node.children:
        node = node.children_after((), 8)[0]
        tokens += node.tokens
    return tokens[:limit]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest common prefix of two sequences of one type."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # By halves, so that the comparing is done in C.
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
