"""From a GGUF file's metadata to the `config.json` of the same model."""

from collections.abc import Mapping
from typing import Any

from kvgrove.checkpoint.gguf.metadata import Metadata
from kvgrove.checkpoint.gguf.names import ROPE_TENSORS
from kvgrove.checkpoint.tensor import Tensor

Config = dict[str, Any]

# Keys that would change the forward pass, and the value at which they do not.
_NEUTRAL = {
    "expert_count": 0,
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "rope.scaling.yarn_log_multiplier": 0,
}
_GEMMA_27B_LAYERS = 62


def check_features(model_type: str, keys: Metadata) -> None:
    neutral = dict(_NEUTRAL)
    if model_type == "olmo2":  # OLMo 3 is filed under the same name.
        neutral["attention.sliding_window"] = 0
    if model_type == "granite":  # Where this key switches RoPE off.
        neutral["rope.scaling.finetuned"] = True
    for key, value in neutral.items():
        if keys.values.get(key, value) != value:
            raise keys.unsupported(f"{key} = {str(keys.values[key])[:40]}")


def read_config(model_type: str, keys: Metadata, tensors: Mapping[str, Tensor]) -> Config:
    """`keys` are the architecture's own, and `tensors` have their names in transformers."""
    if "model.embed_tokens.weight" not in tensors:
        raise keys.damaged("it has no tensor token_embd.weight")
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", hidden // heads)
    rotary = keys.size("rope.dimension_count", head_dim, most=head_dim)
    if rotary != head_dim and model_type != "phi3":
        raise keys.unsupported(f"RoPE on {rotary} of a head's {head_dim} dimensions")
    biases = [name for name in tensors if name.endswith(".bias")]
    config = {
        "model_type": model_type,
        "vocab_size": tensors["model.embed_tokens.weight"].shape[0],
        "tie_word_embeddings": "lm_head.weight" not in tensors,
        "num_hidden_layers": keys.size("block_count", most=len(tensors)),
        "hidden_size": hidden,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "attention_bias": any(".self_attn." in name for name in biases),
        "mlp_bias": any(".mlp." in name for name in biases),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": keys.size("context_length"),
        "rope_theta": keys.number("rope.freq_base", 10000),
        "rope_scaling": _rope_scaling(keys, tensors, rotary // 2),
    }
    if model_type == "gemma3_text":
        return config | _gemma3(keys, config)
    if model_type == "granite":
        return config | {
            "attention_multiplier": keys.number("attention.scale", head_dim**-0.5),
            "embedding_multiplier": keys.number("embedding_scale", 1),
            "residual_multiplier": keys.number("residual_scale", 1),
            "logits_scaling": keys.number("logit_scale"),
        }
    if model_type == "phi3":
        return config | {
            "partial_rotary_factor": rotary / head_dim,
            "original_max_position_embeddings": _original_positions(keys),
            "sliding_window": _window(keys),
        }
    return config


def _gemma3(keys: Metadata, config: Config) -> Config:
    layers, window = config["num_hidden_layers"], _window(keys)
    pattern = "attention.sliding_window_pattern"
    if isinstance(keys.values.get(pattern), list):
        sliding = keys.array(pattern, bool, layers)
    else:
        sliding = [(layer + 1) % keys.size(pattern, 6) > 0 for layer in range(layers)]
    # GGUF does not store the scale of attention. Only the largest model has one of its own.
    even_share = config["hidden_size"] // config["num_attention_heads"]
    return {
        "query_pre_attn_scalar": even_share if layers == _GEMMA_27B_LAYERS else config["head_dim"],
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10000),
        "sliding_window": window,
        "layer_types": [
            "sliding_attention" if window and slides else "full_attention" for slides in sliding
        ],
    }


def _window(keys: Metadata) -> int | None:
    key = "attention.sliding_window"
    return keys.size(key) if keys.values.get(key) else None


def _original_positions(keys: Metadata) -> int:
    return keys.size("rope.scaling.original_context_length", keys.size("context_length"))


def _rope_scaling(keys: Metadata, tensors: Mapping[str, Tensor], pairs: int) -> Config | None:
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
    if factor == 1:
        return None
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    scaling = {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": _original_positions(keys),
        "truncate": keys.flag("rope.scaling.yarn_truncate", True),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
    }
    if "rope.scaling.yarn_attn_factor" in keys:
        scaling["attention_factor"] = keys.number("rope.scaling.yarn_attn_factor")
    return scaling


def _stored_divisors(keys: Metadata, tensors: Mapping[str, Tensor], pairs: int) -> Config:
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
        "original_max_position_embeddings": _original_positions(keys),
    }
