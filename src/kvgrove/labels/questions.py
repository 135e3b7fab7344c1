"""`Question`, its checks, and its form as JSON."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from dataclasses import KW_ONLY, dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from kvgrove.calls.scores import are_numbers, option_texts
from kvgrove.checks import blaming, choice, flag, refuse, unwrap
from kvgrove.errors import InvalidRequest
from kvgrove.labels.cells import as_json
from kvgrove.labels.json_fields import answer_schema, field_types, is_pydantic_class
from kvgrove.labels.templates.parse import (
    LARGEST_RANGE,
    Choice,
    Extraction,
    MultipleChoice,
    Slot,
    parse_options,
)
from kvgrove.text.tokenizer import check_text

YES_OR_NO = {True: "yes", False: "no"}

_TYPES = {"text": str, "int": int, "float": float, "integer": int, "number": float}
_KEYS = ("text", "options", "descriptions", "ordered", "multiple", "type", "schema")


@dataclass(frozen=True)
class Question:
    """A question for `Engine.ask`. Without `options`, it is answered True or False.

    `options` is a list or a range, or a dict that maps each option to a description or None. The
    answer is one option, or with `multiple` a list of them. `ordered` says that their order has a
    meaning, so that they are shown in no other order.

    In place of options, `str`, `int` or `float` asks for such a value, which is None if the text
    lacks it. A pydantic class asks for an instance, and a JSON `schema` for parsed JSON.
    """

    text: str
    options: Any = None
    _: KW_ONLY
    ordered: bool = False
    multiple: bool = False
    schema: Mapping[str, Any] | None = None
    _words: dict[Any, str] = field(init=False, repr=False, compare=False)  # For each option.
    _schema: dict[str, Any] | None = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        options, words, schema = self.options, {}, self.schema
        if is_pydantic_class(options) and schema is None:
            schema = options
        elif schema is not None and (options is not None or not isinstance(schema, Mapping)):
            raise InvalidRequest("schema takes a JSON schema as a dict, in place of options.")
        elif schema is None and not any(options is kind for kind in _TYPES.values()):
            options = _read_options(options)
            words = _words_for(YES_OR_NO if options is None else options)
        has_options = bool(words) and options is not None
        if not isinstance(self.text, str) or not (has_options or self.text.strip()):
            raise refuse("A question's text", self.text, 'a str such as "Is it urgent?"')
        check_text(self.text)
        flag("ordered", self.ordered)
        if flag("multiple", self.multiple) and not has_options:
            raise InvalidRequest('multiple needs options, such as ["billing", "shipping"].')
        object.__setattr__(self, "options", options)
        object.__setattr__(self, "_words", words)
        object.__setattr__(self, "_schema", None if schema is None else answer_schema(schema))


def read_questions(given: Any) -> dict[str, Question]:
    """Check the mapping that a caller gives, and return its questions by name."""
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


def slot_of(name: str, question: Question) -> Slot:
    """Describe the answer to a question, as rows, columns and reports need to know it."""
    place, options = f"question {name!r}", question.options
    if question._schema is not None:
        return Extraction(name, place, dict, field_types(options or question._schema))
    if not question._words:
        return Extraction(name, place, options, {})
    kind = MultipleChoice if question.multiple else Choice
    return kind(name, place, options if isinstance(options, range) else tuple(question._words))


def descriptions_of(question: Question) -> dict[Any, str]:
    """Return the descriptions of those options that have one."""
    described = question.options if isinstance(question.options, Mapping) else {}
    return {option: text for option, text in described.items() if text}


def question_from_json(given: object) -> Question:
    """Read one question of a `QUESTIONS` file."""
    if isinstance(given, str):
        return Question(given)
    if not isinstance(given, dict):
        raise InvalidRequest('write it as a text, or as {"text": "...", "options": [...]}')
    if unknown := [key for key in given if key not in _KEYS]:
        known = ", ".join(f'"{key}"' for key in _KEYS)
        raise InvalidRequest(f"{unknown[0]!r} is none of {known}")
    if "text" not in given:
        raise InvalidRequest('it needs a "text"')
    if len(given.keys() & {"options", "type", "schema"}) > 1:
        raise InvalidRequest('give only one of "options", "type" and "schema"')
    options = given.get("options")
    if isinstance(options, str):
        options = parse_options(options)
    if isinstance(options, list) and not all(isinstance(o, str | int | float) for o in options):
        raise InvalidRequest("each option must be a text, a number, true or false")
    if isinstance(options, tuple | list | dict | range) and len(options) < 2:
        raise InvalidRequest('it needs two options or more, as in ["a", "b"] or "1..5"')
    if (descriptions := given.get("descriptions")) is not None:
        options = options if isinstance(options, tuple | list | range) else ()
        if not isinstance(descriptions, list) or len(descriptions) != len(options):
            raise InvalidRequest('"descriptions" must list a text or null for each option')
        options = dict(zip(_words_for(options), descriptions, strict=True))
    if "type" in given:
        options = _TYPES[choice('"type"', given["type"], list(_TYPES))]
    keywords = {key: given[key] for key in ("ordered", "multiple", "schema") if key in given}
    return Question(given["text"], options, **keywords)


def question_to_json(question: Question) -> dict[str, Any]:
    """Write a question for `question_from_json`. A class becomes a schema, an Enum values."""
    options, entry = question.options, dict[str, Any](text=question.text)
    if question._schema is not None:
        entry["schema"] = question._schema
    elif not question._words:
        entry["type"] = next(name for name, kind in _TYPES.items() if kind is options)
    elif options is not None:
        entry["options"] = [as_json(option) for option in options]
        if isinstance(options, Mapping):
            entry["descriptions"] = list(options.values())
    return entry | {key: True for key in ("ordered", "multiple") if getattr(question, key)}


def _words_for(options: Iterable[Any]) -> dict[Any, str]:
    words = option_texts(options)
    if all(isinstance(option, bool | np.bool_) for option in words):
        words = {option: YES_OR_NO[option] for option in words}
    words = {option: word.strip() for option, word in words.items()}
    _check_words(words)
    return words


def _read_options(options: Any) -> Any:
    """Copy the options, since the caller's may change or be an iterator."""
    if options is None or options is bool:
        return None
    if isinstance(options, str | bytes) or not isinstance(options, Iterable):
        expected = 'a list such as ["calm", "angry"], a range, a dict, str, int, float or a class'
        raise refuse("options", options, f"{expected} of pydantic")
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
        if isinstance(option, float | np.floating) and not np.isfinite(option):
            raise InvalidRequest(f"The option {word} is not a finite number. Leave it out.")
        if not word:
            raise InvalidRequest("An option is empty. Give each some text.")
        if first.setdefault(word, option) is not option:
            raise InvalidRequest(
                f"The options {first[word]!r} and {option!r} read the same. Give each once."
            )
