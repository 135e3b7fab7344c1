"""Judges a card's numbers by the host's: rows by the CPU's kernels, and draws by NumPy."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from kvgrove.calls.reply import Reply
from kvgrove.models import ops
from kvgrove.sampling import Sampler, Sampling, read_sampling
from kvgrove.selftest.ways import Floats, Forks, WrongNumbers

# Limits on a row's distance from the CPU's, as a share of its length. Rounding to bf16 and the
# CPU's 8-bit inputs cost up to 0.015 and 0.04 in SmolLM2 and GPT-2.
_MEDIAN_ERROR, _LARGEST_ERROR = 0.08, 0.3
_SLACK = 1e-3  # For a chance or a logprob that the card computes in float32.


def clearly_routed(routers: Mapping[ops.Experts, Floats]) -> NDArray[np.bool_] | None:
    """The quarter of the rows whose experts won by most, or None for a model without experts.

    Where two experts are nearly equal, rounding may rightly choose the other one.
    """
    margins = []
    for op, logits in routers.items():
        if op.top_k < logits.shape[1]:
            ranked = np.sort(logits)
            margins.append((ranked[:, -op.top_k] - ranked[:, -op.top_k - 1]) / logits.std())
    if not margins:
        return None
    least = np.min(margins, 0)
    clear: NDArray[np.bool_] = ~(least < np.quantile(least, 0.75))
    return clear


def check_near(ours: Floats, theirs: Floats, clear: NDArray[np.bool_] | None, what: str) -> None:
    """Both are [layers, rows, values], for the last rows of a prompt."""
    if not np.isfinite(ours).all():
        raise WrongNumbers(f"give {what} that are not finite")
    distance, length = (np.linalg.norm(each, axis=-1) for each in (ours - theirs, theirs))
    errors = distance / np.maximum(length, 1e-30)
    if clear is not None and (own := clear[-errors.shape[1] :]).any():
        errors = errors[:, own]
    worst = np.quantile(errors, 1 if clear is None else 0.9, axis=1)
    is_near = (np.median(errors, 1) <= _MEDIAN_ERROR) & (worst <= _LARGEST_ERROR)
    if not is_near.all():
        raise WrongNumbers(
            f"give {what} that are up to {distance.max() / length.mean():.0%} off the CPU's"
        )


def check_draws(forks: Forks, prompt: list[int], reply: Reply, logits: Floats) -> None:
    """A reply's tokens and logprobs must follow from `logits`, the card's own for each draw."""
    settings = read_sampling(forks.keywords, logits.shape[1])
    sampler = Sampler(settings, prompt, forks.keywords["seed"], 0)
    for index, (token, row) in enumerate(zip(reply.tokens, logits.astype(float), strict=True)):
        logprobs = row - row.max() - np.log(np.exp(row - row.max()).sum())
        top = list((reply.top_logprobs or ())[index].values())
        expected = [logprobs[token], *np.sort(logprobs)[::-1][: len(top)]]
        if not np.allclose([reply.logprobs[index], *top], expected, _SLACK, _SLACK):
            raise WrongNumbers("give logprobs that do not follow from their logits")
        uniform = sampler.draw(index)[-1]
        # Rounding may rightly move a token across the limit of a filter.
        options = (_chances(row, settings, leeway) for leeway in (1, 1 - 1e-4, 1 + 1e-4))
        if not any(_is_drawn(token, chances, uniform) for chances in options):
            raise WrongNumbers("draw a wrong token")


def _is_drawn(token: int, chances: NDArray[np.float64], uniform: float) -> bool:
    past = uniform - chances[:token].sum()
    return bool(chances[token] and -_SLACK <= past <= chances[token] + _SLACK)


def _chances(logits: NDArray[np.float64], settings: Sampling, leeway: float) -> NDArray[np.float64]:
    """Each token's chance after the biases and the filters, whose limits `leeway` multiplies."""
    logits = logits.copy()
    logits[list(settings.logit_bias)] += list(settings.logit_bias.values())
    weights = np.exp((logits - logits.max()) / settings.temperature)
    order = np.argsort(-logits, kind="stable")[: settings.top_k]
    sums = weights[order].cumsum()
    kept = order[: sums.searchsorted(leeway * settings.top_p * sums[-1]) + 1]
    chances: NDArray[np.float64] = np.zeros_like(weights)
    chances[kept] = np.where(weights[kept] >= leeway * settings.min_p, weights[kept], 0)
    chances /= chances.sum()
    return chances
