"""A GGUF file's metadata, with a check of the type of each value that is used."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from kvgrove.checkpoint.fields import TypedValues
from kvgrove.errors import ModelError

T = TypeVar("T")


class Metadata(TypedValues):
    """The keys under one prefix. `read` has each key that was asked for."""

    largest_size = 2**24

    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        super().__init__(values)
        self.path = path
        self.values = values
        self.prefix = prefix
        self.read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, name: str, default: object = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def under(self, prefix: str, defaults: Mapping[str, object] | None = None) -> "Metadata":
        """The keys that start with `prefix` and a dot, with `defaults` for missing ones."""
        start = f"{prefix}."
        inside = (key for key in self.values if key.startswith(start))
        values = {key.removeprefix(start): self.values[key] for key in inside}
        return Metadata(self.path, {**(defaults or {}), **values}, self.prefix + start)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.wrong(key, "text")
        return value

    def token_id(self, key: str, count: int) -> int | None:
        value = self.get(key, -1)
        if value in (-1, 2**32 - 1):  # Both are written for "none".
            return None
        if type(value) is not int or not 0 <= value < count:
            raise self.wrong(key, f"one of the {count:,} token ids")
        return value

    def array(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        value = self.get(key)
        # An array's values are all of one type.
        fits = isinstance(value, list) and length in (None, len(value))
        if not isinstance(value, list) or not fits or (value and type(value[0]) is not kind):
            count = "" if length is None else f"{length:,} "
            raise self.wrong(key, f"an array of {count}{kind.__name__}")
        return value

    def wrong(self, name: str, expected: str) -> ModelError:
        return self.damaged(f"{self.prefix}{name} must be {expected}, but is {self._found(name)}")

    def damaged(self, problem: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {problem}. Download or convert it again.")

    def unsupported(self, what: str, remedy: str = "") -> ModelError:
        return ModelError(
            f"In {self.path}, {what} is unsupported. {remedy}{' ' * bool(remedy)}"
            "The model's original safetensors checkpoint may load, if need be with "
            'backend="transformers".'
        )
