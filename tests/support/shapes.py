"""Tiny models that between them take every path through the kernels."""

SHAPES = {
    "llama": {},
    "llama-odd": {  # No size is a multiple of a vector's width.
        "hidden": 54,
        "heads": 6,
        "kv_heads": 2,
        "head_dim": 10,
        "intermediate": 77,
        "vocab_padding": 5,
        "layers": 3,
        "dtype": "f16",
        "tied": False,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "llama-wide": {  # Heads of several panels, all on one KV head.
        "hidden": 129,
        "heads": 3,
        "kv_heads": 1,
        "head_dim": 80,
        "intermediate": 200,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "llama-deep": {"hidden": 264, "intermediate": 530, "layers": 1},  # Sums of several runs.
    "gpt2-odd": {"family": "gpt2", "dtype": "f32", "hidden": 39, "heads": 3, "intermediate": 67},
}
