"""Turns a model's ops into the list that the core runs."""

from collections.abc import Sequence

import numpy as np

from kvgrove import _core
from kvgrove.backends.native.weights import Weights
from kvgrove.models import ops

_NO_WINDOW = 2**31 - 1


def build_program(
    model: ops.Model, layers: Sequence[int], weights: Weights, target: _core.Target
) -> _core.Program:
    """Each entry of `layers` has keys and values of its own, also where a layer is repeated."""
    steps = [
        *model.opening,
        *(op for layer in layers for op in model.layers[layer]),
        *model.closing,
    ]
    widths = dict(_output(op, model) for op in steps)
    del widths[ops.LOGITS]
    buffers: dict[str | None, int] = {name: index for index, name in enumerate(widths)}
    buffers[ops.LOGITS] = buffers[None] = _core.NO_BUFFER
    program = _core.Program(
        target, list(widths.values()), len(layers), model.kv_heads, model.head_dim
    )
    slot = 0
    for op in steps:
        output = buffers[_output(op, model)[0]]
        if isinstance(op, ops.Embed):
            program.embed(weights.matrices[op.table], output, op.by_position)
        elif isinstance(op, ops.Angles):
            program.angles(output, np.array(op.frequencies, np.float32))
        elif isinstance(op, ops.Norm):
            scale, bias = weights.vectors[op.scale], weights.vectors[op.bias] if op.bias else None
            program.norm(buffers[op.input], output, scale, bias, op.epsilon, op.centered)
        elif isinstance(op, ops.Product):
            program.product(
                weights.matrices[op.matrix],
                buffers[op.input],
                output,
                weights.bias(op),
                _core.Activation[op.activation],
                gated=op.matrix.gated,
                accumulate=op.output == ops.RESIDUAL,
            )
        else:
            source, angles, window = buffers[op.input], buffers[op.angles], op.window or _NO_WINDOW
            narrow = buffers[ops.RESIDUAL if slot == len(layers) - 1 else None]
            program.attend(source, output, angles, slot, op.heads, window, op.scale, narrow)
            slot += 1
    return program


def _output(op: ops.Op, model: ops.Model) -> tuple[str, int]:
    """The name and width of the buffer that `op` writes."""
    if isinstance(op, ops.Embed):
        return ops.RESIDUAL, op.table.depth
    if isinstance(op, ops.Angles):
        return op.output, 2 * len(op.frequencies)
    if isinstance(op, ops.Norm):
        return op.output, op.scale.size
    if isinstance(op, ops.Product):
        return op.output, op.matrix.width
    return op.output, op.heads * model.head_dim
