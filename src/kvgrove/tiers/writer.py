"""Spills: state goes from a runner's pages to a tier, now or once the tier has room."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import Future

from kvgrove.runtime.loop import Loop
from kvgrove.runtime.runner import Runner
from kvgrove.tiers.blocks import BLOCK_TOKENS, Block
from kvgrove.tiers.client import TierClient
from kvgrove.tiers.lookup import Lookup, chain_for, in_pieces

_REMEMBERED_WRITES = 4096
_MOST_DEFERRED = 256
_MOST_DEFERRED_TOKENS = 1 << 20

_Sequence = tuple[tuple[int, ...], Hashable]  # Tokens and their scope.


class Writer:
    """Hands a tier what it lacks. For the loop's thread, which it never makes wait.

    What the tier cannot take becomes a deferred write. That holds no pages, so state that is
    evicted before its turn is not written.
    """

    def __init__(self, runner: Runner, loop: Loop, client: TierClient, capacity: int) -> None:
        self._runner = runner
        self._loop = loop
        self._client = client
        self._capacity = capacity  # The tier's, in bytes.
        self._most_tokens = capacity // (runner.layout.bytes_per_token or 1)
        self._writes = 0
        self._last_put: tuple[Sequence[Block], Future[bool]] | None = None
        self._written: OrderedDict[bytes, int] = OrderedDict()  # The write that had each key.
        self._deferred: OrderedDict[_Sequence, Lookup | None] = OrderedDict()
        self._deferred_tokens = 0

    def look_up(self, tokens: Sequence[int], scope: Hashable) -> Lookup:
        chain, layout = chain_for(self._runner, tokens, scope), self._runner.layout
        lookup = Lookup(self._client.match(chain, layout.snapshot_bytes > 0), self._writes)
        lookup.answer.add_done_callback(self._go_on)
        return lookup

    def spill_blocks(
        self, tokens: Sequence[int], scope: Hashable, lookup: Lookup, stop: int
    ) -> None:
        """Write the first `stop` tokens of a running request, if the tier takes them now."""
        if self._can_write(lookup) and lookup.stored < stop:
            chain = self._chain(tokens[:stop], scope, lookup)
            if chain:
                self._put_blocks(tokens, scope, lookup, chain)

    def spill(self, tokens: Sequence[int], scope: Hashable, lookup: Lookup | None) -> None:
        """Write all that is cached of `tokens`, now or later, and mark it as used."""
        sequence = tuple(tokens), scope
        if lookup is None or not self._can_write(lookup) or not self._put_all(sequence, lookup):
            self._defer(sequence, lookup)
            self.write_deferred()

    def write_deferred(self) -> bool:
        """Make deferred writes in order, until one has to wait. True if the tier's I/O is why."""
        while self._deferred and self._client.is_available and self._client.accepts_writes:
            sequence, lookup = next(iter(self._deferred.items()))
            if self._runner.match(*sequence):
                if lookup is not None and not lookup.answer.done():
                    return True
                if lookup is None or not self._can_write(lookup):
                    self._deferred[sequence] = self.look_up(*sequence)
                    return True
                if not self._put_all(sequence, lookup):
                    break
            self._drop_oldest()
        return bool(self._deferred and self._client.backlog_bytes)

    def close(self) -> None:
        while self._deferred:
            self._drop_oldest()

    def _can_write(self, lookup: Lookup) -> bool:
        """Whether the tier takes writes, and `lookup` still tells what it lacks."""
        answered = lookup.answer.done() and lookup.answer.result() is not None
        return answered and lookup.asked_at > self._client.failed_at and self._client.accepts_writes

    def _put_all(self, sequence: _Sequence, lookup: Lookup) -> bool:
        """Hand over blocks and snapshots. False if the tier did not take them all."""
        tokens, scope = sequence
        if not (chain := self._chain(tokens, scope, lookup)):
            return True
        if not self._put_blocks(tokens, scope, lookup, chain):
            return False
        if self._runner.layout.snapshot_bytes and not self._put_snapshots(sequence, lookup, chain):
            return False

        def defer_if_failed(written: Future[bool]) -> None:
            if not written.result():
                self._loop.post(lambda: self._defer(sequence, None))

        # The chain is marked last, so that snapshots are evicted before the blocks they need.
        last = self._last_put
        written = last[1] if last is not None and last[0] is chain else self._put(chain, [])
        written.add_done_callback(defer_if_failed)
        return True

    def _chain(self, tokens: Sequence[int], scope: Hashable, lookup: Lookup) -> list[Block]:
        """The blocks that the tier has or can get. They end where a window has been freed."""
        first = lookup.stored - lookup.stored % BLOCK_TOKENS
        stop = min(self._runner.readable(tokens, scope, first), self._most_tokens)
        return chain_for(self._runner, tokens[:stop], scope)

    def _put_blocks(
        self, tokens: Sequence[int], scope: Hashable, lookup: Lookup, chain: list[Block]
    ) -> bool:
        stored, read = lookup.stored, self._runner.read_state
        new = [block for block in chain if block.stop > stored and self._is_new(block, lookup)]
        for blocks in in_pieces(self._runner, new):
            if not self._client.accepts_writes:
                lookup.sent = blocks[0].start
                return False
            self._put(chain, [(b, read(tokens[: b.stop], scope, b.start)) for b in blocks])
        lookup.sent = max(lookup.sent, chain[-1].stop)
        return True

    def _put_snapshots(self, sequence: _Sequence, lookup: Lookup, chain: list[Block]) -> bool:
        """Hand over those that the tree kept, the deepest first, as far as the tier has room."""
        runner, layout = self._runner, self._runner.layout
        tokens, scope = sequence[0][: chain[-1].stop], sequence[1]
        # Half of it, so that one sequence's snapshots cannot push all other state out.
        room = (self._capacity - len(tokens) * layout.bytes_per_token) // 2
        stored = {snapshot.key for snapshot in lookup.found.snapshots}
        deepest = runner.snapshot_positions(tokens, scope)[::-1]
        for position in deepest[: room // layout.snapshot_bytes]:
            snapshot = chain[(position - 1) // BLOCK_TOKENS].snapshot(position)
            if snapshot.key not in stored and self._is_new(snapshot, lookup):
                if not self._client.accepts_writes:
                    return False
                state = runner.read_snapshot(tokens[:position], scope)
                self._put([snapshot], [(snapshot, state)])
        if stored:
            self._put(lookup.found.snapshots, [])
        return True

    def _put(self, chain: Sequence[Block], states: list[tuple[Block, memoryview]]) -> Future[bool]:
        # Remembered, so that requests which share a new prefix do not each copy it out.
        self._writes += 1
        self._written.update((block.key, self._writes) for block, _ in states)
        while len(self._written) > _REMEMBERED_WRITES:
            self._written.popitem(last=False)
        written = self._client.put(chain, states)
        written.add_done_callback(self._go_on)
        self._last_put = chain, written
        return written

    def _is_new(self, block: Block, lookup: Lookup) -> bool:
        return self._written.get(block.key, 0) <= lookup.writes_before

    def _go_on(self, _: object) -> None:
        """Called when the tier has answered, mostly on the I/O thread."""
        if self._deferred:
            self._loop.post(self.write_deferred)

    def _defer(self, sequence: _Sequence, lookup: Lookup | None) -> None:
        if sequence not in self._deferred:
            self._deferred[sequence] = lookup
            self._deferred_tokens += len(sequence[0])
        while len(self._deferred) > 1 and (
            len(self._deferred) > _MOST_DEFERRED or self._deferred_tokens > _MOST_DEFERRED_TOKENS
        ):
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        (tokens, _), _ = self._deferred.popitem(last=False)
        self._deferred_tokens -= len(tokens)
