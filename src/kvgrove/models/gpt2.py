"""GPT-2."""

import math
from collections.abc import Container

from kvgrove.errors import InvalidRequest
from kvgrove.models import ops
from kvgrove.models.ops import LOGITS, RESIDUAL, Matrix, MatrixPart, Op, Vector
from kvgrove.models.rope import RopeScaling
from kvgrove.models.settings import ConfigFields

ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def build(config: ConfigFields, tensors: Container[str], scaling: RopeScaling) -> ops.Model:
    if scaling.parameters is not None:
        raise InvalidRequest("rope_scaling does not apply: GPT-2 has a learned table of positions.")
    config = config.with_aliases(ALIASES)
    hidden, heads = config.size("n_embd", 768), config.size("n_head", 12, most=1024)
    inner = config.size("n_inner", 4 * hidden)
    vocab, positions = config.size("vocab_size", 50257, 2**24), config.size("n_positions", 1024)
    epsilon = config.number("layer_norm_epsilon", 1e-5)
    activation = config.activation("activation_function", "gelu_new")
    if hidden % heads:
        raise config.wrong("n_head", f"a divisor of n_embd, {hidden}")
    scale = 1 / math.sqrt(hidden // heads) if config.flag("scale_attn_weights", True) else 1
    scale_by_layer = config.flag("scale_attn_by_inverse_layer_idx", False)
    root = "" if "wte.weight" in tensors else "transformer."

    def norm(name: str) -> Op:
        scale, bias = Vector(f"{name}.weight", hidden), Vector(f"{name}.bias", hidden)
        return ops.Norm(RESIDUAL, "normed", scale, epsilon, bias, centered=True)

    def linear(source: str, output: str, name: str, in_features: int, out_features: int) -> Op:
        matrix = Matrix((MatrixPart(f"{name}.weight", out_features),), in_features, transposed=True)
        biases = (Vector(f"{name}.bias", out_features),)
        return ops.Linear(
            source, output, matrix, biases, activation if output == "inner" else "none"
        )

    def layer(index: int) -> tuple[Op, ...]:
        name = f"{root}h.{index}"
        q, k, v = ops.split("qkv", hidden, hidden, hidden)
        return (
            norm(f"{name}.ln_1"),
            linear("normed", "qkv", f"{name}.attn.c_attn", hidden, 3 * hidden),
            ops.Attend(
                q, k, v, "attended", hidden // heads, scale / (index + 1 if scale_by_layer else 1)
            ),
            linear("attended", RESIDUAL, f"{name}.attn.c_proj", hidden, hidden),
            norm(f"{name}.ln_2"),
            linear("normed", "inner", f"{name}.mlp.c_fc", hidden, inner),
            linear("inner", RESIDUAL, f"{name}.mlp.c_proj", inner, hidden),
        )

    table, head = ops.vocabulary_matrices(
        f"{root}wte.weight", tensors, config.flag("tie_word_embeddings", True), vocab, hidden
    )
    places = Matrix((MatrixPart(f"{root}wpe.weight", positions),), hidden)
    return ops.Model(
        opening=(ops.Embed(table), ops.Embed(places, by_position=True, add=True)),
        layers=tuple(layer(index) for index in range(config.size("n_layer", 12, ops.MOST_LAYERS))),
        closing=(norm(f"{root}ln_f"), ops.Linear("normed", LOGITS, head)),
        vocab_size=vocab,
        context_size=positions,
        settings=config.used,
        rope="none",
    )
