"""Decides in which columns and types a matrix is packed. Reads nothing."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from kvgrove import _core
from kvgrove.backends.cpu.panels import Piece, PlacedPart, whole_panels
from kvgrove.checkpoint.quantized import BLOCKS
from kvgrove.models import ops
from kvgrove.models.tensors import StoredPart

_HALF = _core.PANEL_WIDTH // 2


class Packing:
    """A matrix as pieces of one type each, side by side in `column_count` packed columns.

    Two types cannot share a panel. Where they would, the matrix is `spread`: each of its `groups`
    of outputs starts a panel of its own. A mix of float types becomes f32 instead. `rounded` is a
    type to round the matrix to, and `input_order` is what `tensors.input_order` gives.

    Experts are always spread: the gates of all of them, then what those multiply.
    """

    def __init__(
        self,
        matrix: ops.Matrix,
        parts: Sequence[StoredPart],
        rounded: str | None,
        input_order: NDArray[np.int32] | None,
    ) -> None:
        self.matrix, self.input_order = matrix, input_order
        kinds = [_kind(matrix, part.dtype, rounded) for part in parts]
        bounds = [0, *accumulate(part.size for part in matrix.parts)]
        changes = [bounds[i] for i in range(1, len(parts)) if kinds[i] != kinds[i - 1]]
        clash = any(matrix.gated or change % _core.PANEL_WIDTH for change in changes)
        if clash and not matrix.experts and BLOCKS.keys().isdisjoint(kinds):
            kinds, clash = ["f32"] * len(parts), False
        self.spread = clash or matrix.experts is not None

        cuts = [matrix.out_features] if matrix.gated else changes
        self.groups: list[tuple[int, int]] = []  # Each one's first packed column, and its outputs.
        outputs = self._spread(pairwise([0, *cuts, bounds[-1]])) if self.spread else self._join()
        # For each part, the packed column of each stored row. Those of expert 0, in a stack.
        self.columns = [
            outputs[first + part.outputs] for first, part in zip(bounds, parts, strict=False)
        ]
        placed = zip(kinds, map(PlacedPart, parts, self.columns), strict=True)
        runs = [(kind, [p for _, p in run]) for kind, run in groupby(placed, lambda pair: pair[0])]
        firsts = [min(int(part.columns.min()) for part in run) for _, run in runs]
        self.pieces = [
            Piece(matrix, run, kind, range(*columns))
            for (kind, run), columns in zip(
                runs, pairwise([*firsts, self.column_count]), strict=True
            )
        ]

    def bias(self, biases: Sequence[NDArray[np.float32]]) -> NDArray[np.float32] | None:
        """The biases of the parts, in the order of the packed columns."""
        if not biases:
            return None
        packed, experts = np.zeros(self.column_count, np.float32), self.matrix.experts or 1
        starts = np.arange(experts)[:, None] * whole_panels(self.matrix.out_features)
        for values, columns in zip(biases, self.columns, strict=True):
            packed[starts + columns] = values.reshape(experts, -1)
        return packed

    def _join(self) -> NDArray[np.intp]:
        """In a gated matrix, the gates and what they multiply take turns, half a panel each."""
        columns = np.arange(self.matrix.out_features)
        self.column_count = len(columns)
        if not self.matrix.gated:
            return columns
        self.column_count = whole_panels(2 * len(columns))
        gates = columns + columns // _HALF * _HALF
        return np.concatenate([gates, gates + _HALF])

    def _spread(self, groups: Iterable[tuple[int, int]]) -> NDArray[np.intp]:
        self.column_count = 0
        for start, stop in groups:
            self.groups.append((self.column_count, stop - start))
            self.column_count += whole_panels(stop - start) * (self.matrix.experts or 1)
        return np.concatenate([np.arange(first, first + size) for first, size in self.groups])


def _kind(matrix: ops.Matrix, stored: str, rounded: str | None) -> str:
    if matrix.sensitive:  # Quantised weights would round its input to 8 bits.
        return "f32" if stored in BLOCKS else stored
    return rounded if rounded and matrix.in_features % BLOCKS[rounded].values == 0 else stored
