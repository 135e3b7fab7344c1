"""Runs of tokens, and the plain data that passes between the scheduler and a backend."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest common prefix of two sequences of one type."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # By halves, so that the comparing is done in C.
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


@dataclass(frozen=True)
class KvShape:
    """The keys and values of one token."""

    layers: int
    heads: int
    head_dim: int
    dtype: Literal["f16", "bf16"]

    @property
    def bytes_per_token(self) -> int:
        return self.layers * 2 * self.heads * self.head_dim * 2


class Span(NamedTuple):
    """One sequence's part of a step."""

    tokens: Sequence[int]
    start: int  # The position of the first of them.
    wanted: int  # How many of the last of them want logits.
    write_from: int  # The pages already hold the positions before this one.
    pages: "array[int]"


class Logits(NamedTuple):
    """The wanted rows of a step, in the order of its spans. Valid until the next step."""

    values: NDArray[np.float32]  # [rows, vocabulary]
    best: list[int]  # The lowest id with the top logit.
    top: NDArray[np.float32]
    log_total: NDArray[np.float32]  # Of exp(logit - top). Not finite if a logit is NaN or +inf.

    def logprobs(self, row: int, ids: Sequence[int] | NDArray[np.intp]) -> NDArray[np.float32]:
        found: NDArray[np.float32] = self.values[row].take(ids) - self.top[row]
        found -= self.log_total[row]
        return found

    def logprob(self, row: int, token: int) -> float:
        """The same bits as `logprobs` gives."""
        return float(self.values[row, token] - self.top[row] - self.log_total[row])
