"""The tensors of each architecture, by their names in GGUF and in transformers."""

import re
from collections.abc import Mapping
from typing import NamedTuple


class Architecture(NamedTuple):
    model_type: str
    layer: Mapping[str, str]
    biased: frozenset[str] = frozenset()  # The parts of a layer that may have a bias.
    interleaved: bool = False  # The rows of Q and K pair neighbours for RoPE, not halves.


ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

_OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    **{name: name for name in ROPE_TENSORS},
}
_IN_LAYER = re.compile(r"blk\.(0|[1-9]\d{0,5})\.(\w+)\.(weight|bias)", re.ASCII)

_QKV = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_ATTENTION = {**_QKV, "attn_output": "self_attn.o_proj"}
_MATRICES = _ATTENTION | {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_NORMS_AFTER = {
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA_NORMS = {**_NORMS, **_QK_NORMS, **_NORMS_AFTER, "ffn_norm": "pre_feedforward_layernorm"}
_FUSED = {
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}

ARCHITECTURES = {
    "gemma3": Architecture("gemma3_text", _MATRICES | _GEMMA_NORMS),
    "granite": Architecture("granite", _MATRICES | _NORMS, frozenset(_MATRICES), interleaved=True),
    "llama": Architecture("llama", _MATRICES | _NORMS, frozenset(_MATRICES), interleaved=True),
    "olmo2": Architecture("olmo2", _MATRICES | _QK_NORMS | _NORMS_AFTER),
    "phi3": Architecture("phi3", _FUSED | _NORMS),
    "qwen2": Architecture("qwen2", _MATRICES | _NORMS, frozenset(_QKV)),
    "qwen3": Architecture("qwen3", _MATRICES | _NORMS | _QK_NORMS),
    "smollm3": Architecture("smollm3", _MATRICES | _NORMS, interleaved=True),
}


def transformers_name(name: str, architecture: Architecture, layers: int) -> str | None:
    """None for a tensor that the architecture has no use for."""
    if not (match := _IN_LAYER.fullmatch(name)):
        return _OUTSIDE_LAYERS.get(name)
    index, part, kind = match.groups()
    known = architecture.layer if kind == "weight" else architecture.biased
    if int(index) >= layers or part not in known:
        return None
    return f"model.layers.{index}.{architecture.layer[part]}.{kind}"
