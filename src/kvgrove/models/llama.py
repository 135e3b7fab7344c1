"""The Llama family, SmolLM2 among it."""

import math
from collections.abc import Container, Mapping
from typing import Any

from kvgrove.models import ops
from kvgrove.models.ops import LOGITS, RESIDUAL, Matrix, Op, Vector
from kvgrove.models.rope import read_rope
from kvgrove.models.settings import Settings


def build(
    config: Settings, tensors: Container[str], rope_scaling: Mapping[str, Any] | None
) -> ops.Model:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = config.size("num_attention_heads", most=1024)
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", hidden // heads)
    vocab = config.size("vocab_size", most=2**24)
    epsilon = config.number("rms_norm_eps", 1e-6)
    activation = config.activation("hidden_act", "silu")
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if head_dim % 2:
        raise config.wrong("head_dim", "even")
    rope = read_rope(config, head_dim, rope_scaling)
    root = "" if "embed_tokens.weight" in tensors else "model."

    def norm(name: str) -> Op:
        return ops.Norm(RESIDUAL, "normed", Vector(f"{name}.weight", hidden), epsilon)

    def linear(source: str, output: str, parts: dict[str, int], depth: int, bias: bool) -> Op:
        gated = output == "inner"
        weights = tuple((f"{name}.weight", size) for name, size in parts.items())
        biases = tuple(Vector(f"{name}.bias", size) for name, size in parts.items() if bias)
        matrix = Matrix(weights, depth, gated)
        return ops.Product(source, output, matrix, biases, activation if gated else "none")

    def layer(name: str) -> tuple[Op, ...]:
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        qkv = {f"{name}.self_attn.{part}_proj": count * head_dim for part, count in counts.items()}
        out = {f"{name}.self_attn.o_proj": hidden}
        gate_and_up = {f"{name}.mlp.gate_proj": inner, f"{name}.mlp.up_proj": inner}
        return (
            norm(f"{name}.input_layernorm"),
            linear("normed", "qkv", qkv, hidden, attention_bias),
            ops.Attend("qkv", "attended", heads, 1 / math.sqrt(head_dim), "angles"),
            linear("attended", RESIDUAL, out, heads * head_dim, attention_bias),
            norm(f"{name}.post_attention_layernorm"),
            linear("normed", "inner", gate_and_up, hidden, mlp_bias),
            linear("inner", RESIDUAL, {f"{name}.mlp.down_proj": hidden}, inner, mlp_bias),
        )

    table, head = ops.vocabulary_matrices(
        f"{root}embed_tokens.weight",
        tensors,
        config.flag("tie_word_embeddings", False),
        vocab,
        hidden,
    )
    count = config.size("num_hidden_layers", most=ops.MOST_LAYERS)
    return ops.Model(
        opening=(ops.Embed(table), ops.Angles("angles", rope.frequencies)),
        layers=tuple(layer(f"{root}layers.{index}") for index in range(count)),
        closing=(norm(f"{root}norm"), ops.Product("normed", LOGITS, head)),
        vocab_size=vocab,
        context_size=rope.context_size,
        kv_heads=kv_heads,
        head_dim=head_dim,
        settings=config.used,
        rope=rope.description,
    )
