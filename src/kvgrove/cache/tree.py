"""One model's prefix tree, and the numbers of its pages."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from heapq import heappop, heappush

from kvgrove.batch import PAGE_SIZE, pages_for, shared_length
from kvgrove.cache.budget import Budget
from kvgrove.cache.node import Node, Tokens

_REMEMBERED_EVICTIONS = 2048


class Root(Node):
    __slots__ = ("scope",)

    def __init__(self, tree: "Tree", scope: Hashable) -> None:
        super().__init__(tree, None, (), -1, hash(scope))
        self.scope = scope


class Tree:
    """Each scope has a root of its own, so no lookup can cross into another."""

    def __init__(self, budget: Budget, page_bytes: int) -> None:
        self.budget = budget
        self.page_bytes = page_bytes
        self.roots: dict[Hashable, Root] = {}
        self.evicted_tokens = 0
        self.page_count = 0  # Pages from this number on have never been used.
        self.free_pages: list[int] = []  # A heap: low numbers first keep the memory compact.
        self.dirty_pages: set[int] = set()  # Free, but their memory is not yet given back.
        self._evicted: OrderedDict[tuple[int, Tokens], Tokens] = OrderedDict()

    def root(self, scope: Hashable) -> Root:
        """Hold it at once: a root that is empty and unheld is forgotten."""
        if scope not in self.roots:
            self.roots[scope] = Root(self, scope)
        return self.roots[scope]

    def forget_if_empty(self, node: Node) -> None:
        if isinstance(node, Root) and not node.holds and not node.children:
            del self.roots[node.scope]

    def match(self, tokens: Sequence[int], scope: Hashable) -> tuple[list[Node], int]:
        """The nodes of the cached start of `tokens`, and its length. Changes nothing."""
        root = self.roots.get(scope)
        return ([], 0) if root is None else descend(root, tokens, 0)

    def can_ever_hold(self, tokens: Sequence[int], scope: Hashable) -> bool:
        """Whether `tokens` would fit if all but the pinned pages were gone."""
        room = (self.budget.limit - self.budget.pinned) // self.page_bytes
        missing = pages_for(len(tokens)) - room
        if missing <= 0:
            return True
        path, length = self.match(tokens, scope)
        if path and length < len(tokens) and 0 < length % PAGE_SIZE < len(path[-1].tokens):
            path.pop()  # A fork inside this page takes a copy of it.
        return sum(node.pins > 0 for node in path) >= missing

    def take_page(self) -> int:
        """A page that counts as held. The budget must have its bytes `available`."""
        self.budget.make_room(self.page_bytes)
        self.budget.used += self.page_bytes
        self.budget.held += self.page_bytes
        if not self.free_pages:
            self.page_count += 1
            return self.page_count - 1
        page = heappop(self.free_pages)
        self.dirty_pages.discard(page)
        return page

    def return_page(self, page: int) -> None:
        """Undo `take_page`."""
        self.budget.held -= self.page_bytes
        self._free(page)

    def add(self, parent: Node, tokens: Tokens, page: int) -> Node:
        """Publish a taken page. The node starts idle, so hold it at once."""
        node = Node(self, parent, tokens, page, parent.place_below)
        parent.adopt(node)
        self.budget.held -= self.page_bytes
        self.budget.idle[node] = None
        return node

    def evict(self, leaf: Node) -> None:
        self.evicted_tokens += len(leaf.tokens)
        self._remove_and_remember(leaf)

    def clear(self) -> None:
        """Drop every node that is not held."""
        for node in [node for node in self.budget.idle if node.tree is self]:
            self._remove_and_remember(node)

    def drop_scope(self, scope: Hashable) -> None:
        """Drop a scope's nodes that are not held, and keep no trace of them."""
        nodes: list[Node] = [self.roots[scope]] if scope in self.roots else []
        for node in nodes:
            nodes.extend(node.children.values())
        for node in reversed(nodes[1:]):
            if not node.holds:
                self._remove(node)

    def was_evicted(self, place: int, tokens: Tokens, cached: int) -> bool:
        """Whether a page at `place` lately held more than the first `cached` of `tokens`."""
        pages = (self._evicted.get((place, tokens[: i + 1]), ()) for i in range(len(tokens)))
        return any(cached < min(len(p), len(tokens)) == shared_length(p, tokens) for p in pages)

    def _remove_and_remember(self, leaf: Node) -> None:
        parent = self._remove(leaf)
        # Up to where it left its siblings, so that they do not overwrite each other here.
        key = leaf.place, leaf.tokens[: parent.closest(leaf.tokens)[1] + 1]
        self._evicted.pop(key, None)
        self._evicted[key] = leaf.tokens
        if len(self._evicted) > _REMEMBERED_EVICTIONS:
            self._evicted.popitem(last=False)

    def _remove(self, leaf: Node) -> Node:
        assert leaf.parent is not None
        assert not leaf.children
        del self.budget.idle[leaf]
        leaf.parent.disown(leaf)
        self._free(leaf.page)
        self.forget_if_empty(leaf.parent)
        return leaf.parent

    def _free(self, page: int) -> None:
        self.budget.used -= self.page_bytes
        heappush(self.free_pages, page)
        self.dirty_pages.add(page)


def descend(parent: Node, tokens: Sequence[int], start: int) -> tuple[list[Node], int]:
    """Follow `tokens[start:]` below `parent`. Gives the nodes, and the position reached."""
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
