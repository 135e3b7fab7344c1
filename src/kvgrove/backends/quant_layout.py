"""From GGUF's quantised blocks to the core's panels, whose layout csrc/kernels.h describes.

Both hold the same codes and scales, so nothing is rounded. Rows are moved to the last axis first:
NumPy then works on long runs of 32-bit words, with four codes or more in each.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove import _core
from kvgrove.checkpoint.quantized import BLOCKS

_PANEL = _core.PANEL_WIDTH
_BLOCK = 32
_EVERY_OTHER_FIELD = {4: 0x0F0F0F0F, 2: 0x33333333, 1: 0x55555555}

# The kernels take the other types' blocks as they are, each number an array of one for each column.
_REARRANGED = frozenset(["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"])

Array = NDArray[Any]


class Fields(NamedTuple):
    """Each is [super-block, ..., column]. Other types have one block in each, and no factors."""

    scales: Array  # [super-block, d or m, column], the bits of f16.
    factors: Array  # [super-block, block, a or b, column]
    words: Array  # [super-block, block, word, column]


def super_block_layout(kind: str) -> np.dtype[np.void]:
    """One super-block of one panel."""
    values, stored = BLOCKS[kind]
    if kind not in _REARRANGED:
        names = stored.names or ()
        return np.dtype([(n, stored[n].base, (*stored[n].shape, _PANEL)) for n in names])
    factors = ("factors", "u1", (2 * (values > _BLOCK), _PANEL))
    block = [factors, ("words", "<u4", (_code_bits(kind), _PANEL))]
    scales = ("scales", "<u2", (*stored["scales"].shape, _PANEL))
    return np.dtype([scales, ("blocks", block, (values // _BLOCK,))])


def panel_fields(kind: str, space: NDArray[np.uint8], panels: int) -> Sequence[Array]:
    """Views of `space`, each with the panel as a new first axis."""
    supers = space.view(super_block_layout(kind)).reshape(panels, -1)
    if kind not in _REARRANGED:
        return [supers[name] for name in supers.dtype.names or ()]
    return Fields(supers["scales"], supers["blocks"]["factors"], supers["blocks"]["words"])


def repack(kind: str, rows: Array) -> Sequence[Array]:
    """`rows` is [row, super-block] of GGUF's blocks. Each row becomes a column."""
    if kind not in _REARRANGED:
        return [np.moveaxis(rows[name], 0, -1) for name in rows.dtype.names or ()]
    count, supers = rows.shape
    scales, low = np.moveaxis(rows["scales"], 0, -1), _rows_last(rows["low"])
    if BLOCKS[kind].values == _BLOCK:
        if kind == "q8_0":
            low ^= 0x80808080
        elif _code_bits(kind) == 5:
            low = np.concatenate([low, _fifth_bits(_rows_last(rows["high"]))], axis=1)
        return Fields(scales, np.empty((supers, 1, 0, count), np.uint8), low[:, None])

    factors = _rows_last(rows["factors"])
    if kind == "q6_k":  # Each half of a super-block takes its four blocks from two runs of nibbles.
        low = _transpose_bits(low, axis=3).swapaxes(2, 3).reshape(supers, 8, 4, count)
        high = _transpose_bits(_rows_last(rows["high"]), axis=3).swapaxes(2, 3)
        words = np.concatenate([low, high.reshape(supers, 8, 2, count)], axis=2)
        return Fields(scales, factors, words)
    words = _transpose_bits(low, axis=2).reshape(supers, 8, 4, count)
    if kind == "q5_k":
        high = _transpose_bits(_rows_last(rows["high"]), axis=1)
        words = np.concatenate([words, high[:, :, None]], axis=2)
    return Fields(scales, _six_bit_factors(factors), words)


def dequantize(kind: str, rows: Array) -> NDArray[np.float32]:
    """The values of GGUF's blocks, decoded by the kernels, as [row, in features]."""
    padded = np.zeros((len(rows) + -len(rows) % _PANEL, rows.shape[1]), rows.dtype)
    padded[: len(rows)] = rows
    panels = len(padded) // _PANEL
    space = np.empty(panels * rows.shape[1] * super_block_layout(kind).itemsize, np.uint8)
    for target, field in zip(panel_fields(kind, space, panels), repack(kind, padded), strict=True):
        target[...] = np.moveaxis(field.reshape(*field.shape[:-1], panels, _PANEL), -2, 0)
    values = np.empty((len(rows), rows.shape[1] * BLOCKS[kind].values), np.float32)
    matrix = _core.Matrix(space, _core.WeightType[kind], values.shape[1], len(rows))
    _core.Target("portable").unpack(matrix, values)
    return values


def _code_bits(kind: str) -> int:
    return int(kind[1])


def _rows_last(field: Array) -> Array:
    return np.moveaxis(field, 0, -1).copy()


def _transpose_bits(words: Array, axis: int) -> Array:
    """Cut each byte into as many fields as `axis` has words. In place, field k of word j becomes
    field j of word k."""
    step, shift, inner = words.shape[axis] // 2, 4, words[(0,) * (axis + 1)].size
    while step:
        pairs = words.reshape(-1, 2, step * inner)
        first, second = pairs[:, 0], pairs[:, 1]
        changed = (first >> shift ^ second) & _EVERY_OTHER_FIELD[shift]
        second ^= changed
        first ^= changed << shift
        step, shift = step // 2, shift // 2
    return words


def _fifth_bits(halves: Array) -> Array:
    """GGUF has the bit of code 4j + i at 4j + i; a panel has it at 8i + j."""
    spread = _spread_bits().take(halves)
    return np.asarray(spread[:, :1] | spread[:, 1:] << 4)


@cache
def _spread_bits() -> NDArray[np.uint32]:
    halves, spread = np.arange(2**16, dtype=np.uint32), np.zeros(2**16, np.uint32)
    for bit in range(16):
        spread |= (halves >> bit & 1) << (bit % 4 * 8 + bit // 4)
    return spread


def _six_bit_factors(packed: Array) -> Array:
    """The first four blocks' lie in the low bits of two rows, and the others' in what is left."""
    first, shared = packed[:, :2], packed[:, 2:]
    rest = np.concatenate([shared & 15, shared >> 4], axis=1) | first >> 6 << 4
    return np.concatenate([first & 63, rest], axis=2).swapaxes(1, 2)
