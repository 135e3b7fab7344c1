"""The words in which `Engine.ask` puts a question to the model.

Judge any change here with `benchmarks/ask_accuracy.py`: small models are sensitive to each word.
A classifier is fitted to these words, so after a change raise `_RECIPE` in `fit/learn.py`.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from kvgrove.calls.scores import are_numbers
from kvgrove.labels.json_fields import describe
from kvgrove.labels.questions import YES_OR_NO, Question, descriptions_of

YES_OR_NO_REPLY = "The answer is"
MANY_OPTIONS_REPLY = 'The option that fits the text best is "'
VALUE_RULE = "Answer in JSON, with null if the text does not say."
# Without examples of null, small models either invent a missing value or find none at all.
VALUE_EXAMPLES = """\
Text: The Red Lion opens at noon and seats 137 guests.
Question: How many guests does it seat? (a whole number)
{"answer": 137}

Text: The Red Lion opens at noon and seats 137 guests.
Question: Who owns it? (a short text)
{"answer": null}

Text: Dr. Okafor wrote the report over the winter.
Question: How many pages does it have? (a number)
{"answer": null}

Text: Dr. Okafor wrote the report over the winter.
Question: Who wrote the report? (a short text)
{"answer": "Dr. Okafor"}"""
EXAMPLE_VALUES = ("The Red Lion", "Red Lion", "Dr. Okafor", 137)

_MOST_ORDERS = 6  # Each order lists all options, so all rotations would cost their square.
_MOST_IN_A_SENTENCE = 12
_VALUES = {str: "a short text", int: "a whole number", float: "a number"}


def reply_start(question: Question) -> str:
    """Return the words with which the model's reply is made to begin.

    After "Answer:" small models lean to one of yes and no. After "The answer is" they lean to the
    first of several options.
    """
    return YES_OR_NO_REPLY if question._words == YES_OR_NO else "Answer:"


def spellings(words: Mapping[Any, str]) -> list[tuple[Any, str]]:
    """Pair each option with its word, and also with that word capitalised."""
    pairs, taken = [], set(words.values())
    for option, word in words.items():
        pairs.append((option, word))
        if (capitalised := word[0].upper() + word[1:]) not in taken:
            taken.add(capitalised)
            pairs.append((option, capitalised))
    return pairs


def wordings(question: Question) -> list[str]:
    """Word the question with its options, once for each order in which they are asked.

    Small models copy from a list of options more than they read the text, so the options stand in
    a sentence, and "yes" and "no" are not named.
    """
    words = question._words
    descriptions = descriptions_of(question)
    is_yes_or_no = words == YES_OR_NO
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


def has_many_options(question: Question) -> bool:
    """Whether the options go in a list before the subject, where all subjects share them."""
    return len(question._words) > _MOST_IN_A_SENTENCE and not are_numbers(question._words)


def option_list(question: Question) -> str:
    """Word the list that goes before the subject, for a question with many options."""
    words, descriptions = question._words, descriptions_of(question)
    lines = (
        f"- {words[option]}: {descriptions[option]}"
        if option in descriptions
        else f"- {words[option]}"
        for option in _orders(question)[0]
    )
    return "\n".join(["Options:", *lines])


def each_option(question: Question) -> list[str]:
    """Word a yes-or-no question for each option, for a question with `multiple=True`."""
    descriptions, results = descriptions_of(question), []
    for option, word in question._words.items():
        about = f" ({descriptions[option]})" if option in descriptions else ""
        results.append(f'{question.text} Is "{word}"{about} one of the answers?'.lstrip())
    return results


def for_a_value(question: Question) -> str:
    """Word a question whose answer the model writes as JSON."""
    if question._schema is None:
        return f"{question.text} ({_VALUES[question.options]})"
    return f"{question.text} {describe(question._schema)}"


def _orders(question: Question) -> list[list[Any]]:
    """List evenly spaced rotations of the sorted options, so that the given order has no effect."""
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
