"""What `fit` learns, and the arithmetic that turns a row's features into its scores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvgrove.calls.scores import Scores, normalise
from kvgrove.labels.answers import chosen, independent_scores
from kvgrove.labels.ask import AskTask
from kvgrove.labels.fit.known import Known, OptionSlot, fitted_slots
from kvgrove.labels.fit.regression import Floats
from kvgrove.labels.templates.parse import MultipleChoice

_LARGEST_LOGIT = 50.0  # An option that the model rules out has a logprob of minus infinity.


@dataclass(frozen=True, eq=False)
class Head:
    """A linear map from a row's features to a logit for each option.

    With `examples`, the features are hidden states after that prompt, and `weights` is
    [options, features]. Without, they are the plain question's logits, with one weight for all.
    """

    examples: str | None
    pooled: bool  # Whether the features include the mean state of the text's tokens.
    weights: Floats
    bias: Floats

    def logits(self, features: Floats) -> list[float]:
        features = features.astype(np.float64)
        if self.examples is None:
            return [float(logit) for logit in self.weights * features + self.bias]
        # A product of two float32 is exact in float64, and `cumsum` adds in rising order. A matrix
        # product would leave the order, and so the last bits, to BLAS.
        pairs = zip(self.weights, self.bias, strict=True)
        return [float(np.cumsum(weights * features)[-1] + bias) for weights, bias in pairs]


@dataclass(frozen=True, eq=False)
class QuestionFit:
    """What was learnt for one question, and how well that did on the known rows."""

    head: Head
    held_out: Floats  # [known rows, options]: cross-validated logits. NaN without an answer.
    plain_was_right: Sequence[bool | None]  # For each known row. None if it was not asked.


@dataclass(frozen=True, eq=False)
class FitResult:
    """The input and the result of one call of `fit`."""

    task: AskTask
    known: Known
    fits: Mapping[str, QuestionFit]
    stamp: str  # Identifies the model and the prompts for which the heads are valid.

    @property
    def slots(self) -> dict[str, OptionSlot]:
        """Those of the fitted questions."""
        return fitted_slots(self.task, self.known.gold)


def plain_logits(slot: OptionSlot, scores: Scores) -> Floats:
    """The features of a row for a head without examples."""
    logits = list(scores.logprobs.values())
    if isinstance(slot, MultipleChoice):
        least = math.exp(-_LARGEST_LOGIT)
        logits = [math.log(max(p, least) / max(1 - p, least)) for p in scores.probs.values()]
    return np.maximum(logits, -_LARGEST_LOGIT)


def fitted_answer(
    slot: OptionSlot,
    logits: Sequence[float],
    prompt_tokens: int = 0,
    cached_tokens: int = 0,
    mass: float = 1.0,
) -> tuple[Any, Scores]:
    """The value and the scores that follow from a head's logits."""
    pairs = list(zip(slot.options, logits, strict=True))
    if isinstance(slot, MultipleChoice):
        probs = {option: (1 + math.tanh(logit / 2)) / 2 for option, logit in pairs}
        scores = independent_scores(probs, prompt_tokens, cached_tokens, mass)
        return chosen(scores), scores
    top = max(logits)
    total = top + math.log(math.fsum(math.exp(logit - top) for logit in logits))
    logprobs = {option: logit - total for option, logit in pairs}
    scores = normalise(logprobs, prompt_tokens, cached_tokens, mass)
    return scores.best, scores
