"""The tensors of each architecture, by their names in GGUF and as the families read them.

Those are transformers' names, but for a few forms that only GGUF has.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

Names = Mapping[str, str]

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_IN_LAYER = re.compile(r"blk\.(0|[1-9]\d{0,5})\.(.+)", re.ASCII)


def _weights(**modules: str) -> dict[str, str]:
    return {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in modules.items()}


def _biases(weights: Names) -> dict[str, str]:
    return {
        theirs.replace(".weight", ".bias"): ours.replace(".weight", ".bias")
        for theirs, ours in weights.items()
    }


def _experts(module: str, router: str) -> dict[str, str]:
    """The names of a router, and of the tensors that stack all experts' matrices."""
    parts = ("gate", "up", "gate_up", "down")
    stacks = {f"ffn_{part}_exps.weight": f"{module}.{part}_proj" for part in parts}
    return stacks | _weights(ffn_gate_inp=router)


def _delta_net(module: str) -> dict[str, str]:
    return {"ssm_a": f"{module}.A", "ssm_dt.bias": f"{module}.dt_bias"} | _weights(
        attn_qkv=f"{module}.in_proj_qkv",
        attn_gate=f"{module}.in_proj_z",
        attn_qkv_gate=f"{module}.in_proj_qkv_z",
        ssm_in=f"{module}.in_proj_qkvz",
        ssm_beta=f"{module}.in_proj_b",
        ssm_alpha=f"{module}.in_proj_a",
        ssm_beta_alpha=f"{module}.in_proj_b_a",
        ssm_ba=f"{module}.in_proj_ba",
        ssm_conv1d=f"{module}.conv1d",
        ssm_norm=f"{module}.norm",
        ssm_out=f"{module}.out_proj",
    )


_OUTSIDE = _weights(token_embd="model.embed_tokens", output_norm="model.norm", output="lm_head")
_OUTSIDE |= {name: name for name in ROPE_TENSORS}
_QKV = _weights(attn_q="self_attn.q_proj", attn_k="self_attn.k_proj", attn_v="self_attn.v_proj")
_ATTENTION = _QKV | _weights(attn_output="self_attn.o_proj")
_MLP = _weights(ffn_gate="mlp.gate_proj", ffn_up="mlp.up_proj", ffn_down="mlp.down_proj")
_NORMS = _weights(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
_QK_NORMS = _weights(attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")
_NORMS_AFTER = _weights(
    post_attention_norm="post_attention_layernorm", post_ffw_norm="post_feedforward_layernorm"
)
_LATER_NORMS = _weights(attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm")
_PLAIN = _ATTENTION | _MLP | _NORMS
_BIASED = _PLAIN | _biases(_ATTENTION | _MLP)
_GEMMA3 = _PLAIN | _QK_NORMS | _NORMS_AFTER | _weights(ffn_norm="pre_feedforward_layernorm")
_GEMMA4 = {
    **_GEMMA3,
    **_experts("experts", "router.proj"),
    **_weights(
        pre_ffw_norm_2="pre_feedforward_layernorm_2",
        post_ffw_norm_1="post_feedforward_layernorm_1",
        post_ffw_norm_2="post_feedforward_layernorm_2",
        inp_gate="per_layer_input_gate",
        proj="per_layer_projection",
        post_norm="post_per_layer_input_norm",
    ),
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
}
_GEMMA4_OUTSIDE = _OUTSIDE | _weights(
    per_layer_token_embd="model.embed_tokens_per_layer",
    per_layer_model_proj="model.per_layer_model_projection",
    per_layer_proj_norm="model.per_layer_projection_norm",
)
_GPT_OSS = {
    **_ATTENTION,
    **_biases(_ATTENTION),
    **_LATER_NORMS,
    **_experts("mlp.experts", "mlp.router"),
    **{f"ffn_{x}_exps.bias": f"mlp.experts.{x}_proj_bias" for x in ("gate", "up", "down")},
    "ffn_gate_inp.bias": "mlp.router.bias",
    "attn_sinks.weight": "self_attn.sinks",
}
_GRANITE_MOE = _ATTENTION | _biases(_ATTENTION) | _NORMS
_GRANITE_MOE |= _experts("block_sparse_moe.experts", "block_sparse_moe.router")
_LFM2 = _QKV | _weights(
    attn_norm="operator_norm",
    attn_q_norm="self_attn.q_layernorm",
    attn_k_norm="self_attn.k_layernorm",
    attn_output="self_attn.out_proj",
    ffn_norm="ffn_norm",
    ffn_gate="feed_forward.w1",
    ffn_down="feed_forward.w2",
    ffn_up="feed_forward.w3",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
)
_PHI3 = _NORMS | _weights(
    attn_qkv="self_attn.qkv_proj",
    attn_output="self_attn.o_proj",
    ffn_up="mlp.gate_up_proj",
    ffn_down="mlp.down_proj",
)
_QWEN_EXPERTS = _experts("mlp.experts", "mlp.gate")
_QWEN_HYBRID = _ATTENTION | _QK_NORMS | _LATER_NORMS | _MLP | _delta_net("linear_attn")
_QWEN_NEXT = {
    **_QWEN_HYBRID,
    **_QWEN_EXPERTS,
    **_weights(**{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")}),
    **_weights(ffn_gate_inp_shexp="mlp.shared_expert_gate"),
}


class Architecture(NamedTuple):
    """How GGUF stores one family."""

    model_type: str
    layer: Names
    outside: Names = _OUTSIDE
    interleaved: bool = False  # The rows of Q and K pair neighbours for RoPE, not halves.
    gains_plus_one: bool = False  # The family's norms add 1 to their gain, and the sum is stored.
    tiles_value_heads: bool = False  # See `with_tiled_heads`.

    def name_of(self, stored: str, layers: int) -> str | None:
        """The family's name for a stored tensor. None if the architecture has no use for it."""
        if not (match := _IN_LAYER.fullmatch(stored)):
            return self.outside.get(stored)
        if int(match[1]) >= layers or match[2] not in self.layer:
            return None
        return f"model.layers.{match[1]}.{self.layer[match[2]]}"

    def with_tiled_heads(self) -> "Architecture":
        """The architecture for a file that has reordered DeltaNet's value heads.

        There, value head h uses key head h % key_heads, and quantised columns cannot be put back.
        So the module gets another name, which tells the family of the order, and which no adapter
        matches.
        """
        return self._replace(layer={**self.layer, **_delta_net("tiled_linear_attn")})


ARCHITECTURES = {
    "gemma3": Architecture("gemma3_text", _GEMMA3, gains_plus_one=True),
    "gemma4": Architecture("gemma4_text", _GEMMA4, _GEMMA4_OUTSIDE),
    "gpt-oss": Architecture("gpt_oss", _GPT_OSS),
    "granite": Architecture("granite", _BIASED, interleaved=True),
    "granitemoe": Architecture("granitemoe", _GRANITE_MOE, interleaved=True),
    "lfm2": Architecture(
        "lfm2", _LFM2, _OUTSIDE | _weights(token_embd_norm="model.embedding_norm")
    ),
    "llama": Architecture("llama", _BIASED, interleaved=True),
    "mistral3": Architecture("ministral3", _PLAIN, interleaved=True),
    "olmo2": Architecture("olmo2", _ATTENTION | _MLP | _QK_NORMS | _NORMS_AFTER),
    "phi3": Architecture("phi3", _PHI3),
    "qwen2": Architecture("qwen2", _PLAIN | _biases(_QKV)),
    "qwen3": Architecture("qwen3", _PLAIN | _QK_NORMS),
    "qwen35": Architecture(
        "qwen3_5_text", _QWEN_HYBRID, gains_plus_one=True, tiles_value_heads=True
    ),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text", _QWEN_NEXT, gains_plus_one=True, tiles_value_heads=True
    ),
    "qwen3moe": Architecture("qwen3_moe", _PLAIN | _QK_NORMS | _QWEN_EXPERTS),
    "qwen3next": Architecture("qwen3_next", _QWEN_NEXT, gains_plus_one=True),
    "qwen3vl": Architecture("qwen3_vl_text", _PLAIN | _QK_NORMS),
    "smollm3": Architecture("smollm3", _PLAIN, interleaved=True),
}


def block_of(stored: str) -> int | None:
    """The number of the block that a tensor belongs to."""
    match = _IN_LAYER.fullmatch(stored)
    return int(match[1]) if match else None


def lacks_an_axis(stored: str, shape: tuple[int, ...]) -> bool:
    """Whether the converter dropped an axis of length 1, from before the last."""
    if stored.endswith(("conv1d.weight", "conv.weight")):
        return len(shape) == 2
    return stored.endswith("ffn_gate_inp_shexp.weight") and len(shape) == 1
