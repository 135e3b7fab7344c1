"""Finds what a constraint allows next, off the engine's loop."""

import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove.grammar.constraint import Constraint
from kvgrove.grammar.threads import GrammarThread

_PATIENCE_SECONDS = 0.01  # Nearly every mask takes under a millisecond.


class NextTokens(NamedTuple):
    """The tokens that must come next, and the mask for the draw after them."""

    forced: list[int]
    mask: NDArray[np.uint8] | None  # None if the reply ends with the forced tokens.


class Lookahead:
    """Moves a constraint past up to `most` forced tokens, and computes the mask after them.

    One step of the model can then do both. Leave the constraint alone until this is ready.
    """

    def __init__(
        self, thread: GrammarThread, constraint: Constraint, most: int, banned: Collection[int]
    ) -> None:
        self.future = thread.submit(partial(_next_tokens, constraint, most, banned))
        self._thread, self._deadline = thread, time.monotonic() + _PATIENCE_SECONDS
        self._awaited: list[Future[Any]] = []

    def is_ready(self, wake: Callable[[], None]) -> bool:
        """Whether `future` is done. The first call waits briefly, and else has `wake` called later.

        The wait counts from the start, so the replies of one step share it. A call's replies also
        wait for each other's masks, which keeps them in one batch.
        """
        if not self._awaited:
            self._awaited = [self.future, *self._thread.last_unfinished()]
            for late in wait(self._awaited, max(self._deadline - time.monotonic(), 0)).not_done:
                late.add_done_callback(lambda _: wake())
        return all(future.done() for future in self._awaited)


def _next_tokens(constraint: Constraint, most: int, banned: Collection[int]) -> NextTokens:
    tokens: list[int] = []
    while len(tokens) < most and not constraint.finished:
        forced = constraint.forced()[: most - len(tokens) + 1]  # One more, if the match goes on.
        if not forced:
            allowed = constraint.allowed()
            allowed[list(banned)] = False
            return NextTokens(tokens, np.packbits(allowed, bitorder="little"))
        for token in forced:
            constraint.advance(token)
        tokens += forced
    return NextTokens(tokens, None)
