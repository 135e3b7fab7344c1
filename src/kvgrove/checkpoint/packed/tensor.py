"""A packed matrix as a `Tensor` of GGUF's blocks, which both native backends multiply.

Codes are kept as they are wherever each run of 32 inputs has one scale, and the block type can hold
them: four bits in Q4_0 or Q4_1, and symmetric eight bits in Q8_0. Other weights are rounded again,
to Q8_0. As in `rounding`, every CPU gives the same blocks.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove.checkpoint.fingerprint import digest
from kvgrove.checkpoint.packed.layouts import Layout
from kvgrove.checkpoint.quantized import BLOCKS
from kvgrove.checkpoint.rounding import round_rows
from kvgrove.checkpoint.tensor import Dtype, Tensor

Array = NDArray[Any]

_BLOCK = 32


class PackedTensor(Tensor):
    """The matrix that a layout stands for, with its columns in `order` if that is given.

    A caller may set `dtype` to "q8_0", which any matrix of whole blocks can be rounded to.
    """

    def __init__(self, layout: Layout, order: NDArray[np.int32] | None = None) -> None:
        self.name, self.file, self.shape = layout.codes.name, layout.codes.file, layout.shape
        self._layout, self._order = layout, order
        groups = layout.groups()
        if not _fills_blocks(groups) and _fills_blocks(np.sort(groups)):
            self.input_order = np.argsort(groups, kind="stable").astype(np.int32)
        self._exact_type = self._type_for(groups if order is None else groups[order])
        self.dtype = self._exact_type or ("f32" if self.shape[-1] % _BLOCK else "q8_0")

    @property
    def was_read(self) -> bool:
        return self._layout.codes.was_read

    def reordered(self, order: NDArray[np.int32] | None) -> "PackedTensor":
        """The same matrix, with the weights of input `order[j]` in column j."""
        return self if order is None else PackedTensor(self._layout, order)

    def blocks(self, rows: int) -> Iterator[Array]:
        """As in `Tensor`, but `rows` may be rounded up to whole words of codes."""
        layout, at = self._layout, 0
        groups, scales, zeros = layout.groups(), layout.scales(), layout.zeros()
        if self._order is not None:
            groups = groups[self._order]
        for codes in layout.code_blocks(rows):
            own, at = slice(at, at + len(codes)), at + len(codes)
            if self._order is not None:
                codes = codes.take(self._order, axis=-1)
            flat = (each.reshape(-1, each.shape[-1]) for each in (codes, scales[own], zeros[own]))
            yield self._converted(groups, *flat).reshape(*codes.shape[:-1], -1)

    def _content_digest(self) -> bytes:
        layout = self._layout
        reading = repr((*layout.scheme._replace(groupings=()), *layout.grouping))
        return digest(reading, *(tensor.digest() for tensor in layout.tensors)).encode()

    def _type_for(self, groups: Array) -> Dtype | None:
        """The type that holds the codes as they are, if there is one."""
        layout = self._layout
        if layout.is_float or not _fills_blocks(groups):
            return None
        bits, symmetric = layout.grouping.bits, layout.grouping.symmetric
        if symmetric and (layout.zeros() == 1 << bits - 1).all():
            return "q4_0" if bits == 4 else "q8_0"
        return "q4_1" if bits == 4 else None

    def _converted(self, groups: Array, codes: Array, scales: Array, zeros: Array) -> Array:
        if self.dtype == self._exact_type:
            firsts = groups[::_BLOCK]
            return _exact_blocks(self.dtype, codes, scales[:, firsts], zeros[:, firsts])
        if self._layout.is_float:
            values = _E4M3.take(codes)
        else:
            values = (codes - zeros.take(groups, axis=1)).astype(np.float32)
        values *= scales.take(groups, axis=1)
        return values if self.dtype == "f32" else round_rows(self.dtype, values)


def _fills_blocks(groups: Array) -> bool:
    """Whether the inputs fall into whole blocks that each lie in one group."""
    return not len(groups) % _BLOCK and bool((groups == groups[::_BLOCK].repeat(_BLOCK)).all())


def _exact_blocks(kind: str, codes: Array, scales: Array, zeros: Array) -> Array:
    """Q4_0 is scale * (code - 8), Q4_1 is scale * code + offset, and Q8_0 has signed codes."""
    blocks = np.empty(scales.shape, BLOCKS[kind].layout)
    numbers = [scales, -scales * zeros] if kind == "q4_1" else [scales]
    blocks["scales"] = np.stack(numbers, axis=-1).astype(np.float16).view(np.uint16)
    words = np.ascontiguousarray(codes).view("<u4").reshape(*scales.shape, 8)
    blocks["low"] = words ^ 0x80808080 if kind == "q8_0" else words[..., :4] | words[..., 4:] << 4
    return blocks


def _e4m3_values() -> NDArray[np.float32]:
    """What each byte of FP8 stands for: a sign, four bits of exponent and three of mantissa."""
    exponents, mantissas = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(mantissas + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 10)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_E4M3 = _e4m3_values()
