"""How a value is spelled as text, both for the model and in the cell of a file."""

import json
from collections.abc import Mapping
from datetime import timedelta
from enum import Enum
from typing import Any

import numpy as np


def as_text(value: Any) -> str:
    """Spell a value, whichever library's type holds it. A missing value is an empty text.

    Numbers, truth values, lists and mappings are spelled as in JSON.
    """
    simple = as_json(value)
    if simple is None or isinstance(simple, str):
        return simple or ""
    return json.dumps(simple, ensure_ascii=False)


def as_json(value: Any) -> Any:
    """Convert a value to the types of JSON. A date or any other object becomes its text."""
    if isinstance(value, Enum):
        return as_json(value.value)
    if isinstance(value, str):
        return value
    if is_missing(value):
        return None
    if isinstance(value, np.generic):
        value = _from_numpy(value)
    if isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        return {as_text(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [as_json(item) for item in value]
    if isinstance(value, timedelta):  # pandas spells its subclass in another way.
        return str(timedelta(value.days, value.seconds, value.microseconds))
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return value.decode("utf-8", "backslashreplace") if isinstance(value, bytes) else str(value)


def is_missing(value: Any) -> bool:
    """Whether a value is None, a NaN, a NaT or `pandas.NA`."""
    if value is None or type(value).__name__ == "NAType":
        return True
    differs = value != value  # An array answers for each of its items.
    return isinstance(differs, bool | np.bool_) and bool(differs)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _from_numpy(value: np.generic) -> Any:
    if isinstance(value, np.floating):
        return float(str(value))  # `item` would make 19.989999771118164 of a float32's 19.99.
    if isinstance(value, np.datetime64 | np.timedelta64) and isinstance(value.item(), int):
        value = value.astype(f"{value.dtype.char}8[us]")  # Python's times end at microseconds.
    return value.item()
