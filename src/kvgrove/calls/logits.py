"""What the model makes of a prompt's own tokens: `logits`, `logprobs` and `hidden_states`."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove.calls.context import Prompt, Prompts, run_each
from kvgrove.checks import is_ordered, refuse, unwrap, whole_number
from kvgrove.errors import InvalidRequest
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.work import ChosenLogprobs, HiddenStates, LastLogits, PromptScorer, Work

Floats = NDArray[np.float32]


def logits(
    instance: Instance,
    prompts: Prompts,
    last: int | None,
    progress: bool,
    layers: Iterable[int] | None = None,
) -> Floats | list[Floats]:
    """The logits after each prompt, or after each of its `last` tokens, by layer if asked."""
    final = len(instance.variant.layers)
    numbers = [] if layers is None else _layer_numbers(layers, final)
    inner = [number for number in numbers if number != final]
    prompts.check(lambda prompt: _check(instance, prompt, last))
    count = 1 if last is None else int(last)
    works = (
        LastLogits(instance.tree, p.tokens, p.scope, count, instance.vocab_size, inner)
        for p in prompts
    )
    done = run_each(instance, works, progress, len(prompts))
    found = (_lens(instance, work, numbers, final) if numbers else work.values for work in done)
    results = [values[..., 0, :] if last is None else values for values in found]
    return results if prompts.is_batch else results[0]


def _lens(instance: Instance, work: LastLogits, numbers: list[int], final: int) -> Floats:
    """The logit lens, as [layers, tokens, vocab]. The `final` number has the model's own logits."""
    values = np.empty((len(numbers), *work.values.shape), np.float32)
    is_final = np.array(numbers) == final
    values[is_final] = work.values
    if work.hidden:
        states = np.stack(work.hidden, axis=1).reshape(-1, work.hidden[0].shape[1])
        flat, step = values.reshape(-1, instance.vocab_size), instance.backend.max_rows
        rows = np.flatnonzero(np.repeat(~is_final, len(work.hidden)))
        for first in range(0, len(rows), step):  # Other requests get their turn in between.
            lens = partial(instance.backend.lens, states[first : first + step])
            flat[rows[first : first + step]] = instance.call(lens)
    return values


def hidden_states(
    instance: Instance,
    prompts: Prompts,
    layers: Iterable[int] | None,
    last: int | None,
    progress: bool,
) -> Floats | list[Floats]:
    """The hidden states of `layers` at each prompt's last token, or at its `last` tokens."""
    numbers = _layer_numbers(layers, len(instance.variant.layers))
    prompts.check(lambda prompt: _check(instance, prompt, last, least=1))
    count = 1 if last is None else last
    works = (HiddenStates(instance.tree, p.tokens, p.scope, int(count), numbers) for p in prompts)
    done = run_each(instance, works, progress, len(prompts))
    results = [work.values[:, 0] if last is None else work.values for work in done]
    return results if prompts.is_batch else results[0]


def logprobs(
    instance: Instance,
    prompts: Prompts,
    last: int | None,
    window: int | None,
    stride: int | None,
    progress: bool,
) -> Floats | list[Floats]:
    """The logprobs of each prompt's tokens. With a `window`, each sees only that far back."""
    if window is None and stride is not None:
        raise InvalidRequest("stride is how far a window moves. Give window too.")
    size = step = instance.context_size
    if window is not None:
        size = whole_number("window", window, 2, instance.context_size)
        step = size // 2 if stride is None else whole_number("stride", stride, 1, size)
    counts: list[int] = []

    def windows(prompt: Prompt) -> Iterator[tuple[int, int, int]]:
        length = len(prompt.tokens)
        return _windows(length, 1 if last is None else length - int(last), size, step)

    def check(prompt: Prompt) -> None:
        if window is None:
            remedy = "score it in windows, as in logprobs(text, window=N)"
            instance.check_length(len(prompt.tokens), remedy=remedy)
        if last is not None:
            whole_number("last", last, 0, len(prompt.tokens) - 1)
        counts.append(sum(1 for _ in windows(prompt)))

    prompts.check(check, bounded=window is None)
    works = (_score_window(instance, p, *bounds) for p in prompts for bounds in windows(p))
    unit = "prompt" if window is None else "window"
    done = map(_logprobs_of, run_each(instance, works, progress, sum(counts), unit=unit))
    results = [np.concatenate([*islice(done, count)]) for count in counts]
    next(done, None)  # It ends the bar.
    return results if prompts.is_batch else results[0]


def _windows(length: int, first: int, size: int, step: int) -> Iterator[tuple[int, int, int]]:
    """Each window's start, and the positions that it scores: from `first` on, each one once.

    Where windows do not overlap, the first token of one is predicted by the whole window before.
    """
    for start in range(0, length, step):
        stop = min(start + size, length)
        if first == start:
            yield start - size, start, start + 1
            first += 1
        if first < stop or stop == length:
            yield start, first, stop
            first = stop
        if stop == length:
            break


def _score_window(instance: Instance, prompt: Prompt, start: int, first: int, stop: int) -> Work:
    tokens = prompt.tokens[start:stop]
    if len(tokens) > instance.context_size:  # Only its last token is wanted, which is never run.
        return ChosenLogprobs(instance.tree, tokens[:-1], prompt.scope, [tokens[-1:]])
    return Work(instance.tree, tokens, prompt.scope, scorer=PromptScorer(len(tokens), stop - first))


def _logprobs_of(work: Work) -> Floats:
    if isinstance(work, ChosenLogprobs):
        return work.logprobs[0]
    assert work.scorer is not None
    return np.array([token.logprob for token in work.scorer.scored], np.float32)


def _check(instance: Instance, prompt: Prompt, last: int | None, least: int = 0) -> None:
    instance.check_length(len(prompt.tokens))
    if last is not None:
        whole_number("last", last, least, len(prompt.tokens))


def _layer_numbers(layers: Any, layer_count: int) -> list[int]:
    """Numbers from 0, the embeddings, to `layer_count`, the last layer after the final norm."""
    layers = range(layer_count + 1) if layers is None else unwrap(layers)
    if not is_ordered(layers) or not (layers := list(layers)):
        raise refuse("layers", layers, "a list of one or more layer numbers, such as [10, -1]")
    bounds = -layer_count - 1, layer_count
    return [whole_number("Each of layers", n, *bounds) % (layer_count + 1) for n in layers]
