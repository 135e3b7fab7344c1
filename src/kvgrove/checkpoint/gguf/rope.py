"""From a GGUF file's keys and tensors for RoPE to the parameters that a `config.json` has."""

import math
from collections.abc import Mapping
from typing import Any

from kvgrove.checkpoint.gguf.metadata import Metadata
from kvgrove.checkpoint.gguf.names import ROPE_TENSORS
from kvgrove.checkpoint.tensor import Tensor

Parameters = dict[str, Any]

_STANDS_STILL = 1e20  # A divisor this large stops a frequency.


def read_scaling(
    keys: Metadata, tensors: Mapping[str, Tensor], pairs: int, usual_factor: float | None = None
) -> Parameters | None:
    """The config's `rope_scaling`, for a RoPE with this many `pairs` of dimensions.

    `usual_factor` is the family's, for a file that names a kind of scaling and no factor.
    """
    kind, factor = _kind_and_factor(keys, usual_factor)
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
        raise keys.unsupported(f"rope.scaling.attn_factor = {gain} without YaRN or LongRoPE")
    return None if factor == 1 else {"rope_type": kind, "factor": factor}


def read_proportional(keys: Metadata, tensors: Mapping[str, Tensor], pairs: int) -> Parameters:
    """Gemma 4's global RoPE. A pair that turns has a divisor of 1, and the others a huge one."""
    scaling = read_scaling(keys, tensors, pairs)
    if scaling is None:  # As in every published model.
        return {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    if scaling["rope_type"] != "longrope":
        return scaling
    divisors = scaling["long_factor"]
    turning = divisors.count(1)
    if not turning or any(divisor < _STANDS_STILL for divisor in divisors[turning:]):
        raise keys.unsupported("a rope_freqs.weight that does not just stop the slow frequencies")
    share = min(1, (turning + 0.5) / pairs)  # The half keeps it from being rounded down.
    return {"rope_type": "proportional", "partial_rotary_factor": share}


def original_positions(keys: Metadata) -> int:
    """The context that the model was trained on before its RoPE was scaled."""
    return keys.size("rope.scaling.original_context_length", keys.size("context_length"))


def _kind_and_factor(keys: Metadata, usual_factor: float | None) -> tuple[str, float]:
    if "rope.scaling.factor" not in keys and keys.get("rope.scale_linear"):  # The earliest form.
        return keys.text("rope.scaling.type", "linear"), keys.number("rope.scale_linear")
    is_scaled = keys.get("rope.scaling.factor") not in (None, 0, 1)
    # Ollama writes "default" or nothing where llama.cpp writes "none".
    kind = keys.text("rope.scaling.type", None if is_scaled else "none")
    if kind in ("none", "default", ""):
        return "none", 1
    if kind not in ("linear", "yarn") or keys.get("rope.scaling.factor") == 0:
        return kind, 1
    return kind, keys.number("rope.scaling.factor", usual_factor)


def _yarn(keys: Metadata, factor: float, gain: float) -> Parameters:
    """YaRN's parameters. As in llama.cpp, the key yarn_attn_factor is ignored."""
    scaling = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_positions(keys),
        "truncate": keys.flag("rope.scaling.yarn_truncate", True),
    }
    for name in ("beta_fast", "beta_slow"):
        if keys.get(key := f"rope.scaling.yarn_{name}"):  # Ollama writes 0 for the default.
            scaling[name] = keys.number(key)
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
    gain = "rope.scaling.attn_factor"
    return {
        "rope_type": "longrope",
        "short_factor": divisors[short],
        "long_factor": divisors[long],
        # Without the key, LongRoPE proper derives its gain from the two lengths.
        "attention_factor": keys.number(gain, 1) if gain in keys or short == long else None,
        "original_max_position_embeddings": original_positions(keys),
    }
