"""Reads the fields of a `config.json`, and remembers them for the fingerprint."""

import json
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kvgrove.checkpoint.fields import TypedValues
from kvgrove.errors import Error, ModelError
from kvgrove.models.ops import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Unsupported(ModelError):
    """The model may be sound, but the native backend cannot run it."""


class ConfigFields(TypedValues):
    """The fields of a config. What `used` holds goes into the fingerprint."""

    def __init__(
        self,
        fields: Mapping[str, Any],
        source: str = "the model's config.json",
        error: Callable[[str], Error] = ModelError,
    ) -> None:
        super().__init__(fields)
        self._source = source
        self._error = error

    def optional_number(self, name: str) -> float | None:
        """A positive number, or None if the field is missing, null or 0."""
        return self.number(name) if self.fields.get(name) else None

    def indices(self, name: str, default: Iterable[int]) -> list[int]:
        values = self.get(name, list(default))
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise self.wrong(name, "a list of whole numbers")
        self.used[name] = values
        return values

    def require(self, name: str, *supported: object) -> None:
        """Refuse a field that is set to anything else."""
        if (value := self.fields.get(name)) is not None and value not in supported:
            choices = ", ".join(map(json.dumps, supported))
            raise self.unsupported(f"{name} = {reprlib.repr(value)}", choices)

    def numbers(self, name: str, count: int, least: float) -> list[float]:
        values = self.fields.get(name)
        if not isinstance(values, list | tuple) or len(values) != count:
            raise self.wrong(name, f"a list of {count} numbers")
        if not all(isinstance(value, int | float) and least <= value < 1e30 for value in values):
            raise self.wrong(name, f"a list of numbers of at least {least:g}")
        self.used[name] = [float(value) for value in values]
        return [float(value) for value in values]

    def with_defaults(self, **defaults: object) -> "ConfigFields":
        """A copy with a family's defaults for missing fields. It shares `used`."""
        return self.with_fields(**{**defaults, **self.fields})

    def with_fields(self, /, **fields: object) -> "ConfigFields":
        """A copy with these fields changed. It shares `used`."""
        settings = ConfigFields({**self.fields, **fields}, self._source, self._error)
        settings.used = self.used
        return settings

    def with_aliases(self, aliases: Mapping[str, str]) -> "ConfigFields":
        """A copy in which each alias (a key) gives its value to the field that it stands for."""
        given = (alias for alias in aliases if self.fields.get(alias) is not None)
        return self.with_fields(**{aliases[alias]: self.fields[alias] for alias in given})

    def unrecorded(self) -> "ConfigFields":
        """A copy whose reads stay out of the fingerprint, which has them in another form."""
        return ConfigFields(self.fields, self._source, self._error)

    def activation(self, name: str, default: str) -> Activation:
        value = self.get(name, default)
        if not isinstance(value, str) or value not in _ACTIVATIONS:
            raise self.unsupported(f"the activation {value!r}", ", ".join(_ACTIVATIONS))
        self.used[name] = _ACTIVATIONS[value]
        return _ACTIVATIONS[value]

    def wrong(self, name: str, expected: str) -> Error:
        found = self._found(name)
        return self._error(f"In {self._source}, {name} must be {expected}, but is {found}.")

    def unsupported(self, what: str, supported: str) -> Error:
        error = Unsupported if self._error is ModelError else self._error
        return error(f"In {self._source}, {what} is unsupported. Supported: {supported}.")
