"""LoRA as two more linear ops for each adapted one, so that the weights stay shared."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove import _core
from kvgrove.backends.cpu.weights import Weights
from kvgrove.models import ops
from kvgrove.models.adapter import Adapter

_PANEL = _core.PANEL_WIDTH


class LoraBranch(NamedTuple):
    """Down to the ranks of all of a linear op's parts, and up to its packed columns."""

    down: _core.Matrix
    up: _core.Matrix
    rank: int
    columns: int


def pack_adapter(
    adapter: Adapter, model: ops.Model, weights: Weights
) -> dict[ops.Linear, LoraBranch]:
    """Raises ModelError unless each of the adapter's pairs fits a matrix of the model."""
    loras = {}
    for op, pairs in adapter.match(model).items():
        downs, ups, packing = [], [], weights.matrices[op.matrix]
        for pair, columns in zip(pairs, packing.columns, strict=True):
            if pair is not None:
                ups.append(np.zeros((packing.column_count, len(pair.a)), np.float32))
                ups[-1][columns] = pair.b * np.float32(pair.scale)
                downs.append(pair.a)
        down, up = np.vstack(downs), np.hstack(ups)
        loras[op] = LoraBranch(pack_floats(down), pack_floats(up), len(down), len(up))
    return loras


def pack_floats(matrix: NDArray[np.float32]) -> _core.Matrix:
    """A matrix of [outputs, inputs] as the core takes it."""
    out_features, in_features = matrix.shape
    padded = np.pad(matrix, ((0, -out_features % _PANEL), (0, in_features % 2)))
    panels = padded.reshape(-1, _PANEL, padded.shape[1]).transpose(0, 2, 1).flatten()
    return _core.Matrix(panels.view(np.uint8), _core.WeightType.f32, padded.shape[1], out_features)
