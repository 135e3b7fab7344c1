"""`Guess`: the request by which a draft model writes one draft for one reply."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvgrove.batch import DRAWN, Asks, Extra, Results
from kvgrove.cache.snapshots import snapshots_along
from kvgrove.cache.tree import Node, Snapshot
from kvgrove.runtime.draft_costs import Accuracy, Prices
from kvgrove.runtime.generation import Generation
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.work import Work


@dataclass
class Track:
    """What the drafter keeps of a reply from one guess to the next. It holds no state in memory."""

    accuracy: Accuracy
    guessed_at: int = 0  # The length of the reply at its last guess.
    end: Node | None = None  # Where that guess ended in the drafter's tree.
    snapshot: Snapshot | None = None  # A hybrid drafter's state before that guess.


class Guess(Work):
    """Draws the tokens that may follow `view` as the reply would, while one more is likely to pay.

    The last token that it drew may be too doubtful for `draft`. That one is judged all the same.
    """

    def __init__(
        self,
        drafter: Instance,
        reply: Generation,
        track: Track,
        view: list[int],
        most: int,
        prices: Prices,
    ) -> None:
        super().__init__(drafter.tree, view, reply.scope, 1)
        self.stop_row += most - 1
        self.is_serial, self.forks_at = True, len(view)
        self.reply, self.draft = reply, list[int]()
        self._track, self._prices, self._vocab_size = track, prices, drafter.vocab_size
        self._forced = [*reply.forced]
        self._logprobs: list[float] = []
        self._chance = 1.0  # That all of the draft is right.
        self._seconds, self._yield = prices.token, 1.0  # Expected of the step with this draft.
        track.guessed_at = len(reply.reply)

    @property
    def complete(self) -> bool:
        return not self.wants_rows

    @property
    def is_due(self) -> bool:
        """Whether the model has had its step, so that the guess can be judged."""
        return len(self.reply.reply) > self._track.guessed_at or self.reply.done.is_set()

    def ask(self, asks: Asks, positions: Sequence[int]) -> None:
        for _ in positions:
            drafted = self._forced + self.draft
            penalties, mask, *_ = self.reply.extra_after(drafted)
            # Two models may pad the same tokens to vocabularies of different sizes.
            ids = (penalties.biased, penalties.seen, penalties.counted) if penalties else ()
            if any(each.max(initial=0) >= self._vocab_size for each in ids):
                penalties = None
            if penalties is not None or mask is not None:
                mask = None if mask is None else np.resize(mask, -(-self._vocab_size // 8))
                asks.extras[len(asks.targets)] = Extra(penalties, mask)
            asks.targets.append(DRAWN)
            asks.draws += self.reply.draw_after(len(drafted))

    def take(self, results: Results, rows: range) -> int:
        token, logprob = results.tokens[rows.start], results.logprobs[rows.start]
        accuracy, (_, row, guess) = self._track.accuracy, self._prices
        goes_on = self.reply.can_draft(token)
        if goes_on:
            self.tokens.append(token)
            self._logprobs.append(logprob)
            self._chance *= accuracy.chance(logprob)
            # A right guess saves what a token costs at the pace that the draft has so far.
            goes_on = self._chance * self._seconds / self._yield > row
        if goes_on:
            self.draft.append(token)
            self._seconds += row + guess
            self._yield += self._chance
            saving = self._seconds / self._yield - row
            goes_on = self._chance * accuracy.overall * saving > guess
        if not goes_on:
            self.stop_row = self.next_row + 1
        return 1

    def conclude(self) -> None:
        """Free what the reply's last guess left and this one did not use, such as wrong tokens."""
        track, lease, tree = self._track, self.lease, self.tree
        if lease is None or self.error is not None:
            return
        if lease.recurrence is not None:
            known = min(self.prompt_length, lease.length)
            last = track.snapshot
            track.snapshot = next(snapshots_along(lease.nodes, self.tokens, 0, known), None)
            if last is not None and last is not track.snapshot:
                tree.discard(last)
        node, track.end = track.end, lease.end
        while node and node in tree.budget.idle and not (node.children or node.snapshots):
            tree.evict(node)
            node = node.parent

    def judge(self) -> float:
        """Compare the guess with what the model drew. Returns the seconds that the draft saved."""
        drawn = self.reply.reply[self._track.guessed_at + len(self._forced) :]
        guessed = self.tokens[self.prompt_length :]
        for ours, theirs, logprob in zip(guessed, drawn, self._logprobs, strict=False):
            self._track.accuracy.judge(logprob, ours == theirs)
        return max(len(drawn) - 1, 0) * self._prices.token - len(self.draft) * self._prices.row
