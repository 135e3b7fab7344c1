"""The template language of `Engine.fill`: text or chat messages in, a list of parts out."""

import builtins
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvgrove.calls.scores import are_numbers
from kvgrove.checks import blaming
from kvgrove.errors import InvalidRequest

TEXT_TOKENS = 256
LARGEST_RANGE = 10_001  # Every number of a range is scored, so a typo must not ask for billions.

_BRACE = re.compile(r"\{\{|\}\}|\{|\}")
# A regex ends at the first "/}" that is neither escaped nor inside a character class.
_REGEX_FIELD = re.compile(r"\{([^{}:\n]*):(/(?:\\.|\[(?:\\.|[^\]\\])*\]|[^\\\[])*?/)\}", re.DOTALL)
_FIELD = re.compile(r"\{([^{}:\n]*)(?::((?:\\.|[^{}\\])*))?\}", re.DOTALL)
_RANGE = re.compile(r"(0|-?[1-9][0-9]{0,17})\.\.(0|-?[1-9][0-9]{0,17})")
_TEXT = re.compile(r"text(?:\(([1-9][0-9]{0,8})\))?")
_CHOICE_PIECE = re.compile(r"\\[|\\{}/]|.", re.DOTALL)
_KINDS = "{name:a|b}, {name:1..5}, {name:text}, {name:text(40)} or {name:/regex/}"


@dataclass(frozen=True)
class Field:
    """A named place in a template, or a question of `Engine.ask`."""

    name: str
    place: str  # For messages: the field as written, and its position.


@dataclass(frozen=True)
class Value(Field):
    """A value of the record, or of a slot filled earlier."""


@dataclass(frozen=True)
class Choice(Field):
    """A slot with options, or a question of `Engine.ask`, whose options need not be text."""

    options: tuple[Any, ...] | range

    @property
    def is_numeric(self) -> bool:
        return are_numbers(self.options)


@dataclass(frozen=True)
class FreeText(Field):
    """A slot for any text up to a line end."""

    max_tokens: int


@dataclass(frozen=True)
class Pattern(Field):
    """A slot for text that matches a regex."""

    regex: str


@dataclass(frozen=True)
class MultipleChoice(Field):
    """A question of `Engine.ask` whose answer is a list of its options."""

    options: tuple[Any, ...] | range


@dataclass(frozen=True)
class Extraction(Field):
    """A question of `Engine.ask` whose answer the model writes. The answer may be None."""

    type: builtins.type  # str, int or float; or dict, for a pydantic class or a JSON schema.
    fields: Mapping[str, builtins.type]  # The type of the column of each of an object's fields.


Slot = Choice | FreeText | Pattern | MultipleChoice | Extraction
TemplatePart = str | Value | Slot  # Two strings never stand side by side, and none is empty.


@dataclass(frozen=True)
class ParsedMessage:
    """One message of a template that is a chat."""

    keys: Mapping[str, Any]  # The role, and whatever else the message had beside its content.
    parts: tuple[TemplatePart, ...]


@dataclass(frozen=True)
class ParsedTemplate:
    """A parsed template. If it is a chat, `parts` are those of the last of its `messages`."""

    parts: tuple[TemplatePart, ...]
    messages: tuple[ParsedMessage, ...] = ()

    def fields(self) -> Iterator[Value | Slot]:
        for parts in (*(message.parts for message in self.messages[:-1]), self.parts):
            yield from (part for part in parts if not isinstance(part, str))

    def slots(self) -> list[Slot]:
        return [field for field in self.fields() if not isinstance(field, Value)]

    def columns(self) -> list[Value]:
        """List the first use of each value that a record must supply."""
        first: dict[str, Value | Slot] = {}
        for field in self.fields():
            first.setdefault(field.name, field)
        return [field for field in first.values() if isinstance(field, Value)]


def parse_template(source: object) -> ParsedTemplate:
    """Parse a string or a list of chat messages. `InvalidRequest` names the field at fault."""
    if isinstance(source, str) and source:
        template = ParsedTemplate(_parse_text(source, ""))
    elif isinstance(source, list | tuple) and source:
        template = _parse_chat(source)
    elif isinstance(source, str | list | tuple):
        raise InvalidRequest(f"The template is empty. Write text with slots: {_KINDS}.")
    else:
        raise InvalidRequest(
            f"A template is a string or a list of chat messages, not {type(source).__name__}."
        )
    _check_names(template)
    return template


def parse_options(text: str) -> tuple[str, ...] | range:
    """Parse `1..5` or `a|b|c`. The error's message says what is wrong, but not where."""
    if bounds := _RANGE.fullmatch(text):
        low, high = map(int, bounds.groups())
        if low > high:
            raise InvalidRequest(f"the range runs backwards. Write {high}..{low}")
        if high - low >= LARGEST_RANGE:
            raise InvalidRequest(
                f"a range has at most {LARGEST_RANGE:,} numbers, since each one is scored"
            )
        return range(low, high + 1)
    options = [""]
    for piece in _CHOICE_PIECE.findall(text):
        if piece == "|":
            options.append("")
        else:
            options[-1] += piece[-1]
    if "" in options:
        raise InvalidRequest("an option is empty. Write \\| for a bar inside an option")
    if len(set(options)) < len(options):
        repeated = next(option for option in options if options.count(option) > 1)
        raise InvalidRequest(f"the option {repeated!r} is given twice. Remove one")
    return tuple(options)


def _parse_chat(source: Sequence[object]) -> ParsedTemplate:
    messages = tuple(_parse_message(item, number) for number, item in enumerate(source, 1))
    for message in messages:
        if message is messages[-1] and message.keys["role"] == "assistant":
            continue
        for slot in ParsedTemplate(message.parts).slots():
            raise InvalidRequest(
                f"Bad template: {slot.place}: slots belong in the last message, "
                "and its role must be 'assistant'."
            )
    return ParsedTemplate(messages[-1].parts, messages)


def _parse_message(message: object, number: int) -> ParsedMessage:
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if isinstance(content, str):
            keys = {key: value for key, value in message.items() if key != "content"}
            return ParsedMessage(keys, _parse_text(content, f"message {number}, "))
    raise InvalidRequest(
        f"Bad template: message {number} needs a 'role' and a 'content' that are text, "
        'as in {"role": "user", "content": "Review: {review}"}.'
    )


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _parse_text(text: str, within: str) -> tuple[TemplatePart, ...]:
    parts: list[TemplatePart] = []
    literal, position = "", 0
    while brace := _BRACE.search(text, position):
        literal += text[position : brace.start()]
        if len(brace.group()) == 2:
            literal += brace.group()[0]
            position = brace.end()
        else:
            field, position = _parse_field(text, brace.start(), within)
            parts += [literal, field]
            literal = ""
    parts.append(literal + text[position:])
    return tuple(part for part in parts if part != "")


def _parse_field(text: str, start: int, within: str) -> tuple[Value | Slot, int]:
    """Parse the field whose brace is at `start`. Also returns where it ends."""
    line, column = text.count("\n", 0, start) + 1, start - text.rfind("\n", 0, start)
    found = _REGEX_FIELD.match(text, start) or _FIELD.match(text, start)
    written = (found.group() if found else text[start:]).split("\n")[0]
    shown = written if len(written) <= 40 else written[:37] + "..."
    place = f"{shown} at {within}line {line}, column {column}"
    with blaming(f"Bad template: {place}", "."):
        if found:
            return _field(found[1].strip(), found[2], place), found.end()
        if text[start] == "}":
            raise InvalidRequest("this brace closes no field. Write }} for a brace")
        raise InvalidRequest("the field is not closed. End it with }, or write {{ for a brace")


def _field(name: str, kind: str | None, place: str) -> Value | Slot:
    if not name:
        raise InvalidRequest("the field has no name. Name it, or write {{ and }} for braces")
    if kind is None:
        return Value(name, place)
    if kind.startswith("/"):
        if len(kind) < 3 or not kind.endswith("/"):
            raise InvalidRequest(
                "the regex is empty or not closed. Write {name:/regex/}, "
                "or \\/ for a slash that begins an option"
            )
        return Pattern(name, place, kind[1:-1])
    if limit := _TEXT.fullmatch(kind):
        return FreeText(name, place, int(limit[1] or TEXT_TOKENS))
    options = parse_options(kind) if kind else ()
    if isinstance(options, tuple) and len(options) < 2:
        raise InvalidRequest(
            f"{kind!r} is no kind of slot. Write {_KINDS}, or {{{{ and }}}} for braces"
        )
    return Choice(name, place, options)


def _check_names(template: ParsedTemplate) -> None:
    first: dict[str, Value | Slot] = {}
    for field in template.fields():
        earlier = first.setdefault(field.name, field)
        if earlier is field or isinstance(field, Value):
            continue
        if isinstance(earlier, Value):
            raise InvalidRequest(
                f"Bad template: {field.place}: the slot is named like the column {earlier.place}. "
                "Rename the slot, or use its value only after it."
            )
        raise InvalidRequest(
            f"Bad template: {field.place}: the name is taken by {earlier.place}. "
            f"Rename one, or write {{{field.name}}} to repeat the value."
        )
