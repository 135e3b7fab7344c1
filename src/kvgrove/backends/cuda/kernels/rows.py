# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The ops that take each row by itself, other than products.

An op always runs one binary, however many rows a step has. Only that makes `tl.sum` safe here.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvgrove.backends.cuda.kernels.common import activate, launch, parts_of, power_of_two
from kvgrove.backends.cuda.kernels.weights import read_tile
from kvgrove.models import ops

ROW_TILE = _ROWS, _COLUMNS = 16, 128


@triton.jit
def tile_of(M, N, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and columns, and which of them exist."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < M) & (columns < N)


@triton.jit
def write(to, values, inside, ADDS: tl.constexpr):
    if ADDS:
        values = values + tl.load(to, inside, 0.0)
    tl.store(to, values, inside)


@triton.jit(do_not_specialize=["M"])
def _embed(
    table, ids, drawn, out, M, N, drawn_stride, scale,
    KIND: tl.constexpr, ADDS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    given = tl.load(ids + row, row < M, 0)
    earlier = tl.load(drawn + (-1 - given) * drawn_stride, given < 0, 0)
    token = tl.maximum(given, tl.maximum(earlier, 0)).to(tl.int64)  # A draw may have found none.
    values = read_tile(table, token, tl.program_id(1) * COLUMNS, N, KIND, COLUMNS)
    rows, columns, inside = tile_of(M, N, ROWS, COLUMNS)
    write(out + rows * N + columns, values.to(tl.float32) * scale, inside, ADDS)


def embed(
    kind: str,
    table: tuple[Tensor, ...],
    ids: Tensor,
    drawn: Tensor,
    out: Tensor,
    scale: float,
    adds: bool,
) -> None:
    """A negative id, t, stands for `drawn[~t]`."""
    sizes = len(ids), out.shape[1], drawn.stride(0), float(scale)
    grid = grid_of(len(ids), out.shape[1])
    launch(_embed, grid, table, ids, drawn, out, *sizes, kind, adds, _ROWS, _COLUMNS)


@triton.jit(do_not_specialize=["count"])
def _norm(
    x, out, gains, bias, count, groups, N, stride, out_stride, epsilon,
    CENTERED: tl.constexpr, ADDS: tl.constexpr, RUNS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    runs, columns, inside = tile_of(count, N, RUNS, SPAN)
    rows, at = runs // groups, runs % groups * N + columns
    values = tl.load(x + rows * stride + at, inside, 0.0)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / N, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 1) / N + epsilon)[:, None]
    values = values * tl.load(gains + columns, columns < N, 0.0)
    if bias is not None:
        values = values + tl.load(bias + columns, columns < N, 0.0)
    write(out + rows * out_stride + at, values, inside, ADDS)


def norm(
    op: ops.Norm, x: Tensor, out: Tensor, rows: int, gains: Tensor, bias: Tensor | None, adds: bool
) -> None:
    span = power_of_two(len(gains))
    runs, count = max(1, _ROWS * _COLUMNS // span), rows * op.groups
    launch(
        _norm, (parts_of(count, runs),), x, out, gains, bias, count, op.groups, len(gains),
        x.stride(0), out.stride(0), float(op.epsilon), op.centered, adds, runs, span,
        num_warps=8 if runs == 1 else 4,
    )  # fmt: skip


@triton.jit(do_not_specialize=["M"])
def _multiply(
    x, gates, out, M, N, stride, gate_stride, factor,
    WIDE: tl.constexpr, ACTIVATION: tl.constexpr, ADDS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = tile_of(M, N, ROWS, COLUMNS)
    values = tl.load(x + rows * stride + columns, inside, 0.0) * factor
    if gates is not None:
        gate = tl.load(gates + rows * gate_stride + columns * WIDE, inside, 0.0)
        values = values * activate(gate, ACTIVATION)
    write(out + rows * N + columns, values, inside, ADDS)


def multiply(
    x: Tensor,
    out: Tensor,
    rows: int,
    factor: float = 1.0,
    gates: Tensor | None = None,
    activation: str = "none",
    adds: bool = False,
) -> None:
    """out = x * factor * activation(gates). With neither, it converts `x` to the type of `out`."""
    gate_stride, wide = (0, 0) if gates is None else (gates.stride(0), int(gates.shape[1] > 1))
    launch(
        _multiply, grid_of(rows, x.shape[1]), x, gates, out, rows, x.shape[1], x.stride(0),
        gate_stride, factor, wide, activation, adds, _ROWS, _COLUMNS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["M"])
def _permute(x, order, out, M, N, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns, inside = tile_of(M, N, ROWS, COLUMNS)
    sources = tl.load(order + columns, columns < N, 0)
    tl.store(out + rows * N + columns, tl.load(x + rows * N + sources, inside), inside)


def permute(x: Tensor, order: Tensor, out: Tensor, rows: int) -> None:
    """out[:, j] = x[:, order[j]]"""
    launch(_permute, grid_of(rows, len(order)), x, order, out, rows, len(order), _ROWS, _COLUMNS)


@triton.jit(do_not_specialize=["M"])
def _rotary(positions, frequencies, out, M, N, scale, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns, inside = tile_of(M, N, ROWS, COLUMNS)
    # The angle is rounded to a float, as it was when the model was trained.
    position = tl.load(positions + rows, rows < M, 0).to(tl.float32)
    angle = position * tl.load(frequencies + columns, columns < N, 0.0)
    tl.store(out + rows * 2 * N + columns, tl.cos(angle) * scale, inside)
    tl.store(out + rows * 2 * N + N + columns, tl.sin(angle) * scale, inside)


def rotary(positions: Tensor, frequencies: Tensor, out: Tensor, scale: float) -> None:
    rows, count = len(positions), len(frequencies)
    grid = parts_of(rows, 16), parts_of(count, 16)
    launch(_rotary, grid, positions, frequencies, out, rows, count, float(scale), 16, 16)


def grid_of(rows: int, columns: int) -> tuple[int, int]:
    return parts_of(rows, _ROWS), parts_of(columns, _COLUMNS)
