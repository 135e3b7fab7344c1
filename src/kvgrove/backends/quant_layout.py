"""GGUF's quantised blocks in the core's panels, whose layout csrc/kernels.h describes.

Both hold the same codes and scales, so nothing is rounded.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove import _core
from kvgrove.checkpoint.quantized import BLOCKS

_PANEL = _core.PANEL_WIDTH


def panel_bytes(kind: str, in_features: int) -> int:
    """The size of one panel of a quantised matrix."""
    values, stored = BLOCKS[kind]
    widened = 4 * (kind in ("q4_k", "q5_k"))  # Each of their six-bit factors gets a byte.
    return in_features // values * (stored.itemsize + widened) * _PANEL


def dequantize(kind: str, rows: NDArray[Any]) -> NDArray[np.float32]:
    """The values of GGUF's blocks, decoded by the kernels, as [row, in features]."""
    values = np.empty((len(rows), rows.shape[1] * BLOCKS[kind].values), np.float32)
    space = np.zeros(-(-len(rows) // _PANEL) * panel_bytes(kind, values.shape[1]), np.uint8)
    matrix = space, _core.WeightType[kind], values.shape[1], len(rows)
    stored = np.ascontiguousarray(rows).view(np.uint8)
    _core.pack_rows(*matrix, stored, np.arange(len(rows), dtype=np.int32))
    _core.Target("portable").unpack(_core.Matrix(*matrix), values)
    return values
