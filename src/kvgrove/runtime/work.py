"""What a caller asks of the runtime: a request, and what to keep of its logits."""

import threading
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from kvgrove.batch import Logits
from kvgrove.cache.node import Note
from kvgrove.errors import Error
from kvgrove.runtime.lane import Lane
from kvgrove.sampling.sampler import top_logprobs
from kvgrove.scheduling.request import Request


class Work(Request):
    """By itself it only prefills. Other threads may read its results once `done` is set."""

    def __init__(
        self, lane: Lane, tokens: Sequence[int], scope: Hashable, rows: range = range(0)
    ) -> None:
        super().__init__(lane.tree, list(tokens), scope, rows.start, rows.stop)
        self.lane = lane
        self.prompt_length = len(tokens)
        self.prompt_done = 0
        self.cached_tokens = 0
        self.error: Error | None = None
        self.cancelled = False
        self.done = threading.Event()
        self.on_done: set[Callable[[], None]] = set()
        self._prompt_computed = 0

    @property
    def complete(self) -> bool:
        return not self.pending

    def take(self, logits: Logits, rows: range) -> None:
        """Use these rows, the first of which is at `next_row`, and move `next_row` on."""
        raise NotImplementedError

    def count(self, start: int, stop: int) -> None:
        """The positions before `stop` are done, and those from `start` on were just computed."""
        self.lane.computed_tokens += stop - start
        if self.prompt_done < self.prompt_length:
            stop = min(stop, self.prompt_length)
            self._prompt_computed += max(stop - start, 0)
            self.prompt_done = max(self.prompt_done, stop)
            cached = max(self.prompt_done - self._prompt_computed, 0)
            self.lane.cached_tokens += max(cached - self.cached_tokens, 0)
            self.cached_tokens = max(cached, self.cached_tokens)

    def after_step(self) -> None:
        """Called once what the step computed is in the tree."""

    def conclude(self) -> None:
        """Called once, however the work ends, while its pages are still held."""
        if self.error is None and not self.cancelled:
            self.count(self.prompt_length, self.prompt_length)

    def deliver(self) -> None:
        """Called last, when its pages are let go."""
        self.done.set()
        for callback in list(self.on_done):
            callback()


class Pinning(Work):
    def conclude(self) -> None:
        super().conclude()
        if self.lease is not None and self.error is None and not self.cancelled:
            self.lane.pins[self] = self.lease.end
            self.tree.budget.pin(self.lease.end)


class LogitRows(Work):
    """Keeps the logits of the last `count` tokens."""

    def __init__(
        self, lane: Lane, tokens: Sequence[int], scope: Hashable, count: int, vocab_size: int
    ) -> None:
        super().__init__(lane, tokens, scope, range(len(tokens) - count, len(tokens)))
        self.values = np.empty((count, vocab_size), np.float32)

    def take(self, logits: Logits, rows: range) -> None:
        first = len(self.values) - (self.stop_row - self.next_row)
        self.values[first : first + len(rows)] = logits.values[rows.start : rows.stop]
        self.next_row += len(rows)


class Picking(Work):
    """Keeps the logprobs of chosen ids after each of the last `len(picks)` tokens."""

    def __init__(
        self, lane: Lane, tokens: Sequence[int], scope: Hashable, picks: Sequence[Sequence[int]]
    ) -> None:
        super().__init__(lane, tokens, scope, range(len(tokens) - len(picks), len(tokens)))
        self._picks = picks
        self.logprobs: list[NDArray[np.float32]] = []
        self.greedy: list[tuple[int, float]] = []

    def take(self, logits: Logits, rows: range) -> None:
        for row in rows:
            ids = np.array(self._picks[len(self.logprobs)], np.intp)
            self.logprobs.append(logits.logprobs(row, ids))
            self.greedy.append((logits.best[row], logits.logprob(row, logits.best[row])))
        self.next_row += len(rows)


class Scoring(Work):
    """Keeps a note on each of the last `count` tokens, and its `top` likeliest rivals.

    Notes stay beside their pages, so a prefix is scored once. They hold one rival: for more, the
    rows are computed again.
    """

    def __init__(
        self, lane: Lane, tokens: Sequence[int], scope: Hashable, count: int, top: int = 0
    ) -> None:
        super().__init__(lane, tokens, scope, range(len(tokens) - 1 - count, len(tokens) - 1))
        self.uses_notes = top <= 1
        self.notes: list[Note] = []
        self._top = top
        self._rivals: list[dict[int, float]] = []
        self._first_noted = len(tokens) - count
        self._missing_notes = count
        self._saved_notes = 0

    @property
    def rivals(self) -> list[dict[int, float]]:
        if not self.uses_notes:
            return self._rivals
        return [{note.best: note.best_logprob} if self._top else {} for note in self.notes]

    def catch_up(self) -> None:
        super().catch_up()
        assert self.lease is not None
        while self._missing_notes and self.uses_notes:
            if (note := self.lease.note(self.next_row + 1)) is None:
                break
            self._keep(note)

    def take(self, logits: Logits, rows: range) -> None:
        for row in rows[: self._missing_notes]:
            token, best = self.tokens[self.next_row + 1], logits.best[row]
            self._keep(Note(logits.logprob(row, token), best, logits.logprob(row, best)))
            if not self.uses_notes:
                self._rivals.append(top_logprobs(logits, row, self._top))

    def after_step(self) -> None:
        assert self.lease is not None
        while self._saved_notes < min(len(self.notes), self.lease.length - self._first_noted):
            self.lease.set_note(
                self._first_noted + self._saved_notes, self.notes[self._saved_notes]
            )
            self._saved_notes += 1

    def _keep(self, note: Note) -> None:
        self.notes.append(note)
        self._missing_notes -= 1
        self.next_row += 1
