"""Phi-3 and Phi-4: fused tensors, partial rotation and long RoPE."""

from collections.abc import Container

from kvgrove.models.layer_types import read_windows
from kvgrove.models.llama import Llama
from kvgrove.models.ops import Op, Slice
from kvgrove.models.rope import RopeScaling, own_parameters
from kvgrove.models.settings import ConfigFields

_EARLY_NAMES_OF_LONG_ROPE = ("su", "yarn")


class Phi3(Llama):
    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    partial_rope = True

    def __init__(self, config: ConfigFields, tensors: Container[str], scaling: RopeScaling) -> None:
        own = own_parameters(config)
        if (own.get("rope_type") or own.get("type")) in _EARLY_NAMES_OF_LONG_ROPE:
            config = config.with_fields(rope_scaling={**own, "rope_type": "longrope"})
        super().__init__(config, tensors, scaling)

    def read_options(self) -> None:
        self.windows = read_windows(self.config, [True] * len(self.layers), listed=False)

    def project_qkv(self, name: str, source: str, q: Slice, k: Slice) -> list[Op]:
        return [self.linear(source, "qkv", name, self.hidden, False, qkv_proj=q.size + 2 * k.size)]

    def gated_mlp(self, source: str, output: str, name: str, inner: int) -> list[Op]:
        return [
            self.gated_linear(source, "inner", name, gate_up_proj=2 * inner),
            self.linear("inner", output, name, inner, False, down_proj=self.hidden),
        ]
