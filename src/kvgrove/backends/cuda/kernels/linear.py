# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The product of rows with a matrix, or of each row with its own experts' matrices.

Invariant: an output has one accumulator, fed 16 values of k at a time in rising k. Where the
matrix's shape cuts k into parts, each part has one, and they are added in rising order. So no tile
changes a bit.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvgrove.backends.cuda.kernels.common import activate, launch, parts_of, power_of_two, sigmoid
from kvgrove.backends.cuda.kernels.rows import ROW_TILE, grid_of, tile_of, write
from kvgrove.backends.cuda.kernels.weights import read_tile
from kvgrove.backends.cuda.tiles import Tile, part_depth


class Operand(NamedTuple):
    """Weights of one type, and what is added to their product."""

    kind: str
    fields: tuple[Tensor, ...]
    bias: Tensor | None = None
    lora: Tensor | None = None  # [outputs, rank]


class Finish(NamedTuple):
    """What follows the product. See `ops.Linear`; the activation "clamp" is `ops.Clamp`."""

    activation: str = "none"
    scale: float = 1.0
    adds: bool = False
    softcap: float | None = None
    alpha: float = 0.0
    limit: float = 0.0


class Routes(NamedTuple):
    """The pairs of a row and one of its experts, listed by expert. Each pair gives a row."""

    counts: Tensor
    lists: Tensor  # [experts, rows]
    experts: int
    top_k: int
    by_pair: bool  # Whether the input too has a row for each pair.


@triton.jit
def _dot(x, weights, total, SWAP: tl.constexpr, WAITS: tl.constexpr):
    if SWAP:
        total = tl.dot(weights.to(tl.bfloat16), tl.trans(x), total)
    else:
        total = tl.dot(x, tl.trans(weights.to(tl.bfloat16)), total)
    if WAITS:
        total = tl.fma(-1.0, 0.0, total)  # It changes no bit, but Triton waits for what is used.
    return total


@triton.jit
def _accumulate(
    total, up_total, x, rows, real, gate, up, outputs, start, stop, K,
    KIND: tl.constexpr, UP: tl.constexpr, DEPTH: tl.constexpr, SWAP: tl.constexpr,
    WAITS: tl.constexpr,
):  # fmt: skip
    """Add the products from `start` to `stop`, which are multiples of DEPTH or past K."""
    k = tl.arange(0, DEPTH)[None, :]
    starts = x + rows[:, None] * K + k
    for step in range(start // DEPTH, tl.cdiv(tl.minimum(stop, K), DEPTH)):
        first = step * DEPTH
        values = tl.load(starts + first, real[:, None] & (first + k < K), 0.0)
        total = _dot(values, read_tile(gate, outputs, first, K, KIND, DEPTH), total, SWAP, WAITS)
        if UP != "":
            tile = read_tile(up, outputs, first, K, UP, DEPTH)
            up_total = _dot(values, tile, up_total, SWAP, WAITS)
    return total, up_total


@triton.jit
def _biased(total, bias, outputs, SWAP: tl.constexpr):
    if SWAP:
        total = tl.trans(total)
    if bias is not None:
        total = total + tl.load(bias + outputs)[None, :]
    return total


@triton.jit(do_not_specialize=["M", "fan"])
def _linear(
    x, out, gate, up, bias, up_bias, low, lora, up_lora, counts, lists,
    M, N, K, part, stride, rank, fan, scale, softcap, alpha, limit,
    KIND: tl.constexpr, UP: tl.constexpr, ACTIVATION: tl.constexpr, ADDS: tl.constexpr,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    SWAP: tl.constexpr, WAITS: tl.constexpr, IN_TURN: tl.constexpr,
):  # fmt: skip
    program, across = tl.program_id(0), tl.cdiv(N, COLUMNS)
    if EXPERTS:
        tile, columns = program // across, program % across * COLUMNS + tl.arange(0, COLUMNS)
        tiles = tl.cdiv(tl.load(counts + tl.arange(0, EXPERTS)), ROWS)
        is_before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(is_before.to(tl.int32), 0)
        if expert == EXPERTS:
            return
        at = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        real = at < tl.load(counts + expert)
        rows = tl.load(lists + expert * M + at, real, 0)
        sources = (rows // fan).to(tl.int64)
        outputs = (expert * N + tl.minimum(columns, N - 1)).to(tl.int64)
    else:  # Sixteen tiles of rows go through the weights together, which keeps those in L2.
        band, inside = program // (16 * across), program % (16 * across)
        height = tl.minimum(tl.cdiv(M, ROWS) - band * 16, 16)
        rows = (band * 16 + inside % height) * ROWS + tl.arange(0, ROWS)
        columns = inside // height * COLUMNS + tl.arange(0, COLUMNS)
        real, sources = rows < M, rows.to(tl.int64)
        outputs = tl.minimum(columns, N - 1).to(tl.int64)

    y = tl.zeros((COLUMNS, ROWS) if SWAP else (ROWS, COLUMNS), tl.float32)
    if IN_TURN:  # One program takes all parts of k.
        zero = y
        for start in range(0, K, part):
            y += _accumulate(
                zero, zero, x, sources, real, gate, up, outputs, start, start + part, K,
                KIND, UP, DEPTH, SWAP, WAITS,
            )[0]  # fmt: skip
    else:
        start = tl.program_id(1) * part
        out += tl.program_id(1).to(tl.int64) * M * stride
        y, u = _accumulate(
            y, y, x, sources, real, gate, up, outputs, start, start + part, K,
            KIND, UP, DEPTH, SWAP, WAITS,
        )  # fmt: skip
    if low is not None:  # An adapter's branch is more values of k.
        y, u = _accumulate(
            y, u, low, sources, real, (lora,), (up_lora,), outputs, 0, rank, rank,
            "bf16", "bf16" if UP != "" else "", 16, SWAP, WAITS,
        )  # fmt: skip
    y = _biased(y, bias, outputs, SWAP)
    if ACTIVATION == "clamp":
        y, u = tl.minimum(y, limit), _biased(u, up_bias, outputs, SWAP)
        y = y * sigmoid(alpha * y) * (tl.minimum(tl.maximum(u, -limit), limit) + 1)
    elif UP != "":
        y = activate(y, ACTIVATION) * _biased(u, up_bias, outputs, SWAP)
    else:
        y = activate(y, ACTIVATION)
    y = y * scale
    if softcap is not None:
        y = softcap * (2 * sigmoid(2 * y / softcap) - 1)
    to = out + rows.to(tl.int64)[:, None] * stride + columns[None, :]
    written = real[:, None] & (columns[None, :] < N)
    if ADDS:
        y = y + tl.load(to, written, 0.0)
    tl.store(to, y, written)


@triton.jit(do_not_specialize=["M"])
def _add_parts(
    parts, out, bias, M, N, count, stride, scale,
    ADDS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """It must round as the end of `_linear` does."""
    rows, columns, inside = tile_of(M, N, ROWS, COLUMNS)
    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    for part in range(count):
        y += tl.load(parts + (part * M + rows) * N + columns, inside, 0.0)
    if bias is not None:
        y += tl.load(bias + columns, columns < N, 0.0)
    write(out + rows * stride + columns, y * scale, inside, ADDS)


def linear(
    x: Tensor,
    out: Tensor,
    rows: int,
    gate: Operand,
    up: Operand | None,
    finish: Finish,
    tile: Tile,
    scratch: Tensor,
    low: Tensor | None = None,
    routes: Routes | None = None,
) -> None:
    """Fill `out` from the first `rows` of `x`. `low` is `x` times an adapter's first matrix."""
    outputs, inputs = out.shape[1], x.shape[1]
    is_plain = finish.activation == "none" and not (finish.softcap or up or routes) and low is None
    part = part_depth(outputs, inputs) if is_plain and gate.kind != "bf16" else inputs
    if part == inputs or not tile.apart:
        _launch(x, out, rows, gate, up, finish, tile, part, low, routes)
        return
    count = parts_of(inputs, part)
    slab = len(scratch) // (count * outputs) // 16 * 16
    parts = scratch[: count * slab * outputs].view(-1, outputs)
    for first in range(0, rows, slab):
        height = min(slab, rows - first)
        _launch(x[first:], parts, height, gate._replace(bias=None), None, Finish(), tile, part)
        launch(
            _add_parts, grid_of(height, outputs), parts, out[first:], gate.bias, height, outputs,
            count, out.stride(0), float(finish.scale), finish.adds, *ROW_TILE,
        )  # fmt: skip


def _launch(
    x: Tensor,
    out: Tensor,
    rows: int,
    gate: Operand,
    up: Operand | None,
    finish: Finish,
    tile: Tile,
    part: int,
    low: Tensor | None = None,
    routes: Routes | None = None,
) -> None:
    """With a tile that takes the parts of k `apart`, each part fills the next `rows` of `out`."""
    outputs, down, fan, experts = out.shape[1], parts_of(rows, tile.rows), 1, 0
    listed: tuple[Any, Any] = None, None
    if routes is not None:
        pairs, listed = rows * routes.top_k, (routes.counts, routes.lists)
        down, experts = min(pairs, pairs // tile.rows + routes.experts), routes.experts
        fan = 1 if routes.by_pair else routes.top_k
    other, count = up or gate, parts_of(x.shape[1], part)
    launch(
        _linear, (down * parts_of(outputs, tile.columns), count if tile.apart else 1),
        x, out, gate.fields, other.fields, gate.bias, other.bias, low, gate.lora, other.lora,
        *listed, rows, outputs, x.shape[1], part, out.stride(0),
        0 if low is None else low.shape[1], fan,
        float(finish.scale), float(finish.softcap) if finish.softcap else None,
        float(finish.alpha), float(finish.limit),
        gate.kind, up.kind if up else "", finish.activation, finish.adds,
        experts and power_of_two(max(experts, 2)), tile.rows, tile.columns, tile.depth, tile.swap,
        tile.waits, count > 1 and not tile.apart, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
