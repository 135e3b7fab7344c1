"""Reads a model's weights from its files to the card, a block of rows at a time.

Floats become bf16. Quantised blocks keep their size, with each field in an array of its own.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.backends.cuda.card import Card
from kvgrove.backends.native import rounded_type
from kvgrove.backends.quant_layout import dequantize
from kvgrove.checkpoint import Checkpoint
from kvgrove.checkpoint.quantized import BLOCKS
from kvgrove.checkpoint.rounding import round_rows
from kvgrove.checkpoint.tensor import as_float32
from kvgrove.errors import ModelError
from kvgrove.models import ops
from kvgrove.models.tensors import StoredPart, check_vector, input_order, output_order, read_vector

Array = NDArray[Any]

_BLOCK_VALUES = 1 << 22
_MOST_READERS = 8
# What `kernels.weights` calls the fields of GGUF's blocks: codes, high, factors and scales.
_FIELDS = (("low", "entries"), ("high", "signs"), ("factors", "exponent"), ("scales",))
# The fields that mix the codes of several blocks of 32 weights: the bits of a code, and how many
# words in a row hold neighbouring codes.
_MIXED = {
    **{("q2_k", "low"): (2, 8), ("q3_k", "low"): (2, 8), ("q3_k", "high"): (1, 8)},
    **{("q4_k", "low"): (4, 8), ("q5_k", "low"): (4, 8), ("q5_k", "high"): (1, 8)},
    **{("q6_k", "low"): (4, 16), ("q6_k", "high"): (2, 8)},
}


class Piece:
    """Neighbouring `outputs` of a matrix, of one type. In a stack, those of each expert in turn."""

    def __init__(self, matrix: ops.Matrix, outputs: range, kind: str) -> None:
        self.outputs, self.kind = outputs, kind
        self.rows, self.inputs = len(outputs) * (matrix.experts or 1), matrix.in_features
        self.fields: tuple[Tensor, ...] = ()
        self._stored: dict[str, Tensor] = {}

    @property
    def size(self) -> int:
        return self.rows * sum(self._row_bytes().values())

    def allocate(self, device: torch.device) -> None:
        words = {  # Kernels read whole words, so the last may reach past the rows.
            name: torch.empty(-(-self.rows * size // 4), dtype=torch.int32, device=device)
            for name, size in self._row_bytes().items()
        }
        self._stored = {
            name: words[name].view(torch.uint8)[: self.rows * size].view(self.rows, size)
            for name, size in self._row_bytes().items()
        }
        if self.kind == "bf16":
            self.fields = (self._stored["values"].view(torch.bfloat16),)
            return
        table = torch.tensor(_table(self.kind).view(np.int32), device=device)
        found = [next((words[n] for n in names if n in words), table) for names in _FIELDS]
        self.fields = (*found, table)

    def write(self, rows: NDArray[np.intp], block: Array) -> None:
        """`block` is bf16 as uint16, or else rows of this type's blocks."""
        for name, target in self._stored.items():
            field = np.ascontiguousarray(block if self.kind == "bf16" else block[name])
            source = torch.from_numpy(field.reshape(len(rows), -1).view(np.uint8))
            if mixed := _MIXED.get((self.kind, name)):
                source = _by_block(source.to(target.device), *mixed)
            if (np.diff(rows) == 1).all():
                target[rows[0] : rows[-1] + 1].copy_(source)
            else:
                target[torch.from_numpy(rows).to(target.device)] = source.to(target.device)

    def _row_bytes(self) -> dict[str, int]:
        if self.kind == "bf16":
            return {"values": 2 * self.inputs}
        values, layout = BLOCKS[self.kind]
        return {name: self.inputs // values * layout[name].itemsize for name in layout.names or ()}


class Weights:
    """Every matrix and vector that `model` names. Shapes are checked before anything is read.

    A gated matrix has two pieces: its gates, and what they multiply.
    """

    def __init__(self, model: ops.Model, checkpoint: Checkpoint, quantize: str | None) -> None:
        self.pieces: dict[ops.Matrix, list[Piece]] = {}
        self.vectors: dict[ops.Vector, Tensor] = {}
        self.biases: dict[tuple[ops.Matrix, tuple[ops.Vector, ...]], list[Tensor]] = {}
        self.input_orders: dict[ops.Matrix, Tensor] = {}  # Of the matrices in act-order.
        self._model, self._parts = model, {}
        for op in model.ops:
            for matrix in ops.matrices_of(op):
                reorder = matrix.experts is None  # The experts' kernels cannot permute inputs.
                parts = [StoredPart(checkpoint, matrix, part, reorder) for part in matrix.parts]
                self._parts[matrix] = parts
                self.pieces[matrix] = _cut(matrix, parts, rounded_type(op, parts, quantize))
                if reorder and (order := input_order(checkpoint, matrix)) is not None:
                    self.input_orders[matrix] = torch.tensor(order[0])
            for vector in ops.vectors_of(op):
                check_vector(checkpoint, vector)
        self.size = sum(piece.size for pieces in self.pieces.values() for piece in pieces)
        self.has_float32 = any(
            part.dtype == "f32" and not matrix.sensitive
            for matrix, parts in self._parts.items()
            for part in parts
        )

    def read(self, checkpoint: Checkpoint, card: Card, threads: int) -> None:
        for pieces in self.pieces.values():
            for piece in pieces:
                piece.allocate(card.device)
        with ThreadPoolExecutor(min(threads, _MOST_READERS)) as readers:
            list(readers.map(self._read_matrix, self._parts, self._parts.values()))
        self._parts = {}
        self.input_orders = {key: own.to(card.device) for key, own in self.input_orders.items()}
        for op in self._model.ops:
            biased = _biased_matrices(op)
            for matrix, biases in biased:
                values = [read_vector(checkpoint, bias) for bias in biases]
                stacks = [each.reshape(matrix.experts or 1, -1) for each in values]
                self.biases[matrix, biases] = [
                    torch.tensor(each.ravel(), device=card.device)
                    for each in self.by_piece(matrix, stacks)
                ]
            for vector in set(ops.vectors_of(op)).difference(*(biases for _, biases in biased)):
                values_of = read_vector(checkpoint, vector)
                self.vectors[vector] = torch.tensor(values_of, device=card.device)

    def storage(self, matrix: ops.Matrix) -> tuple[list[str], bool]:
        """The type of each piece of a matrix, and whether its inputs are permuted."""
        return [piece.kind for piece in self.pieces[matrix]], matrix in self.input_orders

    def by_piece(self, matrix: ops.Matrix, values: Sequence[Array]) -> list[Array]:
        """From [..., stored row] for each part to [..., output] for each piece."""
        parts = zip(matrix.parts, values, strict=True)
        joined = np.concatenate([own[..., output_order(part).argsort()] for part, own in parts], -1)
        return [joined[..., p.outputs.start : p.outputs.stop] for p in self.pieces[matrix]]

    def _read_matrix(self, matrix: ops.Matrix, parts: Sequence[StoredPart]) -> None:
        firsts = accumulate((part.size for part in matrix.parts), initial=0)
        for first, part in zip(firsts, parts, strict=False):
            for expert, block, outputs in _blocks(matrix, part):
                for piece in self.pieces[matrix]:
                    rows = first + outputs - piece.outputs.start
                    if (own := (rows >= 0) & (rows < len(piece.outputs))).any():
                        stored = _converted(block if own.all() else block[own], part.dtype, piece)
                        piece.write(rows[own] + expert * len(piece.outputs), stored)


def _by_block(field: Tensor, bits: int, run: int) -> Tensor:
    """Reorder a field's codes, so that each block of 32 weights has `bits` words to itself."""
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=field.device)[:, None]
    codes = field.view(torch.int32).view(-1, 1, run) >> shifts & (2**bits - 1) * 0x01010101
    words = (codes.view(-1, len(shifts), bits) << shifts).sum(1, dtype=torch.int32)
    return words.view(torch.uint8).view(field.shape)


def _biased_matrices(op: ops.Op) -> list[tuple[ops.Matrix, tuple[ops.Vector, ...]]]:
    found = []
    if isinstance(op, ops.Linear):
        found = [(op.matrix, op.biases)]
    elif isinstance(op, ops.Experts):
        found = [(op.gate_up, op.gate_up_biases), (op.down, op.down_biases)]
    return [(matrix, biases) for matrix, biases in found if biases]


def _cut(matrix: ops.Matrix, parts: Sequence[StoredPart], rounded: str | None) -> list[Piece]:
    if rounded is None or matrix.sensitive or matrix.in_features % BLOCKS[rounded].values:
        kinds = [part.dtype if part.dtype in BLOCKS else "bf16" for part in parts]
    else:
        kinds = [rounded] * len(parts)
    for kind, part in zip(kinds, parts, strict=True):
        if kind in BLOCKS and matrix.in_features % BLOCKS[kind].values:
            raise ModelError(f"Tensor {part.name!r} has rows that are no whole {kind} blocks.")
    bounds = [0, *accumulate(part.size for part in matrix.parts)]
    if matrix.gated:
        half = matrix.out_features
        return [
            Piece(matrix, range(half), kinds[0]),
            Piece(matrix, range(half, 2 * half), kinds[-1]),
        ]
    changes = [i for i in range(1, len(kinds)) if kinds[i] != kinds[i - 1]]
    runs = pairwise([0, *changes, len(kinds)])
    return [Piece(matrix, range(bounds[i], bounds[j]), kinds[i]) for i, j in runs]


def _blocks(matrix: ops.Matrix, part: StoredPart) -> Iterator[tuple[int, Array, NDArray[np.intp]]]:
    """Blocks of stored rows, each with its expert and the part's output that each row gives."""
    if matrix.experts is not None:
        yield from ((number, rows, part.outputs) for number, rows in enumerate(part.experts()))
        return
    outputs = part.outputs
    for block in part.blocks(max(1, _BLOCK_VALUES // matrix.in_features)):
        yield 0, block, outputs[: len(block)]
        outputs = outputs[len(block) :]


def _converted(block: Array, stored: str, piece: Piece) -> Array:
    if stored == piece.kind:
        return block
    values = np.ascontiguousarray(as_float32(block))
    if piece.kind != "bf16":
        return round_rows(piece.kind, values)
    rounded: Array = torch.from_numpy(values).bfloat16().view(torch.int16).numpy()
    return rounded


@cache
def _table(kind: str) -> NDArray[np.uint8]:
    """What each code of `kind` stands for at a scale of 1, as the CPU's kernels decode it.

    A table of 16 signed values has 128 added to each.
    """
    if kind not in ("iq4_nl", "iq4_xs", "mxfp4", "iq3_xxs", "iq3_s"):
        return np.zeros(16, np.uint8)
    kind = "iq4_nl" if kind == "iq4_xs" else kind
    count = {"iq3_xxs": 4, "iq3_s": 8}.get(kind, 1)
    blocks = np.zeros((count, 1), BLOCKS[kind].layout)
    if kind == "mxfp4":
        blocks["exponent"] = 128
    else:
        blocks["scales"] = np.float16(4 if kind == "iq3_xxs" else 1).view(np.uint16)
    if count == 1:
        blocks["low"] = np.arange(16, dtype=np.uint8).view("<u4")
        return (dequantize(kind, blocks)[0, :16] + 128).astype(np.uint8)
    blocks["entries"][:, 0, :64] = np.arange(64 * count).reshape(count, 64) % 256
    blocks["entries"][4:, 0, 64:] = 255  # The ninth bits.
    return dequantize(kind, blocks).ravel().astype(np.uint8)
