"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamp."""

from dataclasses import replace

from kvgrove.models import ops
from kvgrove.models.experts import read_mixture
from kvgrove.models.layer_types import all_but_every, read_windows
from kvgrove.models.llama import Llama
from kvgrove.models.ops import Op, Slice, Vector


class GptOss(Llama):
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rope_theta": 1.5e5,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }
    aliases = {"num_experts": "num_local_experts"}
    default_rope = {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    }

    def read_options(self) -> None:
        config = self.config
        self.qkv_bias = self.output_bias = config.flag("attention_bias", True)
        self.windows = read_windows(config, all_but_every(2, self.layers))
        self.clamp = ops.Clamp(
            config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)
        )

    def attend(self, index: int, name: str, q: Slice, k: Slice, v: Slice) -> ops.Attend:
        sinks = Vector(f"{name}.sinks", self.heads)
        return replace(super().attend(index, name, q, k, v), sinks=sinks)

    def mlp(self, index: int, layer: str, source: str, output: str) -> list[Op]:
        name = f"{layer}.mlp.experts"
        mixture = read_mixture(
            self.config, "num_local_experts", "num_experts_per_tok", "intermediate_size"
        )
        experts = mixture.experts(source, output, name, self.tensors)
        gate_up, down = experts.gate_up, experts.down
        biases = _biases(gate_up), _biases(down)
        if len(gate_up.parts) == 1:  # In safetensors, gates and what they multiply take turns.
            gate_up = self._as_published(gate_up, runs=(1, 1))
            down = self._as_published(down, runs=())
        return [
            mixture.router(source, f"{layer}.mlp.router", bias=True),
            replace(
                experts,
                gate_up=gate_up,
                down=down,
                gate_up_biases=biases[0],
                down_biases=biases[1],
                clamp=self.clamp,
            ),
        ]

    def _as_published(self, matrix: ops.Matrix, runs: tuple[int, ...]) -> ops.Matrix:
        """Blocks of MXFP4, or else floats that are transposed."""
        [(name, size, _)] = matrix.parts
        if f"{name}_blocks" in self.tensors:
            return replace(matrix, parts=(ops.MatrixPart(f"{name}_blocks", size, runs),))
        return replace(matrix, parts=(ops.MatrixPart(name, size, runs),), transposed=True)


def _biases(matrix: ops.Matrix) -> tuple[Vector, ...]:
    count = matrix.experts or 1
    return tuple(
        Vector(f"{part.name}_bias", count * part.size, shape=(count, part.size))
        for part in matrix.parts
    )
