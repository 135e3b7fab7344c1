"""Reads typed values by name, from a config or from a GGUF file's metadata."""

import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from kvgrove.errors import Error


class TypedValues(ABC):
    """Typed values by name. A missing or null one takes its default, or else is an error.

    `used` records each value that was read.
    """

    largest_size = 2**20

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = fields
        self.used: dict[str, object] = {}

    def get(self, name: str, default: object = None) -> Any:
        """The value as it is stored, unchecked."""
        value = self.fields.get(name)
        return default if value is None else value

    def size(
        self, name: str, default: int | None = None, most: int | None = None, least: int = 1
    ) -> int:
        value, most = self.get(name, default), self.largest_size if most is None else most
        if not _is_number(value) or not least <= value <= most or value % 1:
            raise self.wrong(name, f"a whole number from {least} to {most:,}")
        self.used[name] = int(value)
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if not _is_number(value) or not 0 < value < 1e30:
            raise self.wrong(name, "a positive number")
        self.used[name] = float(value)
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise self.wrong(name, "true or false")
        self.used[name] = bool(value)
        return bool(value)

    @abstractmethod
    def wrong(self, name: str, expected: str) -> Error: ...

    def _found(self, name: str) -> str:
        return reprlib.repr(self.fields[name]) if name in self.fields else "missing"


def _is_number(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and not isinstance(value, bool)
