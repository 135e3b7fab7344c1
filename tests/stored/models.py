"""The tiny models that the stored samples were made from. Each takes a folder to write into."""

import json

import numpy as np

from tests.support.gguf_files import with_keys, write_gguf
from tests.support.tiny import write_tiny

_TIED = {"tied": False, "config": {"tie_word_embeddings": True}}


def windowed(folder):
    config = {"model_type": "mistral", "sliding_window": 8}
    return write_tiny(folder, layers=1, kv_heads=1, config=config)


def copied_head(folder):
    def copy(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]

    return write_tiny(folder, edit=copy, **_TIED)


def moved(folder):
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096}
    rope |= {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1}
    config = {"model_type": "ministral3", "rope_parameters": rope}
    return write_tiny(folder, head_dim=16, rope_form="rope_parameters", config=config)


def granite_experts(folder, **options):
    def add_experts(weights):
        for layer in (f"model.layers.{index}" for index in range(2)):
            gate, up, down = (
                weights.pop(f"{layer}.mlp.{x}_proj.weight") for x in ("gate", "up", "down")
            )
            module = f"{layer}.block_sparse_moe"
            weights[f"{module}.router.layer.weight"] = gate[:3]
            weights[f"{module}.input_linear.weight"] = np.vstack([gate, up]).reshape(3, 64, 64)
            weights[f"{module}.output_linear.weight"] = down.reshape(3, 64, 32)

    config = {"model_type": "granitemoe", "num_local_experts": 3, "intermediate_size": 32}
    return write_tiny(folder, edit=add_experts, config=config, **options)


def ministral(folder, **options):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    scaling |= {"llama_4_scaling_beta": 0.1}
    config = {"model_type": "ministral3"}
    return write_tiny(folder, head_dim=16, rope_scaling=scaling, config=config, **options)


def own_head(folder, **options):
    return write_tiny(folder, tied=False, config={"tie_word_embeddings": True}, **options)


def yarn_attn_factor(folder, **options):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    edit = with_keys({"llama.rope.scaling.yarn_attn_factor": 0.875})
    write_gguf(
        folder / "model.gguf", write_tiny(folder, rope_scaling=scaling, **options), edit=edit
    )
    return folder / "model.gguf"


def gpt2_heads_alias(folder, **options):
    return write_tiny(folder, family="gpt2", config={"num_attention_heads": 2}, **options)


def gpt2_layers_alias(folder, **options):
    return write_tiny(folder, family="gpt2", config={"num_hidden_layers": 1}, **options)


def rope_pattern(folder, **options):
    write_tiny(folder, config={"model_type": "smollm3"}, **options)
    edit = with_keys({"smollm3.attention.rope_pattern": [True, False]})
    write_gguf(folder / "model.gguf", folder, edit=edit)
    return folder / "model.gguf"


def both_rope_forms(folder, wrapped=False, **options):
    def add_norms(weights):
        for layer in (f"model.layers.{index}" for index in range(2)):
            gain = weights[f"{layer}.input_layernorm.weight"]
            for name in ("pre_feedforward_layernorm", "post_feedforward_layernorm"):
                weights[f"{layer}.{name}.weight"] = gain
            for name in ("q_norm", "k_norm"):
                weights[f"{layer}.self_attn.{name}.weight"] = gain[:16]

    thetas = {"full_attention": {"rope_theta": 3e5}, "sliding_attention": {"rope_theta": 2e4}}
    config = {"model_type": "gemma3_text", "sliding_window_pattern": 2, "rope_parameters": thetas}
    scaling = {"rope_type": "linear", "factor": 2.0}
    write_tiny(folder, edit=add_norms, head_dim=16, rope_scaling=scaling, config=config, **options)
    if wrapped:
        path = folder / "config.json"
        text = json.loads(path.read_bytes())
        path.write_text(json.dumps({"model_type": "gemma3", "text_config": text}), "utf-8")
    return folder


def both_rope_forms_wrapped(folder, **options):
    return both_rope_forms(folder, wrapped=True, **options)
