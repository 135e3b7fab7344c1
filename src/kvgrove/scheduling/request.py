"""A sequence as the scheduler sees it."""

from collections.abc import Hashable

from kvgrove.cache.lease import Lease
from kvgrove.cache.tree import Tree


class Request:
    """There is no prefill phase and no decode phase: only tokens that are still pending.

    The row at a position is the logits for the token after it. Rows from `next_row` up to
    `stop_row` are still wanted. A wanted row is computed even if its token is cached.
    """

    def __init__(
        self, tree: Tree, tokens: list[int], scope: Hashable, next_row: int, stop_row: int
    ) -> None:
        self.tree = tree
        self.tokens = tokens
        self.scope = scope
        self.next_row = next_row
        self.stop_row = stop_row
        self.lease: Lease | None = None  # While it runs.
        self.held_back = False  # Another request was computing its next token in the last step.
        self.uses_notes = False  # Its rows before the last token serve only to score the next.

    @property
    def wants_rows(self) -> bool:
        return self.next_row < self.stop_row

    @property
    def start(self) -> int:
        """The first position that must be computed."""
        cached = self.lease.length if self.lease else 0
        return min(cached, self.next_row) if self.next_row < self.stop_row else cached

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.start

    def catch_up(self) -> None:
        """Take from the tree what others have put there."""
        assert self.lease is not None
        before = self.lease.length
        self.lease.follow(self.tokens)
        self.lease.count_hits(before)

    def propose(self, spare: int) -> list[int]:
        """Tokens that may follow, to verify in this step. Guesses should number at most `spare`."""
        return []
