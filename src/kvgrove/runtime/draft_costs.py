"""What a draft model's guesses cost in time, and how likely they are to be right."""

import math
from collections import deque
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

_TOKENS_A_STEP = 8  # A drafter reads about so many known tokens in the time of one guess.
_MOST_TIMED_TOKENS = 16  # A larger step says little about one that decodes.
_POWER = 0.8  # A guess with probability p is right about p ** 0.8 of the time, sampled or not.
_MEMORY = 0.92  # What is left of a guess's weight after the next is judged.


class Prices(NamedTuple):
    """Seconds, for one of the replies that decode together."""

    token: float  # A token that is not drafted.
    row: float  # What a drafted token adds to the model's step.
    guess: float  # A step of the drafter.


class Timings:
    """The times of the last steps of the model and of its drafter.

    Until steps of several sizes are known the prices are hopeful, so that drafts get tried.
    """

    def __init__(self) -> None:
        self._model: deque[tuple[int, float]] = deque(maxlen=32)
        self._drafter: deque[float] = deque(maxlen=16)

    def add_model_step(self, tokens: int, seconds: float) -> None:
        if tokens <= _MOST_TIMED_TOKENS:
            self._model.append((tokens, seconds))

    def add_drafter_step(self, tokens: int, seconds: float) -> None:
        self._drafter.append(seconds / drafter_steps(tokens))

    def prices(self, replies: int) -> Prices | None:
        """None until the model has decoded. Medians, so that a stalled step changes little."""
        if not (steps := self._model):
            return None
        least = min(seconds for _, seconds in steps)
        slopes = [(b - a) / (n - m) for (m, a), (n, b) in pairwise(steps) if m != n]
        row = max(median_low([*slopes, least / 10]), least / 100)
        step = max(median_low([each + row * (replies - n) for n, each in steps]), row * replies)
        return Prices(step / replies, row, median_low([*self._drafter, step / 10]) / replies)


def drafter_steps(tokens: int) -> float:
    """About how many guesses take as long as a step in which the drafter reads `tokens`."""
    return 1 + max(tokens - 1, 0) / _TOKENS_A_STEP


class Accuracy:
    """How often the drafter was right in one reply, with the most weight on its last guesses."""

    def __init__(self) -> None:
        self._judged, self._expected, self._right = 4.0, 3.0, 3.0

    @property
    def overall(self) -> float:
        """The chance of a guess that has not been made yet."""
        return self._right / self._judged

    def chance(self, logprob: float) -> float:
        """The chance of a guess to which the drafter itself gives `logprob`."""
        return min(math.exp(_POWER * logprob) * self._right / self._expected, 0.97)

    def judge(self, logprob: float, is_right: bool) -> None:
        self._judged = _MEMORY * self._judged + 1
        self._expected = _MEMORY * self._expected + math.exp(max(_POWER * logprob, -10))
        self._right = _MEMORY * self._right + is_right
