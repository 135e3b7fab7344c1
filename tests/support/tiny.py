"""Tiny random models whose files are the same bytes on every machine.

Golden hashes and stored fixtures rest on these bytes: add options, but never change what an
existing set of options writes. Weights have a scale of 0.2, because at the usual 0.02 attention is
nearly uniform and a broken cache would pass.
"""

import hashlib
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tests.support.tiny_tokenizer import CHAT_TEMPLATE, CONTROL_TOKENS, tokenizer_json

VOCAB_SIZE = 448


@dataclass(frozen=True)
class Tiny:
    """The options of `write_tiny`."""

    family: str = "llama"  # or "gpt2"
    seed: int = 0
    layers: int = 2
    hidden: int = 64
    heads: int = 4
    kv_heads: int = 2  # Llama only
    head_dim: int | None = None  # Llama only; None is hidden / heads
    intermediate: int = 96
    positions: int | None = None  # None is 8,192 for Llama and 1,024 for GPT-2
    vocab: int = VOCAB_SIZE  # the tokenizer's size
    vocab_padding: int = 0  # rows of the model that the tokenizer lacks
    dtype: str = "bf16"  # or "f16", "f32"
    coarse: bool = False  # only values that every dtype holds, so all three are one model
    tied: bool = True
    attention_bias: bool = False  # Llama only
    mlp_bias: bool = False  # Llama only
    shards: int = 1
    name_prefix: str = ""  # GPT-2 only: "" or "transformer."
    rope_form: str = "rope_scaling"  # or "rope_parameters"
    rope_theta: float = 10000.0
    rope_scaling: dict | None = None
    eos: int | list[int] = 2  # the first goes in config.json, all in generation_config.json
    add_bos: bool = False
    chat_template: str | None = CHAT_TEMPLATE
    config: dict = field(default_factory=dict)  # overrides entries of config.json


def write_tiny(folder, *, edit=None, **options):
    """Write a model with the options of `Tiny` into `folder`, and return the folder.

    `edit(weights)` may change, add or delete float32 arrays before they are stored.
    """
    tiny, folder = Tiny(**options), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config, shapes = {"llama": _llama, "gpt2": _gpt2}[tiny.family](tiny)
    if not tiny.tied:
        shapes["lm_head.weight"] = (tiny.vocab + tiny.vocab_padding, tiny.hidden)
    weights = {name: _weight(tiny, name, shape) for name, shape in shapes.items()}
    if edit:
        edit(weights)
    _write_shards(folder, weights, tiny)
    _write_json(folder / "config.json", {**_shared_config(tiny), **config, **tiny.config})
    _write_json(folder / "generation_config.json", {"eos_token_id": tiny.eos})
    _write_json(folder / "tokenizer.json", tokenizer_json(tiny.vocab, tiny.add_bos))
    _write_json(folder / "tokenizer_config.json", _tokenizer_config(tiny))
    return folder


def random_ids(count, seed=0, vocab=VOCAB_SIZE):
    """`count` ids without control tokens. A longer list of one seed begins with the shorter."""
    skipped = len(CONTROL_TOKENS)
    return (skipped + _hashed_words(f"ids {seed}", count) % (vocab - skipped)).tolist()


def write_safetensors(path, weights, dtype):
    """Store float32 arrays as `dtype`. The safetensors package cannot write bf16 from NumPy."""
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in weights.items():
        values = np.ascontiguousarray(values, "<f4")
        if dtype == "bf16":
            stored = (values.view("<u4") >> 16).astype("<u2")
        else:
            stored = values.astype({"f16": "<f2", "f32": "<f4"}[dtype])
        span = [len(data), len(data) + stored.nbytes]
        header[name] = {"dtype": dtype.upper(), "shape": values.shape, "data_offsets": span}
        data += stored.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


def _hashed_words(key, count):
    return np.frombuffer(hashlib.shake_256(key.encode()).digest(4 * count), "<u4").astype(np.int64)


def _weight(tiny, name, shape):
    """Uniform in about ±0.35. Integers over a power of two, so no step rounds."""
    key = name.removeprefix(tiny.name_prefix)
    bits = 7 if tiny.coarse else 23
    reach = 45 << (bits - 7)
    steps = _hashed_words(f"{tiny.seed} {key}", math.prod(shape)) % (2 * reach + 1) - reach
    if len(shape) == 1 and name.endswith("weight"):  # A norm's gain lies around 1.
        steps += 1 << bits
    return (steps / (1 << bits)).astype(np.float32).reshape(shape)


def _shared_config(tiny):
    return {
        "vocab_size": tiny.vocab + tiny.vocab_padding,
        "tie_word_embeddings": tiny.tied,
        "torch_dtype": {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}[tiny.dtype],
        "bos_token_id": 1,
        "eos_token_id": tiny.eos if isinstance(tiny.eos, int) else tiny.eos[0],
    }


def _llama(tiny):
    head_dim = tiny.head_dim or tiny.hidden // tiny.heads
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": tiny.layers,
        "hidden_size": tiny.hidden,
        "intermediate_size": tiny.intermediate,
        "num_attention_heads": tiny.heads,
        "num_key_value_heads": tiny.kv_heads,
        "max_position_embeddings": tiny.positions or 8192,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "attention_bias": tiny.attention_bias,
        "mlp_bias": tiny.mlp_bias,
    }
    if tiny.head_dim:
        config["head_dim"] = tiny.head_dim
    if tiny.rope_form == "rope_parameters":
        scaling = tiny.rope_scaling or {"rope_type": "default"}
        config["rope_parameters"] = {**scaling, "rope_theta": tiny.rope_theta}
    else:
        config |= {"rope_theta": tiny.rope_theta, "rope_scaling": tiny.rope_scaling}
    linears = {  # (outputs, inputs, has a bias)
        "self_attn.q_proj": (tiny.heads * head_dim, tiny.hidden, tiny.attention_bias),
        "self_attn.k_proj": (tiny.kv_heads * head_dim, tiny.hidden, tiny.attention_bias),
        "self_attn.v_proj": (tiny.kv_heads * head_dim, tiny.hidden, tiny.attention_bias),
        "self_attn.o_proj": (tiny.hidden, tiny.heads * head_dim, tiny.attention_bias),
        "mlp.gate_proj": (tiny.intermediate, tiny.hidden, tiny.mlp_bias),
        "mlp.up_proj": (tiny.intermediate, tiny.hidden, tiny.mlp_bias),
        "mlp.down_proj": (tiny.hidden, tiny.intermediate, tiny.mlp_bias),
    }
    shapes = {"model.embed_tokens.weight": (tiny.vocab + tiny.vocab_padding, tiny.hidden)}
    for layer in range(tiny.layers):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{layer}.{norm}.weight"] = (tiny.hidden,)
        for name, (outputs, inputs, has_bias) in linears.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = (outputs, inputs)
            if has_bias:
                shapes[f"model.layers.{layer}.{name}.bias"] = (outputs,)
    shapes["model.norm.weight"] = (tiny.hidden,)
    return config, shapes


def _gpt2(tiny):
    positions = tiny.positions or 1024
    config = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_layer": tiny.layers,
        "n_embd": tiny.hidden,
        "n_inner": tiny.intermediate,
        "n_head": tiny.heads,
        "n_positions": positions,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
    }
    block = {  # GPT-2 stores a matrix as (inputs, outputs).
        "ln_1": (tiny.hidden,),
        "attn.c_attn": (tiny.hidden, 3 * tiny.hidden),
        "attn.c_proj": (tiny.hidden, tiny.hidden),
        "ln_2": (tiny.hidden,),
        "mlp.c_fc": (tiny.hidden, tiny.intermediate),
        "mlp.c_proj": (tiny.intermediate, tiny.hidden),
    }
    parts = {f"h.{layer}.{name}": block[name] for layer in range(tiny.layers) for name in block}
    shapes = {
        "wte.weight": (tiny.vocab + tiny.vocab_padding, tiny.hidden),
        "wpe.weight": (positions, tiny.hidden),
    }
    for name, shape in {**parts, "ln_f": (tiny.hidden,)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return config, {tiny.name_prefix + name: shape for name, shape in shapes.items()}


def _tokenizer_config(tiny):
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": CONTROL_TOKENS[1],
        "eos_token": CONTROL_TOKENS[2],
        "pad_token": CONTROL_TOKENS[2],
    }
    if tiny.chat_template is not None:
        config["chat_template"] = tiny.chat_template
    return config


def _write_shards(folder, weights, tiny):
    if tiny.shards == 1:
        write_safetensors(folder / "model.safetensors", weights, tiny.dtype)
        return
    weight_map = {}
    for shard in range(tiny.shards):
        file = f"model-{shard + 1:05}-of-{tiny.shards:05}.safetensors"
        names = list(weights)[shard :: tiny.shards]
        write_safetensors(folder / file, {name: weights[name] for name in names}, tiny.dtype)
        weight_map |= dict.fromkeys(names, file)
    _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def _write_json(path, content):
    path.write_bytes(json.dumps(content, indent=1).encode())
