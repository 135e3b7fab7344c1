"""`Sweep`: what a sweep found, with its statistics."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import numpy as np

from kvgrove.errors import Error
from kvgrove.extras import install_hint
from kvgrove.variants.gains import SIGNIFICANCE, Gain, paired_gain, permutation_p_value


@dataclass
class Trial:
    """One candidate's scores on the first of the shuffled items, and its error if it failed."""

    key: Any
    scores: list[float] = field(default_factory=list)
    error: str | None = None


class Sweep:
    """The result of `Engine.sweep`. It prints as a short verdict.

    `leader` is the key of the candidate that led the search. `gain` is its mean gain over the base
    on the held-out items, and `p_value` is how often chance alone would give as much.
    `best` is the leader's key if that is at most 1 time in 100, and otherwise None.
    """

    def __init__(
        self,
        trials: Sequence[Trial],
        base_scores: Sequence[float],
        item_count: int,
        leader: Trial | None = None,
        held_out: tuple[Sequence[float], Sequence[float]] = ((), ()),  # The leader's, the base's.
    ) -> None:
        self._trials = sorted(
            trials,
            key=lambda t: (t is not leader, t.error is not None, -len(t.scores), -sum(t.scores)),
        )
        self._gains = {t.key: paired_gain(t.scores, base_scores) for t in self._trials}
        self._item_count, self._final = item_count, paired_gain(*held_out)
        self.leader: Any = None if leader is None else leader.key
        self.gain = self._final.mean
        self.p_value = math.nan if leader is None else permutation_p_value(np.subtract(*held_out))
        self.best: Any = self.leader if self.p_value <= SIGNIFICANCE else None
        self.failures = {t.key: t.error for t in trials if t.error is not None}

    def to_frame(self) -> Any:
        """A pandas frame with a row for each candidate in the search, the leader first.

        `gain` is over the base on the same `items`, and `noise` is two standard errors of it.
        """
        if not find_spec("pandas"):
            raise Error("to_frame needs pandas: pip install pandas.")
        import pandas as pd

        rows = [
            (trial.key, gain.items, gain.score, gain.mean, gain.noise, trial.error)
            for trial, gain in zip(self._trials, self._gains.values(), strict=True)
        ]
        return pd.DataFrame(rows, columns=["candidate", "items", "score", "gain", "noise", "error"])

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the gains and their noise, into `path` if given. Returns a matplotlib figure."""
        if not find_spec("matplotlib"):
            raise Error(f"plot needs matplotlib. {install_hint('plot', 'matplotlib')}")
        from kvgrove.variants.plot import draw

        gains = {key: None if key in self.failures else gain for key, gain in self._gains.items()}
        figure = draw(gains, self._final if self._final.items else None, self._headline())
        if path is not None:
            figure.savefig(os.path.expanduser(path), dpi=110)
        return figure

    def __repr__(self) -> str:
        lines, final = [self._headline()], self._final
        if final.items:
            lines += [
                f"On {final.items} held-out items: {_describe(final)}, p = {self.p_value:.2g}.",
                f"In the search, which flatters its leader: {_describe(self._gains[self.leader])}.",
            ]
        if final.items and 0.5**final.items > SIGNIFICANCE:
            lines.append("So few items cannot rule out chance. Give at least 14.")
        pairs = final.items + sum(gain.items for gain in self._gains.values())
        share = pairs / (len(self._gains) * self._item_count)
        lines.append(
            f"Measured {share:.0%} of the pairs of {len(self._gains):,} candidates and "
            f"{self._item_count:,} items. ± is two standard errors."
        )
        if self.failures:
            key, error = next(iter(self.failures.items()))
            lines.append(f"{len(self.failures):,} failed. The first was {key!r}: {error}")
        return "\n".join(lines)

    def _headline(self) -> str:
        if not self._final.items:
            return "No winner: the leading candidates failed."
        if self.p_value <= SIGNIFICANCE:
            return f"{self.leader!r} beats the base by more than chance."
        return (
            f"No winner: the leader, {self.leader!r}, does not beat the base by more than chance."
        )


def _describe(gain: Gain) -> str:
    base = gain.score - gain.mean
    return f"{gain.score:.3g} against {base:.3g}, a gain of {gain.mean:+.3g} ± {gain.noise:.2g}"
