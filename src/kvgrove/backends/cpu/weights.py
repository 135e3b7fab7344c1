"""Reads a model's weights once, into the panels that the kernels take."""

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from kvgrove import _core, system
from kvgrove.backends.cpu.memory import Region
from kvgrove.backends.cpu.packing import Packing
from kvgrove.backends.cpu.panels import Piece
from kvgrove.backends.native import rounded_type
from kvgrove.checkpoint import Checkpoint, weight_cache
from kvgrove.checkpoint.quantized import BLOCKS
from kvgrove.checkpoint.weight_cache import PackedFile, WeightCache
from kvgrove.errors import ModelError
from kvgrove.models import ops
from kvgrove.models.tensors import StoredPart, check_vector, input_order, read_vector

# Raise it when any packed byte changes, by the layout or by rounding. Cached files are then stale.
_PACKING_VERSION = 1
_QUIET_SECONDS = 2  # A shorter load shows no progress.


class Weights:
    """Every matrix and vector that `model` names. Shapes are checked before anything is read.

    Weights keep their stored width, unless `quantize` is "int8" or "int4".
    """

    def __init__(self, model: ops.Model, checkpoint: Checkpoint, quantize: str | None) -> None:
        self.matrices: dict[ops.Matrix, Packing] = {}
        self.file: PackedFile | None = None
        self._cached: Future[NDArray[np.uint8] | None] | None = None
        self.mapped_bytes, self._quantize = 0, quantize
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
        self.is_quantized = any(piece.kind in BLOCKS for piece in self._pieces)
        self.spread = any(each.spread and not key.experts for key, each in self.matrices.items())

    def look_up(
        self, checkpoint: Checkpoint, target: _core.Target, threads: int, cache: WeightCache | None
    ) -> None:
        """Begin to check the file that `cache` may have for these kernels. `read` waits for it."""
        total = sum(piece.size(target) for piece in self._pieces)
        _check_room(total, self.is_quantized)
        if cache is not None and total >= weight_cache.SMALLEST:
            layout = [(piece.matrix, piece.kind, piece.columns) for piece in self._pieces]
            form = f"{target.family.name} {self._quantize}"
            self.file = PackedFile(cache, checkpoint, form, f"{_PACKING_VERSION} {layout}")
            checker = ThreadPoolExecutor(1, "kvgrove-weights")
            self._cached = checker.submit(self.file.map, total, threads)
            checker.shutdown(wait=False)

    def read(self, target: _core.Target, threads: int) -> None:
        """Get every piece in the form that these kernels multiply, by mapping or by packing."""
        sizes = [piece.size(target) for piece in self._pieces]
        total, mapped = sum(sizes), None if self._cached is None else self._cached.result()
        # One region, in the order of use: a kernel then prefetches from a matrix into the next.
        whole = Region(total).bytes if mapped is None else mapped
        for piece, space in zip(self._pieces, np.split(whole, np.cumsum(sizes[:-1])), strict=True):
            piece.place(space, target)
        if mapped is not None:
            self.mapped_bytes = total
        else:
            self._pack(target, threads, sizes)
            if self.file is not None:
                self.file.write_in_background(whole)
        for piece in self._pieces:
            piece.parts = ()

    def _pack(self, target: _core.Target, threads: int, sizes: list[int]) -> None:
        from tqdm import tqdm

        style = {"unit": "B", "unit_scale": True, "leave": False, "disable": None}
        with (
            tqdm(desc="Loading", total=sum(sizes), delay=_QUIET_SECONDS, **style) as bar,
            ThreadPoolExecutor(threads) as readers,
        ):
            packed = readers.map(Piece.pack, self._pieces, repeat(target))
            for _, size in zip(packed, sizes, strict=True):
                bar.update(size)


def _check_room(size: int, quantized: bool) -> None:
    # macOS compresses other programs' memory to make room, so what is free says little there.
    room = system.total_memory() if sys.platform == "darwin" else system.free_memory()
    if size > room:
        remedy = "a file of fewer bits" if quantized else 'quantize="int8" or "int4", a GGUF file'
        raise ModelError(
            f"The model is too large for this machine: its weights need {size / 1e9:.2f} GB of "
            f"memory, and {room / 1e9:.2f} GB is free. Try {remedy}, or a smaller model."
        )
