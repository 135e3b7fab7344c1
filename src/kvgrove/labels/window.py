"""Computes a few dozen rows at a time. Each row goes on to its next slot as soon as it can.

This code runs on the caller's thread, while the caller takes rows. The engine's loop only tells it
which works have ended.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.tree import shared_length
from kvgrove.errors import Closed, Error
from kvgrove.labels.form import ROW_ERRORS, Calibration, Draft, Form, Stage, Steps
from kvgrove.runtime.work import Prefill, Work
from kvgrove.system import SimpleQueue

# The window grows from the first size to the last: the first rows come soon, the rest cheaply.
FIRST_ROWS, MOST_ROWS = 8, 64
_WORKS_A_ROW = 4
_MOST_TOKENS = 1 << 20  # Over the works in flight, since each holds its own copy of its tokens.


@dataclass(eq=False)
class _RowInFlight:
    """A row in the window."""

    draft: Draft
    steps: Steps | None = None  # None once it is finished.
    size: int = 0  # The tokens that it is expected to add to the cache.
    unsent: Iterator[tuple[Stage, Work]] | None = None
    running: set[Work] = field(default_factory=set)


class Window:
    """Completes a draft for each record, and yields the drafts in the records' order."""

    def __init__(
        self,
        form: Form,
        calibration: Calibration,
        *,
        until: str | None = None,
        start_small: bool = True,
    ) -> None:
        self._form, self._instance = form, form.instance
        self._calibration, self._until = calibration, until
        # Only a device that computes beside the loop has a use for more rows.
        self._most_rows = form.instance.window if form.instance.backend.overlaps else MOST_ROWS
        self._size = FIRST_ROWS if start_small else self._most_rows
        self._rows: deque[_RowInFlight] = deque()
        self._ready: deque[_RowInFlight] = deque()  # Those with unsent works.
        self._running: dict[Work, tuple[_RowInFlight, Stage, int]] = {}
        self._running_tokens = 0
        self._ended: SimpleQueue[Work] = SimpleQueue()
        self._previous: tuple[int, ...] | None = None  # The opening of the last good row.
        self._failure: Exception | None = None
        # Half of the memory, so that no row is evicted between two of its slots.
        pages = self._instance.loop.budget.limit // self._instance.tree.whole_page_bytes
        self._room = pages * PAGE_SIZE // 2

    def drafts(self, records: Iterable[Any]) -> Generator[Draft, None, None]:
        """Yield the drafts. If reading a record raises, the drafts before it still come."""
        source = self._read(records)
        try:
            while True:
                self._instance.check_open()
                self._send(source)
                if not self._rows and self._has_capacity():
                    break
                if not self._is_due():
                    self._take(self._ended.get())
                while not self._ended.empty():
                    self._take(self._ended.get())
                while self._is_due():
                    self._size = min(self._size + 1, self._most_rows)
                    yield self._rows.popleft().draft
        finally:
            self._instance.loop.cancel(list(self._running))
        if self._failure:
            raise self._failure

    def _read(self, records: Iterable[Any]) -> Iterator[Any]:
        is_iterator = isinstance(records, Iterator)  # It may reuse its mapping.
        try:
            for record in records:
                yield dict(record) if is_iterator and isinstance(record, Mapping) else record
        except Exception as failure:
            self._failure = failure

    def _is_due(self) -> bool:
        """Whether the next row to give is finished."""
        return bool(self._rows) and self._rows[0].steps is None

    def _has_capacity(self) -> bool:
        most_works = _WORKS_A_ROW * self._most_rows
        return len(self._running) < most_works and self._running_tokens < _MOST_TOKENS

    def _send(self, source: Iterator[Any]) -> None:
        """Submit what the rows in the window want, and then that of new rows."""
        works = []
        while self._has_capacity() and (self._ready or self._admit(source)):
            if not self._ready:
                continue
            flight = self._ready[0]
            assert flight.unsent is not None
            if (drawn := next(flight.unsent, None)) is None:
                flight.unsent = None
                self._ready.popleft()
                if not flight.running:
                    self._advance(flight)
                continue
            stage, work = drawn
            if not isinstance(work, Prefill):
                work.wants_snapshot = flight.draft.wants_snapshot
                flight.draft.wants_snapshot = False
            flight.running.add(work)
            self._running[work] = flight, stage, len(work.tokens)
            self._running_tokens += len(work.tokens)
            work.on_done.add(partial(self._ended.put, work))
            works.append(work)
        self._submit(works)

    def _submit(self, works: Sequence[Work]) -> None:
        try:
            if works:
                self._instance.submit(works)
        except ROW_ERRORS as error:  # A work that can never fit stops them all, so find it.
            if len(works) == 1:
                works[0].error = error
                works[0].deliver()
            else:
                self._submit(works[: len(works) // 2])
                self._submit(works[len(works) // 2 :])

    def _admit(self, source: Iterator[Any]) -> bool:
        """Begin another row, if there is one and the window has room."""
        # A row that is due goes first, since its error may end the call.
        if self._rows and (self._is_due() or len(self._rows) >= self._size or self._room <= 0):
            return False
        for record in source:
            self._rows.append(flight := _RowInFlight(Draft(record, self._form.head)))
            flight.steps = self._steps(flight)
            self._advance(flight)
            return True
        return False

    def _steps(self, flight: _RowInFlight) -> Steps:
        form, draft = self._form, flight.draft
        form.open(draft)
        if draft.is_empty:
            draft.values = dict.fromkeys(slot.name for slot in form.schema.slots)
            return
        tokens = draft.context.tokens
        if self._previous is None:
            self._previous = tokens[: shared_length(form.start.tokens, tokens)]
            self._room -= len(self._previous) // 2
            self._prefill_head(draft, self._previous)
        flight.size = len(tokens) - shared_length(self._previous, tokens) + form.growth
        self._room -= flight.size
        self._previous = tokens
        yield from form.steps(draft, self._calibration, self._until)

    def _prefill_head(self, draft: Draft, tokens: tuple[int, ...]) -> None:
        """Compute the start of all rows first, so that a recurrent model has a snapshot there."""
        if len(tokens) < PAGE_SIZE:
            return
        work = Prefill(self._instance.tree, tokens, draft.context._prompt.scope)
        with contextlib.suppress(*ROW_ERRORS):  # The row's own work will fail, and say where.
            self._instance.run([work])
            if work.cached_tokens < len(tokens):
                draft.most_cached = work.cached_tokens

    def _take(self, work: Work) -> None:
        """Hand a work that has ended to its row."""
        flight, stage, tokens = self._running.pop(work)
        self._running_tokens -= tokens
        flight.running.remove(work)
        work.on_done.clear()  # It refers to the work, which would then wait for the collector.
        if flight.steps is None:
            return
        if isinstance(work.error, ROW_ERRORS):
            self._instance.loop.cancel(list(flight.running))
            if flight.unsent is not None:
                self._ready.remove(flight)
            self._advance(flight, work.error)
        elif work.error is not None or work.cancelled:
            raise work.error or Closed
        else:
            stage.take(work)
            if flight.unsent is None and not flight.running:
                self._advance(flight)

    def _advance(self, flight: _RowInFlight, error: Error | None = None) -> None:
        """Run a row's steps up to its next stages, or to its end."""
        assert flight.steps is not None
        try:
            stages = next(flight.steps) if error is None else flight.steps.throw(error)
        except StopIteration:
            pass
        except ROW_ERRORS as failure:
            self._instance.check_open()
            flight.draft.error = type(failure)(str(failure))  # A traceback would hold the row.
        else:
            flight.unsent = ((stage, work) for stage in stages for work in stage.works())
            self._ready.append(flight)
            return
        flight.steps = flight.unsent = None
        self._room += flight.size
