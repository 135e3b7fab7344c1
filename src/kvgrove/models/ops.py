"""What a model family is written in: ops on named buffers, with weights given by name.

A buffer has one row of float32 for each token of a step. An op replaces its output buffer, with
one exception: an op whose output is the residual adds to it. Only `Attend`, `Conv` and `DeltaNet`
look at other tokens than the row's own.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Activation = Literal["none", "silu", "gelu_tanh", "sigmoid"]

RESIDUAL = "residual"
LOGITS = "logits"
HEADS = ("lm_head.weight", "language_model.lm_head.weight")
MOST_LAYERS = 4096
MOST_HEAD_DIM = 512
MOST_EXPERTS = 1024
MOST_TAPS = 16


class Slice(NamedTuple):
    """`size` columns of a buffer, from `first` on."""

    buffer: str
    first: int
    size: int


def split(buffer: str, *sizes: int) -> list[Slice]:
    """Slices of these sizes, side by side from the buffer's first column."""
    return [Slice(buffer, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@dataclass(frozen=True)
class Vector:
    """A small tensor, read as float32: (stored + offset) * factor. With no name, it is all ones."""

    name: str | None
    size: int
    offset: float = 0
    factor: float = 1
    shape: tuple[int, ...] | None = None  # As stored, where that is not [size].
    exp: bool = False  # The logarithms are stored.


class MatrixPart(NamedTuple):
    """One stored tensor of a matrix, which gives `size` of its outputs.

    With `runs`, the stored rows cycle through runs of these sizes, and the outputs are sorted by
    run: (2, 1) makes the rows a a b a a b into the outputs a a a a b b.
    """

    name: str  # Where each expert has a tensor of its own, "{}" stands for the expert's number.
    size: int
    runs: tuple[int, ...] = ()


@dataclass(frozen=True)
class Matrix:
    """Stored matrices that share an input, used as one.

    If `gated`, the result is the activation of the first half of the outputs times the second half.
    """

    parts: tuple[MatrixPart, ...]
    in_features: int
    gated: bool = False
    transposed: bool = False  # Stored as [in, out].
    experts: int | None = None  # It is a stack of this many matrices.
    sensitive: bool = False  # Small, and decides much: `quantize=` leaves it as it is stored.

    @property
    def out_features(self) -> int:
        return sum(part.size for part in self.parts) // (2 if self.gated else 1)


@dataclass(frozen=True)
class Embed:
    """output = scale * table[token], or table[position]. It adds only if `add` says so."""

    table: Matrix
    output: str = RESIDUAL
    by_position: bool = False
    scale: float = 1
    add: bool = False


@dataclass(frozen=True)
class Norm:
    """RMS norm: x / sqrt(mean(x²) + epsilon) * scale + bias. If `centered`, x loses its mean first.

    Each x is one of `groups` runs of the scale's size, from the input's column `first` on. In
    place, the other columns stay as they are. Another output holds just the results.
    """

    input: str
    output: str
    scale: Vector
    epsilon: float
    bias: Vector | None = None
    centered: bool = False
    first: int = 0
    groups: int = 1
    add: bool = False  # Adds to an output other than the residual.


@dataclass(frozen=True)
class Linear:
    """y = scale * activation(matrix @ x + bias), and with a soft cap c, c * tanh(y / c)."""

    input: str
    output: str
    matrix: Matrix
    biases: tuple[Vector, ...] = ()  # One for each part, in the order of its stored rows, or none.
    activation: Activation = "none"
    scale: float = 1
    softcap: float | None = None  # Only for the logits.


@dataclass(frozen=True)
class Gate:
    """output = input * activation(gate), column by column. A gate of one column serves them all."""

    input: Slice
    gate: Slice
    output: str
    activation: Activation = "none"


@dataclass(frozen=True)
class Scale:
    """Multiplies a buffer, in place, by one stored number."""

    buffer: str
    factor: Vector


@dataclass(frozen=True, eq=False)
class Steer:
    """Adds a vector to the residual at every position. Only `lower` places this op."""

    vector: NDArray[np.float32]
    output: str = RESIDUAL


@dataclass(frozen=True)
class Rotary:
    """RoPE's table: scale * cos(position * frequency) for each frequency, then the sines."""

    output: str
    frequencies: tuple[float, ...]  # Of n, frequency i turns the dimensions i and n + i of a head.
    scale: float = 1


class QueryGrowth(NamedTuple):
    """Multiplies a query by 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class Attend:
    """Causal attention: for each head, softmax(scale * q · k) over the positions, times v.

    Queries and keys are turned by `rotary` first. Keys and values are stored in the layer's pages,
    and neighbouring query heads share one head of them. A `window` counts the row's own position.
    A head's sink is one more score in its softmax, not scaled, whose value is zero.
    """

    queries: Slice
    keys: Slice | None
    values: Slice | None
    output: str
    head_dim: int
    scale: float
    rotary: str | None = None
    window: int | None = None
    sinks: Vector | None = None
    growth: QueryGrowth | None = None
    shares: int | None = None  # It has no keys and values, and reads those of this earlier layer.

    @property
    def heads(self) -> int:
        return self.queries.size // self.head_dim


@dataclass(frozen=True)
class Conv:
    """A causal convolution of each column by itself, with zeros before the first position.

    y[t, c] = activation(bias[c] + sum over j of weights[c, j] * x[t - (taps - 1) + j, c])

    Its state, "conv", is the last taps - 1 rows of x, the oldest first.
    """

    input: Slice
    output: str
    weights: Vector  # [columns, taps]
    bias: Vector | None = None
    activation: Activation = "none"

    @property
    def taps(self) -> int:
        return self.weights.size // self.input.size


@dataclass(frozen=True)
class DeltaNet:
    """The gated delta rule. The input is queries, keys and values, side by side.

    Its state, "delta", is a matrix S of [key_dim, value_dim] for each value head h, at first zero.
    For each token in turn:

        q = q / sqrt(sum(q²) + 1e-6) / sqrt(key_dim);  k = k / sqrt(sum(k²) + 1e-6)
        S = S * exp(rate[h] * softplus(step[h] + step_bias[h]))
        S = S + outer(k, sigmoid(beta[h]) * (v - k @ S))
        output = q @ S

    Value head h takes the q and k of key head h // (value_heads / key_heads), or if `tiled`, of
    key head h % key_heads.
    """

    input: str
    beta: Slice
    step: Slice
    output: str
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    rate: Vector  # Negative.
    step_bias: Vector
    tiled: bool = False


class Clamp(NamedTuple):
    """gpt-oss's gating: g * sigmoid(alpha * g) * (u + 1), with g <= limit and |u| <= limit."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Experts:
    """A mixture of gated MLPs: output = scale * sum of weight[e] * down[e](gate_up[e](x)).

    The sum is over the `top_k` experts with the highest logits in `router`, in rising order of e.
    Of equal logits the lower e wins. The weights are the softmax of the chosen logits, or of all of
    them if not `renormalize`, each times its entry of `expert_scales`.
    """

    input: str
    router: str
    output: str
    gate_up: Matrix
    down: Matrix
    top_k: int
    activation: Activation = "silu"
    clamp: Clamp | None = None  # Replaces the activation.
    renormalize: bool = True
    gate_up_biases: tuple[Vector, ...] = ()  # As for `Linear`, but each is [experts, size].
    down_biases: tuple[Vector, ...] = ()
    expert_scales: Vector | None = None
    scale: float = 1


Op = Embed | Norm | Linear | Gate | Scale | Steer | Rotary | Attend | Conv | DeltaNet | Experts


@dataclass(frozen=True)
class Model:
    """The ops of a whole model. Layers may be repeated, dropped or reordered.

    A layer has one `Attend`, or else at most one `Conv` and one `DeltaNet`.
    """

    opening: tuple[Op, ...]
    layers: tuple[tuple[Op, ...], ...]
    closing: tuple[Op, ...]  # The final norm, and the `Linear` that gives the logits.
    vocab_size: int
    context_size: int
    settings: Mapping[str, object]  # All of the config that the ops were built from, but RoPE.
    rope: str  # As resolved, in words.

    @property
    def ops(self) -> list[Op]:
        return [*self.opening, *(op for layer in self.layers for op in layer), *self.closing]

    @property
    def hidden_size(self) -> int:
        [head] = matrices_of(self.closing[-1])
        return head.in_features

    @property
    def tensor_names(self) -> set[str]:
        names = {vector.name for op in self.ops for vector in vectors_of(op) if vector.name}
        for matrix in (matrix for op in self.ops for matrix in matrices_of(op)):
            for part in matrix.parts:
                names.update(map(part.name.format, range(matrix.experts or 1)))
        return names


def matrices_of(op: Op) -> Iterator[Matrix]:
    return (field for field in vars(op).values() if isinstance(field, Matrix))


def vectors_of(op: Op) -> Iterator[Vector]:
    for field in vars(op).values():
        each = field if isinstance(field, tuple) else (field,)
        yield from (vector for vector in each if isinstance(vector, Vector))


def vocabulary_matrices(
    table: str, tensors: Container[str], tied: bool, vocab_size: int, hidden: int
) -> tuple[Matrix, Matrix]:
    """The embedding and the output head. If tied, either may stand in for the other.

    Where both are stored, both are used, as in transformers: a merge may have changed just one.
    """
    head = next((name for name in HEADS if name in tensors), table if tied else HEADS[0])
    if tied and table not in tensors:
        table = head
    return Matrix((MatrixPart(table, vocab_size),), hidden), Matrix(
        (MatrixPart(head, vocab_size),), hidden
    )
