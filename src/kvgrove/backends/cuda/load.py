"""Loads a checkpoint for the kernels of an NVIDIA card."""

import math
import os
from collections.abc import Callable
from pathlib import Path

import triton

from kvgrove.backends.base import Backend, LoadOptions, Variant
from kvgrove.backends.cuda.arena import Arena
from kvgrove.backends.cuda.backend import CudaBackend, CudaModel
from kvgrove.backends.cuda.card import Card
from kvgrove.backends.cuda.plan import PLACE_BYTES, SEGMENT
from kvgrove.backends.cuda.tiles import Tiling
from kvgrove.backends.cuda.weights import Weights
from kvgrove.backends.cuda.workspace import CHUNK_SIZE, Workspace
from kvgrove.backends.native import LoadedNatively
from kvgrove.batch import Recurrent
from kvgrove.checkpoint import Checkpoint, GgufCheckpoint
from kvgrove.errors import Error, ModelError
from kvgrove.extras import install_hint
from kvgrove.models.lowering import lower
from kvgrove.models.ops import Model
from kvgrove.models.settings import Unsupported

# Raise this when any bit of any result changes. Saved state is then recomputed, never misread.
ARITHMETIC_VERSION = 2
_MARGIN = 512 << 20  # Beside the arena, for graphs, adapters and what a step fetches.
_LARGEST_ARENA = PLACE_BYTES << 31  # Places are int32.
_OLDEST_TRITON = (3, 6)

# Raises Unsupported unless the kernels are right on this card for the model at this path. It
# returns the one size of tile that all steps must use, or None.
Check = Callable[[Card, Path, Model, Weights], int | None]


class LoadedOnCard(LoadedNatively):
    """A checkpoint's weights on a card. See `LoadedModel`.

    Raises Unsupported where the transformers backend may still do. Unless the caller has `chosen`
    this backend, that includes float32 weights.
    """

    chunk_size = CHUNK_SIZE

    def __init__(
        self, model: str | os.PathLike[str], options: LoadOptions, chosen: bool, check: Check
    ) -> None:
        if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
            raise Unsupported(
                f"Triton {triton.__version__} is too old for the native backend on a card. "
                f"{install_hint('cuda')}."
            )
        self._card, self._chosen, self._check = Card(options.device), chosen, check
        self._arena: Arena | None = None
        self.kernels = f"cuda sm_{self._card.architecture}"
        super().__init__(model, options)

    def free_and_total_memory(self) -> tuple[int, int]:
        return self._card.free_bytes(), self._card.total_bytes

    def arena_size(self, asked: int | None) -> int:
        """`memory`, which is taken at once. By default, what the card has free less a margin."""
        free = self._card.free_bytes()
        usual = min(free - min(_MARGIN, free // 2), _LARGEST_ARENA)
        if asked is not None and asked > min(free, _LARGEST_ARENA):
            raise Error(
                f"memory is {asked:,} bytes, but beside the weights the card {self._card.device} "
                f"has room for {usual:,}. Ask for less, or leave memory out."
            )
        return usual if asked is None else asked

    def _read(self, plan: Model, checkpoint: Checkpoint, options: LoadOptions) -> None:
        card, weights = self._card, Weights(plan, checkpoint, options.quantize)
        is_quantized = bool(options.quantize) or isinstance(checkpoint, GgufCheckpoint)
        if weights.has_float32 and not (self._chosen or is_quantized):
            raise Unsupported("On a card, the native backend would round float32 weights to bf16.")
        # Before this process takes any of the card, which may allow only one process at a time.
        may_fit = weights.size <= card.total_bytes
        tile = self._check(card, self._path, plan, weights) if may_fit else None
        with card.running("the model"):
            if weights.size > (free := card.free_bytes()):
                remedy = 'quantize="int8" or "int4", a GGUF file'
                raise ModelError(
                    f"The model is too large for the card {card.device}: its weights need "
                    f"{weights.size / 1e9:.2f} GB, and {free / 1e9:.2f} GB is free. Try "
                    f"{'fewer bits' if is_quantized else remedy}, or a smaller model."
                )
            weights.read(checkpoint, card, options.threads)
            tiling = Tiling(card.architecture, card.shared_bytes, card.processors, tile)
            self._shared = CudaModel(card, weights, Workspace(card, plan.vocab_size), tiling)
        tiles = "" if tile is None else f", tile {tile}"
        self.arithmetic = (
            f"cuda-{ARITHMETIC_VERSION}, sm_{card.architecture}, Triton {triton.__version__}, "
            f"segments of {SEGMENT}{tiles}, bf16 KV"
        )

    def _open_backend(self, plan: Model, variant: Variant, memory: int) -> Backend:
        if self._arena is None:
            with self._card.running(f"memory={memory:,}"):
                self._arena = Arena(memory + _rounding(plan, memory), self._card.device)
        return CudaBackend(
            self._shared, self._arena, plan, variant.layers, variant.adapter, variant.steering
        )


def _rounding(plan: Model, memory: int) -> int:
    """The most that the arena can lose by giving every snapshot a whole number of units."""
    recurrent = (layer for layer in lower(plan).state if isinstance(layer, Recurrent))
    sizes = [4 * sum(math.prod(shape) for _, shape in layer.shapes) for layer in recurrent]
    return memory // min(sizes) * PLACE_BYTES if any(size % PLACE_BYTES for size in sizes) else 0
