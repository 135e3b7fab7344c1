"""How each kind of question is put to the model, and how its answer is read."""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kvgrove.batch import PAGE_SIZE
from kvgrove.calls.context import Context, Prompt
from kvgrove.calls.notices import warn_once
from kvgrove.calls.option_tree import OptionTree
from kvgrove.calls.scores import LOW_MASS, Scores, Scoring, normalise
from kvgrove.errors import ContextOverflow, InvalidRequest
from kvgrove.labels import wording
from kvgrove.labels.form import Draft, Single, Stage, calibrated
from kvgrove.labels.questions import YES_OR_NO, Question
from kvgrove.runtime.generation import Generation
from kvgrove.runtime.options import read_options
from kvgrove.text.marked import Marked

_LONGEST_TEXT = 200  # In characters.
_VALUE_SCHEMAS: dict[type, dict[str, Any]] = {
    str: {"type": "string", "maxLength": _LONGEST_TEXT},
    int: {"type": "integer"},
    float: {"type": "number"},
}
_NUMBER_TOKENS, _TEXT_TOKENS, _OBJECT_TOKENS = 32, 256, 1024
_OTHER_KINDS = (
    "It is asked as yes or no. For another kind of answer, give Question(text, options) a list of "
    'options, str, int, float or a pydantic class; in a file, "options", "type" or "schema".'
)


class Asker(ABC):
    """One question, prepared for one engine. It is tried on an empty subject when it is made."""

    endings: list[str]  # For each of its prompts, the text that follows the subject.
    answer_tokens: int  # The room that an answer needs after an ending.
    forks = 1  # How many branches an answer makes in the cache.

    def __init__(self, name: str, question: Question, head: Context, after: str) -> None:
        """`head` goes before each subject, and `after` leads from a question to its answer."""
        self.name, self.question, self.head = name, question, head
        self._instance, self._after = head._instance, after
        self._prepare()
        longest = max(len(self._trial(ending).tokens) for ending in self.endings) - len(head)
        self.room = longest + self.answer_tokens  # What must fit after a subject.
        self.growth = len(self.endings) * (self.room + self.forks * PAGE_SIZE)  # A fork copies one.

    @abstractmethod
    def stages(self, prompts: Sequence[Prompt]) -> Sequence[Stage]:
        """Make the work for a subject, from its prompt with each of the `endings`."""

    @abstractmethod
    def read(self, stages: Sequence[Any], draft: Draft, means: Sequence[float] | None) -> None:
        """Put the answer from the finished `stages` into the draft. The `means` calibrate it."""

    @abstractmethod
    def _prepare(self) -> None:
        """Set `endings` and `answer_tokens`, and check all that needs no subject."""

    def _ending(self, text: str, reply: str) -> str:
        return Marked.whole(f"Question: {text}") + self._after + Marked.whole(reply)

    def _trial(self, ending: str) -> Prompt:
        trial = (self.head + ("\n\n" + ending))._prompt
        trial.transcript.check_fits(self._instance.context_size)
        self._instance.check_length(len(trial.tokens))
        return trial


def preface_of(question: Question, *, with_examples: bool = True) -> str:
    """Return the part of a question that goes before the subject. Most questions have none."""
    if _asker_class(question) is _OneOfMany:
        return wording.option_list(question)
    if question._words:
        return ""
    return wording.VALUE_RULE + f"\n\n{wording.VALUE_EXAMPLES}" * with_examples


def new_asker(name: str, question: Question, head: Context, after: str) -> Asker:
    return _asker_class(question)(name, question, head, after)


def independent_scores(
    probs: Mapping[Any, float], prompt_tokens: int, cached_tokens: int, mass: float
) -> Scores:
    """Make the scores of options that may each apply or not, from each one's own probability."""
    logprobs = {option: math.log(prob) if prob else -math.inf for option, prob in probs.items()}
    best = max(probs, key=probs.__getitem__)
    return Scores(dict(probs), best, None, logprobs, mass, prompt_tokens, cached_tokens)


def chosen(scores: Scores) -> list[Any]:
    """List the options that more likely apply than not."""
    return [option for option, prob in scores.probs.items() if prob > 0.5]


def _asker_class(question: Question) -> type[Asker]:
    if not question._words:
        return _WrittenValue
    if question.multiple:
        return _AnyOf
    return _OneOfMany if wording.has_many_options(question) else _OneOf


class _OneOf(Asker):
    """Picks one option. It asks in several orders of the options, and averages the logprobs."""

    def stages(self, prompts: Sequence[Prompt]) -> list[Scoring]:
        for prompt in prompts:
            self._tree.check_length(prompt)
        return [Scoring(self._tree, prompt) for prompt in prompts]

    def read(self, stages: Sequence[Scoring], draft: Draft, means: Sequence[float] | None) -> None:
        orders, mass = self._read_each(stages, draft)
        logprobs = {
            option: math.fsum(order.logprobs[option] for order in orders) / len(orders)
            for option in orders[0].logprobs
        }
        scores = normalise(logprobs, orders[0].prompt_tokens, orders[0].cached_tokens, mass)
        draft.scores[self.name] = scores = calibrated(scores, means)
        draft.values[self.name] = scores.best

    def _prepare(self) -> None:
        reply = wording.reply_start(self.question)
        self.endings = [self._ending(text, reply) for text in wording.wordings(self.question)]
        self._plant(self.question._words, " {}")

    def _plant(self, words: Mapping[Any, str], layout: str, *, to_last_fork: bool = False) -> None:
        """Make the tree of the options' spellings. All endings end alike, so one serves all."""
        texts = {key: Marked.whole(layout.format(key[1])) for key in wording.spellings(words)}
        trial = self._trial(self.endings[0])
        self._tree = OptionTree(self._instance, trial, texts, to_last_fork=to_last_fork)
        self._tree.check_length(trial)
        self.answer_tokens, self.forks = max(map(len, self._tree.options)), len(self._tree.runs)

    def _read_each(self, scorings: Sequence[Scoring], draft: Draft) -> tuple[list[Scores], float]:
        """Add up each option's spellings in each scoring, and warn if the mean mass is low."""
        results = []
        for scoring in scorings:
            spelled, summed = scoring.read().scores, dict[Any, float]()
            for (option, _), logprob in spelled.logprobs.items():
                summed[option] = float(np.logaddexp(summed.get(option, -math.inf), logprob))
            results.append(
                normalise(summed, spelled.prompt_tokens, spelled.cached_tokens, spelled.mass)
            )
        mass = math.fsum(scores.mass for scores in results) / len(results)
        if mass < LOW_MASS:
            advice = _OTHER_KINDS if self.question.options is None else "Ask more clearly."
            draft.warnings[self.name] = scorings[0].warning(mass, advice)
        return results, mass


class _OneOfMany(_OneOf):
    """Picks one option from a list that stands before the subject, and is computed once.

    The model copies an option from the list, so each is scored only until no other begins alike.
    """

    def _prepare(self) -> None:
        text = self.question.text.strip() or "Which option fits?"
        self.endings = [self._ending(text, wording.MANY_OPTIONS_REPLY)]
        self._plant(self.question._words, '{}"', to_last_fork=True)


class _AnyOf(_OneOf):
    """Picks any number of options, by asking yes or no about each."""

    def read(self, stages: Sequence[Scoring], draft: Draft, means: Sequence[float] | None) -> None:
        answers, mass = self._read_each(stages, draft)
        pairs = zip(self.question._words, answers, strict=True)
        probs = {option: answer.probs[True] for option, answer in pairs}
        scores = independent_scores(probs, answers[0].prompt_tokens, answers[0].cached_tokens, mass)
        draft.scores[self.name], draft.values[self.name] = scores, chosen(scores)

    def _prepare(self) -> None:
        texts = wording.each_option(self.question)
        self.endings = [self._ending(text, wording.YES_OR_NO_REPLY) for text in texts]
        self._plant(YES_OR_NO, " {}")


class _WrittenValue(Asker):
    """Has the model write a text, a number or an object as JSON, held to a schema."""

    def stages(self, prompts: Sequence[Prompt]) -> list[Single[Generation]]:
        (prompt,) = prompts
        if len(prompt.tokens) + self.answer_tokens > self._instance.context_size:
            raise ContextOverflow(
                f"The prompt has {len(prompt.tokens)} tokens and the answer needs "
                f"{self.answer_tokens}, but context_size is {self._instance.context_size}."
            )
        work = Generation(self._instance, prompt.tokens, prompt.scope, self._options, 0, 0)
        return [Single(work)]

    def read(
        self, stages: Sequence[Single[Generation]], draft: Draft, means: Sequence[float] | None
    ) -> None:
        work, value = stages[0].work, None
        if work.finish_reason == "length":
            message = f"The question {self.name!r}: an answer did not end, so it is None."
            warn_once(self._instance, f"{message} row.cut names the question in such rows.")
        else:
            value = self._parse(work.stream.text)
        if value in wording.EXAMPLE_VALUES and str(value) not in draft.subject:
            value = None  # The model found nothing in the subject, and copied from an example.
        is_full = self.question.options is str and len(value or "") == _LONGEST_TEXT
        if work.finish_reason == "length" or is_full:
            draft.cut.append(self.name)
        draft.values[self.name] = value

    def _prepare(self) -> None:
        instance, schema, most = self._instance, self.question._schema, _OBJECT_TOKENS
        if schema is None:
            most = _TEXT_TOKENS if self.question.options is str else _NUMBER_TOKENS
            value = {"anyOf": [_VALUE_SCHEMAS[self.question.options], {"type": "null"}]}
            schema = {"type": "object", "properties": {"answer": value}, "required": ["answer"]}
        constraint = instance.grammars.compile(json_schema=schema, scope=self.head._prompt.scope)
        self._options = replace(read_options(instance, {"max_tokens": most}), constraint=constraint)
        self.endings = [self._ending(wording.for_a_value(self.question), "")]
        self.answer_tokens = min(most, instance.context_size // 8)

    def _parse(self, text: str) -> Any:
        kind = self.question.options
        if kind is None:
            return json.loads(text)
        if self.question._schema is None:
            value = json.loads(text)["answer"]
            value = value.strip() if isinstance(value, str) else value
            return None if value in (None, "", "null") else kind(value)
        try:
            return kind.model_validate_json(text)
        except ValueError as error:  # A validator of the class can ask for more than its schema.
            raise InvalidRequest(
                f"The model wrote {text}, which {kind.__name__} refuses: {error}"
            ) from None
