"""Gemma 4's text model: Gemma 3's four norms to a layer, with larger heads in global layers.

By its config, the last layers read earlier layers' keys and values, each layer has an embedding of
its own, values come from the keys' projection, and experts run beside the dense MLP.
"""

import math
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from kvgrove.models import ops
from kvgrove.models.experts import read_mixture
from kvgrove.models.gemma3 import Gemma
from kvgrove.models.layer_types import FULL, SLIDING, all_but_every, read_layer_types
from kvgrove.models.llama import read_head_shape
from kvgrove.models.ops import RESIDUAL, Matrix, MatrixPart, Op, Slice, Vector
from kvgrove.models.rope import Rope, RopeScaling, own_parameters, read_rope
from kvgrove.models.settings import ConfigFields

_ROPES: Mapping[str, Any] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_HEAD_FIELDS = ("num_key_value_heads", "head_dim")


class Gemma4(Gemma):
    defaults = {
        "vocab_size": 262144,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "tie_word_embeddings": True,
    }

    def __init__(self, config: ConfigFields, tensors: Container[str], scaling: RopeScaling) -> None:
        self._rope_parameters = own_parameters(config) or _ROPES
        if not all(isinstance(self._rope_parameters.get(kind), Mapping) for kind in _ROPES):
            raise config.wrong("rope_parameters", f"an object with {FULL} and {SLIDING}")
        plain = config.with_fields(rope_parameters=None, rope_scaling=None)
        super().__init__(plain, tensors, replace(scaling, parameters=None))
        self._read_ropes(scaling)

    def read_options(self) -> None:
        config, count = self.config, len(self.layers)
        config.require("use_bidirectional_attention", False, "vision")
        super().read_options()
        sliding = read_layer_types(config, SLIDING, all_but_every(6, self.layers))
        sliding[-1] = False  # Whatever the config says, as in transformers.
        window = config.size("sliding_window", most=2**30)
        self.windows = config.used["windows"] = [window if each else None for each in sliding]
        self.values_from_keys = config.flag("attention_k_eq_v", False)
        self.shapes = config.used["heads"] = self._read_head_shapes()
        self.first_sharing = count - config.size("num_kv_shared_layers", 0, count - 1, least=0)
        self.input_size = config.size("hidden_size_per_layer_input", 0, least=0)

    def embed(self, table: Matrix) -> list[Op]:
        """Each layer's input is (norm(a projection of the embedding) + an embedding) / sqrt(2)."""
        if not (size := self.input_size):
            return super().embed(table)
        rows = self.config.size("vocab_size_per_layer_input", 262144, 2**24, least=self.vocab_size)
        total, half = size * len(self.layers), math.sqrt(0.5)
        inputs = Matrix((MatrixPart(f"{self.root}embed_tokens_per_layer.weight", rows),), total)
        projection = Matrix(
            (MatrixPart(f"{self.root}per_layer_model_projection.weight", total),), self.hidden
        )
        gains = Vector(f"{self.root}per_layer_projection_norm.weight", size, factor=half)
        return [
            *super().embed(table),
            ops.Linear(RESIDUAL, "inputs", projection, scale=1 / math.sqrt(self.hidden)),
            ops.Norm("inputs", "inputs", gains, self.epsilon, groups=len(self.layers)),
            ops.Embed(inputs, "inputs", scale=math.sqrt(size) * half, add=True),
        ]

    def layer(self, index: int, name: str) -> list[Op]:
        steps = super().layer(index, name)
        if size := self.input_size:
            own, gate = Slice("inputs", index * size, size), Slice("input gate", 0, size)
            steps += [
                self.linear(
                    RESIDUAL, "input gate", name, self.hidden, False, per_layer_input_gate=size
                ),
                ops.Gate(own, gate, "input", self.activation),
                self.linear("input", "branch", name, size, False, per_layer_projection=self.hidden),
                self.norm("branch", RESIDUAL, f"{name}.post_per_layer_input_norm"),
            ]
        if f"{name}.layer_scalar" in self.tensors:
            steps.append(ops.Scale(RESIDUAL, Vector(f"{name}.layer_scalar", 1)))
        return steps

    def attention(self, index: int, layer: str, source: str, output: str) -> list[Op]:
        name, (kv_heads, head_dim) = f"{layer}.self_attn", self.shapes[index]
        q, k, v = ops.split("qkv", self.heads * head_dim, kv_heads * head_dim, kv_heads * head_dim)
        sizes = {"q_proj": q.size}
        norms = [self.norm_heads(q, head_dim, f"{name}.q_norm")]
        attend = replace(self.attend(index, name, q, k, v), head_dim=head_dim, scale=1)
        if index >= self.first_sharing:
            attend = replace(attend, keys=None, values=None, shares=self._source_of(index))
        else:
            sizes["k_proj"] = k.size
            if self.values_from_keys and self.windows[index] is None:
                v, values = k, Slice("values", 0, k.size)
            else:
                sizes["v_proj"], values = v.size, v
            ones = Vector(None, head_dim)
            norms += [  # Values first: they may come from keys that are not normed yet.
                ops.Norm("qkv", values.buffer, ones, self.epsilon, first=v.first, groups=kv_heads),
                self.norm_heads(k, head_dim, f"{name}.k_norm"),
            ]
            attend = replace(attend, values=values)
        return [
            self.linear(source, "qkv", name, self.hidden, self.qkv_bias, **sizes),
            *norms,
            attend,
            self.linear("attended", output, name, q.size, self.output_bias, o_proj=self.hidden),
        ]

    def mlp(self, index: int, layer: str, source: str, output: str) -> list[Op]:
        config = self.config
        wide = config.flag("use_double_wide_mlp", False) and index >= self.first_sharing
        inner = config.size("intermediate_size") * (2 if wide else 1)
        if not config.flag("enable_moe_block", False):
            return self.gated_mlp(source, output, f"{layer}.mlp", inner)
        mixture = read_mixture(config, "num_experts", "top_k_experts", "moe_intermediate_size")
        gains = Vector(f"{layer}.router.scale", self.hidden, factor=1 / math.sqrt(self.hidden))
        scales = Vector(f"{layer}.router.per_expert_scale", mixture.count)
        experts = mixture.experts("normed", "sparse", f"{layer}.experts", self.tensors)
        return [
            *self.gated_mlp(source, "dense", f"{layer}.mlp", inner),
            self.norm("dense", output, f"{layer}.post_feedforward_layernorm_1"),
            ops.Norm(RESIDUAL, "normed", gains, self.epsilon),
            mixture.router("normed", f"{layer}.router.proj"),
            self.norm(RESIDUAL, "normed", f"{layer}.pre_feedforward_layernorm_2"),
            replace(experts, activation=self.activation, expert_scales=scales),
            replace(self.norm("sparse", output, f"{layer}.post_feedforward_layernorm_2"), add=True),
        ]

    def _source_of(self, index: int) -> int:
        """The last layer of the same kind that has keys and values of its own."""
        alike = [i for i in range(self.first_sharing) if self.windows[i] == self.windows[index]]
        if not alike or self.shapes[alike[-1]] != self.shapes[index]:
            raise self.config.wrong(
                "num_kv_shared_layers", f"so few that an earlier layer is like layer {index}"
            )
        return alike[-1]

    def _read_head_shapes(self) -> list[tuple[int, int]]:
        """Published configs have fields for global layers; transformers writes them by layer."""
        config = self.config.unrecorded()
        if "per_layer_config" not in config.fields:
            larger = {"head_dim": config.size("global_head_dim")}
            if self.values_from_keys:
                larger["num_key_value_heads"] = config.size(
                    "num_global_key_value_heads", self.kv_heads
                )
            changes = {i: larger for i in self.layers if self.windows[i] is None}
        else:
            try:
                listed = config.fields["per_layer_config"] or {}
                changes = {int(layer): dict(own) for layer, own in listed.items()}
            except (AttributeError, TypeError, ValueError):
                raise config.wrong("per_layer_config", "an object of objects, by layer") from None
        for name in (name for own in changes.values() for name in own if name not in _HEAD_FIELDS):
            raise config.unsupported(f"{name!r} in per_layer_config", ", ".join(_HEAD_FIELDS))
        layers = (config.with_fields(**changes.get(i, {})) for i in self.layers)
        return [read_head_shape(layer, self.heads, self.hidden) for layer in layers]

    def _read_ropes(self, scaling: RopeScaling) -> None:
        """The caller's scaling changes only the global layers."""
        pairs = zip(self.windows, self.shapes, strict=True)
        kinds = [(SLIDING if window else FULL, head_dim) for window, (_, head_dim) in pairs]
        ropes = {
            (kind, head_dim): _read_rope(
                self.config,
                self._rope_parameters[kind],
                head_dim,
                scaling if kind == FULL else RopeScaling(),
            )
            for kind, head_dim in set(kinds)
        }
        self.ropes, self.rope = [ropes[kind] for kind in kinds], ropes[kinds[-1]]
        if scaling.parameters is not None or self.rope.context_size < self.context_size:
            self.context_size = self.rope.context_size


class Gemma4Unified(Gemma4):
    """The same text model, with no inputs for each layer."""

    defaults = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }


def _read_rope(
    config: ConfigFields, own: Mapping[str, Any], head_dim: int, scaling: RopeScaling
) -> Rope:
    """Proportional RoPE has the frequencies of a whole head, of which the slow ones stand still."""
    if own.get("rope_type", own.get("type")) != "proportional":
        return read_rope(config.with_fields(rope_parameters=own), head_dim, scaling)
    share = config.unrecorded().with_fields(**own).number("partial_rotary_factor", 1)
    if share > 1:
        raise config.with_fields(**own).wrong("partial_rotary_factor", "at most 1")
    kind = "linear" if own.get("factor", 1) != 1 else "default"
    whole = {**own, "rope_type": kind, "partial_rotary_factor": 1}
    rope = read_rope(config.with_fields(rope_parameters=whole), head_dim, scaling)
    turning = int(share * head_dim // 2)
    frequencies = rope.frequencies[:turning] + (0.0,) * (head_dim // 2 - turning)
    return replace(
        rope, frequencies=frequencies, description=f"{rope.description}, {turning} pairs"
    )
