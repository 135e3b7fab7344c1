"""`Question`, and the words in which `Engine.ask` puts one to the model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field
from itertools import islice, pairwise
from typing import Any

import numpy as np

from kvgrove.calls.scores import are_numbers, option_texts
from kvgrove.checks import blaming, flag, refuse, unwrap
from kvgrove.errors import InvalidRequest
from kvgrove.labels.templates.parse import LARGEST_RANGE
from kvgrove.text.tokenizer import check_text

_MOST_ORDERS = 6  # Each order lists all options, so all rotations would cost their square.
_YES_OR_NO = {True: "yes", False: "no"}


@dataclass(frozen=True)
class Question:
    """A question for `Engine.ask`. Without `options`, it is answered True or False.

    `options` is a list or a range, or maps each option to a description or None. They are asked in
    several orders, unless they are all numbers or `ordered` says that their order has a meaning.
    """

    text: str
    options: Any = None
    _: KW_ONLY
    ordered: bool = False
    _words: dict[Any, str] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or (self.options is None and not self.text.strip()):
            raise refuse("A question's text", self.text, 'a str such as "Is it urgent?"')
        check_text(self.text)
        flag("ordered", self.ordered)
        options = _read_options(self.options)
        words = option_texts(_YES_OR_NO if options is None else options)
        if all(isinstance(option, bool | np.bool_) for option in words):
            words = {option: _YES_OR_NO[option] for option in words}
        words = {option: word.strip() for option, word in words.items()}
        _check_words(words)
        object.__setattr__(self, "options", options)
        object.__setattr__(self, "_words", words)


def read_questions(given: Any) -> dict[str, Question]:
    """Questions by name, from the mapping that a caller gives."""
    if not isinstance(given, Mapping) or not given:
        raise refuse("questions", given, 'a dict such as {"urgent": "Is it urgent?"}')
    questions = {}
    for name, question in given.items():
        if not isinstance(name, str) or not name.strip():
            raise refuse("A question's name", name, "a str that is not empty")
        if not isinstance(question, str | Question):
            raise refuse(f"The question {name!r}", question, "a str or a Question(text, options)")
        with blaming(f"The question {name!r}"):
            questions[name] = Question(question) if isinstance(question, str) else question
    return questions


def options_of(question: Question) -> tuple[Any, ...] | range:
    return question.options if isinstance(question.options, range) else tuple(question._words)


def reply_start(question: Question) -> str:
    """The words that are put in the model's mouth.

    After "Answer:" small models lean to one of yes and no; after the other, to a first option.
    """
    return "The answer is" if question._words == _YES_OR_NO else "Answer:"


def spellings(question: Question) -> dict[tuple[Any, str], str]:
    """The texts to score after `reply_start`: each option as given, and with a capital letter."""
    words, texts = question._words, {}
    taken = set(words.values())
    for option, word in words.items():
        texts[option, word] = f" {word}"
        if (capitalised := word[0].upper() + word[1:]) not in taken:
            taken.add(capitalised)
            texts[option, capitalised] = f" {capitalised}"
    return texts


def wordings(question: Question) -> list[str]:
    """The question with its options, once for each order in which they are asked.

    Small models copy from a list of options more than they read the text, so the options stand in
    a sentence, and "yes" and "no" are not named. `benchmarks/ask_accuracy.py` judges a wording.
    """
    words = question._words
    described = question.options if isinstance(question.options, Mapping) else {}
    descriptions = {option: text for option, text in described.items() if text}
    is_yes_or_no = words == _YES_OR_NO
    if is_yes_or_no and not descriptions and question.text.strip():
        return [question.text]
    results = []
    for order in _orders(question):
        lines = [f"{words[o]}: {descriptions[o]}" for o in order if o in descriptions]
        listed = _listed(order, words)
        if lines:
            results.append("\n".join([question.text, *lines, listed]).lstrip())
        else:
            results.append(f"{question.text} {listed}".lstrip())
    return results


def _orders(question: Question) -> list[list[Any]]:
    """Evenly spaced rotations of the sorted options, so that the given order has no effect."""
    options = list(question._words)
    if question.ordered or are_numbers(options):
        return [options]
    options.sort(key=question._words.__getitem__)
    count = min(len(options), _MOST_ORDERS)
    starts = (len(options) * turn // count for turn in range(count))
    return [options[start:] + options[:start] for start in starts]


def _listed(order: Sequence[Any], words: Mapping[Any, str]) -> str:
    *others, last = (words[option] for option in order)
    if len(order) > 2 and are_numbers(order) and all(b == a + 1 for a, b in pairwise(order)):
        return f"Answer with a number from {others[0]} to {last}."
    return f"Answer {', '.join(others)} or {last}." if others else f"Answer {last}."


def _read_options(options: Any) -> Any:
    """A copy of its own, since the caller's may change or be an iterator."""
    if options is None:
        return None
    if isinstance(options, str | bytes) or not isinstance(options, Iterable):
        raise refuse("options", options, 'a list, a range or a dict, such as ["calm", "angry"]')
    listed = list(
        islice(unwrap(options) if hasattr(options, "shape") else options, LARGEST_RANGE + 1)
    )
    if len(listed) > LARGEST_RANGE:
        raise InvalidRequest(f"A question has at most {LARGEST_RANGE:,} options.")
    if isinstance(options, Mapping):
        for option, description in options.items():
            if description is not None and not isinstance(description, str):
                raise refuse(f"The description of {option!r}", description, "a str or None")
            check_text(description or "")
        return dict(options)
    if isinstance(options, Set):  # Its order differs from run to run.
        return sorted(listed, key=None if are_numbers(listed) else str)
    return options if isinstance(options, range) else listed


def _check_words(words: Mapping[Any, str]) -> None:
    first: dict[str, Any] = {}
    for option, word in words.items():
        check_text(word)
        if not word:
            raise InvalidRequest("An option is empty. Give each some text.")
        if first.setdefault(word, option) is not option:
            raise InvalidRequest(
                f"The options {first[word]!r} and {option!r} read the same. Give each once."
            )
