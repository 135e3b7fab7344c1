"""Llama, SmolLM2 among it: the decoder in full. Other families subclass it and say how they differ.

The model is written as ops on named buffers (see `ops`), and reads from `build` downwards.
"""

import math
from collections.abc import Container, Mapping, Sequence
from typing import ClassVar

from kvgrove.checkpoint.renaming import ROOTS
from kvgrove.models import ops
from kvgrove.models.ops import LOGITS, RESIDUAL, Matrix, MatrixPart, Op, Slice, Vector
from kvgrove.models.rope import Rope, RopeScaling, own_parameters, read_rope
from kvgrove.models.settings import ConfigFields


class Llama:
    """Builds the ops of a model from its config and the names of its tensors."""

    defaults: ClassVar[dict[str, object]] = {}  # For fields that a config leaves out.
    default_rope: ClassVar[Mapping[str, object]] = {}  # For a config without RoPE parameters.
    aliases: ClassVar[Mapping[str, str]] = {}
    activation_field = "hidden_act"
    epsilon_field = "rms_norm_eps"
    final_norm = "norm"
    partial_rope = False
    qkv_bias = output_bias = mlp_bias = False
    norm_offset = 0.0
    embedding_scale = residual_scale = logits_scale = 1.0
    softcap: float | None = None

    def __init__(self, config: ConfigFields, tensors: Container[str], scaling: RopeScaling) -> None:
        if self.default_rope and not own_parameters(config):
            config = config.with_fields(rope_parameters=self.default_rope)
        self.config = config = config.with_aliases(self.aliases).with_defaults(**self.defaults)
        self.tensors, self.scaling = tensors, scaling
        roots = (root for root in ROOTS if f"{root}{self.final_norm}.weight" in tensors)
        self.root = next(roots, ROOTS[0])
        self.vocab_size = config.size("vocab_size", most=2**24)
        self.hidden = config.size("hidden_size")
        self.layers = range(config.size("num_hidden_layers", most=ops.MOST_LAYERS))
        self.heads = config.size("num_attention_heads", most=1024)
        self.kv_heads, self.head_dim = read_head_shape(config, self.heads, self.hidden)
        self.attention_scale = 1 / math.sqrt(self.head_dim)
        self.epsilon = config.number(self.epsilon_field, 1e-6)
        self.activation = config.activation(self.activation_field, "silu")
        self.rope = read_rope(config, self.head_dim, scaling, self.partial_rope)
        self.context_size = self.rope.context_size
        self.ropes: Sequence[Rope | None] = [self.rope] * len(self.layers)
        self.windows: Sequence[int | None] = [None] * len(self.layers)
        self.read_options()

    def read_options(self) -> None:
        """Read the fields of the config that are this family's own."""
        self.qkv_bias = self.output_bias = self.config.flag("attention_bias", False)
        self.mlp_bias = self.config.flag("mlp_bias", False)

    def build(self) -> ops.Model:
        """Look the tokens up, pass them through the layers, and score every next token."""
        table, head = ops.vocabulary_matrices(
            f"{self.root}embed_tokens.weight",
            self.tensors,
            self.config.flag("tie_word_embeddings", False),
            self.vocab_size,
            self.hidden,
        )
        ropes = [rope for rope in dict.fromkeys([self.rope, *self.ropes]) if rope is not None]
        return ops.Model(
            opening=(
                *self.embed(table),
                *(ops.Rotary(rope.buffer, rope.frequencies, rope.scale) for rope in ropes),
            ),
            layers=tuple(tuple(self.layer(i, f"{self.root}layers.{i}")) for i in self.layers),
            closing=(
                self.norm(RESIDUAL, "normed", f"{self.root}{self.final_norm}"),
                ops.Linear("normed", LOGITS, head, scale=self.logits_scale, softcap=self.softcap),
            ),
            vocab_size=self.vocab_size,
            context_size=self.context_size,
            settings=self.config.used,
            rope="; ".join(rope.description for rope in ropes),
        )

    def embed(self, table: Matrix) -> list[Op]:
        return [ops.Embed(table, scale=self.embedding_scale)]

    def layer(self, index: int, name: str) -> list[Op]:
        """x += attention(norm(x)); x += mlp(norm(x)). Writing to the residual adds to it."""
        return [
            self.norm(RESIDUAL, "normed", f"{name}.input_layernorm"),
            *self.attention(index, name, "normed", RESIDUAL),
            self.norm(RESIDUAL, "normed", f"{name}.post_attention_layernorm"),
            *self.mlp(index, name, "normed", RESIDUAL),
        ]

    def attention(self, index: int, layer: str, source: str, output: str) -> list[Op]:
        """Each token's queries gather the values of earlier tokens whose keys they match."""
        name, kv_size = f"{layer}.self_attn", self.kv_heads * self.head_dim
        q, k, v = ops.split("qkv", self.heads * self.head_dim, kv_size, kv_size)
        return [
            *self.project_qkv(name, source, q, k),
            self.attend(index, name, q, k, v),
            self.linear("attended", output, name, q.size, self.output_bias, o_proj=self.hidden),
        ]

    def project_qkv(self, name: str, source: str, q: Slice, k: Slice) -> list[Op]:
        sizes = {"q_proj": q.size, "k_proj": k.size, "v_proj": k.size}
        return [self.linear(source, "qkv", name, self.hidden, self.qkv_bias, **sizes)]

    def attend(self, index: int, name: str, q: Slice, k: Slice, v: Slice) -> ops.Attend:
        rope, window = self.ropes[index], self.windows[index]
        rotary = rope.buffer if rope else None
        return ops.Attend(q, k, v, "attended", self.head_dim, self.attention_scale, rotary, window)

    def mlp(self, index: int, layer: str, source: str, output: str) -> list[Op]:
        return self.gated_mlp(source, output, f"{layer}.mlp", self.config.size("intermediate_size"))

    def gated_mlp(self, source: str, output: str, name: str, inner: int) -> list[Op]:
        """down(activation(gate(x)) * up(x))"""
        return [
            self.gated_linear(source, "inner", name, gate_proj=inner, up_proj=inner),
            self.linear("inner", output, name, inner, self.mlp_bias, down_proj=self.hidden),
        ]

    def linear(
        self, source: str, output: str, module: str, in_features: int, bias: bool, /, **sizes: int
    ) -> ops.Linear:
        """The module's linear layers that `sizes` names, as one, their outputs side by side."""
        parts, biases = linear_weights(module, sizes, bias)
        scale = self.residual_scale if output == RESIDUAL else 1
        return ops.Linear(source, output, Matrix(parts, in_features), biases, scale=scale)

    def gated_linear(self, source: str, output: str, module: str, /, **sizes: int) -> ops.Linear:
        parts, biases = linear_weights(module, sizes, self.mlp_bias)
        matrix = Matrix(parts, self.hidden, gated=True)
        return ops.Linear(source, output, matrix, biases, self.activation)

    def norm(self, source: str, output: str, name: str) -> ops.Norm:
        gains = Vector(f"{name}.weight", self.hidden, self.norm_offset)
        return ops.Norm(source, output, gains, self.epsilon)

    def norm_heads(self, heads: Slice, size: int, name: str) -> ops.Norm:
        """Norm each run of `size` columns in place."""
        gains, buffer = Vector(f"{name}.weight", size, self.norm_offset), heads.buffer
        groups = heads.size // size
        return ops.Norm(buffer, buffer, gains, self.epsilon, first=heads.first, groups=groups)


def linear_weights(
    module: str, sizes: Mapping[str, int], bias: bool
) -> tuple[tuple[MatrixPart, ...], tuple[Vector, ...]]:
    parts = tuple(MatrixPart(f"{module}.{name}.weight", size) for name, size in sizes.items())
    biases = tuple(Vector(f"{module}.{name}.bias", size) for name, size in sizes.items() if bias)
    return parts, biases


def read_head_shape(config: ConfigFields, heads: int, hidden: int) -> tuple[int, int]:
    """The number of heads of keys and values, and the size of a head."""
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", hidden // heads)
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if head_dim % 2:
        if config.fields.get("head_dim") is None:
            raise config.wrong("hidden_size", f"an even size for each of {heads} heads")
        raise config.wrong("head_dim", "even")
    return kv_heads, head_dim
