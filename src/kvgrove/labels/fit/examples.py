"""The prompt in which solved examples precede a text, and the hidden states that it yields."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove.batch import Answer, Extra
from kvgrove.cache.tree import shared_length
from kvgrove.calls.context import Context, Prompt
from kvgrove.errors import ContextOverflow
from kvgrove.labels.questions import Question, descriptions_of
from kvgrove.labels.subjects import truncated
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.work import Prefill, Work
from kvgrove.text.joins import Transcript
from kvgrove.text.marked import plain

_ENDING = "\nAnswer:"
_ENDING_TOKENS = 12  # The room that is kept for the ending.


def describe(question: Question, option: Any) -> str:
    """An option's word, with its description if it has one."""
    description = descriptions_of(question).get(option)
    return f"{question._words[option]}: {description}" if description else question._words[option]


def opening(question: Question, instructions: str) -> str:
    """The start of the prompt, up to the first text.

    It is plain text, because putting the examples in a chat template did not improve accuracy.
    """
    *others, last = question._words.values()
    listed = f"{', '.join(others)} or {last}" if others else last
    rule = f"Answer with all that apply: {listed}." if question.multiple else f"Answer {listed}."
    described = "".join(f"\n{describe(question, option)}" for option in descriptions_of(question))
    return f"{instructions}\n\nQuestion: {question.text} {rule}{described}\n\nText:".lstrip()


def solved(text: str, words: Iterable[str]) -> str:
    """What one example adds to the prompt."""
    return f" {text}{_ENDING} {', '.join(words) or 'none'}\n\nText:"


class Examples:
    """A prompt that ends where the next text goes. All rows share its tokens."""

    def __init__(self, instance: Instance, text: str, scope: str | None) -> None:
        self.text, self._instance, self._scope = text, instance, scope
        transcript = Transcript.of_text(instance.tokenizer, plain(text))
        self.context = Context(instance, Prompt(transcript, scope))
        # The middle and lower layers were no better, and the last one alone was worse.
        depth = len(instance.variant.layers)
        self._layers = sorted({round(depth * sixteenths / 16) for sixteenths in range(12, 17)})

    def prefill(self) -> Prefill:
        """A work after which a recurrent model, too, can go on from the prompt's end."""
        return Prefill(self._instance.tree, self.context.tokens, self._scope)

    def shorten(self, text: str) -> str:
        """The longest start of `text` that fits after the prompt."""
        return truncated(self.context, " " + text, self._instance.context_size - _ENDING_TOKENS)[1:]

    def read(self, text: str, pooled: bool) -> Features:
        """The work that computes the features of `text`."""
        instance, subject = self._instance, self.context + plain(" " + text)
        tokens = (subject + plain(_ENDING)).tokens
        if len(tokens) > instance.context_size:
            raise ContextOverflow(
                f"After the classifier's examples the subject needs {len(tokens)} tokens, but "
                f"context_size is {instance.context_size}. To keep its start, give "
                'overflow="truncate" (--overflow truncate).'
            )
        start = min(shared_length(self.context.tokens, tokens), len(tokens) - 1)
        span = range(start, max(len(subject), start + 1)) if pooled else range(0)
        return Features(instance, tokens, self._scope, self._layers, span)


class Features(Work):
    """Keeps the hidden states at the last token, and their mean over the positions in `span`."""

    def __init__(
        self,
        instance: Instance,
        tokens: tuple[int, ...],
        scope: str | None,
        layers: list[int],
        span: range,
    ) -> None:
        super().__init__(instance.tree, tokens, scope, len(tokens) - span.start if span else 1)
        self._layers, self._span = layers, span
        self._last = np.empty(0, np.float32)
        self._sum: Any = 0.0

    @property
    def values(self) -> NDArray[np.float32]:
        """One vector: the last token's states, and then the mean if there is a `span`."""
        parts = [self._last, self._sum / len(self._span)] if self._span else [self._last]
        return np.concatenate(parts, axis=None, dtype=np.float32)

    def _extra(self, position: int) -> Extra:
        return Extra(layers=self._layers)

    def _keep(self, position: int, answer: Answer, best: int) -> None:
        assert answer.hidden is not None
        self._last = answer.hidden.copy()
        if position in self._span:  # Positions come in order, so chunks cannot change the sum.
            self._sum = self._sum + answer.hidden.astype(np.float64)
