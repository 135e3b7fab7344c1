"""`Engine.sweep`: finds the best of many variants by successive halving, and tests the winner."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import combinations
from typing import Any, Generic, TypeVar

import numpy as np

from kvgrove.backends.base import Variant
from kvgrove.calls.progress import with_bar
from kvgrove.calls.scores import LowMassWarning
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.checks import flag, is_ordered, refuse, unwrap, whole_number
from kvgrove.errors import InvalidRequest
from kvgrove.models.ops import MOST_LAYERS
from kvgrove.runtime.instance import Instance
from kvgrove.variants.journal import Journal
from kvgrove.variants.result import Sweep, Trial

E = TypeVar("E", bound=AbstractContextManager[Any])  # An `Engine`.

# These decide which parts of the items are measured, and so what a resume file can answer.
_FIRST_ITEMS = 8  # The least that every candidate gets.
_MOST_DOUBLINGS = 4
_FINALISTS = 4

_KEYWORDS = ("layers", "adapter", "rope_scaling", "steer")


def layer_repeats(layer_count: int, step: int = 1) -> dict[tuple[int, int], dict[str, list[int]]]:
    """Candidates for `Engine.sweep`: (i, j) runs the layers i to j - 1 twice.

    Both i and j are multiples of `step`, or j is `layer_count`.
    """
    count = whole_number("layer_count", layer_count, 1, MOST_LAYERS // 2)
    ends = [*range(0, count, whole_number("step", step, 1)), count]
    layers = list(range(count))
    return {(i, j): {"layers": layers[:j] + layers[i:]} for i, j in combinations(ends, 2)}


def sweep(
    instance: Instance,
    base: E,
    open_variant: Callable[[Variant], E],
    candidates: Mapping[Any, Mapping[str, Any]],
    measure: Callable[[E, list[Any]], Any],
    items: Iterable[Any],
    resume: Any,
    progress: bool,
) -> Sweep:
    """Give each candidate a few items. Then halve the candidates and double the items, in turn."""
    instance.check_open()
    _check_candidates(candidates)
    if not callable(measure):
        raise refuse("measure", measure, "a function of a variant and a list of items")
    progress, listed = flag("progress", progress), _read_items(items)
    journal = Journal(resume, instance.fingerprint, listed)
    scorer = _Scorer(instance, base, open_variant, measure, listed, journal)
    *rounds, held_out = _parts(len(listed))
    scorer.check_journal(rounds[0])

    base_scores: list[float] = []
    trials = [Trial(key) for key in candidates]
    leaders = trials
    for number, part in enumerate(rounds, 1):
        base_scores += scorer.base_scores(part)
        label = f"Round {number} of {len(rounds)}"
        for trial in with_bar(leaders, len(leaders), "variant", label) if progress else leaders:
            trial.scores += scorer.try_scores(trial, candidates[trial.key], part)
        working = (trial for trial in leaders if trial.error is None)
        leaders = sorted(working, key=lambda trial: -sum(trial.scores))
        leaders = leaders[: max(_FINALISTS, -(-len(leaders) // 2))]

    # Only one candidate ever gets scores on the held-out items, so its test needs no correction.
    for leader in leaders:
        if scores := scorer.try_scores(leader, candidates[leader.key], held_out):
            final = scores, scorer.base_scores(held_out)
            return Sweep(trials, base_scores, len(listed), leader, final)
    return Sweep(trials, base_scores, len(listed))


class _Scorer(Generic[E]):
    """Measures variants on parts of the shuffled items, unless the journal has the scores."""

    def __init__(
        self,
        instance: Instance,
        base: E,
        open_variant: Callable[[Variant], E],
        measure: Callable[[E, list[Any]], Any],
        items: Sequence[Any],
        journal: Journal,
    ) -> None:
        self._instance, self._base, self._open_variant = instance, base, open_variant
        self._measure, self._journal = measure, journal
        # Items often come sorted by kind. A hash shuffles them alike on every machine.
        self._items = [items[i] for i in sorted(range(len(items)), key=lambda i: digest(str(i)))]

    def base_scores(self, part: range) -> list[float]:
        if (scores := self._journal.find(self._instance.variant, part)) is None:
            scores = self._measured(self._base, part)
            self._journal.add(self._instance.variant, part, scores)
        return scores

    def try_scores(self, trial: Trial, keywords: Mapping[str, Any], part: range) -> list[float]:
        """A candidate's scores. If it fails, it gets none, and its trial keeps the error."""
        try:
            with warnings.catch_warnings():
                # Hundreds of broken candidates would each warn. The base still does.
                warnings.simplefilter("ignore", LowMassWarning)
                variant = self._instance.variant.changed(**keywords)
                if (scores := self._journal.find(variant, part)) is not None:
                    return scores
                with self._open_variant(variant) as engine:
                    scores = self._measured(engine, part)
        except Exception as error:
            self._instance.check_open()
            trial.error = f"{type(error).__name__}: {error}"
            return []
        self._journal.add(variant, part, scores)  # A failed write is not the candidate's fault.
        return scores

    def check_journal(self, part: range) -> None:
        """Refuse stored scores if `measure` now gives others, unless it differs every time."""
        if (stored := self._journal.find(self._instance.variant, part)) is None:
            return
        now = self._measured(self._base, part)
        tolerance = 0.01 * np.abs(stored).max()  # Another machine may round otherwise.
        if np.allclose(now, stored, rtol=0, atol=tolerance):
            return
        if np.allclose(now, self._measured(self._base, part), rtol=0, atol=tolerance):
            raise self._journal.refusal("has other scores for the base than measure gives now")

    def _measured(self, engine: E, part: range) -> list[float]:
        given = unwrap(self._measure(engine, self._items[part.start : part.stop]))
        scores = [*map(unwrap, given)] if is_ordered(given) else []
        is_number = (isinstance(score, int | float) and abs(score) < 1e300 for score in scores)
        if len(scores) != len(part) or not all(is_number):
            raise refuse("The result of measure", given, f"{len(part)} finite numbers, one an item")
        return [*map(float, scores)]


def _parts(count: int) -> list[range]:
    """The items of each round, which double the total so far, and last the held-out third."""
    searched = count - max(count // 3, min(_FIRST_ITEMS, count // 2))
    parts = [range(min(max(_FIRST_ITEMS, -(-searched >> _MOST_DOUBLINGS)), searched))]
    while (stop := parts[-1].stop) < searched:
        parts.append(range(stop, min(2 * stop, searched)))
    return [*parts, range(searched, count)]


def _check_candidates(candidates: Mapping[Hashable, Any]) -> None:
    if not isinstance(candidates, Mapping) or not candidates:
        raise refuse("candidates", candidates, "a dict like {'deep': {'layers': [0, 1, 1, 2]}}")
    for key, keywords in candidates.items():
        if not isinstance(keywords, Mapping) or not set(keywords) <= set(_KEYWORDS):
            expected = f"a dict of the keywords of variant ({', '.join(_KEYWORDS)})"
            raise refuse(f"candidates[{key!r}]", keywords, expected)


def _read_items(items: Any) -> list[Any]:
    if hasattr(items, "columns"):
        raise InvalidRequest("items must be a list, not a frame. Give frame.to_dict('records').")
    if not is_ordered(items) or len(listed := list(items)) < 2:
        raise refuse("items", items, "a list of two or more")
    return listed
