"""The statistics of `fit`: ridge regression, its probabilities, and their cross-validation.

`targets` is always [rows, options], with 1 for each known answer. With `multiple`, a row may have
any number of answers, and each option has a probability of its own.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

_PENALTIES = (0.03, 0.15, 0.7)  # Of ridge regression, whose rows have a length of about 1.
_SCALE_PENALTY = 0.1
_FOLDS = 10
_MOST_STEPS = 50


class Ridge:
    """Ridge regression on standardised features, for several penalties at the cost of one."""

    def __init__(self, features: Floats) -> None:
        count, width = features.shape
        self._mean = features.mean(axis=0, dtype=np.float64)
        self._scale = (features.std(axis=0, dtype=np.float64) + 1e-6) * np.sqrt(width)
        self._rows = rows = np.ones((count, width + 1))  # The last column is for the intercept.
        np.subtract(features, self._mean, out=rows[:, :-1])
        rows[:, :-1] /= self._scale
        # The rows along their principal axes, from the smaller of the two Gram matrices.
        if count <= width:
            variances, axes = np.linalg.eigh(rows @ rows.T)
            self._components = axes * np.sqrt(variances.clip(0))
        else:
            variances, axes = np.linalg.eigh(rows.T @ rows)
            self._components = rows @ axes
        self._variances = variances.clip(0)

    def solutions(self, targets: Floats) -> Iterator[tuple[Floats, Floats]]:
        """For each penalty: what a fit without each row predicts for that row, and the dual."""
        projected = self._components.T @ targets
        for penalty in _PENALTIES:
            shrunk = self._components / (self._variances + penalty)
            residuals = targets - shrunk @ projected
            leverage = np.einsum("ij,ij->i", shrunk, self._components)[:, None]
            yield targets - residuals / (1 - leverage), residuals / penalty

    def coefficients(self, dual: Floats, factor: float) -> tuple[Floats, Floats]:
        """The float32 weights [options, features] and the intercepts, both times `factor`."""
        standard = factor * dual.T @ self._rows
        weights = (standard[:, :-1] / self._scale).astype(np.float32)
        return weights, standard[:, -1] - weights @ self._mean


class LinkFunction(NamedTuple):
    """A temperature and a bias for each option, which turn scores into calibrated logits."""

    scale: float
    bias: Floats

    def logits(self, scores: Floats) -> Floats:
        return self.scale * scores + self.bias


class Selection(NamedTuple):
    """The best of several candidates, and the result of cross-validating that choice."""

    candidate: int
    link: LinkFunction
    held_out: Floats  # Each row's logits, by a choice and a link that did not see the row.


def select(
    candidates: Sequence[Floats], targets: Floats, multiple: bool, bias_penalty: float
) -> Selection:
    """Choose among scores for the rows, which must come in a random order.

    No row's score may depend on that row's own target.
    """

    def best(rows: Any) -> tuple[int, LinkFunction]:
        known = targets[rows]
        links = [fit_link(scores[rows], known, multiple, bias_penalty) for scores in candidates]
        pairs = zip(links, candidates, strict=True)
        losses = [log_loss(link.logits(scores[rows]), known, multiple) for link, scores in pairs]
        return (number := int(np.argmin(losses))), links[number]

    folds = np.arange(len(targets)) % _FOLDS
    held_out = np.empty_like(targets)
    for fold in range(_FOLDS):
        number, link = best(folds != fold)
        held_out[folds == fold] = link.logits(candidates[number][folds == fold])
    return Selection(*best(slice(None)), held_out)


def fit_link(scores: Floats, targets: Floats, multiple: bool, bias_penalty: float) -> LinkFunction:
    """Find the likeliest scale and biases by Newton's method, with a pull towards zero."""
    count, options = targets.shape
    spread = float((scores if multiple else scores - scores.mean(axis=1, keepdims=True)).std())
    unit = 1 / spread if spread > 1e-9 else 0.0
    inputs = scores * unit
    # As in Platt scaling, soft targets keep a few rows that are all right from giving certainty.
    soft = (count * targets + (0.5 if multiple else 1 / options)) / (count + 1)
    penalties = np.array([_SCALE_PENALTY] + [bias_penalty] * options)

    def loss(point: Floats) -> float:
        logits = point[0] * inputs + point[1:]
        return log_loss(logits, soft, multiple) + float(penalties @ point**2) / 2

    point = np.zeros(options + 1)
    for _ in range(_MOST_STEPS):
        probs = probabilities(point[0] * inputs + point[1:], multiple)
        gradient = np.r_[np.vdot(probs - soft, inputs), (probs - soft).sum(axis=0)]
        gradient += penalties * point
        step = np.linalg.solve(_hessian(inputs, probs, multiple) + np.diag(penalties), gradient)
        if gradient @ step < 1e-6 * count:
            break
        before = loss(point)
        while loss(point - step) > before:
            step /= 2
        point -= step
    # Leave-one-out scores that hold no information correlate negatively with the targets. A
    # negative scale would exploit that artefact, so fit the biases alone.
    if point[0] < 0:
        return fit_link(np.zeros_like(scores), targets, multiple, bias_penalty)
    return LinkFunction(float(point[0]) * unit, point[1:])


def probabilities(logits: Floats, multiple: bool) -> Floats:
    return np.exp(logits - _log_totals(logits, multiple))


def log_loss(logits: Floats, targets: Floats, multiple: bool) -> float:
    """The negative log-likelihood, summed over the rows."""
    return float(_log_totals(logits, multiple).sum() - np.vdot(targets, logits))


def _log_totals(logits: Floats, multiple: bool) -> Floats:
    if multiple:
        return np.logaddexp(0, logits)
    top = logits.max(axis=1, keepdims=True)
    totals: Floats = top + np.log(np.exp(logits - top).sum(axis=1, keepdims=True))
    return totals


def _hessian(inputs: Floats, probs: Floats, multiple: bool) -> Floats:
    """The second derivatives of `log_loss`, by the scale and then by each bias."""
    weighted = probs * inputs
    weighted -= probs * (weighted if multiple else weighted.sum(axis=1, keepdims=True))
    biases = np.diag(probs.sum(axis=0))
    biases -= np.diag((probs**2).sum(axis=0)) if multiple else probs.T @ probs
    mixed = weighted.sum(axis=0)
    return np.block([[np.vdot(weighted, inputs), mixed], [mixed[:, None], biases]])
