"""Loads a checkpoint for the CPU kernels."""

from kvgrove import system
from kvgrove.backends.base import Backend, LoadOptions, Variant
from kvgrove.backends.cpu.backend import CpuBackend, CpuModel
from kvgrove.backends.native import LoadedNatively
from kvgrove.checkpoint import Checkpoint
from kvgrove.errors import Error
from kvgrove.models.ops import Model


class LoadedOnCpu(LoadedNatively):
    """A checkpoint's weights, packed for this CPU. See `LoadedModel`."""

    chunk_size = 288
    mapped_bytes: int  # Its own and its drafter's.

    def free_and_total_memory(self) -> tuple[int, int]:
        # To the system, mapped weights look like a file cache that it could free.
        free = system.free_memory() - self.mapped_bytes
        return max(free, 0), system.total_memory()

    def _prepare(self, plan: Model, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self._native = CpuModel(
            plan, checkpoint, options.threads, options.portable, options.quantize, options.cache
        )

    def _read(self, plan: Model, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self._native.weights.read(self._native.target, options.threads)
        self.mapped_bytes = self._native.weights.mapped_bytes
        self.kernels, self.arithmetic = self._native.target.name, self._native.arithmetic

    def _open_backend(self, plan: Model, variant: Variant, memory: int) -> Backend:
        try:
            return CpuBackend(
                self._native, variant.layers, memory, plan, variant.adapter, variant.steering
            )
        except (MemoryError, OSError) as error:
            raise Error(
                f"The system would not reserve memory={memory:,} bytes, as each engine and variant "
                f"does ({error}). Load with less, close a variant, or raise `ulimit -v`."
            ) from None
