"""Matches a known answer, as people write it in a table, with the option that it means."""

import unicodedata
from collections.abc import Sequence
from enum import Enum
from typing import Any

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
