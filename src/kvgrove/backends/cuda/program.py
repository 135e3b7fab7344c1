"""Runs a lowered model's instructions as kernels.

Buffers are float32, but for those that only products read: these are rounded to bf16 as they are
written. Nothing here waits for the card or calls torch's kernels, so a graph can capture it all.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvgrove.backends.cuda.arena import Arena
from kvgrove.backends.cuda.kernels import attention, experts, recurrent, rows
from kvgrove.backends.cuda.kernels.linear import Finish, Operand, Routes, linear
from kvgrove.backends.cuda.plan import SEGMENT, Cut, Step
from kvgrove.backends.cuda.tiles import Tiling
from kvgrove.backends.cuda.weights import Weights
from kvgrove.backends.cuda.workspace import Workspace
from kvgrove.batch import PAGE_SIZE, Paged
from kvgrove.models import ops
from kvgrove.models.adapter import Adapter
from kvgrove.models.lowering import Instruction, Lowered

# Gets an op and a buffer with one row for each token: the result of an op with state before it is
# rounded, or the logits of the experts' router.
Observer = Callable[[ops.Op, Tensor], object]
_STATEFUL = ops.Attend | ops.Conv | ops.DeltaNet


class LoraBranch(NamedTuple):
    """Down to the ranks of all of an op's parts, and up to the outputs of each piece."""

    down: Tensor
    ups: list[Tensor]


def upload_adapter(
    adapter: Adapter, model: ops.Model, weights: Weights, device: torch.device
) -> dict[ops.Linear, LoraBranch]:
    def upload(values: np.ndarray) -> Tensor:
        return torch.tensor(values).bfloat16().contiguous().to(device)

    branches = {}
    for op, pairs in adapter.match(model).items():
        down = np.vstack([pair.a for pair in pairs if pair])
        down = np.pad(down, ((0, -len(down) % 16), (0, 0)))
        ups, at = [np.zeros((len(down), part.size), np.float32) for part in op.matrix.parts], 0
        for up, pair in zip(ups, pairs, strict=True):
            if pair is not None:
                up[at : at + len(pair.a)] = pair.b.T * np.float32(pair.scale)
                at += len(pair.a)
        pieces = weights.by_piece(op.matrix, ups)
        branches[op] = LoraBranch(upload(down), [upload(each.T) for each in pieces])
    return branches


class Program:
    """One variant's instructions, over the shared weights, workspace and arena."""

    def __init__(
        self,
        lowered: Lowered,
        weights: Weights,
        loras: Mapping[ops.Linear, LoraBranch],
        work: Workspace,
        arena: Arena,
        tiling: Tiling,
        observer: Observer | None,
    ) -> None:
        self._lowered, self._weights, self._loras = lowered, weights, loras
        self._work, self._tiling, self._observer = work, tiling, observer
        *self._body, self._head = lowered.instructions
        wide = {each.buffers[name] for each in self._body for name in _float32_buffers(each)}
        if observer is not None:
            wide |= {n.buffers[n.op.output] for n in self._body if isinstance(n.op, _STATEFUL)}
        self._types = [
            torch.float32 if number in wide else torch.bfloat16
            for number in range(len(lowered.widths))
        ]
        self._pools, self._shapes, offsets = {}, {}, [0, 0]  # In a page, and in a window page.
        for slot, layer in enumerate(lowered.state):
            if isinstance(layer, Paged):
                self._pools[slot] = arena.bytes[offsets[layer.window > 0] :].view(torch.bfloat16)
                self._shapes[slot] = layer
                offsets[layer.window > 0] += 4 * PAGE_SIZE * layer.heads * layer.head_dim
        self._snapshots: dict[tuple[int | None, str], Tensor] = {}
        for key in lowered.layout("bf16").snapshot_tensors():
            _, number, name = key.split(".")
            offset = lowered.snapshot_offset(int(number), name)
            self._snapshots[int(number), name] = arena.bytes.view(torch.float32)[offset:]
        self._frequencies = {
            each.op: torch.tensor(each.op.frequencies, dtype=torch.float32).to(arena.bytes.device)
            for each in self._body
            if isinstance(each.op, ops.Rotary)
        }
        self._steering = {
            each.op: torch.tensor(each.op.vector).to(arena.bytes.device)
            for each in self._body
            if isinstance(each.op, ops.Steer)
        }
        self._factors = {  # On the host, as reading one in a step would wait for the card.
            each.op: float(weights.vectors[each.op.factor].item())
            for each in self._body
            if isinstance(each.op, ops.Scale)
        }
        self.cuts = {
            (each.op.heads, each.slot): self._cut(each.op, each.slot)
            for each in self._body
            if isinstance(each.op, ops.Attend)
        }

    def run(self, step: Step[Tensor], tap: Callable[[int, Tensor], object] | None = None) -> None:
        """Run all but the head. `tap` gets the input of each layer, and then the head's."""
        layers = {start: layer for layer, start in enumerate(self._lowered.layer_starts[:-1])}
        for index, instruction in enumerate(self._body):
            if tap is not None and index in layers:
                tap(layers[index], self._buffer(instruction, ops.RESIDUAL))
            self._run(instruction, step, len(step["tokens"]))
        if tap is not None:
            tap(len(layers), self._head_input())

    def logits(self, wanted: Tensor) -> None:
        """Compute the workspace's logits for these rows of the last `run`."""
        op = self._head.op
        assert isinstance(op, ops.Linear)
        picked = self._head_input().index_select(0, wanted).bfloat16()
        self._linear(op, picked, self._work.logits, len(wanted), adds=False)

    def lens(self, states: Tensor) -> None:
        """Compute the workspace's logits for these hidden states. It ends the last `run`."""
        *norms, head = self._lowered.closing
        self._buffer(head, ops.RESIDUAL)[: len(states)] = states
        for instruction in norms:
            self._run(instruction, {}, len(states))
        self.logits(torch.arange(len(states), device=states.device))

    def _run(self, now: Instruction, step: Step[Tensor], count: int) -> None:
        op, vectors = now.op, self._weights.vectors

        def read(source: str | ops.Slice) -> Tensor:
            return self._buffer(now, source)

        if isinstance(op, ops.Scale):
            rows.multiply(read(op.buffer), read(op.buffer), count, self._factors[op])
            return
        out = read(op.output)
        match op:
            case ops.Embed():
                [table] = self._weights.pieces[op.table]
                ids, drawn = step["positions" if op.by_position else "tokens"], self._work.results
                rows.embed(table.kind, table.fields, ids, drawn, out, op.scale, now.adds)
            case ops.Norm():
                x, bias = read(op.input)[:, op.first :], self._vector(op.bias)
                out = x if op.input == op.output else out
                rows.norm(op, x, out, count, vectors[op.scale], bias, now.adds)
            case ops.Linear():
                self._linear(op, self._rounded(read(op.input), count), out, count, now.adds)
            case ops.Gate():
                rows.multiply(
                    read(op.input), out, count, 1.0, read(op.gate), op.activation, now.adds
                )
            case ops.Steer():  # With a stride of 0, every row reads the one vector.
                rows.multiply(self._steering[op].expand(2, -1), out, count, adds=True)
            case ops.Rotary():
                rows.rotary(step["positions"], self._frequencies[op], out, op.scale)
            case ops.Attend():
                self._attend(op, now, step)
            case ops.Conv():
                weights = vectors[op.weights], self._vector(op.bias)
                snapshots = self._snapshots[now.slot, "conv"]
                recurrent.convolve(op, read(op.input), out, *weights, snapshots, step)
            case ops.DeltaNet():
                inputs = read(op.input), read(op.beta), read(op.step)
                decay, snapshots = (
                    (vectors[op.rate], vectors[op.step_bias]),
                    self._snapshots[now.slot, "delta"],
                )
                prepared = self._work.buffer("scan", recurrent.prepared_size(op), torch.float32)
                recurrent.delta_net(op, inputs, out, decay, snapshots, prepared, step)
            case ops.Experts():
                x = self._rounded(read(op.input), count)
                self._experts(op, x, read(op.router), out, count, now.adds)
        if self._observer is not None and isinstance(op, _STATEFUL | ops.Experts):
            self._observer(op, (read(op.router) if isinstance(op, ops.Experts) else out)[:count])

    def _linear(self, op: ops.Linear, x: Tensor, out: Tensor, count: int, adds: bool) -> None:
        operands, low = self._operands(op.matrix, op.biases), None
        if self._loras and (lora := self._loras.get(op)):
            low = self._work.buffer("lora", len(lora.down), torch.bfloat16)
            self._product(x, low, count, [Operand("bf16", (lora.down,))], Finish())
            operands = [o._replace(lora=up) for o, up in zip(operands, lora.ups, strict=True)]
        if (order := self._weights.input_orders.get(op.matrix)) is not None:
            # Only now, as an adapter takes the inputs in order.
            in_order, x = x, self._work.buffer("permuted", len(order), torch.bfloat16)
            rows.permute(in_order, order, x, count)
        finish = Finish(op.activation, op.scale, adds, op.softcap)
        if op.matrix.gated:
            self._product(x, out, count, operands, finish, low)
            return
        for piece, operand in zip(self._weights.pieces[op.matrix], operands, strict=True):
            own = out[:, piece.outputs.start : piece.outputs.stop]
            self._product(x, own, count, [operand], finish, low)

    def _experts(
        self, op: ops.Experts, x: Tensor, router: Tensor, out: Tensor, count: int, adds: bool
    ) -> None:
        work, number, top_k = self._work, router.shape[1], op.top_k

        def by_pair(name: str, width: int, dtype: torch.dtype) -> Tensor:
            return work.buffer(name, top_k * width, dtype).view(-1, width)

        counts = work.buffer("counts", 1, torch.int32)  # It has more rows than there are experts.
        routes = Routes(counts, work.buffer("lists", number, torch.int32), number, top_k, False)
        shares = work.buffer("shares", top_k, torch.float32)
        inner = by_pair("inner", op.down.in_features, torch.bfloat16)
        results = by_pair("results", out.shape[1], torch.float32)
        experts.route(router, count, self._vector(op.expert_scales), op.renormalize, shares, routes)
        finish = Finish(op.activation)
        if op.clamp is not None:
            finish = Finish("clamp", alpha=op.clamp.alpha, limit=op.clamp.limit)
        gate_up = self._operands(op.gate_up, op.gate_up_biases)
        self._product(x, inner, count, gate_up, finish, routes=routes)
        down, routes = self._operands(op.down, op.down_biases), routes._replace(by_pair=True)
        self._product(inner, results, count, down, Finish(), routes=routes)
        experts.combine(results, shares, out, count, op.scale, adds)

    def _product(
        self,
        x: Tensor,
        out: Tensor,
        count: int,
        operands: list[Operand],
        finish: Finish,
        low: Tensor | None = None,
        routes: Routes | None = None,
    ) -> None:
        """`operands` are one matrix, or gates and what they multiply."""
        height, width, gated = count, out.shape[1], len(operands) > 1
        if routes is not None:
            height, width = count * routes.top_k // routes.experts, width * routes.experts
        quantized = any(operand.kind != "bf16" for operand in operands)
        tile = self._tiling.linear(height, width, quantized, gated)
        up = operands[1] if gated else None
        linear(x, out, count, operands[0], up, finish, tile, self._work.parts, low, routes)

    def _attend(self, op: ops.Attend, now: Instruction, step: Step[Tensor]) -> None:
        assert now.slot is not None
        keys, values, rotary = (
            None if each is None else self._buffer(now, each)
            for each in (op.keys, op.values, op.rotary)
        )
        sources, pool = (self._buffer(now, op.queries), keys, values), self._pools[now.slot]
        queries = self._work.buffer("queries", op.queries.size, torch.bfloat16)
        pages = step["window_pages" if self._shapes[now.slot].window else "pages"]
        attention.turn_and_store(op, sources, rotary, queries, pool, step["positions"], pages)
        out, sinks = self._buffer(now, op.output), self._vector(op.sinks)
        cut, tiles = self.cuts[op.heads, now.slot], self._tiling.attention(op.head_dim)
        attention.attend(op, queries, pool, out, sinks, self._work.parts, step, cut, tiles)

    def _cut(self, op: ops.Attend, slot: int | None) -> Cut:
        assert slot is not None
        kv_heads, (narrow, wide) = self._shapes[slot].heads, self._tiling.attention(op.head_dim)
        room = len(self._work.parts) // attention.part_size(op), self._tiling.processors
        lines, windowed = (narrow.lines, wide.lines), self._shapes[slot].window > 0
        return Cut(op.heads // kv_heads, kv_heads, *lines, *room, SEGMENT, windowed)

    def _operands(self, matrix: ops.Matrix, biases: tuple[ops.Vector, ...]) -> list[Operand]:
        pieces = self._weights.pieces[matrix]
        own = self._weights.biases[matrix, biases] if biases else [None] * len(pieces)
        return [Operand(p.kind, p.fields, bias) for p, bias in zip(pieces, own, strict=True)]

    def _rounded(self, x: Tensor, count: int) -> Tensor:
        if x.dtype == torch.bfloat16:
            return x
        rounded = self._work.buffer("rounded", x.shape[1], torch.bfloat16)
        rows.multiply(x, rounded, count)
        return rounded

    def _head_input(self) -> Tensor:
        assert isinstance(self._head.op, ops.Linear)
        return self._buffer(self._head, self._head.op.input)

    def _buffer(self, now: Instruction, source: str | ops.Slice) -> Tensor:
        if not isinstance(source, str):
            return self._buffer(now, source.buffer)[:, source.first : source.first + source.size]
        number = now.buffers[source]
        return self._work.buffer(
            ("model", source), self._lowered.widths[number], self._types[number]
        )

    def _vector(self, vector: ops.Vector | None) -> Tensor | None:
        return None if vector is None else self._weights.vectors[vector]


def _float32_buffers(now: Instruction) -> Iterator[str]:
    """The buffers that an instruction adds to, or reads other than as a product's input."""
    op = now.op
    for name, field in vars(op).items():
        is_operand = name == "input" and isinstance(op, ops.Linear | ops.Experts)
        if isinstance(field, ops.Slice):
            yield field.buffer
        elif (name in ("input", "buffer", "rotary", "router") and field and not is_operand) or (
            name == "output" and now.adds
        ):
            yield field
