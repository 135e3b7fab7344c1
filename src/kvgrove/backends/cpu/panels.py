"""Packs stored tensors into panels, a block of rows at a time."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove import _core
from kvgrove.backends import quant_layout
from kvgrove.checkpoint.quantized import BLOCKS
from kvgrove.checkpoint.rounding import round_rows
from kvgrove.checkpoint.tensor import as_float32
from kvgrove.models import ops
from kvgrove.models.tensors import StoredPart

_PANEL = _core.PANEL_WIDTH
_BLOCK_VALUES = 1 << 18  # Read, hashed and packed while they are in the CPU's cache.

Array = NDArray[Any]


class PlacedPart(NamedTuple):
    stored: StoredPart
    columns: NDArray[np.intp]  # The packed column of each stored row.


class Piece:
    """Packed `columns` of a matrix that have one type. They start at a panel."""

    def __init__(
        self, matrix: ops.Matrix, parts: Sequence[PlacedPart], kind: str, columns: range
    ) -> None:
        self.matrix, self.kind, self.columns = matrix, kind, columns
        self._parts: Sequence[PlacedPart] = parts
        self._in_features = matrix.in_features + matrix.in_features % 2
        self._panels = -(-len(columns) // _PANEL)

    def size(self, kernels: _core.Target) -> int:
        if self.kind in BLOCKS:
            supers = self._in_features // BLOCKS[self.kind].values
            return self._panels * supers * quant_layout.super_block_layout(self.kind).itemsize
        column = self._in_features * (4 if self.kind == "f32" else 2)
        return self._panels * _PANEL * (column + 4 * self._becomes_int16(kernels))

    def pack(self, space: NDArray[np.uint8], kernels: _core.Target) -> None:
        """Read the tensors into `space`, which is all zeros and stays in use."""
        int16 = self._becomes_int16(kernels)
        targets = self._targets(space)
        if int16:
            targets = [targets[0][:, 1:]]  # Each panel begins with its scales.
        for part in self._parts:
            for block, columns in self._blocks(part):
                self._scatter(self._converted(block, part.stored.dtype), columns, targets)
        if int16:
            kernels.convert_to_int16(space, self._in_features, len(self.columns))
        self._parts, self._space = (), space.reshape(self._panels, -1)
        self._type = _core.WeightType["int16" if int16 else self.kind]

    def packed(self, columns: range | None = None) -> _core.Matrix:
        """All of it as the core takes it, or some whole panels."""
        columns = columns or self.columns
        first = (columns.start - self.columns.start) // _PANEL
        space = self._space[first : first + whole_panels(len(columns)) // _PANEL]
        return _core.Matrix(space.reshape(-1), self._type, self._in_features, len(columns))

    def _becomes_int16(self, kernels: _core.Target) -> bool:
        return self.kind == "bf16" and kernels.family is _core.Family.int16

    @property
    def _unit(self) -> type:
        """Two bf16 neighbours in a row stay together, so they move as one 32-bit unit."""
        return np.uint16 if self.kind == "f16" else np.uint32

    def _targets(self, space: NDArray[np.uint8]) -> Sequence[Array]:
        """Each is [panel, ..., column]."""
        if self.kind in BLOCKS:
            return quant_layout.panel_fields(self.kind, space, self._panels)
        return [space.view(self._unit).reshape(self._panels, -1, _PANEL)]

    def _blocks(self, part: PlacedPart) -> Iterator[tuple[Array, NDArray[np.intp]]]:
        """Blocks of stored rows, and the column of this piece that each row goes to."""
        as_stored = part.stored.dtype == self.kind and self.kind in BLOCKS
        values = _BLOCK_VALUES * (4 if as_stored else 1)
        rows = max(1, values // self._in_features // _PANEL) * _PANEL
        columns = part.columns - self.columns.start
        if self.matrix.experts is None:
            for block in part.stored.blocks(rows):
                yield block, columns[: len(block)]
                columns = columns[len(block) :]
            return
        for expert in part.stored.experts():
            for at in range(0, len(expert), rows):
                yield expert[at : at + rows], columns[at : at + rows]
            columns = columns + whole_panels(self.matrix.out_features)

    def _converted(self, block: Array, stored: str) -> Array:
        if stored == self.kind:
            return block
        if stored in BLOCKS:
            return quant_layout.dequantize(stored, block)
        return as_float32(block) if self.kind == "f32" else round_rows(self.kind, as_float32(block))

    def _scatter(self, block: Array, columns: NDArray[np.intp], targets: Sequence[Array]) -> None:
        if (np.diff(columns) < 0).any():
            order = np.argsort(columns)
            block, columns = block[order], columns[order]
        fields = self._fields(block)
        # From each of these on, the rows go to neighbouring columns of one panel.
        starts = np.flatnonzero((np.diff(columns) != 1) | (columns[1:] % _PANEL == 0)) + 1
        for start, stop in pairwise([0, *starts.tolist(), len(columns)]):
            panel, lane = divmod(int(columns[start]), _PANEL)
            for target, field in zip(targets, fields, strict=True):
                target[panel, ..., lane : lane + stop - start] = field[..., start:stop]

    def _fields(self, block: Array) -> Sequence[Array]:
        """What goes into each target, as [..., column]."""
        if self.kind in BLOCKS:
            return quant_layout.repack(self.kind, block)
        if block.shape[1] < self._in_features:
            block = np.pad(block, ((0, 0), (0, 1)))
        return [np.ascontiguousarray(block).view(self._unit).T]


def whole_panels(columns: int) -> int:
    """`columns`, rounded up to a multiple of a panel's."""
    return columns + -columns % _PANEL
