"""`Request`: a sequence as the scheduler sees it."""

from collections.abc import Hashable, Iterable, Sequence

from kvgrove.cache.lease import Lease
from kvgrove.cache.resume_points import ResumePoints, near_end
from kvgrove.cache.tree import Tree, shared_length


class Request:
    """A sequence as the scheduler sees it: tokens, of which some are still pending.

    There is no prefill phase and no decode phase. The row at a position is the result for the
    token after it. Rows from `next_row` up to `stop_row` are still wanted. A wanted row is computed
    even if its token is cached.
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
        self.paused = False  # Another thread is preparing its next row, and will wake the loop.
        self.shares_logprobs = False  # The tree keeps its prompt's logprobs for other requests.
        self.guesses = False  # It may `propose` tokens when a step has rows to spare.
        self.is_serial = False  # It cannot ask for a row before it has seen the one before.
        # Its one pending token is the one that it drew last, in `last_row` of its last step. So
        # its next step can be planned before that one ends.
        self.steady = False
        self.last_row = 0
        self.prompt_length = len(tokens)
        self.wants_snapshot = False  # Later requests will begin with about all of its tokens.
        self.forks_at = 0  # A position from which it will itself branch off later, or 0.
        self.drafts_are_right = False  # A grammar forces them.

    @property
    def wants_rows(self) -> bool:
        return self.next_row < self.stop_row

    @property
    def start(self) -> int:
        """The first position that must be computed."""
        lease = self.lease
        cached = lease.length if lease else 0
        start = min(cached, self.next_row) if self.next_row < self.stop_row else cached
        if lease is not None and lease.window is not None:
            is_done = start >= len(self.tokens) and not self.wants_snapshot
            return start if is_done else min(start, lease.window.position)
        if lease is None or (recurrence := lease.recurrence) is None:
            return start
        is_done = start >= len(self.tokens) and not self.snapshot_target
        return start if is_done else recurrence.position

    @property
    def resume_limit(self) -> int:
        """The last position from which it could be computed, whatever is cached."""
        return self.next_row if self.wants_rows else len(self.tokens) - 1

    @property
    def snapshot_target(self) -> int:
        """The position near the prompt's end at which it has yet to become resumable, or 0."""
        point = near_end(self.prompt_length, self.wants_rows)
        if not self.wants_snapshot or not 0 < point <= len(self.tokens):
            return 0
        recurrence = self.lease and self.lease.recurrence
        return point if not recurrence or recurrence.still_needs(point, self.prompt_length) else 0

    def forks_of(self, others: Iterable["Request"]) -> dict["Request", int]:
        """Where those of `others` that have not begun will branch off from its pending tokens."""
        start, forks = self.start, {}
        for other in others if start < self.prompt_length else ():
            if (
                other is not self
                and other.tokens[start : start + 1] == self.tokens[start : start + 1]
                and (other.tree, other.scope) == (self.tree, self.scope)
                and not other.has_begun
            ):
                fork = min(shared_length(self.tokens, other.tokens), other.resume_limit)
                if other.lease is None or fork > other.start:
                    forks[other] = fork
        return forks

    def resume_points(self, forks: Sequence[int], end: int) -> ResumePoints:
        """Where others will go on from its tokens, for the span that ends at `end`."""
        in_reply = self.wants_snapshot and end == len(self.tokens) > self.prompt_length
        later = [point for point in (self.snapshot_target, self.forks_at) if point]
        return ResumePoints(forks, later, in_reply)

    @property
    def has_begun(self) -> bool:
        """Whether it has recurrent state of its own, and so no use for another's snapshot."""
        lease = self.lease
        return bool(lease and lease.recurrence and (lease.in_flight or lease.recurrence.slot >= 0))

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.start

    def catch_up(self) -> None:
        """Take from the tree what others have put there."""
        assert self.lease is not None
        before = self.lease.length
        self.lease.follow(self.tokens)
        self.lease.count_hits(before)
        self.next_row += self.known_rows()
        if (recurrence := self.lease.recurrence) is not None:
            forks = self.wants_rows or self.lease.length < len(self.tokens)
            limit = min(self.lease.length, self.resume_limit)
            recurrence.resume(self.lease.nodes, self.tokens, limit, forks)
        if (window := self.lease.window) is not None:
            window.resume(
                min(self.lease.length, self.next_row if self.wants_rows else len(self.tokens))
            )

    def known_rows(self) -> int:
        """Take from the tree the next rows whose results it keeps. Returns how many."""
        return 0

    def propose(self, spare: int) -> list[int]:
        """Tokens that may follow, to verify in this step. Guesses should number at most `spare`."""
        return []
