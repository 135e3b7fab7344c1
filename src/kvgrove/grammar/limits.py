"""Limits on the size of a grammar, which are checked before llguidance sees it.

They keep our own work short and give a clear message. `trial.py` catches the small grammars
that are costly all the same.
"""

import re
from collections.abc import Mapping

from kvgrove.errors import InvalidRequest

MOST_CHARACTERS = 1_000_000  # Of a schema, and of the grammar that is made for one reply.
MOST_VALUES = 100_000  # In the JSON of a schema, or of all strict tools together.
MOST_LEVELS = 100  # Of that JSON.
MOST_PROPERTIES, MOST_OPTIONAL = 10_000, 5_000  # In a whole schema.
MOST_KEYS = 2_000  # Of one object. llguidance's time is quadratic in them.
MOST_REFERENCES = 1_000  # Different targets. llguidance follows them by recursion.
MOST_TOOLS = 1_024
MOST_NAME = 1_000  # The characters of a tool's name.
MOST_REGEX_CHARACTERS = 100_000  # Also of a custom tool's Lark grammar.
MOST_OPERATORS = 2_000  # In one regex. One mask takes memory that is quadratic in them.

_OPERATOR = re.compile(r"\\.|(\(\??|[?*+{])", re.DOTALL)


def check_limit(subject: str, count: int, most: int, unit: str) -> None:
    if count > most:
        raise InvalidRequest(
            f"{subject} has too many {unit}: it may have at most {most:,}. Simplify or split it."
        )


def count_operators(regex: str) -> int:
    """How many groups and repeats a regex has."""
    return sum(map(bool, _OPERATOR.findall(regex)))


def check_regex(regex: str, subject: str = "This regex") -> None:
    check_limit(subject, len(regex), MOST_REGEX_CHARACTERS, "characters")
    check_limit(subject, count_operators(regex), MOST_OPERATORS, "groups and repeats")


def check_json(*schemas: object, subject: str = "This schema") -> None:
    """Refuse JSON that is too large or too deep, without reading more of it than is allowed."""
    pending, values, characters = [(schema, 1) for schema in schemas], 0, 0
    while pending:
        value, level = pending.pop()
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, Mapping | list | tuple):
            values += len(value)
            check_limit(subject, values, MOST_VALUES, "JSON values")
            check_limit(subject, level, MOST_LEVELS, "levels of nesting")
            if isinstance(value, Mapping):
                characters += sum(len(key) for key in value if isinstance(key, str))
                _check_patterns(value)
                value = value.values()
            pending += [(item, level + 1) for item in value]
        check_limit(subject, characters, MOST_CHARACTERS, "characters")


def _check_patterns(part: Mapping[object, object]) -> None:
    """Look at every object, since a `$ref` can make a schema of any."""
    by_pattern = part.get("patternProperties")
    for pattern in (part.get("pattern"), *(by_pattern if isinstance(by_pattern, Mapping) else ())):
        if isinstance(pattern, str):
            check_regex(pattern, "A pattern in this schema")
