"""Admits requests, and shares each step's tokens and the memory among them."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from typing import Generic, TypeVar

from kvgrove.batch import PAGE_SIZE, Scan, Span
from kvgrove.cache.lease import Lease
from kvgrove.cache.snapshots import Recurrence
from kvgrove.cache.tree import Budget, Tree
from kvgrove.runtime.request import Request

# Up to about this many rows, a step waits for the weights and not for arithmetic.
_CHEAP_ROWS = 8
_MOST_FETCHING = 64
_FORKS_SEEN = 32  # Among waiting requests.


R = TypeVar("R", bound=Request)


@dataclass
class Plan(Generic[R]):
    """One step, for one tree. A part counts only while its request has the same lease.

    A steady request, which decodes one token a step, has no span. Its part is the one token after
    those that are in flight.
    """

    parts: list[tuple[R, Lease, Span | None]] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    window_copies: list[tuple[int, int]] = field(default_factory=list)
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
        # Each cached token moves a request ahead by one token of waiting time. Sorting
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
        if request.lease.window is not None:
            request.lease.window.resume(min(request.lease.length, request.resume_limit))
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
        spare = spare_rows(decoders)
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
        lease, start, known = request.lease, request.start, len(request.tokens)
        assert lease is not None
        if min(limit, known) <= start:
            return
        claims = _claims(request, lease, min(limit, known))
        request.held_back = request in room.taken or not room.taken.isdisjoint(claims)
        if request.held_back:
            return
        followers: list[Request] = []
        if (recurrence := lease.recurrence) is not None:
            limit, followers = self._stop_for_snapshot(request, recurrence, limit)
            continues = limit < known or request.stop_row > known
            if continues and not self._reserve_slot(plan, request, recurrence, min(limit, known)):
                return
            claims = _claims(request, lease, min(limit, known))
        elif lease.window is not None:
            forks = [*self._forks(request).values()]
            lease.window.note(request.resume_points(forks, min(limit, known)))
        if (tokens := self._reserve_pages(plan, request, room, limit, spare)) is None:
            return
        end, scan = min(limit, len(tokens)), Scan()
        wanted = max(end - request.next_row, 0) if request.wants_rows else 0
        if recurrence is not None:
            # A wrong guess cannot be rolled back, so the next step replays those that were right.
            sure = end if request.drafts_are_right else min(end, known)
            scan, plan.is_serial = recurrence.scan(sure, continues), True
        span = Span(tokens[start:end], start, wanted, lease.write_from(end), lease.pages, scan)
        plan.parts.append((request, lease, span))
        plan.is_serial |= request.is_serial or bool(spare and request.guesses)
        lease.in_flight += 1
        if end > max(known, lease.length):
            claims.append(lease.claim(tokens))
        plan.claims.update(claims)
        room.taken.update(claims, followers)
        room.tokens -= end - start
        room.rows -= wanted

    def _reserve_pages(
        self, plan: Plan[R], request: R, room: _Room, limit: int, spare: int
    ) -> list[int] | None:
        """Get pages for the tokens up to `limit`, a draft included. None if they do not fit."""
        lease, known = request.lease, len(request.tokens)
        assert lease is not None
        tokens = self._draft(request, lease, room, limit, spare) if limit > known else None
        if tokens is None and self._preempt_until(
            request, lambda: lease.reserve(min(limit, known))
        ):
            tokens = request.tokens
        if tokens is None and request is self.running[0]:
            plan.too_large.append(request)
        if tokens is not None and lease.copy is not None:
            plan.copies.append(lease.copy)
            plan.window_copies += [lease.window_copy] if lease.window_copy else []
        return tokens

    def _stop_for_snapshot(
        self, request: R, recurrence: Recurrence, limit: int
    ) -> tuple[int, list[Request]]:
        """How far a hybrid's span may go, and the requests that wait for its snapshot."""
        end, forks = min(limit, len(request.tokens)), self._forks(request)
        cut, awaited = recurrence.choose(end, request.resume_points([*forks.values()], end))
        followers = [other for other, fork in forks.items() if awaited and fork >= awaited]
        return cut if cut < end else limit, followers

    @staticmethod
    def _draft(request: R, lease: Lease, room: _Room, limit: int, spare: int) -> list[int] | None:
        """The tokens with a draft, if there is one and its pages could be reserved."""
        draft = request.propose(spare)[: limit - len(request.tokens)]
        if not draft:
            return None
        tokens, cached = request.tokens + draft, lease.length
        if cached == len(request.tokens) and lease.can_follow(tokens):
            lease.follow(tokens)
            if lease.window is not None:
                lease.window.resume(lease.window.position)
        taken = len(tokens) > lease.length and lease.claim(tokens) in room.taken
        if not taken and lease.reserve(len(tokens)):
            return tokens
        lease.commit(tokens, cached)
        return None

    def _forks(self, request: R) -> dict[Request, int]:
        """Where the requests that run, or will soon, branch off from `request`."""
        queued = (entry[-1] for entry in self._queue[:_FORKS_SEEN] if entry[-1] in self.waiting)
        return request.forks_of([*self.running, *queued])

    def _reserve_slot(self, plan: Plan[R], request: R, recurrence: Recurrence, end: int) -> bool:
        """Get a slot for recurrent state, so that the pages up to `end` still fit beside it."""

        def fits() -> bool:
            assert request.lease is not None
            pages = request.lease.pages_needed(end) * request.tree.page_bytes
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


def spare_rows(decoders: int) -> int:
    """How many drafted tokens each of so many decoding requests may add to a step."""
    return max(_CHEAP_ROWS - decoders, 0) // max(decoders, 1)


def _demand(request: Request) -> int:
    """How many tokens a request could compute in the next step."""
    assert request.lease is not None
    return 0 if request.held_back or request.paused or request.lease.in_flight else request.pending


def _bytes_needed(request: Request) -> int:
    assert request.lease is not None
    pages = request.lease.pages_needed(len(request.tokens)) * request.tree.page_bytes
    if (window := request.lease.window) is not None:
        return pages + window.most_bytes_needed(len(request.tokens))
    recurrence = request.lease.recurrence
    return pages + (request.tree.slots.size if recurrence and recurrence.slot < 0 else 0)


def _claims(request: Request, lease: Lease, end: int) -> list[Hashable]:
    """What a span adds to the cache first. Only one request in a step may add the same."""
    claims = [lease.claim(request.tokens)] if end > lease.length else []
    if lease.window is not None and (missing := lease.write_from(end)) < min(lease.length, end):
        claims.append((lease.path[missing // PAGE_SIZE], "window", missing))
    scored = request.next_row + 1
    if request.shares_logprobs and request.wants_rows and scored < lease.length:
        claims.append((lease.path[scored // PAGE_SIZE], scored))
    return claims
