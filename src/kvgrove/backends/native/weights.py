"""Reads a model's weights once, into the panels that the kernels take, in their stored width."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove import _core
from kvgrove.backends.native.memory import Region
from kvgrove.checkpoint import Checkpoint, Tensor
from kvgrove.errors import ModelError
from kvgrove.models import ops

_PANEL = _core.PANEL_WIDTH
_BLOCK_VALUES = 1 << 18  # Read, hashed and packed while they are in the CPU's cache.
_MOST_READERS = 8


class Weights:
    """Every matrix and vector that `model` names. Shapes are checked before anything is read."""

    def __init__(self, model: ops.Model, checkpoint: Checkpoint, threads: int) -> None:
        packers: dict[ops.Matrix, _Packer] = {}
        vectors: dict[ops.Vector, Tensor] = {}
        for op in model.ops:
            if isinstance(op, ops.Embed | ops.Product):
                matrix = op.table if isinstance(op, ops.Embed) else op.matrix
                packers[matrix] = _Packer(matrix, checkpoint)
            for vector in _vectors_of(op):
                vectors[vector] = _shaped(checkpoint, vector.name, (vector.size,))

        self.vectors = {vector: tensor.read_float32() for vector, tensor in vectors.items()}
        self.all_bf16 = all(packer.dtype == "bf16" for packer in packers.values())
        # One region, in the order of use: a kernel then prefetches from a matrix into the next.
        sizes = [packer.size for packer in packers.values()]
        spaces = np.split(Region(sum(sizes)).bytes, np.cumsum(sizes[:-1]))
        with ThreadPoolExecutor(min(threads, _MOST_READERS)) as readers:
            packed = readers.map(_Packer.pack, packers.values(), spaces)
            self.matrices = dict(zip(packers, packed, strict=True))

    def bias(self, op: ops.Product) -> NDArray[np.float32] | None:
        """The biases of a product's parts, in the order of its packed columns."""
        if not op.biases:
            return None
        bias = np.zeros(_column_count(op.matrix), np.float32)
        for vector, columns in zip(op.biases, _part_columns(op.matrix), strict=True):
            bias[columns] = self.vectors[vector]
        return bias


class _Packer:
    def __init__(self, matrix: ops.Matrix, checkpoint: Checkpoint) -> None:
        self._matrix = matrix
        self._tensors = [
            _shaped(
                checkpoint,
                name,
                (matrix.depth, size) if matrix.transposed else (size, matrix.depth),
            )
            for name, size in matrix.parts
        ]
        stored = {tensor.dtype for tensor in self._tensors}
        self.dtype = stored.pop() if len(stored) == 1 else "f32"
        self._depth = matrix.depth + matrix.depth % 2
        self._panels = -(-_column_count(matrix) // _PANEL)
        self.size = self._panels * self._depth * _PANEL * (4 if self.dtype == "f32" else 2)

    def pack(self, space: NDArray[np.uint8]) -> _core.Matrix:
        # Two bf16 neighbours in depth stay together, so they move as one 32-bit unit.
        unit = np.uint16 if self.dtype == "f16" else np.uint32
        panels = space.view(unit).reshape(self._panels, -1, _PANEL)
        run = _PANEL // 2 if self._matrix.gated else _PANEL
        for tensor, columns in zip(self._tensors, _part_columns(self._matrix), strict=True):
            done = 0
            for block in self._blocks(tensor):
                if block.shape[1] < self._depth:
                    block = np.pad(block, ((0, 0), (0, 1)))
                units = np.ascontiguousarray(block).view(unit)
                while len(units):
                    panel, lane = divmod(int(columns[done]), _PANEL)
                    count = min(run - lane % run, len(units))
                    panels[panel, :, lane : lane + count] = units[:count].T
                    units, done = units[count:], done + count
        kind = _core.WeightType[self.dtype]
        return _core.Matrix(space, kind, self._depth, _column_count(self._matrix))

    def _blocks(self, tensor: Tensor) -> Iterator[NDArray[Any]]:
        """Blocks of [outputs, depth]."""
        rows = max(1, _BLOCK_VALUES // self._depth // _PANEL) * _PANEL
        if tensor.dtype == self.dtype and not self._matrix.transposed:
            return tensor.blocks(rows)
        whole = tensor.read() if tensor.dtype == self.dtype else tensor.read_float32()
        whole = whole.T if self._matrix.transposed else whole
        return (whole[first : first + rows] for first in range(0, len(whole), rows))


def _column_count(matrix: ops.Matrix) -> int:
    return -(-2 * matrix.width // _PANEL) * _PANEL if matrix.gated else matrix.width


def _part_columns(matrix: ops.Matrix) -> Sequence[NDArray[np.intp]]:
    """The packed column of each output of each part. Gated parts take turns, half a panel each."""
    outputs = np.arange(matrix.width)
    if not matrix.gated:
        return np.split(outputs, np.cumsum([size for _, size in matrix.parts[:-1]], dtype=int))
    half = _PANEL // 2
    gates = outputs + outputs // half * half
    return [gates, gates + half]


def _vectors_of(op: ops.Op) -> Sequence[ops.Vector]:
    if isinstance(op, ops.Norm):
        return [op.scale, op.bias] if op.bias else [op.scale]
    return op.biases if isinstance(op, ops.Product) else ()


def _shaped(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> Tensor:
    tensor = checkpoint.tensor(name)
    if tuple(tensor.shape) != shape:
        raise ModelError(
            f"Tensor {name!r} has the shape {list(tensor.shape)}, but config.json implies "
            f"{list(shape)}. Check that the files in {checkpoint.folder} belong together."
        )
    return tensor
