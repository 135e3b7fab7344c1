"""The bytes that an engine and its variants share, and the order in which they give them up."""

from collections import OrderedDict

from kvgrove.cache.node import Node


class Budget:
    """Invariant: `used` is `held` plus the pages of the nodes in `idle`.

    A node is let go after its children, so the first in `idle` is always a leaf.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.held = 0  # Nodes that leases hold, and pages reserved for this step.
        self.pinned = 0
        self.idle: OrderedDict[Node, None] = OrderedDict()  # Least recently used first.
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
            self.held += node.tree.page_bytes
            node = node.parent
            node.used_at = self._clock
            node.holds += 1

    def release(self, node: Node) -> None:
        node.holds -= 1
        while node.holds == 0 and node.parent is not None:
            self.idle[node] = None
            self.held -= node.tree.page_bytes
            node = node.parent
            node.holds -= 1
        node.tree.forget_if_empty(node)

    def pin(self, node: Node) -> None:
        self.hold(node)
        node.pins += 1
        while node.pins == 1 and node.parent is not None:
            self.pinned += node.tree.page_bytes
            node = node.parent
            node.pins += 1

    def unpin(self, end: Node) -> None:
        node = end
        node.pins -= 1
        while node.pins == 0 and node.parent is not None:
            self.pinned -= node.tree.page_bytes
            node = node.parent
            node.pins -= 1
        self.release(end)

    def make_room(self, size: int) -> None:
        """Evict until `size` more bytes fit. They must be `available`."""
        while self.used + size > self.limit:
            leaf = next(iter(self.idle))
            leaf.tree.evict(leaf)
