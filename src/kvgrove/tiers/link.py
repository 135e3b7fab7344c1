"""The link between a runner and one tier. Steps go on while the I/O thread works."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from kvgrove.cache.lease import Lease
from kvgrove.cache.resume_points import NEAR
from kvgrove.errors import CacheFull
from kvgrove.runtime.loop import Loop
from kvgrove.runtime.request import Request
from kvgrove.runtime.runner import Runner, Stored, TierCounts
from kvgrove.tiers.blocks import BLOCK_TOKENS, Block
from kvgrove.tiers.client import Found, TierClient
from kvgrove.tiers.lookup import Lookup, chain_for, in_pieces
from kvgrove.tiers.rate_limit import SHORT_TOKENS, RateLimit
from kvgrove.tiers.writer import Writer

_PIECES_AHEAD = 16
_MOST_FETCHES = 3  # Under pressure, fetched pages can be evicted before their request starts.
_POLL_SECONDS = 0.02
_LAST_SKIPPED = 64


@dataclass(slots=True)
class _Visit:
    """What the link knows of one request."""

    resumed: int  # Where memory let it start when it came.
    lookup: Lookup | None = None
    charged: int = 0  # To the rate limit.
    skipped: bool = False  # The rate limit kept it from the tier.
    fetches_left: int = _MOST_FETCHES  # At 0 it waits for the tier no more.
    has_run: bool = False


@dataclass
class _Fetch:
    """Blocks on their way into pages, and then perhaps a snapshot."""

    request: Request
    pieces: list[Sequence[Block]]
    stop: int
    reads: deque[Future[list[memoryview]]] = field(default_factory=deque)  # Those under way.
    deadline: float = 0  # For the next piece.
    damaged: bool = False


class Link:
    """One `TierClient` under a runner. The methods are those of `TierLink`.

    A request that memory cannot serve waits for the tier, for a limited time. The loop never does.
    """

    def __init__(
        self, runner: Runner, loop: Loop, client: TierClient, capacity: int, owns_client: bool
    ) -> None:
        self._runner = runner
        self._loop = loop
        self._client = client
        self._owns_client = owns_client
        self._writer = Writer(runner, loop, client, capacity)
        self._rate_limit = RateLimit()
        self._is_recurrent = runner.layout.snapshot_bytes > 0
        self._hit_tokens = 0
        self._visits: dict[Request, _Visit] = {}
        self._skipped: deque[tuple[Sequence[int], Hashable]] = deque(maxlen=_LAST_SKIPPED)
        self._fetch: _Fetch | None = None  # One at a time: others may want the same blocks.
        self._awaited: Future[Any] | None = None
        self._alarm: threading.Timer | None = None

    def counts(self) -> TierCounts:
        return TierCounts(self._hit_tokens, dict(self._client.failures))

    def ready(self, request: Request) -> bool:
        """Whether `request` has all that the tier will give it. If not, a fetch may begin."""
        if not _is_named(request.scope):
            return True
        self._end_late_fetch()
        visit = self._visits.get(request)
        if visit is None or visit.has_run:
            visit = self._arrive(request)
        if (lookup := visit.lookup) is None or not visit.fetches_left:
            return True
        resumed = self._resumed(request)
        if _useful(request) - resumed <= (NEAR if self._is_recurrent else 0):
            return True
        if not lookup.answer.done():
            if self._is_late(lookup.asked_at + self._client.patience()):
                self._give_up(request, lookup.answer)
                return True
            self._await(lookup.answer)
        elif self._fetch is None or self._fetch.request is not request:
            pieces = self._pieces_for(request, lookup, resumed)
            if not pieces or not self._client.is_available or not self._fits(request):
                return True
            if self._fetch is None:
                self._rate_limit.refund(visit.charged)
                visit.charged = 0
                self._start_fetch(_Fetch(request, pieces, lookup.found.tokens))
        return not self._set_alarm()

    def computed(self, request: Request, start: int, stop: int) -> None:
        """Spill the blocks that are now full, so that decoding writes one file for many tokens."""
        if not _is_named(request.scope):
            return
        visit = self._visits.get(request) or self._arrive(request)
        visit.has_run = True
        full = stop - stop % BLOCK_TOKENS
        if start < full and visit.lookup is not None:
            self._writer.spill_blocks(request.tokens, request.scope, visit.lookup, full)

    def finished(self, request: Request) -> None:
        visit = self._visits.pop(request, None)
        if self._fetch is not None and self._fetch.request is request:
            self._fetch = None
        if visit is None or request.lease is None:
            return
        if visit.skipped and len(request.tokens) - visit.resumed < SHORT_TOKENS:
            self._skipped.append((request.tokens, request.scope))
        else:
            self._writer.spill(request.tokens, request.scope, visit.lookup)

    def stored(self, tokens: Sequence[int], scope: Hashable, resumed: int) -> Stored:
        if not _is_named(scope) or not self._client.is_available:
            return Stored()
        answer = self._client.match(chain_for(self._runner, tokens, scope), self._is_recurrent)
        deadline = time.monotonic() + self._client.patience()
        while not wait([answer], _POLL_SECONDS).done:
            if self._is_late(deadline):
                self._client.give_up(answer)
                return Stored()
        if (found := answer.result()) is None:
            return Stored()
        limit = len(tokens) - 1
        if not self._is_recurrent:
            return Stored(found.tokens, min(found.tokens, limit))
        snapshot = _useful_snapshot(found, resumed, limit)
        return Stored(found.tokens, snapshot.stop if snapshot else 0)

    def flush(self) -> None:
        self._client.resume()
        while self._client.drain() and self._loop.call(self._write_rest):
            pass
        self._client.drain()

    def close(self) -> None:
        """Hand over the rest. Only the client's owner waits: other runners may still run."""
        self._fetch = None
        if self._alarm is not None:
            self._alarm.cancel()
        if self._owns_client:
            self._client.resume()
            while self._client.drain() and self._write_rest():
                pass
            self._client.close()
        else:
            self._write_rest()
        self._writer.close()

    def _write_rest(self) -> bool:
        """Go on with deferred writes and the last skipped requests. True if more will follow."""
        while self._skipped:
            self._writer.spill(*self._skipped.popleft(), None)
        return self._writer.write_deferred()

    def _arrive(self, request: Request) -> _Visit:
        """Begin a lookup, unless the tier is away or the rate limit says no."""
        visit = self._visits[request] = _Visit(self._resumed(request))
        if not self._client.is_available:
            return visit
        # A request that wants no rows was made for its state alone.
        if request.wants_rows and (new := len(request.tokens) - visit.resumed) < SHORT_TOKENS:
            visit.charged = self._rate_limit.take(new)
            visit.skipped = not visit.charged
        if not visit.skipped:
            visit.lookup = self._writer.look_up(request.tokens, request.scope)
        return visit

    def _resumed(self, request: Request) -> int:
        """Where memory lets `request` start: for a recurrent model, at a snapshot."""
        limit = request.resume_limit if self._is_recurrent else _useful(request)
        return self._runner.resumable(request.tokens, request.scope, limit)

    def _is_late(self, deadline: float) -> bool:
        return not self._client.is_available or time.monotonic() > deadline

    def _give_up(self, request: Request, call: Future[Any]) -> None:
        self._visits[request].fetches_left = 0
        self._client.give_up(call)

    def _await(self, answer: Future[Any]) -> None:
        """Wake the loop at the last answer that it waits for, so that a batch starts together."""
        self._awaited = answer
        answer.add_done_callback(self._on_answer)

    def _on_answer(self, answer: Future[Any]) -> None:
        if answer is self._awaited:
            self._loop.wake()

    def _set_alarm(self) -> bool:
        """Have the loop ask again soon, even if the tier is silent. False if no thread starts."""

        def ring() -> None:
            self._alarm = None
            self._loop.wake()

        if self._alarm is None:
            alarm = self._alarm = threading.Timer(_POLL_SECONDS, ring)
            alarm.daemon = True
            try:
                alarm.start()
            except RuntimeError:
                self._alarm = None
                return False
        return True

    def _pieces_for(self, request: Request, lookup: Lookup, resumed: int) -> list[Sequence[Block]]:
        """What the tier has and memory lacks: blocks, and the deepest snapshot that is of use."""
        found, cached = lookup.found, self._runner.match(request.tokens, request.scope)
        if self._runner.layout.window and resumed < (point := min(found.tokens, _useful(request))):
            cached = min(cached, max(point - self._runner.tree.reach, 0))  # Its window is missing.
        blocks = found.blocks[cached // BLOCK_TOKENS :] if cached < found.tokens else []
        pieces = in_pieces(self._runner, blocks)
        if snapshot := _useful_snapshot(found, resumed, request.resume_limit):
            pieces.append([snapshot])
        return pieces

    def _fits(self, request: Request) -> bool:
        """Whether its pages fit now. If not, it is not admitted either, and will ask again."""
        tree = self._runner.tree
        with contextlib.closing(Lease(tree, request.scope, computes=False)) as lease:
            lease.follow(request.tokens)
            needed = lease.pages_needed(len(request.tokens))
            return needed * tree.page_bytes <= tree.budget.available

    def _start_fetch(self, fetch: _Fetch) -> None:
        self._fetch = fetch
        self._read_ahead(fetch)

    def _read_ahead(self, fetch: _Fetch) -> None:
        """Keep reads under way for the first pieces that are left."""
        fetch.deadline = time.monotonic() + self._client.patience(sum(self._sizes(fetch.pieces[0])))
        for blocks in fetch.pieces[len(fetch.reads) : _PIECES_AHEAD]:
            fetch.reads.append(self._client.get(blocks, self._sizes(blocks)))
            fetch.reads[-1].add_done_callback(
                lambda _: self._loop.post(lambda: self._receive(fetch))
            )

    def _sizes(self, blocks: Sequence[Block]) -> list[int]:
        layout = self._runner.layout
        return [
            layout.snapshot_bytes if block.is_snapshot else block.count * layout.bytes_per_token
            for block in blocks
        ]

    def _end_late_fetch(self) -> None:
        fetch = self._fetch
        if fetch is not None and not fetch.reads[0].done() and self._is_late(fetch.deadline):
            self._fetch = None
            self._give_up(fetch.request, fetch.reads[-1])

    def _receive(self, fetch: _Fetch) -> None:
        """Cache the next piece, which has been read."""
        if fetch is not self._fetch:
            return  # Its request has ended, or has given up.
        self._fetch, request = None, fetch.request
        blocks, states = fetch.pieces.pop(0), fetch.reads.popleft().result()
        if states:
            self._install(fetch, blocks[: len(states)], states)
        fetch.damaged |= len(states) < len(blocks)
        if fetch.pieces:
            self._start_fetch(fetch)
            return
        visit = self._visits[request]
        visit.fetches_left = max(visit.fetches_left - 1, 0)
        if fetch.damaged:  # Learn what is left, so that the rest is written again.
            visit.lookup = self._writer.look_up(request.tokens, request.scope)

    def _install(self, fetch: _Fetch, blocks: Sequence[Block], states: list[memoryview]) -> None:
        runner, request = self._runner, fetch.request
        before = self._resumed(request)
        tokens = request.tokens[: min(blocks[-1].stop, fetch.stop)]  # A block may go on otherwise.
        if not blocks[0].is_snapshot:
            point = min(fetch.stop, _useful(request))
            with contextlib.suppress(CacheFull):
                runner.write_state(tokens, request.scope, blocks[0].start, states, point)
        elif runner.match(tokens, request.scope) == len(tokens):
            fits = runner.write_snapshot(tokens, request.scope, states[0])
            if not fits:  # Reading it again would not help.
                self._visits[request].fetches_left = 0
        self._hit_tokens += max(self._resumed(request) - before, 0)


def _is_named(scope: Hashable) -> bool:
    """Whether a scope may enter a tier. Any other is private to this process."""
    return scope is None or isinstance(scope, str)


def _useful_snapshot(found: Found, resumed: int, limit: int) -> Block | None:
    """The deepest up to `limit`, unless the replay is so short that it costs less than a read."""
    snapshots = [each for each in found.snapshots if resumed < each.stop <= limit]
    return snapshots[-1] if snapshots and min(found.tokens, limit) - resumed > NEAR else None


def _useful(request: Request) -> int:
    """How many cached tokens would save work: none past a row that is wanted."""
    return request.next_row if request.wants_rows else len(request.tokens)
