"""Packs stored tensors into panels, a block of rows at a time."""

import heapq
from collections.abc import Iterator, Sequence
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
        self.parts: Sequence[PlacedPart] = parts
        self._in_features = matrix.in_features + matrix.in_features % 2
        self._panels = -(-len(columns) // _PANEL)

    def size(self, kernels: _core.Target) -> int:
        if self.kind in BLOCKS:
            return self._panels * quant_layout.panel_bytes(self.kind, self._in_features)
        column = self._in_features * (4 if self.kind == "f32" else 2)
        return self._panels * _PANEL * (column + 4 * self._becomes_int16(kernels))

    def place(self, space: NDArray[np.uint8], kernels: _core.Target) -> None:
        """Make `space` the memory that holds this piece."""
        self._space = space.reshape(self._panels, -1)
        self._type = _core.WeightType["int16" if self._becomes_int16(kernels) else self.kind]

    def pack(self, kernels: _core.Target) -> None:
        """Read the tensors into the piece's memory, which must be all zeros."""
        space, shape = self._space.reshape(-1), (self._in_features, len(self.columns))
        missing = np.full(self._panels, _PANEL)
        # The parts of a gated matrix share panels. Read in turn, they finish each in the cache.
        blocks = heapq.merge(*map(self._blocks, self.parts), key=lambda each: each[1][0])
        for block, columns, stored in blocks:
            block = self._converted(block, stored)
            if self.matrix.in_features % 2:
                block = np.pad(block, ((0, 0), (0, 1)))
            rows = np.ascontiguousarray(block).view(np.uint8)
            _core.pack_rows(space, self._type, *shape, rows, columns.astype(np.int32))
            if self._type is _core.WeightType.int16:
                added = np.bincount(columns // _PANEL, minlength=self._panels)
                missing -= added
                self._to_int16(kernels, (added > 0) & (missing == 0))
        if self._type is _core.WeightType.int16:
            self._to_int16(kernels, missing > 0)

    def packed(self, columns: range | None = None) -> _core.Matrix:
        """All of it as the core takes it, or some whole panels."""
        columns = columns or self.columns
        first = (columns.start - self.columns.start) // _PANEL
        space = self._space[first : first + whole_panels(len(columns)) // _PANEL]
        return _core.Matrix(space.reshape(-1), self._type, self._in_features, len(columns))

    def _becomes_int16(self, kernels: _core.Target) -> bool:
        return self.kind == "bf16" and kernels.family is _core.Family.int16

    def _to_int16(self, kernels: _core.Target, chosen: NDArray[np.bool_]) -> None:
        for panel in np.flatnonzero(chosen):
            kernels.convert_to_int16(self._space[panel], self._in_features, _PANEL)

    def _blocks(self, part: PlacedPart) -> Iterator[tuple[Array, NDArray[np.intp], str]]:
        """Blocks of stored rows, the column of this piece that each row goes to, and their type."""
        as_stored = part.stored.dtype == self.kind and self.kind in BLOCKS
        values = _BLOCK_VALUES * (4 if as_stored else 1)
        rows = max(1, values // self._in_features // _PANEL) * _PANEL
        columns = part.columns - self.columns.start
        if self.matrix.experts is None:
            for block in part.stored.blocks(rows):
                yield block, columns[: len(block)], part.stored.dtype
                columns = columns[len(block) :]
            return
        for expert in part.stored.experts():
            for at in range(0, len(expert), rows):
                yield expert[at : at + rows], columns[at : at + rows], part.stored.dtype
            columns = columns + whole_panels(self.matrix.out_features)

    def _converted(self, block: Array, stored: str) -> Array:
        if stored == self.kind:
            return block
        if stored in BLOCKS:
            return quant_layout.dequantize(stored, block)
        return as_float32(block) if self.kind == "f32" else round_rows(self.kind, block)


def whole_panels(columns: int) -> int:
    """`columns`, rounded up to a multiple of a panel's."""
    return columns + -columns % _PANEL
