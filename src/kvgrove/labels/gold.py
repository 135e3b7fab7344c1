"""Matches a known answer, as people write it in a table, with the option that it means."""

import contextlib
import json
import re
import unicodedata
from collections.abc import Collection, Hashable, Mapping, Sequence, Set
from enum import Enum
from typing import Any

from kvgrove.checks import is_ordered, refuse
from kvgrove.errors import InvalidRequest

_TRUTH: dict[str | float, bool] = {
    "yes": True,
    "true": True,
    1.0: True,
    "no": False,
    "false": False,
    0.0: False,
}


class Matcher:
    """Finds options without regard to case, spaces or the spelling of a number or a truth value."""

    def __init__(self, options: Sequence[Any]) -> None:
        texts = [label(option) for option in options]
        self._exact = {text: text for text in texts}
        self._loose = {loose_value(text): text for text in reversed(texts)}
        self._loose |= {
            loose_value(option.name): text
            for option, text in zip(options, texts, strict=True)
            if isinstance(option, Enum) and loose_value(option.name) not in self._loose
        }
        truths = {_TRUTH.get(loose_value(text)): text for text in texts}
        if len(truths) == len(texts) and None not in truths:
            for spelling, truth in _TRUTH.items():
                if truth in truths:
                    self._loose.setdefault(spelling, truths[truth])

    def find(self, value: Any) -> str | None:
        """The label of the option that `value` means, if any."""
        text = label(value)
        return self._exact.get(text) or self._loose.get(loose_value(text))

    def find_answer(self, value: Any, multiple: bool) -> set[str] | None:
        """The labels of all options that `value` names, or None if a part of it is no option.

        With `multiple`, it may be a list, a list as JSON, or a text such as "a, b" or "a; b".
        """
        parts = [value]
        if multiple and (is_ordered(value) or isinstance(value, Set)):
            parts = list(value)
        elif multiple and self.find(value) is None:
            parts = _items(label(value).strip())
        found = [self.find(part) for part in parts]
        return None if None in found else set(filter(None, found))


def check_gold(gold: Any, names: Collection[str] | None = None) -> None:
    """Refuse a `gold` that does not map some of the `names` to columns."""
    if not isinstance(gold, Mapping) or not all(isinstance(c, Hashable) for c in gold.values()):
        raise refuse("gold", gold, 'a dict from question to column, such as {"team": "true_team"}')
    for name in gold:
        if names is not None and name not in names:
            raise InvalidRequest(
                f"gold names {name!r}, which is no slot or question. "
                f"There are: {', '.join(map(repr, names)) or 'none'}."
            )


def label(value: Any) -> str:
    """A value as text. For a member of an Enum, that of its value."""
    return str(value.value if isinstance(value, Enum) else value)


def loose_value(text: str) -> str | float:
    """Equal for texts that differ in case or spaces, and for spellings of one number."""
    squeezed = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    try:
        return float(squeezed) if squeezed[-1:].isdigit() and len(squeezed) < 16 else squeezed
    except ValueError:
        return squeezed


def _items(text: str) -> list[Any]:
    if text.startswith("[") and text.endswith("]"):
        with contextlib.suppress(ValueError, RecursionError):
            return list(json.loads(text))
        text = text[1:-1].replace("'", "")  # pandas writes a list to a CSV file as Python does.
    return [item for item in re.split("[,;|\n]", text) if item.strip()]
