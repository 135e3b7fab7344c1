"""How values read as text: in a cell, and as a count."""

import json
import math
from typing import Any


def as_text(value: Any) -> str:
    """Spell a value as a table's cell would hold it. A missing value is an empty cell."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float | list | dict):
        return json.dumps(value, ensure_ascii=False, default=as_text)
    return value.decode("utf-8", "backslashreplace") if isinstance(value, bytes) else str(value)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
