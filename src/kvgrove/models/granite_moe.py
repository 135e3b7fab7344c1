"""Granite's mixtures of experts."""

from dataclasses import replace

from kvgrove.models.experts import read_mixture
from kvgrove.models.granite import Granite
from kvgrove.models.ops import Op


class GraniteMoe(Granite):
    defaults = {"num_local_experts": 8, "num_experts_per_tok": 2}

    def mlp(self, index: int, layer: str, source: str, output: str) -> list[Op]:
        name = f"{layer}.block_sparse_moe"
        mixture = read_mixture(
            self.config, "num_local_experts", "num_experts_per_tok", "intermediate_size"
        )
        published = f"{name}.router.layer"
        router = mixture.router(
            source, published if f"{published}.weight" in self.tensors else f"{name}.router"
        )
        if f"{name}.input_linear.weight" in self.tensors:
            gate_up, down = f"{name}.input_linear.weight", f"{name}.output_linear.weight"
            experts = mixture.stored_as(source, output, [gate_up], down)
        else:
            experts = mixture.experts(source, output, f"{name}.experts", self.tensors)
        return [router, replace(experts, activation=self.activation, scale=self.residual_scale)]
