"""What all mixtures of experts share: a router, and the forms in which experts are stored."""

from collections.abc import Container
from dataclasses import dataclass

from kvgrove.models import ops
from kvgrove.models.ops import Matrix, MatrixPart, Vector
from kvgrove.models.settings import ConfigFields

ROUTER = "router"


@dataclass(frozen=True)
class Mixture:
    """`count` gated MLPs from `hidden` to `inner` and back, of which each token takes `top_k`."""

    count: int
    top_k: int
    hidden: int
    inner: int

    def router(self, source: str, module: str, bias: bool = False) -> ops.Linear:
        matrix = Matrix((MatrixPart(f"{module}.weight", self.count),), self.hidden, sensitive=True)
        biases = (Vector(f"{module}.bias", self.count),) if bias else ()
        return ops.Linear(source, ROUTER, matrix, biases)

    def experts(
        self, source: str, output: str, module: str, tensors: Container[str]
    ) -> ops.Experts:
        """Gate and up may be one stack, two stacks as in GGUF, or two tensors for each expert."""
        gate_up, down = [f"{module}.gate_up_proj"], f"{module}.down_proj"
        if f"{module}.gate_proj" in tensors:
            gate_up = [f"{module}.gate_proj", f"{module}.up_proj"]
        elif f"{module}.0.gate_proj.weight" in tensors:
            *gate_up, down = (
                f"{module}.{{}}.{part}_proj.weight" for part in ("gate", "up", "down")
            )
        return self.stored_as(source, output, gate_up, down)

    def stored_as(self, source: str, output: str, gate_up: list[str], down: str) -> ops.Experts:
        parts = tuple(MatrixPart(name, 2 * self.inner // len(gate_up)) for name in gate_up)
        return ops.Experts(
            source,
            ROUTER,
            output,
            Matrix(parts, self.hidden, gated=True, experts=self.count),
            Matrix((MatrixPart(down, self.hidden),), self.inner, experts=self.count),
            self.top_k,
        )


def read_mixture(config: ConfigFields, count: str, top_k: str, inner: str) -> Mixture:
    """The arguments name the fields of the config."""
    experts = config.size(count, most=ops.MOST_EXPERTS)
    chosen = config.size(top_k, most=experts)
    return Mixture(experts, chosen, config.size("hidden_size"), config.size(inner))
