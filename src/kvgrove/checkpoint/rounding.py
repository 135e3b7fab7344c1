"""Rounds weights to GGUF's Q8_0 or Q4_1, for `quantize`. Every CPU gives the same blocks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove import _core
from kvgrove.checkpoint.quantized import BLOCKS

KINDS = {"int8": "q8_0", "int4": "q4_1"}


def round_rows(kind: str, rows: NDArray[Any]) -> NDArray[Any]:
    """Round rows of floats, or of bf16 given as uint16, to [row, block] of GGUF's blocks."""
    is_bf16 = rows.dtype == np.uint16
    values = np.ascontiguousarray(rows, np.uint16 if is_bf16 else np.float32).reshape(-1)
    size, layout = BLOCKS[kind]
    blocks = np.empty(len(values) // size, layout)
    source = _core.WeightType["bf16" if is_bf16 else "f32"]
    _core.round_blocks(source, _core.WeightType[kind], values.view(np.uint8), blocks.view(np.uint8))
    return blocks.reshape(len(rows), -1)
