"""The tokens of a set of options, as a tree whose forks are the rows of logits to compute."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from kvgrove.cache.tree import shared_length
from kvgrove.calls.context import Prompt
from kvgrove.checks import token_ids
from kvgrove.errors import ContextOverflow, InvalidRequest
from kvgrove.runtime.instance import Instance

# The tokens after those that all options share with the prompt. A path also names the row of
# logits that follows it.
TokenPath = tuple[int, ...]

_DIGITS = tuple("0123456789")
_DIGIT_TOKENS: WeakKeyDictionary[Instance, list[int]] = WeakKeyDictionary()
_NEARLY_ALL = 1 - 1e-7  # A sum of float32 probabilities cannot be told from 1 beyond this.


class OptionTree:
    """The tokens of all options after a prompt. Where they fork, one row of logits serves all.

    The tree keeps nothing of the prompt, so it serves every prompt that ends in the same way.
    With `whole_numbers`, an option that ends in a digit does not count if another digit follows.
    With `to_last_fork`, an option's path ends at the first token that tells it from the others.
    """

    def __init__(
        self,
        instance: Instance,
        prompt: Prompt,
        texts: Mapping[Any, str],
        *,
        whole_numbers: bool = True,
        to_last_fork: bool = False,
    ) -> None:
        self.instance = instance
        shared, self.options = self._tokenize(prompt, texts)
        if to_last_fork:
            self.options = _distinct_starts(self.options, texts)
        self.replaced = len(prompt.tokens) - shared  # Last tokens that an option merges with.
        token_ids([*chain(*self.options)], instance.vocab_size)  # A tokenizer may have more.
        own = {path: texts[option] for path, option in self.options.items()}
        self.numbers = {p for p, text in own.items() if whole_numbers and text.endswith(_DIGITS)}
        self.digits = _digit_tokens(instance) if self.numbers else []
        following: dict[TokenPath, dict[int, None]] = {}  # The values are ordered sets.
        for path in self.options:
            for depth, token in enumerate(path):
                following.setdefault(path[:depth], {})[token] = None
        # The row after "1" is always computed, since "10" and "100" are so common.
        following |= {p: {} for p in self.numbers - following.keys() if own[p].strip() == "1"}
        self.next_tokens = {row: [*tokens] for row, tokens in following.items()}
        self.runs = runs_of(following)

    @property
    def key(self) -> tuple[int, tuple[TokenPath, ...]]:
        """A value that is equal for trees of the same options that can stand in for each other."""
        return self.replaced, tuple(self.options)

    def check_length(self, prompt: Prompt) -> None:
        # No row follows the last token.
        longest = len(prompt.tokens) - self.replaced + max(map(len, self.options)) - 1
        if longest > self.instance.context_size:
            raise ContextOverflow(
                f"The prompt with its longest option needs {longest} tokens, and context_size is "
                f"{self.instance.context_size}. Shorten the prompt."
            )

    def logprobs(
        self, steps: Mapping[TokenPath, float], digit_mass: Mapping[TokenPath, float]
    ) -> dict[TokenPath, float]:
        """Work out each option's logprob.

        `steps` has the logprob of each path's last token. `digit_mass` has the probability that a
        digit follows, for those of the `numbers` whose row was computed.
        """

        def after(path: TokenPath, start: int) -> float:
            return math.fsum(steps[path[: depth + 1]] for depth in range(start, len(path)))

        # "New" also begins "New York", so what goes on to another option is taken out of it.
        longer_mass = {path: digit_mass.get(path, 0.0) for path in self.options}
        digits = set(self.digits)
        for path in sorted(self.options):
            nearest = next((n for n in range(len(path) - 1, 0, -1) if path[:n] in longer_mass), 0)
            if nearest and not (path[:nearest] in digit_mass and path[nearest] in digits):
                longer_mass[path[:nearest]] += math.exp(after(path, nearest))
        return {path: after(path, 0) + log_one_minus(longer_mass[path]) for path in self.options}

    def _tokenize(
        self, prompt: Prompt, texts: Mapping[Any, str]
    ) -> tuple[int, dict[TokenPath, Any]]:
        """Count the tokens that all options share with the prompt, and find each one's path."""
        instance, tokens = self.instance, prompt.tokens
        endings = {}  # Not whole sequences: there may be thousands, after a long prompt.
        for option, text in texts.items():
            joined = prompt.transcript.add_text(instance.tokenizer, text)
            joined.check_fits(instance.context_size, "An option")
            kept = shared_length(tokens, joined.tokens)
            if kept == len(joined.tokens):
                raise InvalidRequest(f"The option {option!r} encodes to no tokens. Spell it anew.")
            endings[option] = kept, joined.tokens[kept:]
        shared = min(kept for kept, _ in endings.values())
        if not shared:
            raise InvalidRequest(
                "An option merges with the prompt's first token, so nothing is left to predict "
                "it from. Lengthen the prompt."
            )
        options: dict[TokenPath, Any] = {}
        for option, (kept, ending) in endings.items():
            path = tokens[shared:kept] + ending
            if path in options:
                raise InvalidRequest(
                    f"The options {options[path]!r} and {option!r} have the same tokens. "
                    "Give each once."
                )
            options[path] = option
        return shared, options


def runs_of(rows: Iterable[TokenPath]) -> list[list[TokenPath]]:
    """Group rows into runs in which each row extends the one before. A run is one request."""
    runs: list[list[TokenPath]] = []
    for row in sorted(rows):  # A row's first extension comes right after it.
        if runs and runs[-1][-1] == row[:-1]:
            runs[-1].append(row)
        else:
            runs.append([row])
    return runs


def log_one_minus(prob: float) -> float:
    """Return the logarithm of 1 - `prob`, which stays finite if rounding takes `prob` to 1."""
    return math.log1p(-min(prob, _NEARLY_ALL))


def _distinct_starts(
    options: Mapping[TokenPath, Any], texts: Mapping[Any, str]
) -> dict[TokenPath, Any]:
    """Shorten each path to the start that no other has. One with a digit stays whole."""
    users = Counter(path[:depth] for path in options for depth in range(1, len(path) + 1))
    starts = {}
    for path, option in options.items():
        depth = next((n for n in range(1, len(path)) if users[path[:n]] == 1), len(path))
        starts[path if any(digit in texts[option] for digit in _DIGITS) else path[:depth]] = option
    return starts


def _digit_tokens(instance: Instance) -> list[int]:
    """List the tokens that continue a number, by tokenizing every group of up to three digits."""
    if instance not in _DIGIT_TOKENS:
        tokenizer = instance.tokenizer
        groups = (f"{number:0{width}}" for width in (1, 2, 3) for number in range(10**width))
        tokens = set(tokenizer.encode("\n".join(groups), add_special_tokens=False))
        _DIGIT_TOKENS[instance] = sorted(
            t for t in tokens if t < instance.vocab_size and tokenizer.token_bytes(t).isdigit()
        )
    return _DIGIT_TOKENS[instance]
