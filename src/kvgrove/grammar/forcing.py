"""Tells whether llguidance may look ahead for the text that a grammar forces.

It finds all of that text in one call, which nothing bounds: a list with a `minItems` of a million
forces megabytes. A grammar that could force much is followed token by token instead.
"""

import math
import re

from kvgrove.chat.replies.tools import referred
from kvgrove.grammar.schema import Schema

NO_FORCING = '%llguidance {"no_forcing": true}\n'
MOST_FORCED = 30_000  # In characters: 50 ms of work.
_COUNTED_REPEAT = re.compile(r"([)}?*+]?)\s*\{\s*([0-9]+)")


def schema_forces_little(root: Schema) -> bool:
    """Whether the schema stays short with its references and least counts written out."""
    lengths: dict[int, float] = {}

    def length(value: object) -> float:
        if not isinstance(value, dict | list):
            return len(value) + 4 if isinstance(value, str) else 20
        if id(value) not in lengths:
            lengths[id(value)] = math.inf  # What a reference finds if it runs in a circle.
            lengths[id(value)] = of_object(value) if isinstance(value, dict) else of_list(value)
        return lengths[id(value)]

    def of_list(values: list[object]) -> float:
        return 2 + sum(map(length, values))

    def of_object(part: Schema) -> float:
        total, times = 2.0, 1.0
        for key, value in part.items():
            if key == "$ref" and isinstance(value, str):
                total += math.inf if (target := referred(root, value)) is None else length(target)
            elif key == "pattern" and isinstance(value, str):
                total += regex_length(value)
            elif key in ("minItems", "minProperties", "minLength") and type(value) in (int, float):
                least = min(max(value, 1), MOST_FORCED)
                total, times = (total + least, times) if key == "minLength" else (total, least)
            else:
                total += regex_length(key) + length(value)  # A key may be a pattern.
        return total * times

    try:
        return length(root) <= MOST_FORCED
    except RecursionError:
        return False


def regex_length(regex: str) -> float:
    """A bound on the length of the shortest match, as if all repeated groups were nested."""
    letters, groups = float(len(regex)), 1.0
    for repeated, digits in _COUNTED_REPEAT.findall(regex):
        if repeated:
            groups *= max(float(digits), 1)
        else:
            letters += float(digits)
    return letters * groups
