"""Qwen3-Next and Qwen3.5: hybrids, in which three layers of four have a Gated DeltaNet.

Beyond Qwen3's mixture of experts, attention has an output gate, RoPE turns a quarter of each head,
norms add 1 to their gains, and every token also takes one shared expert.
"""

from dataclasses import replace

from kvgrove.models import ops
from kvgrove.models.layer_types import all_but_every, read_layer_types
from kvgrove.models.llama import linear_weights
from kvgrove.models.ops import Matrix, MatrixPart, Op, Slice, Vector
from kvgrove.models.qwen3_moe import Qwen3Moe

_MOST_DELTA_DIM = 256


class Qwen3Next(Qwen3Moe):
    defaults = {
        "num_key_value_heads": 2,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    }
    partial_rope = True
    norm_offset = 1

    def read_options(self) -> None:
        config = self.config
        config.require("attn_output_gate", True)
        config.require("output_gate_type", "silu", "swish")
        self.qkv_bias = self.output_bias = config.flag("attention_bias", False)
        usual = all_but_every(config.unrecorded().size("full_attention_interval", 4), self.layers)
        self.recurrent = read_layer_types(config, "linear_attention", usual)
        config.used["recurrent"] = self.recurrent
        self.key_heads = config.size("linear_num_key_heads", 16, most=1024)
        self.value_heads = config.size("linear_num_value_heads", 32, most=1024)
        self.key_dim = config.size("linear_key_head_dim", 128, _MOST_DELTA_DIM)
        self.value_dim = config.size("linear_value_head_dim", 128, _MOST_DELTA_DIM)
        self.taps = config.size("linear_conv_kernel_dim", 4, ops.MOST_TAPS, least=2)
        if self.value_heads % self.key_heads:
            raise config.wrong("linear_num_key_heads", f"a divisor of {self.value_heads}")

    def attention(self, index: int, layer: str, source: str, output: str) -> list[Op]:
        if self.recurrent[index]:
            return self.delta_net(layer, source, output)
        name, size = f"{layer}.self_attn", self.heads * self.head_dim
        kv_size = self.kv_heads * self.head_dim
        q, gate, k, v = ops.split("qkv", size, size, kv_size, kv_size)
        sizes = {"q_proj": 2 * size, "k_proj": kv_size, "v_proj": kv_size}
        (with_gates, *others), biases = linear_weights(name, sizes, self.qkv_bias)
        with_gates = with_gates._replace(runs=(self.head_dim, self.head_dim))  # Head by head.
        return [
            ops.Linear(source, "qkv", Matrix((with_gates, *others), self.hidden), biases),
            self.norm_heads(q, self.head_dim, f"{name}.q_norm"),
            self.norm_heads(k, self.head_dim, f"{name}.k_norm"),
            self.attend(index, name, q, k, v),
            ops.Gate(Slice("attended", 0, size), gate, "gated", "sigmoid"),
            self.linear("gated", output, name, size, self.output_bias, o_proj=self.hidden),
        ]

    def delta_net(self, layer: str, source: str, output: str) -> list[Op]:
        tiled = f"{layer}.tiled_linear_attn.norm.weight" in self.tensors  # See `gguf.names`.
        name = f"{layer}.tiled_linear_attn" if tiled else f"{layer}.linear_attn"
        heads, size = self.value_heads, self.value_heads * self.value_dim
        qkv, gate = ops.split("qkvz", 2 * self.key_heads * self.key_dim + size, size)
        beta, step = ops.split("ba", heads, heads)
        group = heads // self.key_heads
        runs = (self.key_dim, self.key_dim, group * self.value_dim, group * self.value_dim)
        qkvz = self._projection(name, runs, qkv=qkv.size, z=size)
        ba = self._projection(name, (group, group), b=heads, a=heads)
        filters = Vector(
            f"{name}.conv1d.weight", qkv.size * self.taps, shape=(qkv.size, 1, self.taps)
        )
        rate = Vector(f"{name}.A_log", heads, factor=-1, exp=True)
        if f"{name}.A" in self.tensors:  # GGUF stores the rate itself.
            rate = Vector(f"{name}.A", heads)
        gains = Vector(f"{name}.norm.weight", self.value_dim)  # The one norm that adds no 1.
        return [
            ops.Linear(source, "qkvz", Matrix(qkvz, self.hidden)),
            ops.Linear(source, "ba", Matrix(ba, self.hidden, sensitive=True)),
            ops.Conv(qkv, "convolved", filters, activation=self.activation),
            ops.DeltaNet(
                "convolved",
                beta,
                step,
                "recalled",
                key_heads=self.key_heads,
                key_dim=self.key_dim,
                value_heads=heads,
                value_dim=self.value_dim,
                rate=rate,
                step_bias=Vector(f"{name}.dt_bias", heads),
                tiled=tiled,
            ),
            ops.Norm("recalled", "recalled", gains, self.epsilon, groups=heads),
            ops.Gate(Slice("recalled", 0, size), gate, "gated", "silu"),
            self.linear("gated", output, name, size, False, out_proj=self.hidden),
        ]

    def sparse_mlp(self, name: str, source: str, output: str) -> list[Op]:
        inner = self.config.size("shared_expert_intermediate_size")
        gate = self.linear(source, "shared gate", name, self.hidden, False, shared_expert_gate=1)
        return [
            *super().sparse_mlp(name, source, output),
            *self.gated_mlp(source, "shared", f"{name}.shared_expert", inner),
            replace(gate, matrix=replace(gate.matrix, sensitive=True)),
            ops.Gate(
                Slice("shared", 0, self.hidden), Slice("shared gate", 0, 1), output, "sigmoid"
            ),
        ]

    def _projection(
        self, module: str, runs: tuple[int, ...], **sizes: int
    ) -> tuple[MatrixPart, ...]:
        """Two projections, stored apart, one after the other, or in `runs` for each key head."""
        for joint, order in (("".join(sizes), runs), ("_".join(sizes), ())):
            if (name := f"{module}.in_proj_{joint}.weight") in self.tensors:
                return (MatrixPart(name, sum(sizes.values()), order),)
        return tuple(
            MatrixPart(f"{module}.in_proj_{part}.weight", size) for part, size in sizes.items()
        )


class Qwen35Moe(Qwen3Next):
    """Qwen3.5 with experts: every layer has them, and their weights always add up to 1."""

    defaults = {**Qwen3Next.defaults, "num_experts": 256, "num_experts_per_tok": 8}

    def read_options(self) -> None:
        super().read_options()
        self.config.require("norm_topk_prob", True)
        self.config.require("mlp_only_layers", [])
        self.config.require("decoder_sparse_step", 1)


class Qwen35(Qwen3Next):
    """Qwen3.5, dense: no layer has experts."""

    defaults = {**Qwen3Next.defaults, "num_key_value_heads": 4}

    def mlp(self, index: int, layer: str, source: str, output: str) -> list[Op]:
        return self.gated_mlp(source, output, f"{layer}.mlp", self.config.size("intermediate_size"))
