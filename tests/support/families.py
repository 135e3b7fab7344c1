"""Tiny random models of each native family, built and saved by transformers."""

import json

from tests.support.tiny import VOCAB_SIZE, write_tiny

WINDOW = 40  # Not a multiple of a page.
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW}

# Each sets what its family adds to Llama.
FAMILIES = {
    "qwen2": {**_SLIDING, "max_window_layers": 1},
    "qwen3": {"head_dim": 24, "attention_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": WINDOW, "head_dim": 32},
    "gemma3_text": {
        "head_dim": 256,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "query_pre_attn_scalar": 100,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {"sliding_window": 270, "partial_rotary_factor": 0.75, "intermediate_size": 88},
    "smollm3": {**_SLIDING, "no_rope_layer_interval": 2},
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
        "mlp_bias": True,
    },
    "olmo2": {"head_dim": 20},
}


def write_family(folder, family, **fields):
    """Save a bf16 model with the tiny tokenizer into `folder`, and return the folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    fields = json.loads(json.dumps({**_SIZES, **FAMILIES.get(family, {}), **fields}))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = 0.2 * torch.randn(weight.shape, generator=generator)
            weight.copy_(noise + weight if "norm" in name else noise)
    write_tiny(folder)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def float32_model(folder):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logits_of(model, ids, last=0):
    """Every position's logits, or the `last` ones'."""
    import torch

    with torch.inference_mode():
        tokens = torch.tensor([ids], device=model.device)
        return model(tokens, use_cache=False, logits_to_keep=last).logits[0].float().cpu().numpy()


def assert_close(ours, theirs):
    """Within what 16-bit keys and values cost. A wrong op is off by a hundred times more."""
    assert ours.shape == theirs.shape
    assert abs(ours - theirs).mean() < 0.002 * theirs.std()
    assert abs(ours - theirs).max() < 0.05 * theirs.std()
