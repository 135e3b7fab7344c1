"""Rotary position embeddings: from either form of the config to frequencies.

Dynamic and long RoPE depend on a sequence's length, which would make cached keys stale. Here the
length is always the engine's context size. A config's own scaling of these kinds stays unstretched
until the caller asks for a longer context, so that by default a prompt gets transformers' logits.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvgrove.checkpoint.fingerprint import digest
from kvgrove.errors import InvalidRequest
from kvgrove.models.maths import log, power
from kvgrove.models.settings import ConfigFields

_MOST_POSITIONS = 2**24  # A float32 holds every position up to here.


@dataclass(frozen=True)
class RopeScaling:
    """The caller's `rope_scaling`, which replaces the model's own, and `context_size`."""

    parameters: Mapping[str, Any] | None = None
    context_size: int | None = None


@dataclass(frozen=True)
class Rope:
    """A RoPE after scaling: its frequencies, and a description for the fingerprint."""

    frequencies: tuple[float, ...]
    context_size: int  # The longest sequence that these frequencies serve.
    description: str
    scale: float = 1  # Of queries and of keys.

    @property
    def buffer(self) -> str:
        """A name for the buffer of its cosines and sines."""
        return f"rotary {len(self.frequencies)}, {self.description}"


@dataclass(frozen=True)
class _UnscaledRope:
    """RoPE before scaling."""

    theta: float
    dim: int
    positions: int
    original: int  # The positions that the model was first trained on.
    scaling: RopeScaling

    @property
    def frequencies(self) -> tuple[float, ...]:
        return tuple(power(self.theta, -i, self.dim) for i in range(0, self.dim, 2))


def own_parameters(config: ConfigFields) -> Mapping[str, Any]:
    """The config's RoPE parameters, under either of their names."""
    form = "rope_scaling" if config.fields.get("rope_scaling") else "rope_parameters"
    own = config.fields.get(form) or {}
    if not isinstance(own, Mapping):
        raise config.wrong(form, "an object")
    return own


def read_rope(
    config: ConfigFields, head_dim: int, scaling: RopeScaling, partial: bool = False
) -> Rope:
    """A model's RoPE, as `scaling` changes it. `partial` allows one that turns part of a head."""
    own, override = own_parameters(config), scaling.parameters
    # Another ConfigFields keeps these out of `config.used`: both forms are then the same model.
    base = ConfigFields({**config.fields, **own})
    if base.fields.get("rope_theta", 1) is None:
        raise base.wrong("rope_theta", "a positive number")
    share = base.number("partial_rotary_factor", 1)
    if share != 1 and not partial:
        raise base.unsupported("partial_rotary_factor", "1")
    dim = int(head_dim * share)
    if dim % 2 or not 0 < dim <= head_dim:
        raise base.wrong("partial_rotary_factor", f"a share of {head_dim} that is even")
    positions = base.size("max_position_embeddings", 2048, _MOST_POSITIONS)
    asked = base if override is None else ConfigFields(override, "rope_scaling", InvalidRequest)
    theta = asked.number("rope_theta", base.number("rope_theta", 10000))
    if theta <= 1:
        raise asked.wrong("rope_theta", "above 1")
    name = "original_max_position_embeddings"
    # Where the config has it both beside the RoPE parameters and among them, the first counts.
    stated = ConfigFields(config.fields) if override is None and config.fields.get(name) else asked
    plain = _UnscaledRope(
        theta, dim, positions, stated.size(name, positions, _MOST_POSITIONS), scaling
    )

    given = own if override is None else override
    kind = given.get("rope_type") or given.get("type")
    description = f"theta {theta!r}" + (f" on {dim} dimensions" if share != 1 else "")
    if kind == "default" or (kind is None and "factor" not in given):
        return Rope(plain.frequencies, positions, description)
    if not isinstance(kind, str):
        raise asked.wrong("rope_type", "one of " + ", ".join(_SCALINGS))
    if kind not in _SCALINGS:
        raise asked.unsupported(f"the RoPE type {kind!r}", ", ".join(["default", *_SCALINGS]))
    unstretched = _unstretched_length(kind, plain, asked) if scaling == RopeScaling() else None
    if unstretched:
        plain = replace(plain, scaling=RopeScaling(context_size=unstretched))
    rope = _SCALINGS[kind](plain, asked)
    return replace(
        rope,
        context_size=unstretched or min(max(rope.context_size, positions), _MOST_POSITIONS),
        description=f"{description}, {kind} {rope.description}",
    )


def _unstretched_length(kind: str, plain: _UnscaledRope, scaling: ConfigFields) -> int | None:
    """The length past which the frequencies change, or None if they never do."""
    if kind == "longrope" and scaling.get("short_factor") != scaling.get("long_factor"):
        return plain.original
    return plain.positions if kind == "dynamic" else None


def _linear(plain: _UnscaledRope, scaling: ConfigFields) -> Rope:
    factor = _factor(scaling)
    frequencies = tuple(frequency / factor for frequency in plain.frequencies)
    return Rope(frequencies, int(plain.positions * factor), f"x{factor!r}")


def _dynamic(plain: _UnscaledRope, scaling: ConfigFields) -> Rope:
    factor = _factor(scaling)
    most = min(int(plain.positions * factor), _MOST_POSITIONS)
    length = max(min(plain.scaling.context_size or most, most), plain.positions)
    growth = factor * (length / plain.positions - 1) + 1
    theta = plain.theta * power(growth, plain.dim, max(plain.dim - 2, 1))
    return Rope(replace(plain, theta=theta).frequencies, most, f"x{factor!r} at {length}")


def _llama3(plain: _UnscaledRope, scaling: ConfigFields) -> Rope:
    factor = _factor(scaling)
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    if high <= low:
        raise scaling.wrong("high_freq_factor", "above low_freq_factor")
    frequencies = tuple(
        _blend(each, factor, kept=(plain.original * each / math.tau - low) / (high - low))
        for each in plain.frequencies
    )
    # A model's own config already states the longer context.
    most = 0 if plain.scaling.parameters is None else int(plain.original * factor)
    return Rope(frequencies, most, f"x{factor!r} ({low!r} to {high!r} turns in {plain.original})")


def _yarn(plain: _UnscaledRope, scaling: ConfigFields) -> Rope:
    factor = _factor(scaling, plain.positions / plain.original)

    def pair_with(turns: float) -> float:
        return plain.dim * log(plain.original / (turns * math.tau)) / (2 * log(plain.theta))

    first, last = (
        pair_with(scaling.number("beta_fast", 32)),
        pair_with(scaling.number("beta_slow", 1)),
    )
    if scaling.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, plain.dim - 1)
    frequencies = tuple(
        _blend(frequency, factor, kept=1 - (pair - first) / (last - first or 0.001))
        for pair, frequency in enumerate(plain.frequencies)
    )
    gain = 0.1 * log(factor)
    usual = 1 + gain
    if scaling.fields.get("mscale") and scaling.fields.get("mscale_all_dim"):
        usual = (1 + gain * scaling.number("mscale")) / (
            1 + gain * scaling.number("mscale_all_dim")
        )
    scale = scaling.number("attention_factor", usual)
    description = f"x{factor!r} (pairs {first!r} to {last!r}, scale {scale!r})"
    return Rope(frequencies, int(plain.original * factor), description, scale)


def _longrope(plain: _UnscaledRope, scaling: ConfigFields) -> Rope:
    factor = _factor(scaling, plain.positions / plain.original)
    most = max(plain.positions, int(plain.original * factor))
    regime = "long" if (plain.scaling.context_size or most) > plain.original else "short"
    divisors = scaling.numbers(f"{regime}_factor", plain.dim // 2, least=1e-3)
    usual = math.sqrt(1 + log(factor) / log(max(plain.original, 2)))
    scale = scaling.number("attention_factor", usual)
    frequencies = tuple(f / by for f, by in zip(plain.frequencies, divisors, strict=True))
    return Rope(frequencies, most, f"{digest(repr(divisors))[:32]} (scale {scale!r})", scale)


_SCALINGS: dict[str, Callable[[_UnscaledRope, ConfigFields], Rope]] = {
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def _factor(scaling: ConfigFields, default: float | None = None) -> float:
    factor = scaling.number("factor", default and max(default, 1))
    if factor < 1:
        raise scaling.wrong("factor", "at least 1")
    return factor


def _blend(frequency: float, factor: float, kept: float) -> float:
    """Fast waves are kept, slow ones are stretched by `factor`, and those between are mixed."""
    kept = min(max(kept, 0.0), 1.0)
    return frequency * (kept + (1 - kept) / factor)
