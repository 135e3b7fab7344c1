"""The engine's loop: the one thread that changes the cache, and the step that it repeats."""

from __future__ import annotations

import atexit
import math
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import reduce
from itertools import dropwhile
from queue import SimpleQueue
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvgrove.backends.base import DeviceLost
from kvgrove.batch import SPAN_COLUMNS, Asks, Batch, Results, Scan, Span
from kvgrove.cache.lease import Lease
from kvgrove.cache.tree import Budget, Tree
from kvgrove.errors import Closed, Error, ModelError
from kvgrove.runtime.runner import Runner, TokenCounts
from kvgrove.runtime.scheduler import Plan, Scheduler
from kvgrove.runtime.work import Work
from kvgrove.stack_frames import is_internal

T = TypeVar("T")

# Free pages that keep their memory, so that a busy loop does not fault the same ones in again.
SLACK_BYTES = 8 << 20
_NESTED_CLOSE_SECONDS = 2
_NO_SCAN = tuple(Scan())


class _Flight(NamedTuple):
    """A step that was launched, and whose results have not been handed out."""

    plan: Plan[Work]
    wait: Callable[[], Results]


class Drafting(Protocol):
    """A draft model. It is called on the loop's thread, and around a step without the lock."""

    def before_step(self, running: Sequence[Work]) -> None:
        """Give drafts to the replies among `running`."""

    def after_step(self, plan: Plan[Work]) -> None:
        """Learn what the step cost, and which drafts were right."""

    def clear(self) -> None: ...

    def close(self) -> None: ...


class Loop:
    """Runs steps for an engine and its variants until closed, and obeys commands between them.

    Callers never change the cache themselves, so a Ctrl-C cannot leave it half changed.
    """

    def __init__(self, budget: Budget, chunk_size: int) -> None:
        self.budget, self.chunk_size = budget, chunk_size
        self.scheduler: Scheduler[Work] = Scheduler(budget, chunk_size, self._is_fetched)
        self.runners: dict[Tree, Runner] = {}
        self.drafter: Drafting | None = None  # One serves the engine and all its variants.
        self.lock = threading.Lock()  # Hold it to read the cache. It is free while a step runs.
        self._counts_of_closed = TokenCounts()
        self._flight: _Flight | None = None
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._door = threading.Lock()  # No command is let in after the last ones are taken.
        self._open = True
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="kvgrove", daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as error:
            raise Error(
                f"The engine's thread cannot start ({error}). Raise the system's limit on "
                "threads or on memory (ulimit -u, ulimit -v), or close other engines."
            ) from None
        atexit.register(self.close)

    @property
    def works(self) -> list[Work]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    @property
    def counts(self) -> TokenCounts:
        """The totals of the engine and all its variants, closed ones too."""
        counts = (runner.counts for runner in self.runners.values())
        return reduce(TokenCounts.plus, counts, self._counts_of_closed)

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    @property
    def on_own_thread(self) -> bool:
        """Whether this is the loop's thread, where a finalizer may run but must not wait."""
        return threading.current_thread() is self._thread

    def check_process(self) -> None:
        if self.forked:
            raise Error(
                "An engine cannot be used in a forked child, which lacks its threads. Load one in "
                "the child, or start processes with 'spawn'."
            )

    def post(self, command: Callable[[], object]) -> None:
        """Run `command` soon, or never if closed. Takes no lock, so a finalizer may call it."""
        if self._open and not self.forked:
            self._inbox.put(command)

    def wake(self) -> None:
        self.post(lambda: None)

    def call(self, function: Callable[[], T]) -> T:
        """Run `function` between two steps, and wait for it."""
        future: Future[T] = Future()

        def command() -> None:
            try:
                if not self._open:
                    raise Closed
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self._send(command)
        return future.result()

    def submit(self, works: Sequence[Work]) -> None:
        """Queue `works` for the loop's thread. All of them enter the same step."""

        def command() -> None:
            for work in works:
                if work.tree not in self.runners:
                    self.end(work, Closed())
                else:
                    self.scheduler.add(work)

        self._send(command)

    def cancel(self, works: Sequence[Work], error: Error | None = None) -> None:
        def command() -> None:
            for work in works:
                self.end(work, error, cancelled=True)

        self.post(command)

    def close_soon(self) -> None:
        self.post(self._shut)

    def close(self) -> None:
        """Cancel all work, close every runner, and wait until the thread is gone."""
        self.close_soon()
        if not self.forked and not self.on_own_thread:
            self._thread.join(_close_timeout())

    def close_variant(self, runner: Runner) -> None:
        """Close one runner, and wait until its memory is free."""
        closed, timeout = threading.Event(), _close_timeout()
        if runner.tier is not None and not (self.forked or self.on_own_thread or timeout):
            with suppress(Closed):
                runner.tier.flush()  # Here, so that the loop does not wait for the tier.
        self.post(lambda: self.close_runner(runner))
        self.post(closed.set)
        if not self.forked and not self.on_own_thread:
            while not closed.wait(timeout or 0.1) and not timeout and self._thread.is_alive():
                pass

    def close_runner(self, runner: Runner) -> None:
        """Cancel its work and free its memory. On the loop's thread only."""
        if runner.tree in self.runners:
            for work in self.works:
                if work.tree is runner.tree:
                    self.end(work, cancelled=True)
            del self.runners[runner.tree]
            self._counts_of_closed = self._counts_of_closed.plus(runner.counts)
            runner.free()

    def step(self) -> bool:
        """Plan a step and launch it, then hand out results. False if there was nothing to do.

        If the backend overlaps, the results are those of the step before, which ran meanwhile.
        """
        earlier, self._flight = self._flight, None
        if (drafter := self.drafter) is not None:
            drafter.before_step(self.scheduler.running)
        with self.lock:
            plan = self.scheduler.plan(None if earlier is None else earlier.plan)
            for work in plan.finished:
                self.end(work)
            for work in plan.too_large:
                self.end(work, self.runners[work.tree].too_large(len(work.tokens)))
        flight = self._launch(plan) if plan.parts else None
        if earlier is not None:
            self._land(earlier)
        if flight is not None and plan.is_serial:
            self._land(flight)
        else:
            self._flight = flight
        if drafter is not None:
            drafter.after_step(plan)
        return bool(earlier or plan.parts or plan.finished or plan.too_large)

    def end(self, work: Work, error: Error | None = None, cancelled: bool = False) -> None:
        """Take `work` out of the loop. Its memory is let go before its caller hears of it."""
        if work.done.is_set():
            return
        work.error, work.cancelled = error, cancelled
        try:
            work.conclude()
            if (runner := self.runners.get(work.tree)) is not None:
                if error is None and not cancelled:
                    whole = work.prompt_length
                    runner.cached_tokens += work.count_prompt(whole, whole)
                if runner.tier is not None:
                    runner.tier.finished(work)
        except Exception as cause:
            work.error = step_failure(cause)
        finally:
            self.scheduler.remove(work)
            work.deliver()

    def _launch(self, plan: Plan[Work]) -> _Flight | None:
        backend = self.runners[plan.parts[0][0].tree].backend
        plan.is_serial |= not backend.overlaps
        try:
            return _Flight(plan, backend.launch(_flatten(plan)))
        except Exception as cause:
            self._fail(plan, cause)
            return None

    def _land(self, flight: _Flight) -> None:
        """Wait for a step, and give each request that is still there its rows."""
        parts = flight.plan.parts
        if (runner := self.runners.get(parts[0][0].tree)) is None:
            return
        try:
            results = flight.wait()
        except Exception as cause:
            self._fail(flight.plan, cause)
            return
        all_finite, row = math.isfinite(sum(results.best_logprobs)), 0
        with self.lock:
            for work, lease, span in parts:
                rows = range(row, row := row + (1 if span is None else span.wanted))
                if work.lease is not lease:
                    continue  # It ended or was preempted in flight.
                lease.in_flight -= 1
                try:
                    if not all_finite:
                        _check_finite(results, rows)
                    if span is None:
                        _take_token(runner, work, lease, results, rows)
                    else:
                        _take_span(runner, work, lease, span, results, rows)
                    if work.after_step():
                        if runner.tier is not None:
                            runner.tier.finished(work)
                        work.restart()
                    if work.complete:
                        self.end(work)
                except Exception as cause:
                    self.end(work, cause if isinstance(cause, Error) else step_failure(cause))

    def _fail(self, plan: Plan[Work], cause: Exception) -> None:
        with self.lock:
            for work, lease, _ in plan.parts:
                if work.lease is lease:
                    self.end(work, step_failure(cause))

    def _is_fetched(self, work: Work) -> bool:
        tier = self.runners[work.tree].tier
        return tier is None or tier.ready(work)

    def _send(self, command: Callable[[], None]) -> None:
        self.check_process()
        with self._door:
            if not self._open:
                raise Closed
            self._inbox.put(command)

    def _serve(self) -> None:
        busy = False
        while self._open or not self._inbox.empty():
            try:
                # Only the commands that are there now, so that a stream of them cannot stall steps.
                for _ in range(max(self._inbox.qsize(), not busy and self._open)):
                    self._obey(self._inbox.get())
                busy = self.step()
                for runner in self.runners.values():
                    runner.trim(SLACK_BYTES // len(self.runners), idle=not busy)
            except Exception as cause:  # A fault of ours: no caller may be left waiting.
                with self.lock:
                    for work in self.works:
                        self.end(work, step_failure(cause))
        atexit.unregister(self.close)

    def _obey(self, command: Callable[[], object]) -> None:
        with self.lock:
            command()

    def _shut(self) -> None:
        with self._door:
            self._open = False
        with ExitStack() as stack:  # Each is closed even if another fails.
            if self.drafter is not None:
                stack.callback(self.drafter.close)
                self.drafter = None
            for runner in self.runners.values():
                stack.callback(self.close_runner, runner)


def _flatten(plan: Plan[Work]) -> Batch:
    """A plan as flat arrays, with what each row asks for."""
    tokens: list[int] = []
    table: list[int] = []
    asks = Asks()
    for work, lease, span in plan.parts:
        if span is None:
            start = lease.length + lease.in_flight - 1
            tokens.append(~work.last_row if lease.in_flight > 1 else work.tokens[start])
            table += start, 1, 1, start, len(lease.pages)
            table += _NO_SCAN
            work.last_row = len(asks.targets)
            work.ask(asks, (start,))
            continue
        own, start, wanted, write_from, own_pages, scan = span
        tokens += own
        table += start, len(own), wanted, write_from, len(own_pages)
        table += scan
        work.last_row, end = len(asks.targets), start + len(own)
        if work.scorer is not None:
            wanted -= work.scorer.ask(work.tokens, asks, wanted)
        work.ask(asks, range(end - wanted, end))
    pages = np.frombuffer(b"".join([lease.pages for _, lease, _ in plan.parts]), np.int32)
    return Batch(
        np.array(tokens, np.int32),
        np.array(table, np.int32).reshape(-1, len(SPAN_COLUMNS)),
        pages,
        plan.copies,
        asks,
        _window_table(plan, pages),
        plan.window_copies,
    )


def _window_table(plan: Plan[Work], pages: NDArray[np.int32]) -> NDArray[np.int32] | None:
    """The window page beside each of `pages`. Where no span needs one, any held one stands in."""
    if plan.parts[0][1].window is None:
        return None
    held = {
        window.owner: window.page
        for _, lease, _ in plan.parts
        for window in (lease.window.held.values() if lease.window else ())
    }
    beside = np.full(pages.max() + 1, min(held.values()), np.int32)
    beside[list(held)] = list(held.values())
    return beside[pages]


def _take_span(
    runner: Runner, work: Work, lease: Lease, span: Span, results: Results, rows: range
) -> None:
    """Give a request its rows, and publish the state that the step computed for it."""
    known = len(work.tokens)
    used = 0 if work.scorer is None else work.scorer.take(results, rows)
    work.next_row += used
    if used < len(rows) and work.wants_rows:
        work.next_row += work.take(results, rows[used:])
    # Past the known tokens, only a draft whose row was used is right.
    end = min(span.start + len(span.tokens), max(known, work.next_row))
    lease.commit(work.tokens, max(end, min(lease.length, known)))
    if lease.window is not None:
        lease.window.commit(min(end, lease.length))
    if lease.recurrence is not None:
        lease.recurrence.commit(lease.nodes, work.tokens)
    runner.computed_tokens += end - span.start
    runner.cached_tokens += work.count_prompt(span.start, end)
    if work.scorer is not None:
        work.scorer.save(lease)
    if runner.tier is not None and end > span.write_from:
        runner.tier.computed(work, span.write_from, end)
    work.settle()


def _take_token(runner: Runner, work: Work, lease: Lease, results: Results, rows: range) -> None:
    """`_take_span` for a steady request, whose next step may be in flight."""
    position = lease.length
    work.next_row += work.take(results, rows)
    if not lease.append(work.tokens[position]):
        # Go on from the tree's page. The step in flight went on from our own, so it is dropped.
        work.lease, work.steady = Lease(work.tree, work.scope), False
        work.lease.follow(work.tokens[: position + 1])
        lease.close()
    runner.computed_tokens += 1
    if runner.tier is not None:
        runner.tier.computed(work, position, position + 1)


def _check_finite(results: Results, rows: range) -> None:
    if not math.isfinite(sum(results.best_logprobs[rows.start : rows.stop])):
        raise ModelError(
            "The model's logits are not finite (NaN or infinity). Its weights are damaged, or its "
            "numbers overflow on this prompt."
        )


def _close_timeout() -> float | None:
    """How long `close` may wait: briefly in a signal handler that interrupted one of our calls.

    That call may hold a lock that the loop needs. The loop then closes once the handler returns.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    interrupted_us = any(map(is_internal, dropwhile(is_internal, frames)))
    return _NESTED_CLOSE_SECONDS if interrupted_us else None


def step_failure(cause: Exception) -> Error:
    named = f"A step failed with {type(cause).__name__}: {cause}."
    text = f"{cause if type(cause) is Error else named} The engine still works."
    error = Error(str(cause) if isinstance(cause, DeviceLost) else text)
    error.__cause__ = cause
    return error
