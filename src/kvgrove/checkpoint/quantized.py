"""The blocks in which GGUF stores quantised weights.

Codes are declared as 32-bit words, four bytes to a word, in the groups that share a meaning.
"""

from typing import Literal, NamedTuple

import numpy as np

Quantized = Literal["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"]


class Block(NamedTuple):
    values: int
    layout: np.dtype[np.void]


_SCALE = ("scales", "<u2", (1,))  # An f16.
_SCALE_AND_OFFSET = ("scales", "<u2", (2,))
_NIBBLES = ("low", "<u4", (4,))
_FIFTH_BITS = ("high", "<u2", (2,))
_SIX_BIT_FACTORS = ("factors", "u1", (3, 4))
_PAIRED_NIBBLES = ("low", "<u4", (4, 2, 4))

BLOCKS: dict[str, Block] = {
    "q8_0": Block(32, np.dtype([_SCALE, ("low", "<u4", (8,))])),
    "q4_0": Block(32, np.dtype([_SCALE, _NIBBLES])),
    "q4_1": Block(32, np.dtype([_SCALE_AND_OFFSET, _NIBBLES])),
    "q5_0": Block(32, np.dtype([_SCALE, _FIFTH_BITS, _NIBBLES])),
    "q5_1": Block(32, np.dtype([_SCALE_AND_OFFSET, _FIFTH_BITS, _NIBBLES])),
    "q4_k": Block(256, np.dtype([_SCALE_AND_OFFSET, _SIX_BIT_FACTORS, _PAIRED_NIBBLES])),
    "q5_k": Block(
        256,
        np.dtype([_SCALE_AND_OFFSET, _SIX_BIT_FACTORS, ("high", "<u4", (8,)), _PAIRED_NIBBLES]),
    ),
    "q6_k": Block(
        256,
        np.dtype(
            [
                ("low", "<u4", (2, 2, 2, 4)),
                ("high", "<u4", (2, 2, 4)),
                ("factors", "u1", (8, 2)),
                _SCALE,
            ]
        ),
    ),
}
