"""What a caller asks of the runtime: a request, and what it wants of each row."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from kvgrove import system
from kvgrove.batch import DRAWN, Answer, Asks, Extra, Results
from kvgrove.cache.lease import Lease
from kvgrove.cache.snapshots import snapshots_along
from kvgrove.cache.tree import TokenLogprob, Tree
from kvgrove.errors import Error
from kvgrove.runtime.request import Request
from kvgrove.sampling import GREEDY


class PromptScorer:
    """Collects the logprob of each of a prompt's last `count` tokens, and the `top` likeliest.

    Logprobs stay beside their pages, so a prefix is scored once. Only the likeliest token stays
    with them: for more, the rows are computed again.
    """

    def __init__(self, length: int, count: int, top: int = 0) -> None:
        self.first = length - count  # The position of the first token to score.
        self.missing = count
        self.scored: list[TokenLogprob] = []
        self.top: list[dict[int, float]] = []
        self.is_shared = top <= 1
        self._top_count = top
        self._saved = 0

    def read_cached(self, lease: Lease) -> int:
        """Take the next logprobs from the tree, as far as it has them. Returns how many."""
        before = len(self.scored)
        while self.missing and self.is_shared:
            if (known := lease.logprob(self.first + len(self.scored))) is None:
                break
            self._keep(known, None)
        return len(self.scored) - before

    def ask(self, tokens: Sequence[int], asks: Asks, most: int) -> int:
        """Ask up to `most` rows for the logprobs of the next tokens. Returns how many it asked."""
        first, count = self.first + len(self.scored), min(most, self.missing)
        if not self.is_shared:
            rows = range(len(asks.targets), len(asks.targets) + count)
            asks.extras.update(dict.fromkeys(rows, Extra(top=self._top_count)))
        asks.targets += tokens[first : first + count]
        asks.draws += GREEDY * count
        return count

    def take(self, results: Results, rows: range) -> int:
        """Keep the scores in the first of `rows`. Returns how many it used."""
        rows = rows[: self.missing]
        for row in rows:
            scored = TokenLogprob(
                results.logprobs[row], results.best[row], results.best_logprobs[row]
            )
            self._keep(scored, None if self.is_shared else results.answers[row].top)
        return len(rows)

    def save(self, lease: Lease) -> None:
        """Leave the new logprobs beside the tokens that are now in the tree."""
        while self._saved < min(len(self.scored), lease.length - self.first):
            lease.set_logprob(self.first + self._saved, self.scored[self._saved])
            self._saved += 1

    def _keep(self, scored: TokenLogprob, top: dict[int, float] | None) -> None:
        self.scored.append(scored)
        self.top.append(top or ({scored.best: scored.best_logprob} if self._top_count else {}))
        self.missing -= 1


class Work(Request):
    """A request that a caller waits for. By itself it prefills, and scores if it has a `scorer`.

    Other threads may read its results once `done` is set.
    """

    def __init__(
        self,
        tree: Tree,
        tokens: Sequence[int],
        scope: Hashable,
        last: int = 0,
        scorer: PromptScorer | None = None,
    ) -> None:
        """It wants the rows of its `last` tokens, and before them those that `scorer` needs."""
        stop = len(tokens) - (scorer is not None and not last)
        first = len(tokens) - last if scorer is None else scorer.first - 1
        super().__init__(tree, list(tokens), scope, first, stop)
        self.scorer = scorer
        self.shares_logprobs = scorer is not None and scorer.is_shared
        self.prompt_done = 0
        self.cached_tokens = 0
        self.error: Error | None = None
        self.cancelled = False
        self.done = system.Event()
        self.on_done: set[Callable[[], None]] = set()
        self._prompt_computed = 0

    @property
    def complete(self) -> bool:
        return not self.pending

    def known_rows(self) -> int:
        return (
            0 if self.scorer is None or self.lease is None else self.scorer.read_cached(self.lease)
        )

    def ask(self, asks: Asks, positions: Sequence[int]) -> None:
        """Add to `asks` what it wants of the rows at `positions`."""
        for position in positions:
            if position < self.stop_row:  # A scorer has no use for the row of its last token.
                asks.extras[len(asks.targets)] = self._extra(position)
            asks.targets.append(DRAWN)
            asks.draws += GREEDY

    def take(self, results: Results, rows: range) -> int:
        """Use a step's `rows`, the first of which is at `next_row`. Returns how many counted."""
        for position, row in enumerate(rows, self.next_row):
            self._keep(position, results.answers[row], results.best[row])
        return len(rows)

    def _extra(self, position: int) -> Extra:
        raise NotImplementedError

    def _keep(self, position: int, answer: Answer, best: int) -> None:
        raise NotImplementedError

    def count_prompt(self, start: int, stop: int) -> int:
        """Record that `start` to `stop` were computed. Returns how many were newly reused."""
        if self.prompt_done == self.prompt_length:
            return 0
        stop = min(stop, self.prompt_length)
        self._prompt_computed += max(stop - start, 0)
        self.prompt_done = max(self.prompt_done, stop)
        reused = max(self.prompt_done - self._prompt_computed - self.cached_tokens, 0)
        self.cached_tokens += reused
        return reused

    def settle(self) -> None:
        """Become `steady`, if it can after the step that just ended."""

    def after_step(self) -> bool:
        """Act on a step that is now in the tree. True asks to `restart` on an empty lease."""
        return False

    def restart(self) -> None:
        raise NotImplementedError

    def conclude(self) -> None:
        """Settle the results. It is called once however the work ends, with its pages held."""

    def deliver(self) -> None:
        """Wake the caller. It is called last, when the pages are let go."""
        self.done.set()
        for callback in list(self.on_done):
            callback()


class Prefill(Work):
    """Computes a prefix that other requests will go on from."""

    def __init__(self, tree: Tree, tokens: Sequence[int], scope: Hashable) -> None:
        super().__init__(tree, tokens, scope)
        self.wants_snapshot = True


class Pinning(Prefill):
    """Prefills, and then owns a pin on its tokens."""

    def conclude(self) -> None:
        if self.lease is not None and self.error is None and not self.cancelled:
            snapshot = None
            if self.lease.recurrence is not None:
                along = snapshots_along(self.lease.nodes, self.tokens, 0, self.resume_limit)
                snapshot = next(along, None)
            windows = [] if self.lease.window is None else [*self.lease.window.held.values()]
            self.tree.pin(self, self.lease.end, snapshot, windows)


class LastLogits(Work):
    """Keeps the whole logits after each of the `last` tokens, and the hidden states of `layers`."""

    def __init__(
        self,
        tree: Tree,
        tokens: Sequence[int],
        scope: Hashable,
        last: int,
        vocab_size: int,
        layers: Sequence[int] = (),
    ) -> None:
        super().__init__(tree, tokens, scope, last)
        self.values = np.empty((last, vocab_size), np.float32)
        self.hidden: list[NDArray[np.float32]] = []  # For each token, [layers, hidden size].
        self._layers = layers

    def _extra(self, position: int) -> Extra:
        return Extra(logits=True, layers=self._layers)

    def _keep(self, position: int, answer: Answer, best: int) -> None:
        self.values[position - self.stop_row] = answer.logits
        if answer.hidden is not None:
            self.hidden.append(answer.hidden.copy())


class HiddenStates(Work):
    """Keeps the hidden states of `layers` at each of the `last` tokens."""

    def __init__(
        self, tree: Tree, tokens: Sequence[int], scope: Hashable, last: int, layers: Sequence[int]
    ) -> None:
        super().__init__(tree, tokens, scope, last)
        self._layers = layers
        self._rows: list[NDArray[np.float32]] = []

    @property
    def values(self) -> NDArray[np.float32]:
        """[layers, last, hidden size]"""
        return np.stack(self._rows, axis=1)

    def _extra(self, position: int) -> Extra:
        return Extra(layers=self._layers)

    def _keep(self, position: int, answer: Answer, best: int) -> None:
        assert answer.hidden is not None
        self._rows.append(answer.hidden.copy())


class ChosenLogprobs(Work):
    """Keeps the logprobs of the ids in `chosen`, after each of the last `len(chosen)` tokens."""

    def __init__(
        self, tree: Tree, tokens: Sequence[int], scope: Hashable, chosen: Sequence[Sequence[int]]
    ) -> None:
        super().__init__(tree, tokens, scope, len(chosen))
        self._chosen = chosen
        self.logprobs: list[NDArray[np.float32]] = []
        self.best: list[int] = []  # The likeliest id at each of those places.

    def _extra(self, position: int) -> Extra:
        return Extra(ids=self._chosen[position - self.stop_row])

    def _keep(self, position: int, answer: Answer, best: int) -> None:
        assert answer.logprobs is not None
        self.logprobs.append(answer.logprobs.copy())
        self.best.append(best)
