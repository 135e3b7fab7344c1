"""Reads the matrices and vectors that ops name from a checkpoint, in whatever form it has them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove.checkpoint import Checkpoint, Tensor
from kvgrove.checkpoint.packed.tensor import PackedTensor
from kvgrove.checkpoint.quantized import BLOCKS
from kvgrove.checkpoint.rounding import round_rows
from kvgrove.errors import ModelError
from kvgrove.models import ops
from kvgrove.models.maths import exp

_MXFP4_BLOCK = 32
_TABLES = ("embed_tokens.weight", "lm_head.weight", "wte.weight")


class StoredPart:
    """One part of a matrix, as rows of `in_features` values. Opening it checks its shape.

    `dtype` is that of `Tensor`, and `outputs` has the output of the part that each row gives.
    The columns come in the matrix's `input_order`. For a backend that cannot permute the inputs,
    `reorder=False` leaves them in place, and act-order weights are then rounded to Q8_0.
    """

    def __init__(
        self, checkpoint: Checkpoint, matrix: ops.Matrix, part: ops.MatrixPart, reorder: bool = True
    ) -> None:
        self.outputs = output_order(part)
        # Quantisers turn GPT-2's transposed layers into ordinary ones.
        self._transposed = matrix.transposed and (
            matrix.experts is not None or not isinstance(checkpoint.tensor(part.name), PackedTensor)
        )
        shape = (part.size, matrix.in_features)[:: -1 if self._transposed else 1]
        self._exponents: Tensor | None = None
        if matrix.experts is None:
            self._tensors = [_shaped(checkpoint, part.name, shape)]
        elif "{}" in part.name:
            names = map(part.name.format, range(matrix.experts))
            self._tensors = [_shaped(checkpoint, name, shape) for name in names]
        elif part.name.endswith("_blocks"):  # MXFP4 in safetensors: two codes to a byte.
            blocks = (matrix.experts, part.size, -(-matrix.in_features // _MXFP4_BLOCK))
            self._tensors = [_shaped(checkpoint, part.name, (*blocks, _MXFP4_BLOCK // 2), "u8")]
            scales = part.name.removesuffix("_blocks") + "_scales"
            self._exponents = _shaped(checkpoint, scales, blocks, "u8")
        else:
            self._tensors = [_shaped(checkpoint, part.name, (matrix.experts, *shape))]
        self._orders: list[NDArray[np.int32] | None] = [None] * (matrix.experts or 1)
        if reorder and (orders := input_order(checkpoint, matrix)) is not None:
            self._orders[:] = orders
        self._arrange_packed(part)
        self.name = self._tensors[0].name
        self.dtype: str = "mxfp4" if self._exponents else self._tensors[0].dtype
        # As in a GGUF file of four bits: a head of floats would slow each token by a fifth.
        self._rounds = (
            checkpoint.is_packed_in_four_bits
            and part.name.endswith(_TABLES)
            and self.dtype not in BLOCKS
            and matrix.in_features % BLOCKS["q8_0"].values == 0
        )
        if self._rounds:
            self.dtype = "q8_0"
        if len({tensor.dtype for tensor in self._tensors}) > 1:
            raise ModelError(
                f"The experts {part.name!r} are of several types, which is unsupported."
            )

    def blocks(self, rows: int) -> Iterator[NDArray[Any]]:
        """The rows of a plain matrix, about `rows` at a time, in the form of `Tensor.blocks`."""
        [tensor], [order] = self._tensors, self._orders
        if self._rounds:
            return (round_rows(self.dtype, block) for block in tensor.blocks(rows))
        if self._transposed:
            whole = tensor.read().T
            blocks: Iterator[NDArray[Any]] = (
                whole[at : at + rows] for at in range(0, len(whole), rows)
            )
        else:
            blocks = tensor.blocks(rows)
        return (_in_order(block, order) for block in blocks)

    def experts(self) -> Iterator[NDArray[Any]]:
        """All rows of each expert in turn. Every tensor is read once, from its start to its end."""
        first = self._tensors[0]
        if self._exponents is not None:
            return map(_mxfp4_rows, first.blocks(1), self._exponents.blocks(1))
        if len(first.shape) == 2:
            each = (next(tensor.blocks(tensor.shape[0])) for tensor in self._tensors)
        else:
            each = (block[0] for block in first.blocks(1))
        return (rows.T for rows in each) if self._transposed else map(_in_order, each, self._orders)

    def _arrange_packed(self, part: ops.MatrixPart) -> None:
        """Let packed tensors order their own columns, and give all experts one type."""
        packed = [tensor for tensor in self._tensors if isinstance(tensor, PackedTensor)]
        if len(packed) < len(self._tensors):
            return
        if self._transposed:
            raise ModelError(f"The experts {part.name!r} are quantised in an unsupported form.")
        self._tensors = list(map(PackedTensor.reordered, packed, self._orders))
        self._orders = [None] * len(self._orders)
        if len({tensor.dtype for tensor in self._tensors}) > 1:
            for tensor in self._tensors:
                tensor.dtype = "q8_0"


def input_order(checkpoint: Checkpoint, matrix: ops.Matrix) -> NDArray[np.int32] | None:
    """For each expert (or one row), the input that each column of the matrix multiplies.

    None means the inputs' own order. Only act-order checkpoints have another.
    """
    if matrix.parts[0].name.endswith(_TABLES):  # Their rows may be looked up as embeddings.
        return None
    orders = []
    for expert in range(matrix.experts or 1):
        own = (checkpoint.tensor(part.name.format(expert)).input_order for part in matrix.parts)
        orders.append(next((order for order in own if order is not None), None))
    if all(order is None for order in orders):
        return None
    plain = np.arange(matrix.in_features, dtype=np.int32)
    return np.stack([plain if order is None else order for order in orders])


def output_order(part: ops.MatrixPart) -> NDArray[np.intp]:
    """For each stored row of `part`, the output that it gives. See `ops.MatrixPart`."""
    if not part.runs:
        return np.arange(part.size)
    run_of_row = np.resize(np.repeat(np.arange(len(part.runs)), part.runs), part.size)
    return np.argsort(np.argsort(run_of_row, kind="stable"))


def check_vector(checkpoint: Checkpoint, vector: ops.Vector) -> None:
    """Raise ModelError unless the vector is stored, in its shape. Reads nothing."""
    if vector.name is not None:
        _shaped(checkpoint, vector.name, vector.shape or (vector.size,))


def read_vector(checkpoint: Checkpoint, vector: ops.Vector) -> NDArray[np.float32]:
    """The vector's `size` values, flat, as its op uses them."""
    check_vector(checkpoint, vector)
    if vector.name is None:
        values = np.ones(vector.size, np.float32)
    else:
        values = checkpoint.tensor(vector.name).read_float32().reshape(-1)
    if vector.exp:
        values = np.array(list(map(exp, values.tolist())), np.float32)
    if vector.offset:
        values = values + np.float32(vector.offset)
    return values * np.float32(vector.factor)


def _in_order(rows: NDArray[Any], order: NDArray[np.int32] | None) -> NDArray[Any]:
    return rows if order is None else rows.take(order, axis=1)


def _mxfp4_rows(codes: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> NDArray[Any]:
    """GGUF's blocks: byte i holds the values i and 16 + i, where safetensors pairs neighbours."""
    early, late = codes[0, ..., :8], codes[0, ..., 8:]
    blocks = np.empty((*early.shape[:2], 17), np.uint8)
    blocks[..., 0] = exponents[0]
    blocks[..., 1::2] = (early & 15) | (late << 4)
    blocks[..., 2::2] = (early >> 4) | (late & 240)
    return blocks.reshape(len(blocks), -1).view(BLOCKS["mxfp4"].layout)


def _shaped(
    checkpoint: Checkpoint, name: str, shape: Sequence[int], dtype: str | None = None
) -> Tensor:
    tensor = checkpoint.tensor(name)
    if tuple(tensor.shape) != tuple(shape):
        stored = "" if tensor.name == name else f", stored as {tensor.name!r},"
        raise ModelError(
            f"Tensor {name!r}{stored} has the shape {list(tensor.shape)}, but "
            f"{checkpoint.config_name} implies {list(shape)}. Check that all of {checkpoint.path} "
            "belongs to one model."
        )
    if (tensor.dtype == "u8") != (dtype == "u8"):
        raise ModelError(
            f"Tensor {name!r} in {checkpoint.path} has the unsupported type "
            f"{tensor.dtype.upper()}. Use a checkpoint stored as bf16, f16 or f32."
        )
    return tensor
