"""Rotary position embeddings: from either form of the config to frequencies."""

import decimal
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvgrove.errors import InvalidRequest
from kvgrove.models.settings import Settings

_MOST_POSITIONS = 2**24  # A float32 holds every position up to here.


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    context_size: int
    description: str


def read_rope(config: Settings, head_dim: int, override: Mapping[str, Any] | None) -> Rope:
    """`override` is `load`'s `rope_scaling`. It replaces the model's own scaling."""
    form = "rope_scaling" if config.fields.get("rope_scaling") else "rope_parameters"
    own = config.fields.get(form) or {}
    if not isinstance(own, Mapping):
        raise config.wrong(form, "an object")
    # Another Settings keeps these out of `config.used`: both forms are then the same model.
    base = Settings({**config.fields, **own})
    if base.fields.get("rope_theta", 1) is None:
        raise base.wrong("rope_theta", "a positive number")
    if base.number("partial_rotary_factor", 1) != 1:
        raise base.unsupported("partial_rotary_factor", "1")
    positions = base.size("max_position_embeddings", 2048, _MOST_POSITIONS)
    scaling = base if override is None else Settings(override, "rope_scaling", InvalidRequest)
    theta = scaling.number("rope_theta", base.number("rope_theta", 10000))
    if theta < 1:
        raise scaling.wrong("rope_theta", "at least 1")
    frequencies = _powers(theta, head_dim)

    given = own if override is None else override
    kind = given.get("rope_type") or given.get("type")
    if kind == "default" or (kind is None and "factor" not in given):
        return Rope(frequencies, positions, f"theta {theta!r}")
    if kind is None:
        raise scaling.wrong("rope_type", "'linear' or 'llama3'")
    if kind not in ("linear", "llama3"):
        raise scaling.unsupported(f"the RoPE type {kind!r}", "default, linear, llama3")
    factor = scaling.number("factor")
    if factor < 1:
        raise scaling.wrong("factor", "at least 1")
    description = f"theta {theta!r}, {kind} x{factor!r}"
    if kind == "linear":
        frequencies = tuple(frequency / factor for frequency in frequencies)
        return Rope(frequencies, min(int(positions * factor), _MOST_POSITIONS), description)

    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    if high <= low:
        raise scaling.wrong("high_freq_factor", "above low_freq_factor")
    original = scaling.size("original_max_position_embeddings", positions, _MOST_POSITIONS)
    if override is not None:  # A model's own config already states the longer context.
        positions = max(positions, min(int(original * factor), _MOST_POSITIONS))
    frequencies = tuple(_llama3(each, factor, low, high, original) for each in frequencies)
    return Rope(frequencies, positions, f"{description} ({low!r} to {high!r} turns in {original})")


def _powers(theta: float, head_dim: int) -> tuple[float, ...]:
    # Decimal gives the same digits on every system; the C library's pow does not.
    digits = decimal.Context(prec=30, rounding=decimal.ROUND_HALF_EVEN, traps=[])
    log_step = digits.divide(digits.ln(digits.create_decimal_from_float(theta)), head_dim)
    return tuple(float(digits.exp(digits.multiply(log_step, -i))) for i in range(0, head_dim, 2))


def _llama3(frequency: float, factor: float, low: float, high: float, original: int) -> float:
    """Slow waves are stretched by `factor`, fast ones stay, and those between are blended."""
    turns = original * frequency / math.tau
    kept = min(max((turns - low) / (high - low), 0.0), 1.0)
    return frequency * (kept + (1 - kept) / factor)
