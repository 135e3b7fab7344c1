"""From a GGUF file's metadata to the `config.json` of the same model."""

from collections.abc import Callable, Mapping
from typing import Any

from kvgrove.checkpoint.gguf import rope
from kvgrove.checkpoint.gguf.metadata import Metadata
from kvgrove.checkpoint.tensor import Tensor

Config = dict[str, Any]
Tensors = Mapping[str, Tensor]

_MOST_BLOCKS = 4096
# The families whose RoPE may turn only part of a head, and the part that it usually turns.
_PARTIAL_ROPE = {"phi3": 1, "qwen3_5_text": 0.25, "qwen3_5_moe_text": 0.25, "qwen3_next": 0.25}
_HYBRIDS = ("lfm2", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_ROPE_FACTORS = {"gemma3_text": 8}
_GEMMA_27B_LAYERS = 62
_EMBEDDING = "model.embed_tokens.weight"


def layer_count(keys: Metadata) -> int:
    """The number of layers that run. Any later blocks predict further tokens."""
    blocks = keys.size("block_count", most=_MOST_BLOCKS)
    return blocks - keys.size("nextn_predict_layers", 0, blocks - 1, least=0)


def head_size(keys: Metadata) -> int:
    even_share = keys.size("embedding_length") // _uniform(keys, "attention.head_count")
    return keys.size("attention.key_length", even_share)


def read_config(model_type: str, keys: Metadata, tensors: Tensors) -> Config:
    """The config that the architecture's `keys` describe. `tensors` have transformers' names."""
    if _EMBEDDING not in tensors:
        raise keys.damaged("it has no tensor token_embd.weight")
    hidden, heads = keys.size("embedding_length"), _uniform(keys, "attention.head_count")
    head_dim = head_size(keys)
    usual_rotary = int(head_dim * _PARTIAL_ROPE.get(model_type, 1))
    rotary = keys.size("rope.dimension_count", usual_rotary, most=head_dim)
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
        "rope_theta": keys.number("rope.freq_base"),
    }
    if model_type == "gemma4_text":
        return config | _gemma4(keys, config, tensors)
    usual_factor = _ROPE_FACTORS.get(model_type)
    config["rope_scaling"] = rope.read_scaling(keys, tensors, rotary // 2, usual_factor)
    if model_type not in ("lfm2", "qwen3_5_moe_text"):
        config["intermediate_size"] = _uniform(keys, "feed_forward_length")
    if model_type in _HYBRIDS:  # A recurrent layer may be listed with no heads.
        config["num_key_value_heads"] = max(_by_layer(keys, "attention.head_count_kv"))
    else:
        config["num_key_value_heads"] = _uniform(keys, "attention.head_count_kv", heads)
    for read in _OWN_FIELDS.get(model_type, ()):
        config |= read(keys, config, tensors)
    return config


def _gemma3(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    # GGUF does not store the scale of attention. Only the largest model has one of its own.
    is_largest = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    even_share = config["hidden_size"] // config["num_attention_heads"]
    if (config["rope_scaling"] or {}).get("rope_type") != "yarn":
        # Only offshoots with YaRN have no window, and Gemma's own differ in its size.
        keys.size("attention.sliding_window", least=0)
    return _windows(keys, period=6) | {
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
        "query_pre_attn_scalar": even_share if is_largest else config["head_dim"],
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10000),
    }


def _gemma4(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    fields, local_dim = _windows(keys, period=6), keys.size("attention.key_length_swa")
    if keys.size("rope.dimension_count_swa", local_dim) != local_dim:
        raise keys.unsupported("a rope.dimension_count_swa below the size of a head")
    slides = [kind == "sliding_attention" for kind in fields["layer_types"]]
    if not fields["sliding_window"]:
        raise keys.wrong("attention.sliding_window", "positive")
    if slides[-1]:
        raise keys.unsupported("an attention.sliding_window_pattern whose last layer slides")
    kv_heads = _by_layer(keys, "attention.head_count_kv", config["num_attention_heads"])
    inputs = tensors.get("model.embed_tokens_per_layer.weight")
    # The small models have both inputs for each layer and shared layers. The large have neither.
    usual = None if inputs else 0
    shared = keys.size("attention.shared_kv_layers", usual, len(slides) - 1, least=0)
    inner, own = _by_layer(keys, "feed_forward_length"), len(slides) - shared
    first_global = f"model.layers.{slides.index(False)}.self_attn"
    input_size = keys.size("embedding_length_per_layer_input", usual, least=0)
    fields |= {
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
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
        "hidden_size_per_layer_input": input_size,
        "vocab_size_per_layer_input": inputs.shape[0] if inputs else None,
    }
    if "model.layers.0.router.proj.weight" in tensors:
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
    return fields


def _granite(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    if not keys.flag("rope.scaling.finetuned", True):  # Here this key switches RoPE off.
        raise keys.unsupported("rope.scaling.finetuned = False")
    return {
        "attention_multiplier": keys.number("attention.scale"),
        "embedding_multiplier": keys.number("embedding_scale"),
        "residual_multiplier": keys.number("residual_scale"),
        "logits_scaling": keys.number("logit_scale"),
    }


def _lfm2(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    kv_heads = _by_layer(keys, "attention.head_count_kv")
    # Ollama's feed_forward_length may be the config's, before LFM2 adjusts it.
    gate = tensors.get("model.layers.0.feed_forward.w1.weight")
    return {
        "intermediate_size": gate.shape[0] if gate else _uniform(keys, "feed_forward_length"),
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def _ministral3(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    """Ministral 3 has YaRN without its gain, and queries that grow. Mistral Small has neither."""
    scaling = config["rope_scaling"] or {"rope_type": "default"}
    is_yarn, key = scaling["rope_type"] == "yarn", "rope.scaling.yarn_log_multiplier"
    drops_gain = is_yarn and keys.get(key) != 0
    if drops_gain:
        if "attention_factor" in scaling:
            raise keys.unsupported(f"rope.scaling.attn_factor together with {key}")
        scaling |= {"mscale": 1, "mscale_all_dim": keys.number(key, 1)}
    growth = keys.get("attention.temperature_scale", 0.1 if drops_gain else None)
    if is_yarn or growth:
        original = keys.size("rope.scaling.original_context_length")
        scaling |= {"llama_4_scaling_beta": growth, "original_max_position_embeddings": original}
    return {"rope_scaling": scaling}


def _phi3(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    original = rope.original_positions(keys)
    return {"original_max_position_embeddings": original, "sliding_window": _window(keys)}


def _smollm3(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    key = "attention.rope_pattern"
    if key not in keys or (turns := _flags(keys, key)) == _all_but_every(4, keys):
        return {}  # The family's default, which has one fingerprint with the key and without.
    return {"no_rope_layers": list(map(int, turns))}


def _delta_net(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    recurrent = _all_but_every(keys.size("full_attention_interval", 4), keys)
    if "attention.recurrent_layers" in keys:
        recurrent = _flags(keys, "attention.recurrent_layers")
    elif 0 in (kv_heads := _by_layer(keys, "attention.head_count_kv")):
        recurrent = [not heads for heads in kv_heads]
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
    stacks = (tensor for name, tensor in tensors.items() if name.endswith("experts.down_proj"))
    stored_inner = next((tensor.shape[-1] for tensor in stacks), None)
    return {
        "num_experts": count,
        "num_local_experts": count,
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": _uniform(keys, "expert_feed_forward_length", stored_inner),
        "shared_expert_intermediate_size": shared,
        "mlp_only_layers": [i for i in layers if f"model.layers.{i}.mlp.up_proj.weight" in tensors],
    }


def _qwen_experts(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    # Only Ollama has a key for this.
    return _experts(keys, config, tensors) | {"norm_topk_prob": keys.flag("norm_top_k_prob", True)}


_OWN_FIELDS: dict[str, tuple[Callable[[Metadata, Config, Tensors], Config], ...]] = {
    "gemma3_text": (_gemma3,),
    "gpt_oss": (_gpt_oss, _experts),
    "granite": (_granite,),
    "granitemoe": (_granite, _experts),
    "lfm2": (_lfm2,),
    "ministral3": (_ministral3,),
    "phi3": (_phi3,),
    "qwen3_5_moe_text": (_delta_net, _qwen_experts),
    "qwen3_5_text": (_delta_net,),
    "qwen3_moe": (_qwen_experts,),
    "qwen3_next": (_delta_net, _qwen_experts),
    "smollm3": (_smollm3,),
}


def _windows(keys: Metadata, period: int) -> Config:
    window, pattern = _window(keys), "attention.sliding_window_pattern"
    if isinstance(keys.get(pattern), list):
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
    if isinstance(keys.get(key), list):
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
