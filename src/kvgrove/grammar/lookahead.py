"""Finds what a constraint allows next, off the engine's loop."""

import time
from collections.abc import Callable, Collection
from concurrent.futures import wait
from functools import partial
from typing import NamedTuple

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
        self._deadline: float | None = time.monotonic() + _PATIENCE_SECONDS

    def is_ready(self, wake: Callable[[], None]) -> bool:
        """Whether `future` is done. The first call waits briefly, and else has `wake` called later.

        The wait counts from the start, so the replies of one step share it.
        """
        if self._deadline is not None:
            timeout, self._deadline = max(self._deadline - time.monotonic(), 0), None
            if not wait([self.future], timeout).done:
                self.future.add_done_callback(lambda _: wake())
        return self.future.done()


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
