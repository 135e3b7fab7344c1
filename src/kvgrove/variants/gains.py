"""Compares a variant with its base item by item, which leaves out how hard each item is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SIGNIFICANCE = 0.01
_FLIPS = 9999
_EXACT_ITEMS = 13  # Up to here there are fewer ways to flip the signs than `_FLIPS`.


class Gain(NamedTuple):
    """A variant's mean score on some items, and its mean gain over the base on them."""

    items: int
    score: float
    mean: float
    noise: float  # Two standard errors of `mean`.


def paired_gain(scores: Sequence[float], base_scores: Sequence[float]) -> Gain:
    """`base_scores` begin with the same items as `scores`, and may go on further."""
    if not (count := len(scores)):
        return Gain(0, math.nan, math.nan, math.nan)
    gains = np.subtract(scores, base_scores[:count])
    noise = 2 * gains.std(ddof=1) / math.sqrt(count) if count > 1 else math.inf
    return Gain(count, float(np.mean(scores)), float(gains.mean()), float(noise))


def permutation_p_value(gains: NDArray[np.float64]) -> float:
    """The one-sided p-value of a paired permutation test.

    If a variant is just like its base, each item's gain could as well have had the other sign.
    Unlike a t-test, this holds for a few items, and for scores that are only 0 or 1.
    """
    count = len(gains)
    if count <= _EXACT_ITEMS:
        flips = iter(np.arange(1, 2**count)[:, None] >> np.arange(count) & 1)
    else:
        random = np.random.RandomState(0)  # NumPy never changes this generator's numbers.
        flips = (random.randint(2, size=count) for _ in range(_FLIPS))
    # Flipping some signs leaves the total as large if those gains add up to zero or less.
    rounding = 1e-12 * np.abs(gains).sum()
    as_large = [flipped @ gains <= rounding for flipped in flips]
    return float((1 + sum(as_large)) / (1 + len(as_large)))
