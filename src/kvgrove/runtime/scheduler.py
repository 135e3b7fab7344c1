"""Admits requests, and shares each step's tokens and the memory among them."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from typing import Generic, TypeVar

from kvgrove.batch import PAGE_SIZE, Scan, Span
from kvgrove.cache.lease import Lease
from kvgrove.cache.snapshots import NEAR, Recurrence
from kvgrove.cache.tree import Budget, Tree, shared_length

# Up to about this many rows, a step waits for the weights and not for arithmetic.
_CHEAP_ROWS = 8
_MOST_FETCHING = 64
_FORKS_SEEN = 32  # Among waiting requests.
# How far before its end a prompt leaves its snapshot. Text that is added may change its last word,
# and a chat's next turn may lack all that opened the reply.
_PREFIX_MARGIN, _CHAT_MARGIN = 8, 24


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
        if lease is None or (recurrence := lease.recurrence) is None:
            return start
        is_done = start >= len(self.tokens) and not self.wish(recurrence)
        return start if is_done else recurrence.position

    @property
    def resume_limit(self) -> int:
        """The last position from which it could be computed, whatever is cached."""
        return self.next_row if self.wants_rows else len(self.tokens) - 1

    def wish(self, recurrence: Recurrence) -> int:
        """Where it should still leave a snapshot for those that go on from its prompt, or 0."""
        if not self.wants_snapshot or recurrence.kept >= self.prompt_length - NEAR:
            return 0
        wish = self.prompt_length - (_CHAT_MARGIN if self.wants_rows else _PREFIX_MARGIN)
        return wish if recurrence.position < wish <= len(self.tokens) else 0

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

    def known_rows(self) -> int:
        """Take from the tree the next rows whose results it keeps. Returns how many."""
        return 0

    def propose(self, spare: int) -> list[int]:
        """Tokens that may follow, to verify in this step. Guesses should number at most `spare`."""
        return []


R = TypeVar("R", bound=Request)


@dataclass
class Plan(Generic[R]):
    """One step, for one tree. A part counts only while its request has the same lease.

    A steady request has no span: its part is the one token after those that are in flight.
    """

    parts: list[tuple[R, Lease, Span | None]] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    finished: list[R] = field(default_factory=list)  # The cache had all that they need.
    too_large: list[R] = field(default_factory=list)  # They cannot fit even alone.
    claims: set[Hashable] = field(default_factory=set)  # See `_claims`.
    is_serial: bool = False  # The next step should not be planned before this one ends.


@dataclass
class _Room:
    """What is left of a step."""

    tokens: int
    rows: int
    taken: set[Hashable]  # The claims of this step and of the one in flight.


class Scheduler(Generic[R]):
    """Decides which tokens of which requests each step computes.

    The oldest running request always moves on, so every request ends. `ready` is asked just before
    a request is admitted, and may fetch its state from elsewhere.
    """

    def __init__(self, budget: Budget, chunk_size: int, ready: Callable[[R], bool]) -> None:
        self.max_rows = 1  # The backend says how many.
        self.running: list[R] = []  # Oldest first.
        self.waiting: dict[R, None] = {}
        self._budget = budget
        self._chunk_size = chunk_size
        self._ready = ready
        self._queue: list[tuple[float, list[int], int, R]] = []
        self._serials = count()
        self._clock = 0  # In tokens.
        self._served_at: dict[Tree, int] = {}

    def add(self, request: R) -> None:
        # A long match goes first, but only past the requests of the last so many tokens. Sorting
        # equals by their tokens brings shared prefixes together.
        matched = request.tree.match(request.tokens, request.scope)[1]
        self._enqueue(request, self._clock - matched)

    def remove(self, request: R) -> None:
        """End a request wherever it is. Its pages stay cached."""
        if request.lease is not None:
            request.lease.close()
            request.lease, request.steady = None, False
            self.running.remove(request)
        self.waiting.pop(request, None)
        if not self.waiting:
            self._queue.clear()

    def plan(self, in_flight: Plan[R] | None = None) -> Plan[R]:
        """Reserve pages for the next step. Remove the requests that it says have ended."""
        plan: Plan[R] = Plan()
        for request in self._unsettled():
            request.catch_up()
        self._admit(plan)
        plan.finished = [request for request in self._unsettled() if not request.pending]
        if plan.finished or plan.too_large:
            return plan  # What they hold may be needed, so they go first.
        # Variants take turns.
        trees = dict.fromkeys([request.tree for request in self.running])
        self._served_at = {tree: self._served_at.get(tree, -1) for tree in trees}
        room = _Room(self._chunk_size, self.max_rows, set(in_flight.claims if in_flight else ()))
        for tree in sorted(trees, key=self._served_at.__getitem__):
            self._fill(plan, [request for request in self.running if request.tree is tree], room)
            if plan.parts or plan.too_large:
                self._served_at[tree] = self._clock
                break
        self._clock += self._chunk_size - room.tokens
        plan.parts.sort(key=lambda part: part[1].pages)
        return plan

    def _unsettled(self) -> list[R]:
        """The running requests whose next span must be worked out from the tree."""
        return [r for r in self.running if not r.steady and r.lease and not r.lease.in_flight]

    def _enqueue(self, request: R, rank: float) -> None:
        self.waiting[request] = None
        heappush(self._queue, (rank, request.tokens, next(self._serials), request))

    def _admit(self, plan: Plan[R]) -> None:
        """Start waiting requests in order, while the step has room and their whole prompts fit."""
        if not self.waiting or len(self.running) >= self.max_rows:
            return
        backlog: float = sum([request.steady for request in self.running])
        backlog += sum(self._load(r) for r in self._unsettled() if not (r.held_back or r.paused))
        promised = sum([_bytes_needed(request) for request in self.running if not request.steady])
        fetching = []
        while self._queue and backlog < self._chunk_size and len(self.running) < self.max_rows:
            request = self._queue[0][-1]
            if request not in self.waiting:
                heappop(self._queue)
            elif not self._ready(request):
                fetching.append(heappop(self._queue))
                if len(fetching) == _MOST_FETCHING:
                    break
            elif self._start(request, promised):
                heappop(self._queue)
                backlog += self._load(request)
                promised += _bytes_needed(request)
            elif self.running and request.tree.can_ever_hold(request.tokens, request.scope):
                break
            else:
                plan.too_large.append(heappop(self._queue)[-1])
        for entry in fetching:
            heappush(self._queue, entry)

    def _load(self, request: R) -> float:
        """A long prompt counts as half a step, which lets short ones in beside it."""
        return min(request.pending, self._chunk_size / 2)

    def _start(self, request: R, promised: int) -> bool:
        """Give a request its lease, if it fits beside the bytes `promised` to running ones."""
        request.lease = Lease(request.tree, request.scope)
        request.lease.follow(request.tokens)
        if promised + _bytes_needed(request) > self._budget.available:
            request.lease.close()
            request.lease = None
            return False
        request.lease.count_hits(0)
        del self.waiting[request]
        self.running.append(request)
        request.catch_up()
        return True

    def _fill(self, plan: Plan[R], requests: list[R], room: _Room) -> None:
        """Share out a step's tokens among `requests`, the oldest first.

        Each leaves room for those after it: a token for each of the `decoders`, and up to half of
        the step for `short` prompts. Drafts get the `spare` rows, which cost almost nothing.
        """
        demands = [1 if request.steady else _demand(request) for request in requests]
        decoders = demands.count(1)
        short = sum([demand for demand in demands if 1 < demand < self._chunk_size])
        spare = max(_CHEAP_ROWS - decoders, 0) // max(decoders, 1)
        for request, demand in zip(requests, demands, strict=True):
            if demand == 1:
                decoders -= 1
            elif demand < self._chunk_size:
                short -= demand
            lease = request.lease
            if lease is None or room.tokens <= 0 or request.paused:
                continue
            if request.steady and not (spare and request.guesses):
                position = lease.length + lease.in_flight
                if room.rows and position < request.stop_row and lease.reserve_next():
                    plan.parts.append((request, lease, None))
                    lease.in_flight += 1
                    room.tokens -= 1
                    room.rows -= 1
                    continue
            if lease.in_flight:
                continue
            if request.steady:
                request.steady = False
                request.catch_up()
            tokens = max(room.tokens - decoders, 1)
            if demand >= self._chunk_size:
                tokens -= min(short, tokens // 2)
            rows = max(room.rows - decoders, 1) if room.rows else 0
            self._plan_span(plan, request, room, self._end_of(request, tokens, rows), spare)

    @staticmethod
    def _end_of(request: R, tokens: int, rows: int) -> int:
        end = request.start + tokens
        return min(end, request.next_row + rows) if request.wants_rows else end

    def _plan_span(self, plan: Plan[R], request: R, room: _Room, limit: int, spare: int) -> None:
        """Add a request's pending tokens up to `limit`, unless another is computing the same."""
        lease, tokens, start = request.lease, request.tokens, request.start
        assert lease is not None
        end = min(limit, len(tokens))
        if end <= start:
            return
        claims = _claims(request, lease, end)
        request.held_back = request in room.taken or not room.taken.isdisjoint(claims)
        if request.held_back:
            return
        scan, recurrence = Scan(), lease.recurrence
        followers: list[R] = []
        if recurrence is not None:
            cut, followers = self._place_snapshot(request, recurrence, end)
            if cut < end:
                end = limit = cut
                claims = _claims(request, lease, end)
            continues = end < len(tokens) or request.stop_row > len(tokens)
            if continues and not self._reserve_slot(plan, request, lease, recurrence, end):
                return
        drafted = self._draft(request, lease, room, limit, spare) if limit > end else None
        if drafted is not None:
            tokens, end = drafted, len(drafted)
        elif not self._preempt_until(request, lambda: lease.reserve(end)):
            if request is self.running[0]:
                plan.too_large.append(request)
            return
        if lease.copy is not None:
            plan.copies.append(lease.copy)
        wanted = max(end - request.next_row, 0) if request.wants_rows else 0
        if recurrence is not None:
            # A wrong guess cannot be rolled back, so the next step replays those that were right.
            sure = end if request.drafts_are_right else min(end, len(request.tokens))
            scan, plan.is_serial = recurrence.scan(sure, continues), True
        span = Span(tokens[start:end], start, wanted, lease.length, lease.pages, scan)
        plan.parts.append((request, lease, span))
        plan.is_serial |= request.is_serial or bool(spare and request.guesses)
        lease.in_flight += 1
        if drafted is not None and end > lease.length:
            claims.append(lease.claim(tokens))
        plan.claims.update(claims)
        room.taken.update(claims, followers)
        room.tokens -= end - start
        room.rows -= wanted

    @staticmethod
    def _draft(request: R, lease: Lease, room: _Room, limit: int, spare: int) -> list[int] | None:
        """The tokens with a draft, if there is one and its pages could be reserved."""
        draft = request.propose(spare)[: limit - len(request.tokens)]
        if not draft:
            return None
        tokens, cached = request.tokens + draft, lease.length
        if cached == len(request.tokens):
            lease.follow(tokens)
        taken = len(tokens) > lease.length and lease.claim(tokens) in room.taken
        if not taken and lease.reserve(len(tokens)):
            return tokens
        lease.commit(tokens, cached)
        return None

    def _place_snapshot(self, request: R, recurrence: Recurrence, end: int) -> tuple[int, list[R]]:
        """Where a span must end for its snapshot, and the requests that should wait for one."""
        tokens, start, forks = request.tokens, recurrence.position, {}
        others = [*self.running, *(entry[-1] for entry in self._queue[:_FORKS_SEEN])]
        for other in others if start < request.prompt_length else ():
            lease = other.lease
            begun = lease and lease.recurrence and (lease.in_flight or lease.recurrence.slot >= 0)
            if (
                other is not request
                and not begun
                and other.tokens[start : start + 1] == tokens[start : start + 1]
                and (other.tree, other.scope) == (request.tree, request.scope)
                and (lease or other in self.waiting)
            ):
                fork = min(shared_length(tokens, other.tokens), other.resume_limit)
                if not lease or fork > other.start:
                    forks[other] = fork
        is_reply = request.wants_snapshot and end == len(tokens) > request.prompt_length
        end, awaited = recurrence.choose(end, [*forks.values()], request.wish(recurrence), is_reply)
        return end, [other for other, fork in forks.items() if awaited and fork >= awaited]

    def _reserve_slot(
        self, plan: Plan[R], request: R, lease: Lease, recurrence: Recurrence, end: int
    ) -> bool:
        """Get a slot for recurrent state, so that the pages up to `end` still fit beside it."""

        def fits() -> bool:
            pages = lease.pages_needed(end) * request.tree.page_bytes
            slot = request.tree.slots.size * (recurrence.slot < 0)
            return pages + slot <= self._budget.available and recurrence.reserve()

        if self._preempt_until(request, fits):
            return True
        if request is self.running[0]:
            if recurrence.take_over_source() and fits():
                return True
            plan.too_large.append(request)
        return False

    def _preempt_until(self, request: R, reserve: Callable[[], bool]) -> bool:
        """Preempt younger requests, the youngest first, until `reserve` finds room."""
        while not reserve():
            youngest = self.running[-1]
            if youngest is request:
                return False
            self.remove(youngest)
            self._enqueue(youngest, -math.inf)
        return True


def _demand(request: Request) -> int:
    """How many tokens a request could compute in the next step."""
    assert request.lease is not None
    return 0 if request.held_back or request.paused or request.lease.in_flight else request.pending


def _bytes_needed(request: Request) -> int:
    assert request.lease is not None
    pages = request.lease.pages_needed(len(request.tokens)) * request.tree.page_bytes
    recurrence = request.lease.recurrence
    return pages + (request.tree.slots.size if recurrence and recurrence.slot < 0 else 0)


def _claims(request: Request, lease: Lease, end: int) -> list[Hashable]:
    """What a span adds to the cache first. Only one request in a step may add the same."""
    claims = [lease.claim(request.tokens)] if end > lease.length else []
    scored = request.next_row + 1
    if request.shares_logprobs and request.wants_rows and scored < lease.length:
        claims.append((lease.path[scored // PAGE_SIZE], scored))
    return claims
