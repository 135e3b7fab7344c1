"""Turns a lowered model into the list of ops that the core runs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvgrove import _core
from kvgrove.backends.cpu.adapter import LoraBranch, pack_floats
from kvgrove.backends.cpu.panels import whole_panels
from kvgrove.backends.cpu.weights import Weights
from kvgrove.batch import Paged
from kvgrove.models import ops
from kvgrove.models.lowering import Instruction, Lowered

_NO_WINDOW = 2**31 - 1
_PLAIN = _core.Activation.none


def build_program(
    lowered: Lowered,
    weights: Weights,
    target: _core.Target,
    loras: Mapping[ops.Linear, LoraBranch],
    key_centers: Mapping[int, NDArray[np.float32]],
) -> _core.Program:
    """Its taps are the hidden states: the input of each layer, then the final norm's output."""
    builder = _Builder(lowered, weights, target, loras, key_centers)
    *body, head = lowered.instructions
    taps = set(lowered.layer_starts[:-1])
    for index, instruction in enumerate(body):
        if index in taps:
            builder.program.tap(instruction.buffers[ops.RESIDUAL])
        builder.add(instruction)
    assert isinstance(head.op, ops.Linear)
    builder.program.tap(head.buffers[head.op.input])
    builder.add(head)
    return builder.program


def build_lens(
    lowered: Lowered,
    weights: Weights,
    target: _core.Target,
    loras: Mapping[ops.Linear, LoraBranch],
    states: NDArray[np.float32],
) -> _core.Program:
    """The final norm and the head alone. Token i stands for row i of `states`."""
    builder = _Builder(replace(lowered, state=()), weights, target, loras, {})
    builder.program.embed(pack_floats(states), lowered.closing[0].buffers[ops.RESIDUAL], False)
    for instruction in lowered.closing:
        builder.add(instruction)
    return builder.program


class _Builder:
    def __init__(
        self,
        lowered: Lowered,
        weights: Weights,
        target: _core.Target,
        loras: Mapping[ops.Linear, LoraBranch],
        key_centers: Mapping[int, NDArray[np.float32]],
    ) -> None:
        self._lowered, self._weights, self._loras = lowered, weights, loras
        self._key_centers = key_centers
        # Buffers of our own, after the model's: one for each use and width.
        own = [
            ("spread", each.column_count)
            for each in weights.matrices.values()
            if each.spread and not each.matrix.experts
        ]
        own += [
            ("permuted", matrix.in_features)
            for matrix, each in weights.matrices.items()
            if each.input_order is not None and not matrix.experts
        ]
        for lora in loras.values():
            own += [("down", lora.rank), ("up", lora.columns)]
        self._own = {key: len(lowered.widths) + i for i, key in enumerate(dict.fromkeys(own))}
        paged = {slot: each for slot, each in enumerate(lowered.state) if isinstance(each, Paged)}
        self._kv_layers = {slot: index for index, slot in enumerate(paged)}
        self.program = _core.Program(
            target,
            [*lowered.widths, *(width for _, width in self._own)],
            [(each.heads, each.head_dim) for each in paged.values()],
            lowered.layout("f16").snapshot_bytes // 4,
            [index for index, each in enumerate(paged.values()) if each.window],
        )

    def add(self, instruction: Instruction) -> None:
        op, adds, slot, program = instruction.op, instruction.adds, instruction.slot, self.program
        self._buffers = buffers = {**instruction.buffers, ops.LOGITS: _core.NO_BUFFER}
        vectors = self._weights.vectors
        match op:
            case ops.Embed():
                [piece] = self._weights.matrices[op.table].pieces
                program.embed(piece.packed(), buffers[op.output], op.by_position, op.scale, adds)
            case ops.Norm():
                ends = buffers[op.input], buffers[op.output]
                weights = vectors[op.scale], self._vector(op.bias)
                program.norm(*ends, *weights, op.epsilon, op.centered, op.first, op.groups, adds)
            case ops.Linear():
                self._add_linear(op, adds)
            case ops.Gate():
                inputs = self._slice(op.input), self._slice(op.gate)
                program.gate(*inputs, buffers[op.output], _core.Activation[op.activation], adds)
            case ops.Scale():
                buffer, factor = buffers[op.buffer], vectors[op.factor].item()
                program.scale((buffer, 0, self._lowered.widths[buffer]), buffer, 0, factor, False)
            case ops.Steer():
                program.shift(buffers[op.output], op.vector)
            case ops.Rotary():
                program.rotary(buffers[op.output], np.array(op.frequencies, np.float32), op.scale)
            case ops.Experts():
                self._add_experts(op, adds)
            case _:
                assert slot is not None
                self._add_with_state(op, slot)

    def _add_with_state(self, op: ops.Attend | ops.Conv | ops.DeltaNet, slot: int) -> None:
        output, vectors = self._buffers[op.output], self._weights.vectors
        match op:
            case ops.Attend():
                self.program.attend(
                    self._slice(op.queries),
                    None if op.keys is None else self._slice(op.keys),
                    None if op.values is None else self._slice(op.values),
                    output,
                    _core.NO_BUFFER if op.rotary is None else self._buffers[op.rotary],
                    self._kv_layers[slot],
                    min(op.window or _NO_WINDOW, _NO_WINDOW),
                    op.scale,
                    self._vector(op.sinks),
                    *(op.growth or ops.QueryGrowth(0, 1)),
                    self._padded_centers(slot),
                )
            case ops.Conv():
                self.program.conv(
                    self._slice(op.input),
                    output,
                    vectors[op.weights].reshape(-1, op.taps).T.flatten(),
                    self._vector(op.bias),
                    _core.Activation[op.activation],
                    self._lowered.snapshot_offset(slot, "conv"),
                )
            case ops.DeltaNet():
                self.program.delta_net(
                    self._buffers[op.input],
                    self._slice(op.beta),
                    self._slice(op.step),
                    output,
                    op.key_heads,
                    op.key_dim,
                    op.value_dim,
                    vectors[op.rate],
                    vectors[op.step_bias],
                    op.tiled,
                    self._lowered.snapshot_offset(slot, "delta"),
                )

    def _add_linear(self, op: ops.Linear, adds: bool) -> None:
        packing, gated = self._weights.matrices[op.matrix], op.matrix.gated
        source, output = self._buffers[op.input], self._buffers[op.output]
        addend, activation = self._add_lora(op, source), _core.Activation[op.activation]
        if packing.input_order is not None:  # Only now, as an adapter takes the inputs in order.
            in_order, source = source, self._own["permuted", op.matrix.in_features]
            self.program.permute(in_order, source, packing.input_order[0])
        bias = packing.bias([self._weights.vectors[vector] for vector in op.biases])
        spread = self._own["spread", packing.column_count] if packing.spread else None
        for piece in packing.pieces:
            # Spread gates are activated as they are written, and joined to the rest below.
            plain = gated and packing.spread and piece.columns.start > 0
            self.program.linear(
                piece.packed(),
                source,
                output if spread is None else spread,
                None if bias is None else bias[piece.columns.start : piece.columns.stop],
                _PLAIN if plain else activation,
                gated and not packing.spread,
                adds and not packing.spread,
                1 if plain else op.scale,
                addend,
                piece.columns.start,
                op.softcap or 0,
            )
        if spread is None:
            return
        groups, first = [(spread, *group) for group in packing.groups], 0
        if gated:
            self.program.gate(groups[0], groups[1], output, _PLAIN, adds)
            return
        for group in groups:
            self.program.scale(group, output, first, 1, adds)
            first += group[2]

    def _add_lora(self, op: ops.Linear, source: int) -> int:
        """The buffer that then holds what the adapter adds to `op`, if it adds anything."""
        if (lora := self._loras.get(op)) is None:
            return _core.NO_BUFFER
        middle, addend = self._own["down", lora.rank], self._own["up", lora.columns]
        self.program.linear(lora.down, source, middle, None, _PLAIN, False, False)
        self.program.linear(lora.up, middle, addend, None, _PLAIN, False, False)
        return addend

    def _add_experts(self, op: ops.Experts, adds: bool) -> None:
        (gate, gate_bias), (up, up_bias) = self._stacks(op.gate_up, op.gate_up_biases)
        [(down, down_bias)] = self._stacks(op.down, op.down_biases)
        scales = np.full(op.down.experts or 1, op.scale, np.float32)
        if op.expert_scales is not None:
            scales *= self._weights.vectors[op.expert_scales]
        alpha, limit = op.clamp or (0, 0)
        self.program.experts(
            *(gate, up, down, gate_bias, up_bias, down_bias),
            *(self._buffers[op.input], self._buffers[op.router], self._buffers[op.output]),
            top_k=op.top_k,
            renormalize=op.renormalize,
            scales=scales,
            activation=_core.Activation[op.activation],
            alpha=alpha,
            limit=limit,
            accumulate=adds,
            gate_up_order=self._input_orders(op.gate_up),
            down_order=self._input_orders(op.down),
        )

    def _input_orders(self, matrix: ops.Matrix) -> NDArray[np.int32] | None:
        orders = self._weights.matrices[matrix].input_order
        return None if orders is None else orders.ravel()

    def _stacks(
        self, matrix: ops.Matrix, biases: tuple[ops.Vector, ...]
    ) -> list[tuple[_core.Matrix, NDArray[np.float32] | None]]:
        """For each group of outputs, the panels and the biases of all experts."""
        packing, stacks = self._weights.matrices[matrix], []
        bias = packing.bias([self._weights.vectors[vector] for vector in biases])
        for first, size in packing.groups:
            stop = first + whole_panels(size) * (matrix.experts or 1)
            [piece] = [piece for piece in packing.pieces if first in piece.columns]
            stacks.append(
                (piece.packed(range(first, stop)), None if bias is None else bias[first:stop])
            )
        return stacks

    def _padded_centers(self, slot: int) -> NDArray[np.float32] | None:
        if (table := self._key_centers.get(slot)) is None:
            return None
        dim = table.shape[2]
        return np.pad(table, ((0, 0), (0, 0), (0, whole_panels(dim) - dim))).flatten()

    def _slice(self, columns: ops.Slice) -> tuple[int, int, int]:
        return self._buffers[columns.buffer], columns.first, columns.size

    def _vector(self, vector: ops.Vector | None) -> NDArray[np.float32] | None:
        return None if vector is None else self._weights.vectors[vector]
