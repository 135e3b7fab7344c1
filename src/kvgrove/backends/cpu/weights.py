"""Reads a model's weights once, into the panels that the kernels take."""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import numpy as np

from kvgrove import _core, system
from kvgrove.backends.cpu.memory import Region
from kvgrove.backends.cpu.packing import Packing
from kvgrove.backends.cpu.panels import Piece
from kvgrove.backends.native import rounded_type
from kvgrove.checkpoint import Checkpoint
from kvgrove.checkpoint.quantized import BLOCKS
from kvgrove.errors import ModelError
from kvgrove.models import ops
from kvgrove.models.tensors import StoredPart, check_vector, input_order, read_vector

_MOST_READERS = 8


class Weights:
    """Every matrix and vector that `model` names. Shapes are checked before anything is read.

    Weights keep their stored width, unless `quantize` is "int8" or "int4".
    """

    def __init__(self, model: ops.Model, checkpoint: Checkpoint, quantize: str | None) -> None:
        self.matrices: dict[ops.Matrix, Packing] = {}
        for op in model.ops:
            for matrix in ops.matrices_of(op):
                parts = [StoredPart(checkpoint, matrix, part) for part in matrix.parts]
                rounded = rounded_type(op, parts, quantize)
                self.matrices[matrix] = Packing(
                    matrix, parts, rounded, input_order(checkpoint, matrix)
                )
            for vector in ops.vectors_of(op):
                check_vector(checkpoint, vector)
        vectors = dict.fromkeys(vector for op in model.ops for vector in ops.vectors_of(op))
        self.vectors = {vector: read_vector(checkpoint, vector) for vector in vectors}
        self._pieces = [piece for packing in self.matrices.values() for piece in packing.pieces]
        self.suit_pairs = not any(
            piece.kind in ("f32", "f16") and not piece.matrix.sensitive for piece in self._pieces
        )
        self.spread = any(each.spread and not key.experts for key, each in self.matrices.items())

    def read(self, target: _core.Target, threads: int) -> None:
        """Pack every piece, in the form that these kernels multiply."""
        sizes = [piece.size(target) for piece in self._pieces]
        _check_room(sum(sizes), quantized=any(piece.kind in BLOCKS for piece in self._pieces))
        # One region, in the order of use: a kernel then prefetches from a matrix into the next.
        spaces = np.split(Region(sum(sizes)).bytes, np.cumsum(sizes[:-1]))
        with ThreadPoolExecutor(min(threads, _MOST_READERS)) as readers:
            list(readers.map(Piece.pack, self._pieces, spaces, repeat(target)))


def _check_room(size: int, quantized: bool) -> None:
    # macOS compresses other programs' memory to make room, so what is free says little there.
    room = system.total_memory() if sys.platform == "darwin" else system.free_memory()
    if size > room:
        remedy = "a file of fewer bits" if quantized else 'quantize="int8" or "int4", a GGUF file'
        raise ModelError(
            f"The model is too large for this machine: its weights need {size / 1e9:.2f} GB of "
            f"memory, and {room / 1e9:.2f} GB is free. Try {remedy}, or a smaller model."
        )
