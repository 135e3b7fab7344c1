"""How likely each of a few options is to follow a prompt."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from itertools import chain, islice
from numbers import Real
from typing import Any, NamedTuple

from kvgrove.cache.tree import shared_length
from kvgrove.calls.context import Prompt, Prompts, run_each
from kvgrove.calls.notices import warn_once
from kvgrove.checks import token_ids
from kvgrove.errors import ContextOverflow, InvalidRequest
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.work import ChosenLogprobs, Work
from kvgrove.text.marked import Marked, concatenate

Path = tuple[int, ...]  # Tokens after those that all options share with the prompt.

LOW_MASS = 0.05


class LowMassWarning(UserWarning):
    """The model wanted to write something other than the options."""


@dataclass(frozen=True)
class Scores:
    """The model's choice among options. The dicts are keyed by the options as given."""

    probs: dict[Any, float]  # They sum to 1.
    best: Any  # The likeliest option; of equals, the first.
    expected: float | None  # The mean, where the options are numbers.
    logprobs: dict[Any, float]  # Before normalising.
    mass: float  # The probability that the model writes any of the options.
    prompt_tokens: int
    cached_tokens: int


class Scored(NamedTuple):
    """Scores whose warning is left to the caller."""

    scores: Scores
    warning: str | None  # What to tell the user if the mass is low.


def score(
    instance: Instance, prompts: Prompts, options: Iterable[Any], end: str | None, progress: bool
) -> Scores | list[Scores]:
    """Score the options after each prompt, and warn once of those with a low mass."""
    results, low, first = [], 0, ""
    scored = score_quietly(instance, prompts, options, end, progress)
    for index, (scores, warning) in enumerate(scored):
        results.append(scores)
        if warning:
            low += 1
            first = first or f"first at index {index}: " * prompts.is_batch + warning
    if low:
        count = f"{low} of {len(results)} prompts, " * prompts.is_batch
        warn_once(instance, count + first, LowMassWarning, topic="score")
    return results if prompts.is_batch else results[0]


def score_quietly(
    instance: Instance,
    prompts: Prompts,
    options: Iterable[Any],
    end: str | None,
    progress: bool = False,
    *,
    named: bool = True,
) -> Iterator[Scored]:
    """Score the prompts as one batch, and leave it to the caller to warn."""
    texts = option_texts(options, end)
    if any(isinstance(o, Enum) and not isinstance(o.value, str) and _is_named(o) for o in texts):
        message = "These Enum members are scored as their values, which are not text."
        warn_once(instance, f"{message} To score their names, pass those.")
    trees: list[OptionTree] = []
    distinct: dict[object, OptionTree] = {}  # Prompts that end alike share one.

    def plan(prompt: Prompt) -> None:
        tree = OptionTree(instance, prompt, texts)
        tree.check_length(prompt)
        trees.append(distinct.setdefault(tree.key, tree))

    prompts.check(plan, named=named)
    begun: deque[Scoring] = deque()

    def works() -> Iterator[Work]:
        for prompt, tree in zip(prompts, trees, strict=True):
            begun.append(scoring := Scoring(tree, prompt))
            yield from scoring.works()

    total = sum(len(tree.runs) for tree in trees)
    done = run_each(instance, works(), progress, len(prompts), total=total)
    for work in done:
        scoring = begun.popleft()
        for each in chain([work], islice(done, len(scoring.tree.runs) - 1)):
            scoring.take(each)
        yield scoring.read()


def option_texts(options: Iterable[Any], end: str | None = None) -> dict[Any, str]:
    """The text to score for each option. Refuses options that are missing, empty or repeated."""
    if isinstance(options, str | bytes) or not isinstance(options, Iterable):
        raise InvalidRequest('options must be a list or a range, such as ["yes", "no"].')
    if end is not None and not isinstance(end, str):
        raise InvalidRequest(f'end must be a str such as "\\n", not {type(end).__name__}.')
    texts: dict[Any, str] = {}
    for option in options:
        written = option.value if isinstance(option, Enum) and _is_named(option) else option
        text = written if isinstance(written, Marked) else str(written)
        try:
            is_repeated = option in texts
        except TypeError:
            raise InvalidRequest(f"The option {option!r} is no text or number.") from None
        if is_repeated:
            raise InvalidRequest(f"The option {option!r} is given twice. Give each once.")
        if not text:
            raise InvalidRequest("An option is empty. Give each some text.")
        texts[option] = concatenate(text, end or "")
    if not texts:
        raise InvalidRequest("options is empty. Give at least one.")
    return texts


def _is_named(member: Enum) -> bool:
    """Whether it prints as `Mood.good`, which no model would write."""
    return str(member) == f"{type(member).__name__}.{member.name}"


class OptionTree:
    """The tokens of all options after a prompt. Where they fork, one row of logits serves all.

    It keeps nothing of the prompt, so it serves every prompt that ends in the same way.
    """

    def __init__(self, instance: Instance, prompt: Prompt, texts: Mapping[Any, str]) -> None:
        self.instance = instance
        shared, self.options = self._tokenize(prompt, texts)
        self.replaced = len(prompt.tokens) - shared  # Last tokens that an option merges with.
        token_ids([*chain(*self.options)], instance.vocab_size)  # A tokenizer may have more.
        following: dict[Path, dict[int, None]] = {}  # The values are ordered sets.
        for path in self.options:
            for depth, token in enumerate(path):
                following.setdefault(path[:depth], {})[token] = None
        self.next_tokens = {row: [*tokens] for row, tokens in following.items()}
        self.runs: list[list[Path]] = []  # The rows that are needed. Each run is one request.
        for row in sorted(following):  # A row's first extension comes right after it.
            if self.runs and self.runs[-1][-1] == row[:-1]:
                self.runs[-1].append(row)
            else:
                self.runs.append([row])

    @property
    def key(self) -> tuple[int, tuple[Path, ...]]:
        """Equal for trees of the same options that can stand in for each other."""
        return self.replaced, tuple(self.options)

    def check_length(self, prompt: Prompt) -> None:
        # No row follows the last token.
        longest = len(prompt.tokens) - self.replaced + max(map(len, self.options)) - 1
        if longest > self.instance.context_size:
            raise ContextOverflow(
                f"The prompt with its longest option needs {longest} tokens, and context_size is "
                f"{self.instance.context_size}. Shorten the prompt."
            )

    def logprobs(self, steps: Mapping[Path, float]) -> dict[Any, float]:
        """Each option's logprob, from the logprob of each path's last token."""

        def after(path: Path, start: int) -> float:
            return math.fsum(steps[path[: depth + 1]] for depth in range(start, len(path)))

        # "1" also begins "10": what goes on to another option is taken out of it.
        longer_mass = dict.fromkeys(self.options, 0.0)
        for path in sorted(self.options):
            nearest = next((n for n in range(len(path) - 1, 0, -1) if path[:n] in longer_mass), 0)
            if nearest:
                longer_mass[path[:nearest]] += math.exp(after(path, nearest))
        return {
            option: after(path, 0) + math.log1p(-longer_mass[path])
            if longer_mass[path] < 1
            else -math.inf
            for path, option in self.options.items()
        }

    def _tokenize(self, prompt: Prompt, texts: Mapping[Any, str]) -> tuple[int, dict[Path, Any]]:
        """How many tokens all options share with the prompt, and each option by its path."""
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
        options: dict[Path, Any] = {}
        for option, (kept, ending) in endings.items():
            path = tokens[shared:kept] + ending
            if path in options:
                raise InvalidRequest(
                    f"The options {options[path]!r} and {option!r} have the same tokens. "
                    "Give each once."
                )
            options[path] = option
        return shared, options


class Scoring:
    """One prompt's options being scored. Its works are made as they are drawn, and not kept."""

    def __init__(self, tree: OptionTree, prompt: Prompt) -> None:
        self.tree, self.prompt = tree, prompt
        self._shared = self._cached = len(prompt.tokens) - tree.replaced
        self._steps: dict[Path, float] = {}  # The logprob of a path's last token.
        self._greedy: dict[Path, int] = {}

    def works(self) -> Iterator[Work]:
        tree, stem = self.tree, self.prompt.tokens[: self._shared]
        for rows in tree.runs:
            chosen = [tree.next_tokens[row] for row in rows]
            yield ChosenLogprobs(tree.instance.tree, stem + rows[-1], self.prompt.scope, chosen)

    def take(self, work: Work) -> None:
        """Keep the results of one of `works`, in any order."""
        assert isinstance(work, ChosenLogprobs)
        path = tuple(work.tokens[self._shared :])
        rows = (path[:depth] for depth in range(len(path) + 1 - len(work.best), len(path) + 1))
        for row, values, best in zip(rows, work.logprobs, work.best, strict=True):
            self._greedy[row] = best
            for token, value in zip(self.tree.next_tokens[row], values.tolist(), strict=True):
                self._steps[(*row, token)] = value
        self._cached = min(self._cached, work.cached_tokens)

    def read(self) -> Scored:
        """The scores, once all works are taken."""
        scores = normalise(self.tree.logprobs(self._steps), len(self.prompt.tokens), self._cached)
        return Scored(scores, self.warning(scores.mass) if scores.mass < LOW_MASS else None)

    def warning(self, mass: float, advice: str = "Check the spaces, or ask more clearly.") -> str:
        """What to tell the user of a low `mass`."""
        wanted: Path = ()
        while wanted in self._greedy:
            wanted = (*wanted, self._greedy[wanted])
        show = self.tree.instance.tokenizer.show
        before = show(self.prompt.tokens[max(self._shared - 4, 0) : self._shared])
        return (
            f"The options have only {mass:.2g} of the probability, so their scores may "
            f"mean little. After {before!r} the model wanted to write {show(wanted)!r}. {advice}"
        )


def normalise(
    logprobs: dict[Any, float], prompt_tokens: int, cached_tokens: int, mass: float | None = None
) -> Scores:
    """The scores that follow from `logprobs`. Their sum is the mass, unless that is given."""
    best = max(logprobs, key=logprobs.__getitem__)
    weights = {option: math.exp(value - logprobs[best]) for option, value in logprobs.items()}
    total = math.fsum(weights.values())
    probs = {option: weight / total for option, weight in weights.items()}
    expected = None
    if are_numbers(probs):
        expected = math.fsum(float(option) * prob for option, prob in probs.items())
    if mass is None:
        mass = min(total * math.exp(logprobs[best]), 1.0)
    return Scores(probs, best, expected, logprobs, mass, prompt_tokens, cached_tokens)


def are_numbers(options: Iterable[Any]) -> bool:
    return all(isinstance(o, Real | Decimal) and not isinstance(o, bool) for o in options)
