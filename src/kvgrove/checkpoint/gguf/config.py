"""From a GGUF file's metadata to the `config.json` of the same model."""

from collections.abc import Callable, Mapping
from typing import Any

from kvgrove.checkpoint.gguf import rope
from kvgrove.checkpoint.gguf.metadata import Metadata
from kvgrove.checkpoint.tensor import Tensor

Config = dict[str, Any]
Tensors = Mapping[str, Tensor]

_SOFTMAX = 1
_MOST_BLOCKS = 4096
# Keys that would change the forward pass: the value at which they do not, and the model types
# that read them.
_NEUTRAL: dict[str, tuple[object, tuple[str, ...]]] = {
    "attention.causal": (True, ()),
    "attention.clamp_kqv": (0, ()),
    "attention.max_alibi_bias": (0, ()),
    "attention.temperature_scale": (0, ("ministral3",)),
    "attn_logit_softcapping": (0, ()),
    "expert_count": (
        0,
        ("gemma4_text", "gpt_oss", "granitemoe", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next"),
    ),
    "expert_gating_func": (_SOFTMAX, ()),
    "final_logit_softcapping": (0, ("gemma3_text", "gemma4_text")),
    "rope.scaling.yarn_log_multiplier": (0, ("ministral3",)),
}
_PARTIAL_ROPE = ("phi3", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_GEMMA_27B_LAYERS = 62
_EMBEDDING = "model.embed_tokens.weight"


def check_features(model_type: str, keys: Metadata) -> None:
    """Refuse a file with a key that changes the forward pass and is not read."""
    neutral = {
        key: value for key, (value, readers) in _NEUTRAL.items() if model_type not in readers
    }
    if model_type in ("olmo2", "lfm2"):  # Later models with windows are filed under these names.
        neutral["attention.sliding_window"] = 0
    if model_type in ("granite", "granitemoe"):  # Where this key switches RoPE off.
        neutral["rope.scaling.finetuned"] = True
    for key, value in neutral.items():
        if keys.values.get(key, value) != value:
            raise keys.unsupported(f"{key} = {str(keys.values[key])[:40]}")


def layer_count(keys: Metadata) -> int:
    """The blocks after these predict further tokens, and are not run."""
    blocks = keys.size("block_count", most=_MOST_BLOCKS)
    return blocks - keys.size("nextn_predict_layers", 0, blocks - 1, least=0)


def head_size(keys: Metadata) -> int:
    even_share = keys.size("embedding_length") // _uniform(keys, "attention.head_count")
    return keys.size("attention.key_length", even_share)


def read_config(model_type: str, keys: Metadata, tensors: Tensors) -> Config:
    """`keys` are the architecture's own, and `tensors` have their names in transformers."""
    if _EMBEDDING not in tensors:
        raise keys.damaged("it has no tensor token_embd.weight")
    hidden, heads = keys.size("embedding_length"), _uniform(keys, "attention.head_count")
    head_dim = head_size(keys)
    rotary = keys.size("rope.dimension_count", head_dim, most=head_dim)
    if rotary != head_dim and model_type not in _PARTIAL_ROPE:
        raise keys.unsupported(f"RoPE on {rotary} of a head's {head_dim} dimensions")
    biases = [name for name in tensors if name.endswith(".bias")]
    config: Config = {
        "model_type": model_type,
        "vocab_size": tensors[_EMBEDDING].shape[0],
        "tie_word_embeddings": "lm_head.weight" not in tensors,
        "num_hidden_layers": layer_count(keys),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "partial_rotary_factor": rotary / head_dim,
        "attention_bias": any(".self_attn." in name for name in biases),
        "mlp_bias": any(".mlp." in name and "router" not in name for name in biases),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": keys.size("context_length"),
        "rope_theta": keys.number("rope.freq_base", 10000),
        "final_logit_softcapping": keys.values.get("final_logit_softcapping"),
    }
    if model_type == "gemma4_text":
        return config | _gemma4(keys, config, tensors)
    config["rope_scaling"] = rope.read_scaling(keys, tensors, rotary // 2)
    if model_type != "qwen3_5_moe_text":
        config["intermediate_size"] = _uniform(keys, "feed_forward_length")
    if model_type != "lfm2":
        config["num_key_value_heads"] = _uniform(keys, "attention.head_count_kv", heads)
    for read in _OWN_FIELDS.get(model_type, ()):
        config |= read(keys, config, tensors)
    return config


def _gemma3(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    # GGUF does not store the scale of attention. Only the largest model has one of its own.
    is_largest = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    even_share = config["hidden_size"] // config["num_attention_heads"]
    return _windows(keys, period=6) | {
        "query_pre_attn_scalar": even_share if is_largest else config["head_dim"],
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10000),
    }


def _gemma4(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    fields, local_dim = _windows(keys, period=6), keys.size("attention.key_length_swa")
    if keys.size("rope.dimension_count_swa", local_dim) != local_dim:
        raise keys.unsupported("a rope.dimension_count_swa below the size of a head")
    slides = [kind == "sliding_attention" for kind in fields["layer_types"]]
    if slides[-1]:
        raise keys.unsupported("an attention.sliding_window_pattern whose last layer slides")
    kv_heads = _by_layer(keys, "attention.head_count_kv", config["num_attention_heads"])
    shared = keys.size("attention.shared_kv_layers", 0, len(slides) - 1, least=0)
    inner, own = _by_layer(keys, "feed_forward_length"), len(slides) - shared
    first_global = f"model.layers.{slides.index(False)}.self_attn"
    inputs = tensors.get("model.embed_tokens_per_layer.weight")
    fields |= {
        "num_key_value_heads": kv_heads[-1],
        "per_layer_config": {
            layer: {"num_key_value_heads": heads} | ({"head_dim": local_dim} if local else {})
            for layer, (heads, local) in enumerate(zip(kv_heads, slides, strict=True))
        },
        "rope_parameters": {
            "full_attention": rope.read_proportional(keys, tensors, config["head_dim"] // 2),
            "sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", 10000)},
        },
        "attention_k_eq_v": f"{first_global}.v_proj.weight" not in tensors,
        "num_kv_shared_layers": shared,
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[own:] == [2 * inner[0]] * shared and shared > 0,
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": inputs.shape[0] if inputs else None,
    }
    if keys.values.get("expert_count"):
        experts = _experts(keys, config, tensors)
        fields |= experts | {
            "enable_moe_block": True,
            "top_k_experts": experts["num_experts_per_tok"],
        }
    return fields


def _gpt_oss(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    fields = _windows(keys, period=2)
    if keys.number("rope.freq_base_swa", config["rope_theta"]) != config["rope_theta"]:
        raise keys.unsupported("a rope.freq_base_swa that differs from rope.freq_base")
    scaling = config["rope_scaling"] or {"rope_type": "default"}
    # Files from before this key have the published models' setting.
    return fields | {
        "rope_scaling": scaling | {"truncate": keys.flag("rope.scaling.yarn_truncate", False)}
    }


def _granite(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    return {
        "attention_multiplier": keys.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": keys.number("embedding_scale", 1),
        "residual_multiplier": keys.number("residual_scale", 1),
        "logits_scaling": keys.number("logit_scale"),
    }


def _lfm2(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    kv_heads = _by_layer(keys, "attention.head_count_kv")
    return {
        "num_key_value_heads": max(kv_heads),
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def _ministral3(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    growth = {
        "llama_4_scaling_beta": keys.values.get("attention.temperature_scale"),
        "original_max_position_embeddings": rope.original_positions(keys),
    }
    return {"rope_scaling": (config["rope_scaling"] or {"rope_type": "default"}) | growth}


def _phi3(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    original = rope.original_positions(keys)
    return {"original_max_position_embeddings": original, "sliding_window": _window(keys)}


def _smollm3(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    key = "attention.rope_pattern"
    return {"no_rope_layers": list(map(int, _flags(keys, key)))} if key in keys else {}


def _delta_net(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    recurrent = _all_but_every(keys.size("full_attention_interval", 4), keys)
    if "attention.recurrent_layers" in keys:
        recurrent = _flags(keys, "attention.recurrent_layers")
    value_heads = keys.size("ssm.time_step_rank")
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
    }


def _experts(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    layers, count = range(config["num_hidden_layers"]), keys.size("expert_count")
    shared = keys.size("expert_shared_feed_forward_length", 0, least=0)
    return {
        "num_experts": count,
        "num_local_experts": count,
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": _uniform(
            keys, "expert_feed_forward_length", config.get("intermediate_size")
        ),
        "shared_expert_intermediate_size": shared,
        "norm_topk_prob": True,  # GGUF has no key for it.
        "mlp_only_layers": [i for i in layers if f"model.layers.{i}.mlp.up_proj.weight" in tensors],
    }


_OWN_FIELDS: dict[str, tuple[Callable[[Metadata, Config, Tensors], Config], ...]] = {
    "gemma3_text": (_gemma3,),
    "gpt_oss": (_gpt_oss, _experts),
    "granite": (_granite,),
    "granitemoe": (_granite, _experts),
    "lfm2": (_lfm2,),
    "ministral3": (_ministral3,),
    "phi3": (_phi3,),
    "qwen3_5_moe_text": (_delta_net, _experts),
    "qwen3_5_text": (_delta_net,),
    "qwen3_moe": (_experts,),
    "qwen3_next": (_delta_net, _experts),
    "smollm3": (_smollm3,),
}


def _windows(keys: Metadata, period: int) -> Config:
    window, pattern = _window(keys), "attention.sliding_window_pattern"
    if isinstance(keys.values.get(pattern), list):
        sliding = _flags(keys, pattern)
    else:
        sliding = _all_but_every(keys.size(pattern, period), keys)
    kinds = ["sliding_attention" if window and slides else "full_attention" for slides in sliding]
    return {"sliding_window": window, "layer_types": kinds}


def _window(keys: Metadata) -> int | None:
    return keys.size("attention.sliding_window", 0, least=0) or None


def _all_but_every(period: int, keys: Metadata) -> list[bool]:
    return [(layer + 1) % period > 0 for layer in range(layer_count(keys))]


def _flags(keys: Metadata, key: str) -> list[bool]:
    return keys.array(key, bool, keys.size("block_count"))[: layer_count(keys)]


def _by_layer(keys: Metadata, key: str, default: int | None = None) -> list[int]:
    """A size that is stored once, or for each block."""
    if isinstance(keys.values.get(key), list):
        return keys.array(key, int, keys.size("block_count"))[: layer_count(keys)]
    return [keys.size(key, default)] * layer_count(keys)


def _uniform(keys: Metadata, key: str, default: int | None = None) -> int:
    """A size that this family has once, though a file may repeat it for each block."""
    first, *others = _by_layer(keys, key, default)
    if any(size != first for size in others):
        raise keys.unsupported(f"{key} with sizes that differ by layer")
    if first < 1:
        raise keys.wrong(key, "positive")
    return first
