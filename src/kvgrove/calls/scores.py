"""`Engine.score`: how likely each of a few options is to follow a prompt."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from functools import cached_property
from itertools import chain, islice
from numbers import Real
from typing import Any, NamedTuple

from kvgrove.batch import Answer, Extra
from kvgrove.cache.lease import Lease
from kvgrove.calls.context import Prompt, Prompts, run_each
from kvgrove.calls.notices import warn_once
from kvgrove.calls.option_tree import OptionTree, TokenPath, log_one_minus, runs_of
from kvgrove.errors import InvalidRequest
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.work import Work
from kvgrove.text.marked import Marked, concatenate

LOW_MASS = 0.05
# Seeing whether a digit follows a number costs a token, so it is done for the options that matter.
_LARGE_SHARE, _MOST_CHECKS = 0.25, 10


class LowMassWarning(UserWarning):
    """The model wanted to write something other than the options."""


@dataclass(frozen=True)
class Scores:
    """The model's choice among options. The dicts are keyed by the options as given."""

    probs: dict[Any, float]  # They sum to 1, but for a question with `multiple=True`.
    best: Any  # The likeliest option; of equals, the first.
    expected: float | None  # The mean, where the options are numbers.
    logprobs: dict[Any, float]  # Before normalising.
    mass: float  # The probability that the model writes any of the options.
    prompt_tokens: int
    cached_tokens: int


class Scored(NamedTuple):
    """Scores, and the warning that the caller may give about them."""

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
        for each in chain([work], islice(done, len(scoring.runs) - 1)):
            scoring.take(each)
        yield scoring.read()


def option_texts(options: Iterable[Any], end: str | None = None) -> dict[Any, str]:
    """Map each option to the text to score. Refuses options that are missing, empty or repeated."""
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
    """Whether a member prints as `Mood.good`, which no model would write."""
    return str(member) == f"{type(member).__name__}.{member.name}"


class Scoring:
    """The scoring of one prompt's options. Its works are made as they are drawn, and not kept.

    The works fill it in on the loop's thread, so read it only after all of them have ended.
    """

    def __init__(self, tree: OptionTree, prompt: Prompt) -> None:
        self.tree, self.prompt = tree, prompt
        self.shared = self._cached = len(prompt.tokens) - tree.replaced
        self._room = tree.instance.context_size - self.shared
        self.runs = tree.runs
        if any(len(run[-1]) > self._room for run in tree.runs):  # The row after "1" does not fit.
            self.runs = runs_of(row for row in tree.next_tokens if len(row) <= self._room)
        self._missing_rows = sum(map(len, self.runs))
        self._checks_left = _MOST_CHECKS
        self._steps: dict[TokenPath, float] = {}  # The logprob of a path's last token.
        self._digit_mass: dict[TokenPath, float] = {}  # The probability that a digit follows.
        self._greedy: dict[TokenPath, int] = {}

    def works(self) -> Iterator[Work]:
        return (_ScoringWork(self, run) for run in self.runs)

    def take(self, work: Work) -> None:
        """Note how many tokens a finished work found cached. The scores report the fewest."""
        self._cached = min(self._cached, work.cached_tokens)

    def read(self) -> Scored:
        """Return the scores, once all works are taken."""
        logprobs = {self.tree.options[path]: value for path, value in self._logprobs.items()}
        scores = normalise(logprobs, len(self.prompt.tokens), self._cached)
        return Scored(scores, self.warning(scores.mass) if scores.mass < LOW_MASS else None)

    def warning(self, mass: float, advice: str = "Check the spaces, or ask more clearly.") -> str:
        """Word the warning of a low `mass`."""
        wanted: TokenPath = ()
        while wanted in self._greedy:
            wanted = (*wanted, self._greedy[wanted])
        show = self.tree.instance.tokenizer.show
        before = show(self.prompt.tokens[max(self.shared - 4, 0) : self.shared])
        return (
            f"The options have only {mass:.2g} of the probability, so their scores may "
            f"mean little. After {before!r} the model wanted to write {show(wanted)!r}. {advice}"
        )

    def wanted_tokens(self, row: TokenPath) -> list[int]:
        """List the tokens whose logprobs are needed from a row."""
        digits = self.tree.digits if row in self.tree.numbers else []
        return self.tree.next_tokens.get(row, []) + digits

    def record_row(self, row: TokenPath, logprobs: list[float], best: int) -> None:
        """Record the logprobs of a row's `wanted_tokens`, and the row's likeliest token."""
        following = self.tree.next_tokens.get(row, [])
        self._greedy[row] = best
        self._missing_rows -= 1
        for token, value in zip(following, logprobs, strict=False):
            self._steps[(*row, token)] = value
        if row in self.tree.numbers:
            self._digit_mass[row] = math.fsum(map(math.exp, logprobs[len(following) :]))
        if row not in self.tree.next_tokens:
            self._logprobs[row] += log_one_minus(self._digit_mass[row])

    def next_check(self) -> TokenPath:
        """Choose a number whose row should be computed too, to see whether a digit follows it.

        That is the likeliest option, and then any with a large share. The choice depends on this
        prompt's logits alone, so a batch changes no bit. The path is empty if none is due.
        """
        if self._missing_rows or not self._checks_left or not self.tree.numbers:
            return ()
        logprobs = self._logprobs
        top = max(logprobs.values())
        total = math.fsum(math.exp(value - top) for value in logprobs.values())
        least = top + min(math.log(_LARGE_SHARE * total), 0)
        for path, value in logprobs.items():
            is_open = path in self.tree.numbers and path not in self._digit_mass
            if is_open and value >= least and len(path) <= self._room:
                self._missing_rows, self._checks_left = 1, self._checks_left - 1
                return path
        return ()

    @cached_property
    def _logprobs(self) -> dict[TokenPath, float]:
        """Each option's logprob, once the `runs` are computed. Later checks update it in place."""
        return self.tree.logprobs(self._steps, self._digit_mass)


class _ScoringWork(Work):
    """Computes one run of a scoring's rows. The last one to finish goes on with the checks.

    Doing them in the same work keeps the prompt from being evicted in between.
    """

    def __init__(self, scoring: Scoring, run: list[TokenPath]) -> None:
        prompt, self._scoring = scoring.prompt, scoring
        tokens = prompt.tokens[: scoring.shared] + run[-1]
        super().__init__(scoring.tree.instance.tree, tokens, prompt.scope, len(run))
        self._check: TokenPath = ()
        if scoring.tree.numbers:
            self.forks_at = scoring.shared

    def after_step(self) -> bool:
        self._check = self._scoring.next_check()
        return bool(self._check)

    def restart(self) -> None:
        assert self.lease is not None
        self.lease.close()
        self.lease = Lease(self.tree, self.scope)
        self.tokens = [*self.tokens[: self._scoring.shared], *self._check]
        self.next_row, self.stop_row = len(self.tokens) - 1, len(self.tokens)

    def _extra(self, position: int) -> Extra:
        return Extra(ids=self._scoring.wanted_tokens(self._row_at(position)))

    def _keep(self, position: int, answer: Answer, best: int) -> None:
        assert answer.logprobs is not None
        self._scoring.record_row(self._row_at(position), answer.logprobs.tolist(), best)

    def _row_at(self, position: int) -> TokenPath:
        return tuple(self.tokens[self._scoring.shared : position + 1])


def normalise(
    logprobs: dict[Any, float], prompt_tokens: int, cached_tokens: int, mass: float | None = None
) -> Scores:
    """Make scores from logprobs. Unless `mass` is given, it is the sum of their probabilities."""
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
