"""What a missing key of an architecture means, and which keys may stay unread.

A file is read whole or refused: an unknown key may change what the model computes.
"""

import re
from collections.abc import Mapping

from kvgrove.checkpoint.gguf.metadata import Metadata

_GEMMA = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
# The published models' values, by architecture. Where those differ, the key is required.
DEFAULTS: Mapping[str, Mapping[str, object]] = {
    "gemma3": _GEMMA,
    "gemma4": {**_GEMMA, "final_logit_softcapping": 30},
    "gpt-oss": {
        "attention.sliding_window": 128,
        "rope.freq_base": 1.5e5,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32,
        "rope.scaling.original_context_length": 4096,
        "rope.scaling.yarn_truncate": False,
    },
    "lfm2": {"rope.freq_base": 1e6},
    "llama": {"rope.freq_base": 1e4},  # Files of Llama 1 and 2 lack it.
    "phi3": {"rope.freq_base": 1e4, "rope.scaling.original_context_length": 4096},
    "qwen2": {"rope.freq_base": 1e6},
}

_HARMLESS = re.compile(
    r"""
    # Images and sound. For text, all axes of a multimodal RoPE hold the same position.
      (vision|audio|mm)\..+ | (image|video|audio|vision_start|vision_end)_token_(id|index)
    | spatial_merge_size | n_deepstack_layers | deepstack_mapping
    | (rope\.)?mrope_(sections?|interleaved) | rope\.(dimension_sections|section_order)
    # Sizes of tensors. Each tensor's own name and shape are checked.
    | vocab_size | (expert_(shared_)?)?feed_forward_length
    | attention\.(head_dim|value_length|value_length_swa)
    | ssm\.(conv_kernel|group_count|inner_size|state_size|time_step_rank)
    # These are read whenever the RoPE has a use for them.
    | rope\.scaling\.(factor|original_context_length|yarn_(beta_fast|beta_slow|truncate))
    # llama.cpp ignores these for our architectures. Converters copy them from unused fields.
    | attention\.layer_norm_epsilon | pooling_type | rope\.scaling\.(finetuned|yarn_attn_factor)
    | tensor_data_layout | use_parallel_residual
    """,
    re.VERBOSE,
)
# The values at which an unread key changes nothing.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_gating_func": (1,),  # Softmax.
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_used_count": (0,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "rope.scaling.mscale": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": (0,),
}


def refuse_unread(keys: Metadata) -> None:
    """Raise ModelError for a key that nothing has read and that is not known to be harmless."""
    for key, value in keys.values.items():
        if key in keys.read or _HARMLESS.fullmatch(key) or value in _NEUTRAL.get(key, ()):
            continue
        raise keys.unsupported(f"{keys.prefix}{key[:200]} = {str(value)[:40]}")
