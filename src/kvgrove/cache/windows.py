"""Sliding windows under the tree: where a sequence resumes, and which windows it leaves behind.

A windowed layer needs only its last tokens to go on, so its state lies in pages of their own, one
beside each page of the tree. A running sequence holds those in its window. The others stay while
memory is free, and are the first to go when it is not, except before a resume point.

A window that has gone cannot be rebuilt from the tokens just before it, since each layer's window
depends on that of the layer below. So a hit resumes from the last position whose window is whole.
The tokens after it are computed again, which writes both the tree's pages and the window pages.
A page that was still cached is overwritten with identical values.
"""

from collections.abc import Iterable, Sequence

from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.resume_points import ResumePoints, interval
from kvgrove.cache.tree import Tree, WindowPage, pages_for


def first_missing_state(tree: Tree, pages: Sequence[int], start: int, stop: int) -> int:
    """The first position from `start` on whose windowed state is missing, or else `stop`."""
    for index in range(start // PAGE_SIZE, pages_for(stop)):
        if (end := _end_of(tree, pages, index)) < min((index + 1) * PAGE_SIZE, stop):
            return max(end, start)
    return stop


def last_whole_window(tree: Tree, pages: Sequence[int], limit: int) -> int:
    """The last position up to `limit` whose window is whole. That of position 0 always is."""
    position, index = limit, pages_for(limit) - 1
    while index >= 0 and (index + 1) * PAGE_SIZE > position - tree.window + 1:
        if (end := _end_of(tree, pages, index)) < (index + 1) * PAGE_SIZE:
            position = min(position, end)
        index -= 1
    return position


def _end_of(tree: Tree, pages: Sequence[int], index: int) -> int:
    window = tree.windows.get(pages[index])
    return index * PAGE_SIZE + (0 if window is None else window.length)


class SlidingWindow:
    """A running sequence's hold on its windowed state. It can go on from `position`.

    `pages` is the lease's own page table. For each step: `resume`, `note`, `reserve`, and after the
    step `commit`.
    """

    def __init__(self, tree: Tree, pages: Sequence[int]) -> None:
        self.position = 0
        self.held: dict[int, WindowPage] = {}  # By their index in `pages`.
        self._tree, self._pages = tree, pages
        self._points: set[int] = set()
        self._fork = 0  # Where it leaves what was cached.
        self._added = 0  # The end of its last step.
        self._interval = interval(pages_for(tree.reach) * tree.window_pages.size, tree.page_bytes)

    def resume(self, limit: int) -> None:
        """Move to the last position up to `limit` whose window is whole, and hold that window.

        A `limit` past its own last step is the end of a cache hit, and is noted as a fork.
        """
        if limit > self._added:
            self._fork = limit
        self.position = last_whole_window(self._tree, self._pages, limit)
        self._hold_reach()

    def note(self, points: ResumePoints) -> None:
        """Keep the windows before these points for as long as the tree's own pages."""
        self._points.update(points.forks, points.later)

    def bytes_needed(self, end: int) -> int:
        """How much `reserve(end)` would take from what is available, if it needs no fork."""
        indices = range(self.position // PAGE_SIZE, pages_for(end))
        held = (self._window_at(index) for index in indices)
        return sum(not (window and window.holds) for window in held) * self._tree.window_pages.size

    def most_bytes_needed(self, length: int) -> int:
        """The most that it will take from what is available, on its way to `length` tokens."""
        own = sum(window.holds == 1 for window in self.held.values())
        most = (self._tree.most_window_pages - own) * self._tree.window_pages.size
        return min(max(most, 0), self.bytes_needed(length))

    def drop(self, index: int) -> WindowPage | None:
        """Let go of the window page at `index`, which a fork is about to copy."""
        if (window := self.held.pop(index, None)) is not None:
            self._release(index, window)
        return self._window_at(index)

    def reserve(self, end: int) -> None:
        """Hold a window page for each position from `position` to `end`."""
        indices = range(self.position // PAGE_SIZE, pages_for(end))
        self.hold(indices)
        for index in indices:
            if index not in self.held:
                self.held[index] = self._tree.add_window(self._pages[index])

    def hold(self, indices: Iterable[int]) -> None:
        """Hold those of these pages' windows that are there."""
        for index in indices:
            if index not in self.held and (window := self._window_at(index)) is not None:
                self.held[index] = window
                self._tree.budget.hold_window(window)

    def commit(self, end: int) -> None:
        """Publish the windowed state up to `end`, once the lease has published its own pages."""
        for index in range(self.position // PAGE_SIZE, pages_for(end)):
            window = self.held[index]
            if window is self._window_at(index):  # Or the lease has moved to a twin of this page.
                window.length = max(window.length, min(end - index * PAGE_SIZE, PAGE_SIZE))
        self._added = max(self._added, end)
        self.resume(end)

    def append(self) -> None:
        """`commit` for one more token of a steady reply, whose next may be in flight."""
        index, slot = divmod(self.position, PAGE_SIZE)
        self.held[index].length = slot + 1
        self.position = self._added = self.position + 1
        passed = (self.position - self._tree.reach) // PAGE_SIZE - 1
        if (window := self.held.pop(passed, None)) is not None:
            self._release(passed, window)

    def close(self) -> None:
        """Let go of all. Later requests may go on from its end, so that is a point too."""
        self._points.add(self.position)
        while self.held:
            self._release(*self.held.popitem())

    def _window_at(self, index: int) -> WindowPage | None:
        return self._tree.windows.get(self._pages[index]) if index < len(self._pages) else None

    def _hold_reach(self) -> None:
        first = max(self.position - self._tree.reach, 0) // PAGE_SIZE
        indices = range(first, pages_for(self.position))
        for index, window in list(self.held.items()):
            if index not in indices or window is not self._window_at(index):
                self._release(index, self.held.pop(index))
        self.hold(indices)

    def _release(self, index: int, window: WindowPage) -> None:
        first = index * PAGE_SIZE
        next_interval = first - first % self._interval + self._interval
        points = (*self._points, self._fork, next_interval)
        window.is_kept |= any(first < p < first + PAGE_SIZE + self._tree.reach for p in points)
        self._tree.release_window(window)
