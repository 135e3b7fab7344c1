# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The ops with recurrent state. A span starts from a snapshot, and may leave two.

The scan goes token by token in float32, in one binary, so no chunking can change a bit.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvgrove.backends.cuda import plan
from kvgrove.backends.cuda.kernels.common import (
    PLACE,
    activate,
    launch,
    parts_of,
    power_of_two,
    sigmoid,
)
from kvgrove.backends.cuda.kernels.rows import tile_of
from kvgrove.models import ops

_SCAN = tl.constexpr(plan.SCAN_SIZE)
_SCAN_COLUMNS = 8  # Of a head's state, for each program of one warp.


@triton.jit
def _floats_at(place):
    return place.to(tl.int64) * (PLACE // 4)


@triton.jit
def _input(x, stride, snapshots, place, first, index, columns, N, inside, TAPS: tl.constexpr):
    """Token `index` of the span whose first row is `first`. Those below 0 are in its snapshot."""
    own = tl.load(x + (first + index) * stride + columns, inside & (index >= 0), 0.0)
    at = snapshots + _floats_at(place) + (TAPS - 1 + index) * N + columns
    return tl.where(index >= 0, own, tl.load(at, inside & (index < 0) & (place >= 0), 0.0))


@triton.jit(do_not_specialize=["M"])
def _convolve(
    x, out, filters, bias, snapshots, ranks, states, M, N, stride,
    TAPS: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = tile_of(M, N, ROWS, COLUMNS)
    rank, place = tl.load(ranks + rows, rows < M, 0), tl.load(states + rows, rows < M, -1)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        index = rank + (tap - (TAPS - 1))
        values = _input(x, stride, snapshots, place, rows - rank, index, columns, N, inside, TAPS)
        total = total + values * tl.load(filters + columns * TAPS + tap, columns < N, 0.0)
    if bias is not None:
        total = total + tl.load(bias + columns, columns < N, 0.0)
    tl.store(out + rows * N + columns, activate(total, ACTIVATION), inside)


@triton.jit
def _keep_inputs(
    x, snapshots, scans, N, stride, TAPS: tl.constexpr, SPAN: tl.constexpr, COLUMNS: tl.constexpr
):
    scan, tap = scans + tl.program_id(0) * _SCAN, tl.arange(0, SPAN)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first, source = tl.load(scan).to(tl.int64), tl.load(scan + 2)
    one, other = tl.load(scan + 3), tl.load(scan + 5)
    inside, back = (tap < TAPS - 1) & (columns < N), tap - (TAPS - 1)
    to_one, to_other = inside & (one >= 0), inside & (other >= 0)
    a = _input(
        x, stride, snapshots, source, first, tl.load(scan + 4) + back, columns, N, to_one, TAPS
    )
    b = _input(
        x, stride, snapshots, source, first, tl.load(scan + 6) + back, columns, N, to_other, TAPS
    )
    tl.debug_barrier()  # Either may replace the snapshot that both were read from.
    tl.store(snapshots + _floats_at(one) + tap * N + columns, a, to_one)
    tl.store(snapshots + _floats_at(other) + tap * N + columns, b, to_other)


def convolve(
    op: ops.Conv,
    x: Tensor,
    out: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    snapshots: Tensor,
    step: plan.Step[Tensor],
) -> None:
    """`snapshots` is the arena as floats, from this op's offset in a snapshot on."""
    rows, size, scans = len(step["ranks"]), op.input.size, step["scans"]
    launch(
        _convolve, (parts_of(rows, 16), parts_of(size, 128)), x, out, filters, bias, snapshots,
        step["ranks"], step["states"], rows, size, x.stride(0), op.taps, op.activation, 16, 128,
    )  # fmt: skip
    launch(
        _keep_inputs, (len(scans) // plan.SCAN_SIZE, parts_of(size, 256)), x, snapshots, scans,
        size, x.stride(0), op.taps, power_of_two(op.taps), 256,
    )  # fmt: skip


@triton.jit(do_not_specialize=["M"])
def _prepare(
    x, betas, steps, rates, step_bias, prepared, M, gate_stride, step_stride, stride, query_scale,
    KEY_HEADS: tl.constexpr, KEY: tl.constexpr, HEADS: tl.constexpr, VALUE: tl.constexpr,
    ROWS: tl.constexpr, SPAN: tl.constexpr, HEAD_SPAN: tl.constexpr,
):  # fmt: skip
    """What the scan needs of each token: unit queries and keys, then decays, then betas."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    which, to = tl.program_id(1), prepared + rows * stride
    if which < 2 * KEY_HEADS:
        i = tl.arange(0, SPAN)[None, :]
        inside, at = (rows < M) & (i < KEY), which * KEY + i
        own = tl.load(x + rows * (2 * KEY_HEADS * KEY + HEADS * VALUE) + at, inside, 0.0)
        unit = own * tl.rsqrt(tl.sum(own * own, 1) + 1e-6)[:, None]
        tl.store(to + at, unit * tl.where(which < KEY_HEADS, query_scale, 1.0), inside)
    else:
        head = tl.arange(0, HEAD_SPAN)[None, :]
        real, gates = (rows < M) & (head < HEADS), to + 2 * KEY_HEADS * KEY + head
        step = tl.load(steps + rows * step_stride + head, real, 0.0)
        step += tl.load(step_bias + head, head < HEADS, 0.0)
        step = tl.where(step > 20, step, tl.log(1 + tl.exp(step)))
        tl.store(gates, tl.exp(tl.load(rates + head, head < HEADS, 0.0) * step), real)
        beta = sigmoid(tl.load(betas + rows * gate_stride + head, real, 0.0))
        tl.store(gates + HEADS, beta, real)


@triton.jit
def _token(sources, row, stride, x_stride, has_key, has_value, HEADS):
    queries, keys, values, gates = sources
    q, k = tl.load(queries + row * stride, has_key, 0.0), tl.load(keys + row * stride, has_key, 0.0)
    v = tl.load(values + row * x_stride, has_value, 0.0)
    return q, k, v, tl.load(gates + row * stride), tl.load(gates + row * stride + HEADS)


@triton.jit
def _column_sums(products, COLUMNS: tl.constexpr):
    """The sum of each column, for every row of the state that is part of it."""
    own = tl.reshape(tl.sum(products, 1), (products.shape[0] // (4 * COLUMNS), COLUMNS, 4))
    sums = tl.sum(tl.sum(own, 0, keep_dims=True), 2, keep_dims=True)
    return tl.reshape(tl.broadcast_to(sums, own.shape), (products.shape[0],))[:, None]


@triton.jit
def _scan(
    x, prepared, out, snapshots, scans, stride,
    KEY_HEADS: tl.constexpr, KEY: tl.constexpr, HEADS: tl.constexpr, VALUE: tl.constexpr,
    TILED: tl.constexpr, SPAN: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row of `state` is four keys of one column. Triton deals the rows out to the threads in
    turn, so four threads share a column, and most of each sum stays inside one of them.
    """
    scan, head = scans + tl.program_id(0) * _SCAN, tl.program_id(1)
    first, count, source = tl.load(scan).to(tl.int64), tl.load(scan + 1), tl.load(scan + 2)
    if count < 0:
        return
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    part = tl.arange(0, SPAN // 4 * COLUMNS)[:, None]
    i = (part // (4 * COLUMNS) * 4 + part % 4) * 4 + tl.arange(0, 4)[None, :]
    j = tl.program_id(2) * COLUMNS + part // 4 % COLUMNS
    cells, inside = snapshots + (head * KEY + i) * VALUE + j, (i < KEY) & (j < VALUE)
    state = tl.load(cells + _floats_at(source), inside & (source >= 0), 0.0)
    tl.debug_barrier()  # The snapshot that was just read may be replaced.
    one, other = tl.load(scan + 3), tl.load(scan + 5)
    one_at = tl.where(one >= 0, tl.load(scan + 4), -1)
    other_at = tl.where(other >= 0, tl.load(scan + 6), -1)
    queries, gates = prepared + key_head * KEY + i, prepared + 2 * KEY_HEADS * KEY + head
    sources = queries, queries + KEY_HEADS * KEY, x + 2 * KEY_HEADS * KEY + head * VALUE + j, gates
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    token = _token(sources, first, stride, WIDTH, i < KEY, j < VALUE, HEADS)
    done = count * 0
    while done <= count:  # From one snapshot to the next.
        if done == one_at:
            tl.store(cells + _floats_at(one), state, inside)
        if done == other_at:
            tl.store(cells + _floats_at(other), state, inside)
        stop = tl.where(one_at > done, one_at, count + 1)
        stop = tl.where(other_at > done, tl.minimum(other_at, stop), stop)
        for index in range(done, tl.minimum(stop, count)):
            q, k, v, decay, beta = token
            row = first + tl.minimum(index + 1, count - 1)  # Loaded while this one is computed.
            token = _token(sources, row, stride, WIDTH, i < KEY, j < VALUE, HEADS)
            state = state * decay
            state = tl.fma(k, beta * (v - _column_sums(k * state, COLUMNS)), state)
            to = out + ((first + index) * HEADS + head) * VALUE + j
            tl.store(
                to,
                _column_sums(q * state, COLUMNS),
                (j < VALUE) & (part < 4 * COLUMNS) & (part % 4 == 0),
            )
        done = stop


def prepared_size(op: ops.DeltaNet) -> int:
    """The floats that `delta_net` needs for each row, aligned."""
    return parts_of(2 * op.key_heads * op.key_dim + 2 * op.value_heads, 16) * 16


def delta_net(
    op: ops.DeltaNet,
    inputs: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    vectors: tuple[Tensor, Tensor],
    snapshots: Tensor,
    prepared: Tensor,
    step: plan.Step[Tensor],
) -> None:
    """`inputs` are the op's input, beta and step, and `vectors` its rate and step_bias."""
    rows, scans, span = len(step["ranks"]), step["scans"], max(16, power_of_two(op.key_dim))
    sizes = op.key_heads, op.key_dim, op.value_heads, op.value_dim
    launch(
        _prepare, (parts_of(rows, 16), 2 * op.key_heads + 1), *inputs, *vectors, prepared, rows,
        inputs[1].stride(0), inputs[2].stride(0), prepared.stride(0), op.key_dim**-0.5, *sizes,
        16, span, power_of_two(op.value_heads),
    )  # fmt: skip
    grid = len(scans) // plan.SCAN_SIZE, op.value_heads, parts_of(op.value_dim, _SCAN_COLUMNS)
    launch(
        _scan, grid, inputs[0], prepared, out, snapshots, scans, prepared.stride(0), *sizes,
        op.tiled, span, _SCAN_COLUMNS, num_warps=1, num_stages=1,
    )  # fmt: skip
