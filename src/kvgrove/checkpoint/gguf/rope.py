"""From a GGUF file's keys and tensors for RoPE to the parameters that a `config.json` has."""

import math
from collections.abc import Mapping
from typing import Any

from kvgrove.checkpoint.gguf.metadata import Metadata
from kvgrove.checkpoint.gguf.names import ROPE_TENSORS
from kvgrove.checkpoint.tensor import Tensor

Parameters = dict[str, Any]

_STANDS_STILL = 1e20  # A divisor this large stops a frequency.


def read_scaling(keys: Metadata, tensors: Mapping[str, Tensor], pairs: int) -> Parameters | None:
    """The config's `rope_scaling`, for a RoPE with this many `pairs` of dimensions."""
    kind = keys.text("rope.scaling.type", "linear")
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in keys else "rope.scale_linear"
    factor = keys.number(factor_key) if kind != "none" and keys.values.get(factor_key) else 1
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.unsupported(f"the RoPE scaling {kind[:40]!r}")
    if any(name in tensors for name in ROPE_TENSORS):
        if factor != 1 and kind != "longrope":
            raise keys.unsupported(f"{kind} RoPE scaling on top of stored frequencies")
        return _stored_divisors(keys, tensors, pairs)
    if kind == "longrope":
        raise keys.damaged("it has no rope_factors tensors for its longrope scaling")
    gain = keys.number("rope.scaling.attn_factor", 1)
    if kind == "yarn" and factor != 1:
        return _yarn(keys, factor, gain)
    if gain != 1:
        raise keys.unsupported(f"rope.scaling.attn_factor = {gain} with {kind} RoPE scaling")
    return None if factor == 1 else {"rope_type": kind, "factor": factor}


def read_proportional(keys: Metadata, tensors: Mapping[str, Tensor], pairs: int) -> Parameters:
    """Gemma 4 stores a divisor of 1 for each pair that turns, and a huge one for the others."""
    scaling = read_scaling(keys, tensors, pairs)
    if scaling is None or scaling["rope_type"] != "longrope":
        return scaling or {}
    divisors = scaling["long_factor"]
    turning = divisors.count(1)
    if not turning or any(divisor < _STANDS_STILL for divisor in divisors[turning:]):
        raise keys.unsupported("a rope_freqs.weight that does not just stop the slow frequencies")
    share = min(1, (turning + 0.5) / pairs)  # The half keeps it from being rounded down.
    return {"rope_type": "proportional", "partial_rotary_factor": share}


def original_positions(keys: Metadata) -> int:
    return keys.size("rope.scaling.original_context_length", keys.size("context_length"))


def _yarn(keys: Metadata, factor: float, gain: float) -> Parameters:
    """As in llama.cpp, yarn_attn_factor is ignored: converters fill it from unused fields."""
    scaling = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_positions(keys),
        "truncate": keys.flag("rope.scaling.yarn_truncate", True),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
    }
    if keys.values.get(key := "rope.scaling.yarn_log_multiplier"):
        if gain != 1:
            raise keys.unsupported(f"rope.scaling.attn_factor together with {key}")
        return scaling | {"mscale": 1, "mscale_all_dim": keys.number(key)}
    if gain != 1:  # Rounded, since the last bits of a logarithm differ between systems.
        scaling["attention_factor"] = round(gain * (1 + 0.1 * math.log(factor)), 9)
    return scaling


def _stored_divisors(keys: Metadata, tensors: Mapping[str, Tensor], pairs: int) -> Parameters:
    """Llama 3 stores one divisor for each frequency, which is LongRoPE with a single regime."""
    single, *regimes = ROPE_TENSORS
    short, long = names = (single, single) if single in tensors else regimes
    for name in names:
        if name not in tensors or tensors[name].shape != (pairs,):
            raise keys.damaged(f"it has no tensor {name} of {pairs} values")
    divisors = {name: tensors[name].read_float32().tolist() for name in set(names)}
    return {
        "rope_type": "longrope",
        "short_factor": divisors[short],
        "long_factor": divisors[long],
        "attention_factor": keys.number("rope.scaling.attn_factor", 1),
        "original_max_position_embeddings": original_positions(keys),
    }
