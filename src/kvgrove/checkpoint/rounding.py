"""Rounds weights to GGUF's Q8_0 or Q4_1, for `quantize`.

Every step is one IEEE operation on single values, or a minimum or maximum, so every CPU gives the
same blocks. To change a step outdates the state saved from such models.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove.checkpoint.quantized import BLOCKS

KINDS = {"int8": "q8_0", "int4": "q4_1"}


def round_rows(kind: str, rows: NDArray[np.float32]) -> NDArray[Any]:
    """[row, block] of GGUF's blocks. A weight that is not finite spoils its block's scale."""
    size, layout = BLOCKS[kind]
    # With a block along the first axis, NumPy's minimum and maximum run over long rows.
    values = rows.reshape(-1, size).T.copy()
    blocks = np.empty(values.shape[1], layout)
    with np.errstate(all="ignore"):
        # Adding zero drops its sign, which a minimum or maximum may take from either value.
        low, high = values.min(axis=0) + 0, values.max(axis=0) + 0
        if kind == "q8_0":
            scales = (np.maximum(high, -low)[None] / np.float32(127) + 0).astype(np.float16)
            codes = _codes(values, scales[0], -127, 127)
        else:
            scales = np.stack([(high - low) / np.float32(15), low]).astype(np.float16)
            values -= scales[1].astype(np.float32)
            codes = _codes(values, scales[0], 0, 15)
            codes = codes[: size // 2] | codes[size // 2 :] << 4
    blocks["scales"] = scales.T.view(np.uint16)
    blocks["low"] = codes.T.copy().view(np.uint32)
    return blocks.reshape(len(rows), -1)


def _codes(values: NDArray[Any], scales: NDArray[Any], least: int, most: int) -> NDArray[Any]:
    """Measured by the scales as they are stored. Overwrites `values`."""
    values /= np.where(scales == 0, np.inf, scales).astype(np.float32)
    np.rint(values, out=values)
    return values.clip(least, most, out=values).astype(np.int8).view(np.uint8)
