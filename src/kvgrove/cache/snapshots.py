"""Recurrent state under the tree: where a sequence resumes, and where it leaves snapshots.

A recurrent layer has one state for the whole prefix, which cannot be rolled back. So a hit resumes
from the deepest snapshot before the match, and replays the tokens between. Where snapshots lie
changes speed only.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum, auto

from kvgrove.batch import PAGE_SIZE, Scan
from kvgrove.cache.resume_points import NEAR, SHORTEST_INTERVAL, ResumePoints, interval
from kvgrove.cache.tree import Node, Snapshot, Tree

_FEW = 4  # Replaying so many tokens costs less than a snapshot does.
_STRIDE = 16  # Between a reply's snapshots. Also what a fork may cost before it gets one.
_SHORT = 64  # A fork so soon after a snapshot is taken for a one-off.


class Reason(Enum):
    """Why a snapshot is taken, which decides how long it stays."""

    FORK = auto()  # Or the end of a prompt, or an interval. It is evicted like a page.
    ONE_OFF = auto()  # It goes once the requests that wait for it have begun.
    REPLY = auto()  # A reply keeps its last two, since the next turn may lack its last tokens.
    SPARE = (
        auto()
    )  # Between intervals. It is taken only while memory is free, and it is evicted first.


def snapshots_along(
    nodes: Sequence[Node], tokens: Sequence[int], after: int, limit: int
) -> Iterator[Snapshot]:
    """The snapshots of `tokens` past `after` and up to `limit`, the deepest first.

    `nodes` are the root and then the path of `tokens`.
    """
    for index in range(limit // PAGE_SIZE, after // PAGE_SIZE - 1, -1):
        first, snapshots = index * PAGE_SIZE, nodes[index].snapshots
        for end in range(min(limit, first + PAGE_SIZE - 1), first - 1, -1) if snapshots else ():
            if end > after and (found := snapshots.get(tuple(tokens[first:end]))):
                yield found


class Recurrence:
    """A running sequence's recurrent state: that after its first `position` tokens.

    It is in a snapshot that the sequence holds, or in a slot of its own, or at 0 it is zeros.
    For each step: `resume`, `choose`, `reserve`, `scan`, and after the step `commit`.
    """

    def __init__(self, tree: Tree) -> None:
        self.position = 0
        self.kept = 0  # The position of the last snapshot that it used or left.
        self._lasting = 0  # Likewise, but for spare ones.
        self.slot = -1
        self.source: Snapshot | None = None
        self._tree = tree
        self._fork = 0  # Where it leaves what was cached, if the replay up to there is long.
        self._gap = 0  # The length of that replay.
        self._chosen: tuple[int, Reason] | None = None
        self._scan = Scan()
        self._trail: list[Snapshot] = []

    def resume(self, nodes: Sequence[Node], tokens: Sequence[int], limit: int, forks: bool) -> None:
        """Skip ahead to the deepest snapshot up to `limit`, where it `forks` from the cached."""
        found = next(snapshots_along(nodes, tokens, self.position, limit), None)
        if found is not None:
            self._tree.budget.hold(found)
            self.close()
            self.source, self.position, self.kept = found, found.position, found.position
            self._lasting = found.position
        if self.slot < 0:
            gap = limit - self.position if forks else 0
            spent = gap + (self.source.replayed if self.source else 0)
            self._fork = limit if gap > _FEW and spent > _STRIDE else 0
            self._gap = gap

    def still_needs(self, point: int, prompt_length: int) -> bool:
        """Whether a snapshot is yet to be left at `point`, which lies near the prompt's end."""
        return self.kept < prompt_length - NEAR and self.position < point

    def choose(self, end: int, points: ResumePoints) -> tuple[int, int | None]:
        """Decide at which of the `points` the span up to `end` leaves a snapshot.

        Returns where the span must end, since it can leave only one, and the first fork that the
        queued requests should wait for.
        """
        places: dict[int, Reason] = {}
        last = self.kept
        for fork, users in sorted(Counter(points.forks).items()):
            if fork > self.position and (fork - last) * users > _FEW:
                places[fork] = Reason.FORK if fork - self.kept > _SHORT else Reason.ONE_OFF
                last = fork
        awaited = min(places, default=None)
        if self._fork > self.position:
            places[self._fork] = Reason.FORK
        places |= {point: Reason.FORK for point in points.later if point > self.position}
        if points.in_reply and end - self.kept >= _STRIDE:
            places.setdefault(end, Reason.REPLY)
        due = sorted(place for place in places if place <= end)
        if not due and end - self._lasting >= interval(
            self._tree.slots.size, self._tree.page_bytes
        ):
            due, places[end] = [end], Reason.FORK
        elif not due and end - self.kept >= SHORTEST_INTERVAL:
            due, places[end] = [end], Reason.SPARE
        self._chosen = (due[0], places[due[0]]) if due else None
        return due[1] - 1 if len(due) > 1 else end, awaited

    def reserve(self) -> bool:
        """Get a slot of its own, to go on in after the next step."""
        if self.slot < 0 and self._tree.slots.size <= self._tree.budget.available:
            self.slot = self._tree.slots.take()
        return self.slot >= 0

    def take_over_source(self) -> bool:
        """Make the snapshot that it holds its own slot, for when memory has no room for both."""
        source = self.source
        if source is None or source.holds > 1 or self.slot >= 0:
            return False
        self.source = None
        self._tree.budget.release(source)
        self.slot = self._tree.claim_slot(source)
        return True

    def scan(self, out_at: int, continues: bool) -> Scan:
        """The next span's slots. The state at `out_at` is kept if the sequence `continues`."""
        slots, budget = self._tree.slots, self._tree.budget
        state_in = self.source.page if self.source else self.slot if self.position else -1
        assert state_in >= 0 or not self.position, "the state was not kept"
        save_slot, save_at = -1, 0
        if self._chosen is not None:
            free = budget.limit - budget.used
            if slots.size <= (free if self._chosen[1] is Reason.SPARE else budget.available):
                save_slot, save_at = slots.take(), self._chosen[0]
        self._scan = Scan(state_in, self.slot if continues else -1, out_at, save_slot, save_at)
        return self._scan

    def commit(self, nodes: Sequence[Node], tokens: Sequence[int]) -> None:
        """Move on to where the step left the state, and publish its snapshot."""
        scan, self._scan = self._scan, Scan()
        self.position = scan.out_at
        if self.source is not None:
            self.source.replayed = 0 if self._fork else self.source.replayed + self._gap
        self._release_source()
        if scan.save_slot < 0 or self._chosen is None:
            return
        self.kept, reason = self._chosen
        if reason is not Reason.SPARE:
            self._lasting = self.kept
        index = self.kept // PAGE_SIZE
        tail = tuple(tokens[index * PAGE_SIZE : self.kept])
        snapshot = self._tree.add_snapshot(nodes[index], tail, self.kept, scan.save_slot)
        if snapshot is None:
            return
        snapshot.is_one_off = reason is Reason.ONE_OFF
        if reason is Reason.SPARE:
            self._tree.budget.idle.move_to_end(snapshot, last=False)
        elif reason is Reason.REPLY:
            self._trail.append(snapshot)
            if len(self._trail) > 2:
                self._tree.discard(self._trail.pop(0))

    def close(self) -> None:
        """Give up its slots and its snapshot."""
        self._release_source()
        for slot in (self.slot, self._scan.save_slot):
            if slot >= 0:
                self._tree.slots.give_back(slot)
        self.slot, self._scan = -1, Scan()

    def _release_source(self) -> None:
        source, self.source = self.source, None
        if source is not None:
            self._tree.budget.release(source)
            if source.is_one_off:
                self._tree.discard(source)
