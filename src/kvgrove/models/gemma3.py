"""Gemma 3's text model: norms on both sides of each branch, and a RoPE for local layers."""

import math
from collections.abc import Container

from kvgrove.models.layer_types import FULL, SLIDING, all_but_every, read_windows
from kvgrove.models.llama import Llama
from kvgrove.models.ops import RESIDUAL, Op, Slice
from kvgrove.models.rope import RopeScaling, own_parameters, read_rope
from kvgrove.models.settings import ConfigFields


class Gemma(Llama):
    """What Gemma 3 and 4 have in common."""

    activation_field = "hidden_activation"

    def read_options(self) -> None:
        self.config.require("attn_logit_softcapping", 0)
        self.softcap = self.config.optional_number("final_logit_softcapping")
        self.qkv_bias = self.output_bias = self.config.flag("attention_bias", False)
        self.embedding_scale = math.sqrt(self.hidden)

    def layer(self, index: int, name: str) -> list[Op]:
        return [
            self.norm(RESIDUAL, "normed", f"{name}.input_layernorm"),
            *self.attention(index, name, "normed", "branch"),
            self.norm("branch", RESIDUAL, f"{name}.post_attention_layernorm"),
            self.norm(RESIDUAL, "normed", f"{name}.pre_feedforward_layernorm"),
            *self.mlp(index, name, "normed", "branch"),
            self.norm("branch", RESIDUAL, f"{name}.post_feedforward_layernorm"),
        ]


class Gemma3(Gemma):
    defaults = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    norm_offset = 1

    def __init__(self, config: ConfigFields, tensors: Container[str], scaling: RopeScaling) -> None:
        self._local_parameters = None
        if FULL in (by_type := own_parameters(config.with_fields(rope_scaling=None))):
            self._local_parameters = by_type.get(SLIDING)
            older = own_parameters(config.with_fields(rope_parameters=None))
            own = own_parameters(
                config.with_fields(rope_parameters=by_type[FULL], rope_scaling=None)
            )
            config = config.with_fields(rope_parameters={**own, **older}, rope_scaling=None)
        super().__init__(config, tensors, scaling)

    def read_options(self) -> None:
        config, unrecorded = self.config, self.config.unrecorded()
        super().read_options()
        config.require("use_bidirectional_attention", False)
        self.attention_scale = 1 / math.sqrt(config.number("query_pre_attn_scalar", 256))
        period = unrecorded.size("sliding_window_pattern", 6)
        self.windows = read_windows(config, all_but_every(period, self.layers))
        local = config.with_fields(
            rope_theta=config.fields.get("rope_local_base_freq", 1e4),
            rope_scaling=None,
            rope_parameters=self._local_parameters,
        )
        local_rope = read_rope(local, self.head_dim, RopeScaling())
        self.ropes = [local_rope if window else self.rope for window in self.windows]
        if self.scaling.parameters is None:  # Its config states the context with its own scaling.
            stated = unrecorded.size("max_position_embeddings", most=2**24)
            self.context_size = min(self.context_size, stated)

    def project_qkv(self, name: str, source: str, q: Slice, k: Slice) -> list[Op]:
        return [
            *super().project_qkv(name, source, q, k),
            self.norm_heads(q, self.head_dim, f"{name}.q_norm"),
            self.norm_heads(k, self.head_dim, f"{name}.k_norm"),
        ]
