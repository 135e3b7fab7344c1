"""The blocks in which GGUF stores quantised weights.

Codes are declared as 32-bit words, four bytes to a word, in the groups that share a meaning.
"""

from typing import Literal, NamedTuple

import numpy as np

Quantized = Literal[
    "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k",
    "q2_k", "q3_k", "iq4_nl", "iq4_xs", "mxfp4", "iq3_xxs", "iq3_s",
]  # fmt: skip


class BlockFormat(NamedTuple):
    """How many weights a block holds, and its bytes as a NumPy record."""

    values: int
    layout: np.dtype[np.void]


def _bytes(name: str, count: int) -> tuple[str, str, tuple[int]]:
    return name, "u1", (count,)


def _words(name: str, count: int) -> tuple[str, str, tuple[int]]:
    return name, "<u4", (count,)


_SCALE = ("scales", "<u2", (1,))  # An f16.
_SCALE_AND_OFFSET = ("scales", "<u2", (2,))
_NIBBLES = ("low", "<u4", (4,))
_FIFTH_BITS = ("high", "<u2", (2,))
_SIX_BIT_FACTORS = ("factors", "u1", (3, 4))
_PAIRED_NIBBLES = ("low", "<u4", (4, 2, 4))

BLOCKS: dict[str, BlockFormat] = {
    "q8_0": BlockFormat(32, np.dtype([_SCALE, ("low", "<u4", (8,))])),
    "q4_0": BlockFormat(32, np.dtype([_SCALE, _NIBBLES])),
    "q4_1": BlockFormat(32, np.dtype([_SCALE_AND_OFFSET, _NIBBLES])),
    "q5_0": BlockFormat(32, np.dtype([_SCALE, _FIFTH_BITS, _NIBBLES])),
    "q5_1": BlockFormat(32, np.dtype([_SCALE_AND_OFFSET, _FIFTH_BITS, _NIBBLES])),
    "q4_k": BlockFormat(256, np.dtype([_SCALE_AND_OFFSET, _SIX_BIT_FACTORS, _PAIRED_NIBBLES])),
    "q5_k": BlockFormat(
        256,
        np.dtype([_SCALE_AND_OFFSET, _SIX_BIT_FACTORS, ("high", "<u4", (8,)), _PAIRED_NIBBLES]),
    ),
    "q6_k": BlockFormat(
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
    "q2_k": BlockFormat(
        256, np.dtype([_bytes("factors", 16), _words("low", 16), _SCALE_AND_OFFSET])
    ),
    "q3_k": BlockFormat(
        256, np.dtype([_words("high", 8), _words("low", 16), _bytes("factors", 12), _SCALE])
    ),
    "iq4_nl": BlockFormat(32, np.dtype([_SCALE, _NIBBLES])),
    "iq4_xs": BlockFormat(256, np.dtype([_SCALE, _bytes("factors", 6), _words("low", 32)])),
    "mxfp4": BlockFormat(32, np.dtype([_bytes("exponent", 1), _NIBBLES])),
    "iq3_xxs": BlockFormat(256, np.dtype([_SCALE, _bytes("entries", 64), _words("signs", 8)])),
    "iq3_s": BlockFormat(
        256, np.dtype([_SCALE, _bytes("entries", 72), _words("signs", 8), _bytes("factors", 4)])
    ),
}
