"""One sequence's hold on a path of the tree: it follows what is there, and adds what is not."""

from array import array
from collections.abc import Hashable, Sequence

from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.snapshots import Recurrence
from kvgrove.cache.tree import Node, TokenLogprob, Tokens, Tree, descend, pages_for
from kvgrove.cache.windows import SlidingWindow, first_missing_state


class Lease:
    """A running sequence's pages. Its first `length` tokens are in `path`, safe from eviction.

    To add tokens: `follow`, `reserve`, write the pages, then `commit`. Until then no lookup can
    find what is being written, so a failed step publishes nothing. A reply that is alone at the
    end of its path has a shorter way, which can run a step ahead: `reserve_next`, then `append`.
    """

    def __init__(self, tree: Tree, scope: Hashable, *, computes: bool = True) -> None:
        """A lease that only stores given state, and `computes` none, holds no window."""
        self.tree = tree
        self.length = 0
        self.path: list[Node] = []
        self.pages = array("i")  # Those of `path`, then the reserved ones.
        self.copy: tuple[int, int] | None = None  # To do before writing: source and target page.
        self.window_copy: tuple[int, int] | None = None  # Likewise, for the windowed layers.
        self.in_flight = 0  # Steps that were planned with these pages, and have not ended.
        self.recurrence = Recurrence(tree) if tree.slots.size else None
        self.window = SlidingWindow(tree, self.pages) if tree.window and computes else None
        self._root = tree.root(scope)
        self._held: Node = self._root
        self._growing: Node | None = None
        self._forked: Node | None = None  # The node whose page `copy` reads.
        tree.budget.hold(self._root)

    @property
    def end(self) -> Node:
        return self._held

    @property
    def nodes(self) -> list[Node]:
        """The root, and then `path`."""
        return [self._root, *self.path]

    def follow(self, tokens: Sequence[int]) -> None:
        """Move on as far as the tree has `tokens`, which begin with those matched so far."""
        full = self.length // PAGE_SIZE
        path, length = descend(self._node_before(full), tokens, full * PAGE_SIZE)
        if length > self.length:
            self.path[full:] = path
            self.pages[full:] = array("i", [node.page for node in path])
            self.length = length
            self._hold_end()

    def can_follow(self, tokens: Sequence[int]) -> bool:
        """Whether `follow` would keep its window whole, though it may change its last page."""
        if self.window is None:
            return True
        full = self.length // PAGE_SIZE
        node, _ = self._node_before(full).closest(tuple(tokens[full * PAGE_SIZE :][:PAGE_SIZE]))
        used = self.length % PAGE_SIZE
        return node is None or first_missing_state(self.tree, [node.page], 0, used) == used

    def write_from(self, end: int) -> int:
        """The first position that a step up to `end` must write, once that is reserved."""
        if self.window is None:
            return self.length
        return first_missing_state(
            self.tree, self.pages, self.window.position, min(self.length, end)
        )

    def count_hits(self, start: int) -> None:
        """Record that the tokens from `start` to `length` were reused."""
        if start >= self.length:
            return
        first, slot = divmod(start, PAGE_SIZE)
        for node in self.path[first:]:
            node.hits[slot] = node.hits.get(slot, 0) + 1
            slot = 0
        if end := self.length % PAGE_SIZE:
            self._held.hits[end] = self._held.hits.get(end, 0) - 1

    def claim(self, tokens: Sequence[int]) -> Hashable:
        """Equal for two leases exactly when they would write the same next token."""
        full = self.length // PAGE_SIZE
        return self._node_before(full), tuple(tokens[full * PAGE_SIZE : self.length + 1])

    def pages_needed(self, end: int) -> int:
        """How many pages `reserve(end)` would take from what is available."""
        if end <= self.length:
            return 0
        # A fork copies the last page, and frees the original if no one else holds it.
        costly_fork = self._must_fork() and self._held.holds > 1
        return pages_for(end) - len(self.path) + costly_fork

    def bytes_needed(self, end: int) -> int:
        """How much `reserve(end)` would take from what is available, with any window pages."""
        needed = self.pages_needed(end) * self.tree.page_bytes
        if self.window is None:
            return needed
        last = self.tree.windows.get(self._held.page) if end > self.length else None
        # As with the page itself, a fork frees the original only if no one else holds it.
        own = len(self.path) - 1 in self.window.held
        costly_fork = last is not None and self._must_fork() and last.holds > own
        return needed + self.window.bytes_needed(end) + costly_fork * self.tree.window_pages.size

    def reserve(self, end: int) -> bool:
        """Get pages to compute the positions up to `end`, or change nothing."""
        if end <= self.length and self.window is None:
            return True
        if self.bytes_needed(end) > self.tree.budget.available:
            return False
        forks = end > self.length and self._must_fork()
        if self.window is not None:  # First, so that taking new pages evicts none of these.
            first = self.window.position // PAGE_SIZE
            self.window.hold(range(first, min(pages_for(end), len(self.path) - forks)))
        if forks:
            self._fork()
        elif end > self.length and self.length % PAGE_SIZE:
            self._growing = self._held
            self._growing.growing = True
        while len(self.pages) < pages_for(end):
            self.pages.append(self.tree.pages.take())
        if self.window is not None:
            self.window.reserve(end)
        return True

    def commit(self, tokens: Sequence[int], end: int) -> None:
        """Make the lease end at `end`: publish what was written up to there, and free the rest."""
        if end > self.length:
            for index in range(self.length // PAGE_SIZE, pages_for(end)):
                first = index * PAGE_SIZE
                self._publish(index, tuple(tokens[first : min(first + PAGE_SIZE, end)]))
        self._end_reservation()
        if end < len(self.path) * PAGE_SIZE:
            del self.path[pages_for(end) :], self.pages[pages_for(end) :]
            self._hold_end()
        self.length = min(end, len(self.path) * PAGE_SIZE)
        if self.length < end:  # A fork that came to nothing: go back to the original.
            self.follow(tokens[:end])

    def reserve_next(self) -> bool:
        """Get room for one token after those in flight, if that needs no fork and no preemption."""
        node, used = self._held, self.length % PAGE_SIZE
        if node.holds > 1 or (len(node.tokens) > used if used else node.children):
            return False
        if self.window is not None and self.window.position < self.length:
            return False
        if self.length + self.in_flight == len(self.pages) * PAGE_SIZE:
            if self.tree.page_bytes + self.tree.window_pages.size > self.tree.budget.available:
                return False
            self.pages.append(self.tree.pages.take())
            if self.window is not None:
                self.window.held[len(self.pages) - 1] = self.tree.add_window(self.pages[-1])
        elif used:
            self._growing, node.growing = node, True
        return True

    def append(self, token: int) -> bool:
        """Publish the token of the oldest `reserve_next`. False if the tree has it already."""
        node, used = self._held, self.length % PAGE_SIZE
        parent, tokens = (node.parent, (*node.tokens, token)) if used else (node, (token,))
        assert parent is not None
        if tokens in parent.children:
            return False
        if used:
            parent.lengthen(node, tokens)
        else:
            node = self.tree.add(parent, tokens, self.pages[len(self.path)])
            self.path.append(node)
            self._hold_end()
        self.length += 1
        if self.window is not None:
            self.window.append()
        node.growing = self.in_flight > 0 and used + 1 < PAGE_SIZE
        self._growing = node if node.growing else None
        return True

    def logprob(self, position: int) -> TokenLogprob | None:
        if position >= self.length:
            return None
        return self.path[position // PAGE_SIZE].logprobs.get(position % PAGE_SIZE)

    def set_logprob(self, position: int, logprob: TokenLogprob) -> None:
        self.path[position // PAGE_SIZE].logprobs[position % PAGE_SIZE] = logprob

    def close(self) -> None:
        if self.recurrence is not None:
            self.recurrence.close()
        if self.window is not None:
            self.window.close()
        self._end_reservation()
        self.tree.budget.release(self._held)

    def _fork(self) -> None:
        """Put a new page in the place of the last one, to be a copy of it."""
        index = len(self.path) - 1
        window = None if self.window is None else self.window.drop(index)
        source = self._forked = self.path.pop()
        self._hold_end()
        # This may evict the source. Its page stays as it is until the step, and copies happen in
        # the order that they were asked for.
        self.pages[index] = self.tree.pages.take()
        self.copy = source.page, self.pages[index]
        if self.window is not None and window is not None:
            own = self.window.held[index] = self.tree.add_window(self.pages[index])
            own.length = min(window.length, self.length % PAGE_SIZE)
            self.window_copy = window.page, own.page

    def _publish(self, index: int, tokens: Tokens) -> None:
        """Let lookups find that page `index` holds `tokens`: grow its node, or add one."""
        parent, appended = self._node_before(index), index < len(self.path)
        node = parent.children.get(tokens)
        if node is not None:  # A twin: claims miss it if a draft meets a page that was evicted.
            if not appended:
                self.tree.give_back(self.pages[index])
            self.pages[index] = node.page
        elif appended:
            node = self.path[index]
            parent.lengthen(node, tokens)
        else:
            node = self.tree.add(parent, tokens, self.pages[index])
            if self._forked is not None:
                node.inherit(self._forked, self.length % PAGE_SIZE)
        self._forked = None
        self.path[index:] = [node]
        self._hold_end()

    def _end_reservation(self) -> None:
        while len(self.pages) > len(self.path):
            self.tree.give_back(self.pages.pop())
        if self._growing is not None:
            self._growing.growing = False
        self._growing = self._forked = self.copy = self.window_copy = None

    def _must_fork(self) -> bool:
        used = self.length % PAGE_SIZE
        return used > 0 and (len(self._held.tokens) > used or self._held.growing)

    def _node_before(self, page_index: int) -> Node:
        return self.path[page_index - 1] if page_index else self._root

    def _hold_end(self) -> None:
        end = self._node_before(len(self.path))
        if end is not self._held:
            self.tree.budget.hold(end)
            self.tree.budget.release(self._held)
            self._held = end
