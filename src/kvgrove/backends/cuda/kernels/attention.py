# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Paged attention, for prompts, lone tokens and forks alike.

Positions are cut into fixed segments, and those into blocks. A segment starts from the empty state
(top, total, sum) and takes its blocks in order; segments are merged from left to right. A block
that a line cannot see, like an empty state, changes none of its bits. So no item of `plan` can.

A layer's part of a page is [keys and values, head, slot, dimension].
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from kvgrove.backends.cuda import plan
from kvgrove.backends.cuda.kernels.common import (
    INFINITY,
    PAGE,
    PLACE,
    launch,
    parts_of,
    power_of_two,
)
from kvgrove.backends.cuda.tiles import Lines, keys_in_block
from kvgrove.models import ops

_ITEM = tl.constexpr(plan.ITEM_SIZE)
_FLOOR = tl.constexpr(-1e30)  # The top of an empty state. With -inf, two of them would give NaN.
_LARGEST = tl.constexpr(1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _turned(head, angles, d, inside, HALF: tl.constexpr):
    values = tl.load(head + d, inside, 0.0)
    if HALF:
        turns, is_early = inside & (d < 2 * HALF), d < HALF
        partner = tl.load(head + (d + HALF) % (2 * HALF), turns, 0.0)
        cos = tl.load(angles + d % HALF, turns, 1.0)
        sin = tl.load(angles + HALF + d % HALF, turns, 0.0)
        values = values * cos + tl.where(is_early, -partner, partner) * sin
    return values


@triton.jit(do_not_specialize=["M", "period"])
def _turn_and_store(
    q, k, v, rotary, queries, pool, positions, pages, M, q_stride, k_stride, v_stride, beta, period,
    HEADS: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, SPAN: tl.constexpr,
    HALF: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    head, d = tl.program_id(1), tl.arange(0, SPAN)[None, :]
    inside, angles = (rows < M) & (d < D), rotary + rows * (2 * HALF)
    position = tl.load(positions + rows, rows < M, 0)
    if head < HEADS:
        query = _turned(q + rows * q_stride + head * D, angles, d, inside, HALF)
        if beta is not None:
            query = query * (1 + beta * tl.log(1 + (position // period).to(tl.float32)))
        tl.store(queries + (rows * HEADS + head) * D + d, query, inside)
    else:
        kv, page = head - HEADS, tl.load(pages + rows, rows < M, -1).to(tl.int64)
        key = _turned(k + rows * k_stride + kv * D, angles, d, inside, HALF)
        value = tl.load(v + rows * v_stride + kv * D + d, inside, 0.0)
        to = pool + page * (PLACE // 2) + (kv * PAGE + position % PAGE) * D + d
        tl.store(to, key, inside & (page >= 0))
        # A later token's value meets a weight of 0, and 0 times infinity would be NaN.
        value = tl.minimum(tl.maximum(value, -_LARGEST), _LARGEST)
        tl.store(to + KV * PAGE * D, value, inside & (page >= 0))


def turn_and_store(
    op: ops.Attend,
    sources: tuple[Tensor, Tensor | None, Tensor | None],
    rotary: Tensor | None,
    queries: Tensor,
    pool: Tensor,
    positions: Tensor,
    pages: Tensor,
) -> None:
    """Turn queries and keys. The queries go to `queries`, and keys and values to their pages."""
    q, k, v = (sources[0] if each is None else each for each in sources)
    rows, span = len(positions), power_of_two(op.head_dim)
    kv_heads = 0 if op.keys is None else op.keys.size // op.head_dim
    height = max(1, 2048 // span)
    beta, period = (float(op.growth.beta), op.growth.period) if op.growth else (None, 0)
    launch(
        _turn_and_store, (parts_of(rows, height), op.heads + kv_heads),
        q, k, v, q if rotary is None else rotary, queries, pool, positions, pages,
        rows, q.stride(0), k.stride(0), v.stride(0), beta, period, op.heads, kv_heads, op.head_dim,
        span, 0 if rotary is None else rotary.shape[1] // 2, height,
    )  # fmt: skip


@triton.jit
def _empty(LINES: tl.constexpr, SPAN: tl.constexpr):
    top = tl.full((LINES,), _FLOOR, tl.float32)
    return top, tl.zeros((LINES,), tl.float32), tl.zeros((LINES, SPAN), tl.float32)


@triton.jit
def _merge(top, total, acc, top2, total2, acc2):
    """An empty state on either side leaves the other's bits as they are: exp2(0) is exactly 1."""
    new = tl.maximum(top, top2)
    a, b = tl.exp2(top - new), tl.exp2(top2 - new)
    return new, tl.fma(total, a, total2 * b), tl.fma(acc, a[:, None], acc2 * b[:, None])


@triton.jit
def _tree_sum(p):
    """The sum of each line. A sum of two has no order, so no tile's layout can change it."""
    for _ in tl.static_range(p.shape[1] // 64 + 2):  # Halves of 32 or 64, down to 8.
        p = tl.sum(tl.reshape(p, (p.shape[0], 2, p.shape[1] // 2)), 1)
    for _ in tl.static_range(2):
        p = tl.sum(tl.reshape(p, (p.shape[0], p.shape[1] // 2, 2)), 2)
    return tl.sum(p, 1)


@triton.jit
def _result(top, total, acc, sinks, head):
    if sinks is not None:
        sink = tl.load(sinks + head) * _LOG2_E
        new = tl.maximum(top, sink)
        shrink = tl.exp2(top - new)
        total, acc = tl.fma(total, shrink, tl.exp2(sink - new)), acc * shrink[:, None]
    return acc * (1 / total)[:, None]


@triton.jit
def _blocks(
    done, state, q, position, keys, table, first, end, scale, window,
    KV: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, SEGMENT: tl.constexpr,
    MASK: tl.constexpr,
):  # fmt: skip
    """Go on with the open segment's `state`. It is merged into `done` when the next begins."""
    top, total, acc = state
    done_top, done_total, done_acc = done
    j, d = tl.arange(0, BLOCK), tl.arange(0, q.shape[1])[None, :]
    # Pages are looked up a block ahead. Else Triton waits for all copies at every block.
    page0, page1 = tl.load(table + first // PAGE), tl.load(table + first // PAGE + 1)
    for start in range(first, end, BLOCK):
        page = tl.where(j < PAGE, page0, page1).to(tl.int64)
        at = keys + (page * (PLACE // 2) + j % PAGE * D)[:, None] + d
        # Slots past the end hold anything, and 0 times NaN is NaN.
        written = (d < D) & (start + j[:, None] < end) if MASK else d < D
        k, v = tl.load(at, written, 0.0), tl.load(at + KV * PAGE * D, written, 0.0)
        s = tl.dot(q, tl.trans(k))
        # Here, since only now has the last block's product been waited for. Right after that
        # product, Triton would read `acc` while a wgmma still writes it.
        if start % SEGMENT == 0:
            done_top, done_total, done_acc = _merge(done_top, done_total, done_acc, top, total, acc)
            top, total, acc = _empty(q.shape[0], q.shape[1])
        if MASK:
            age = position[:, None] - (start + j[None, :])
            seen = age >= 0
            if window is not None:
                seen = seen & (age < window)
            s = tl.where(seen, s, -INFINITY)
        new = tl.maximum(top, tl.max(s, 1) * scale)
        p = tl.exp2(tl.fma(s, scale, -new[:, None]))
        shrink = tl.exp2(top - new)
        acc = tl.dot(p.to(q.dtype), v, acc * shrink[:, None])
        top, total = new, tl.fma(total, shrink, _tree_sum(p))
        ahead = table + (start + BLOCK) // PAGE
        page0, page1 = tl.load(ahead), tl.load(ahead + 1)
    return (done_top, done_total, done_acc), (top, total, acc)


@triton.jit(do_not_specialize=["HEADS", "group"])
def _attend(
    queries, pool, out, sinks, parts, items, tables, positions, bases, scale, window, HEADS, group,
    KV: tl.constexpr, D: tl.constexpr, SPAN: tl.constexpr, LINES: tl.constexpr,
    BLOCK: tl.constexpr, SEGMENT: tl.constexpr,
):  # fmt: skip
    kv, item = tl.program_id(0) % KV, items + tl.program_id(0) // KV * _ITEM
    first_line, end_line, table = tl.load(item), tl.load(item + 1), tables + tl.load(item + 2)
    first, end, part = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    if first_line == end_line:
        return
    line, d = first_line + tl.arange(0, LINES), tl.arange(0, SPAN)[None, :]
    real, line = line < end_line, tl.minimum(line, end_line - 1)
    row, head = line // group, kv * group + line % group
    own = (row.to(tl.int64) * HEADS + head)[:, None] * D + d
    q, position = tl.load(queries + own, d < D, 0.0), tl.load(positions + row)
    keys, lowest = pool + kv * PAGE * D, tl.min(position, 0)
    end = tl.minimum(end, tl.max(position, 0) + 1)
    done, state = _empty(LINES, SPAN), _empty(LINES, SPAN)
    if window is None:  # Every line sees all of the blocks before `clear`.
        clear = tl.maximum(first, tl.minimum(end, lowest + 1) // BLOCK * BLOCK)
        done, state = _blocks(
            done, state, q, position, keys, table, first, clear, scale, window,
            KV, D, BLOCK, SEGMENT, False,
        )  # fmt: skip
    else:
        clear = tl.minimum(tl.maximum(first, (lowest + 1 - window) // BLOCK * BLOCK), end)
    done, state = _blocks(
        done, state, q, position, keys, table, clear, end, scale, window,
        KV, D, BLOCK, SEGMENT, True,
    )  # fmt: skip
    top, total, acc = _merge(done[0], done[1], done[2], state[0], state[1], state[2])
    if part < 0:
        tl.store(out + own, _result(top, total, acc, sinks, head), real[:, None] & (d < D))
    else:
        at = parts + ((tl.load(bases + row) + part) * HEADS + head) * (SPAN + 4)
        tl.store(at[:, None] + d, acc, real[:, None])
        tl.store(at + SPAN, top, real)
        tl.store(at + SPAN + 1, total, real)


@triton.jit(do_not_specialize=["HEADS"])
def _merge_parts(
    out, sinks, parts, bases, counts, HEADS,
    D: tl.constexpr, SPAN: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    row, line = tl.program_id(0), tl.program_id(1) * LINES + tl.arange(0, LINES)
    base, count, d = tl.load(bases + row), tl.load(counts + row), tl.arange(0, SPAN)[None, :]
    if count == 0:
        return
    head = tl.minimum(line, HEADS - 1)
    top, total, acc = _empty(LINES, SPAN)
    for first in range(0, count, 4):
        for i in tl.static_range(4):  # Unrolled, so that the loads overlap.
            at = parts + ((base + first + i) * HEADS + head) * (SPAN + 4)
            there = (first + i < count) & (line < HEADS)
            top2, total2 = tl.load(at + SPAN, there, _FLOOR), tl.load(at + SPAN + 1, there, 0.0)
            acc2 = tl.load(at[:, None] + d, there[:, None], 0.0)
            top, total, acc = _merge(top, total, acc, top2, total2, acc2)
    own = (row.to(tl.int64) * HEADS + head)[:, None] * D + d
    tl.store(out + own, _result(top, total, acc, sinks, head), (line[:, None] < HEADS) & (d < D))


def part_size(op: ops.Attend) -> int:
    """The floats that hold one row's state: for each head its sum, top and total, aligned."""
    return op.heads * (_span(op) + 4)


def attend(
    op: ops.Attend,
    queries: Tensor,
    pool: Tensor,
    out: Tensor,
    sinks: Tensor | None,
    parts: Tensor,
    step: plan.Step[Tensor],
    cut: plan.Cut,
    tiles: tuple[Lines, Lines],
) -> None:
    """Run a step's items for `cut`. `pool` is the arena from this layer's offset in a page on."""
    span, bases, counts = _span(op), step[cut, "bases"], step[cut, "counts"]
    window = None if op.window is None else min(op.window, 1 << 30)
    for items, tile in zip((step[cut, "narrow"], step[cut, "wide"]), tiles, strict=True):
        if len(items):
            launch(
                _attend, (len(items) // plan.ITEM_SIZE * cut.kv_heads,),
                queries, pool, out, sinks, parts, items, step["tables"], step["positions"], bases,
                _LOG2_E.value * op.scale, window, op.heads, cut.group, cut.kv_heads, op.head_dim,
                span, tile.lines, keys_in_block(op.head_dim), cut.segment,
                num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip
    if len(counts):
        grid = len(counts), parts_of(op.heads, 4)
        launch(
            _merge_parts, grid, out, sinks, parts, bases, counts, op.heads, op.head_dim, span, 4,
            maxnreg=128,  # With the default, ptxas keeps the loads in series.
        )  # fmt: skip


def _span(op: ops.Attend) -> int:
    return max(16, power_of_two(op.head_dim))
