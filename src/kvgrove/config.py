"""Checks of keyword values. Each returns the value, or raises InvalidRequest with its name."""

import math
import numbers
import re
import reprlib
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from kvgrove.errors import InvalidRequest

_SIZE = re.compile(r"\s*(\d{1,30}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def refuse(name: str, value: object, expected: str) -> InvalidRequest:
    huge = isinstance(value, int) and abs(value) > 10**30  # Python refuses to print some.
    return InvalidRequest(
        f"{name} must be {expected}, not {'such a huge number' if huge else reprlib.repr(value)}."
    )


def whole_number(name: str, value: object, least: float = 0, most: float = math.inf) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number <= most:
            return number
    raise refuse(name, value, "a whole number" + _bounds(least, most))


def real_number(
    name: str, value: object, least: float = -math.inf, most: float = math.inf
) -> float:
    """Any finite number in the bounds."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        if math.isfinite(number) and least <= number <= most:
            return number
    raise refuse(name, value, "a finite number" + _bounds(least, most))


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise refuse(name, value, "True or False")


def choice(name: str, value: object, options: Sequence[str]) -> str:
    if isinstance(value, str) and value in options:
        return value
    raise refuse(name, value, " or ".join(map(repr, options)))


def byte_size(name: str, value: object) -> int:
    """Bytes, from a number or from text such as "512MB" or "2GiB"."""
    size = 0
    if isinstance(value, str):
        if match := _SIZE.fullmatch(value):
            amount, prefix, binary = match.groups()
            power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
            size = int(Decimal(amount) * (1024 if binary else 1000) ** power)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and value < 2**100:
        size = 0 if value < 0 else int(float(value))
    if size <= 0:
        raise refuse(name, value, "a positive number of bytes, or a size such as '512MB' or '2GiB'")
    return size


def _bounds(least: float, most: float) -> str:
    if most < math.inf:
        return f" from {least} to {most}"
    return f" of at least {least}" if least > -math.inf else ""
