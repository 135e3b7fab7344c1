"""Runs steps through the core: one call each, with the GIL released."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove import _core, system
from kvgrove.backends.cpu import key_centers
from kvgrove.backends.cpu.adapter import pack_adapter
from kvgrove.backends.cpu.pages import CpuPages
from kvgrove.backends.cpu.panels import whole_panels
from kvgrove.backends.cpu.pool import Pool
from kvgrove.backends.cpu.program import build_lens, build_program
from kvgrove.backends.cpu.targets import BLOCKS_VERSION, choose_kernels
from kvgrove.backends.cpu.weights import Weights
from kvgrove.batch import (
    DRAW_COLUMNS,
    DRAWN,
    PAGE_SIZE,
    SPAN_COLUMNS,
    Asks,
    Batch,
    Results,
    Scan,
)
from kvgrove.checkpoint import Checkpoint
from kvgrove.checkpoint.weight_cache import WeightCache
from kvgrove.models.adapter import Adapter
from kvgrove.models.lowering import lower
from kvgrove.models.ops import Model
from kvgrove.models.steering import Steering
from kvgrove.sampling import Logits, answer, rows_on_host

_SLOT_COLUMNS = [SPAN_COLUMNS.index(name) for name in ("state_in", "state_out", "save_slot")]


class CpuModel:
    """What an engine shares with its variants: weights, kernels, threads and room for logits.

    It can run once `weights.read` has been called.
    """

    def __init__(
        self,
        model: Model,
        checkpoint: Checkpoint,
        threads: int,
        portable: bool,
        quantize: str | None = None,
        cache: WeightCache | None = None,
    ) -> None:
        self.model = model
        self.weights = Weights(model, checkpoint, quantize)
        self.target, self.arithmetic = choose_kernels(self.weights.suit_pairs and not portable)
        if self.weights.spread:
            self.arithmetic += ", types side by side"
        if self.weights.is_quantized:
            self.arithmetic += f", blocks-{BLOCKS_VERSION}"
        self.weights.look_up(checkpoint, self.target, threads, cache)
        self.workers = _core.Workers(threads)
        self.has_backend = False
        self._logits = np.empty((0, whole_panels(model.vocab_size)), np.float32)

    def room_for_logits(self, rows: int) -> NDArray[np.float32]:
        if rows > len(self._logits):
            self._logits = np.empty((rows, self._logits.shape[1]), np.float32)
        return self._logits[:rows]


class CpuBackend(CpuPages):
    """A list of a model's layers, with up to `memory` bytes of state. See `Backend`."""

    def __init__(
        self,
        shared: CpuModel,
        layers: Sequence[int],
        memory: int,
        model: Model | None = None,
        adapter: Adapter | None = None,
        steering: Steering | None = None,
    ) -> None:
        """`model` may replace the loaded one with another over the same weights."""
        model = model or shared.model
        self._lowered = lowered = lower(model, layers, steering)
        self.layout = lowered.layout("f16")
        self.max_rows, self.overlaps = rows_on_host(model.vocab_size), False
        self.shared = shared
        loras = {} if adapter is None else pack_adapter(adapter, model, shared.weights)
        is_int16 = shared.target.family is _core.Family.int16
        self._centers = key_centers.find(lowered, shared.weights.vectors) if is_int16 else {}
        tables = {slot: each.table(model.context_size) for slot, each in self._centers.items()}
        program = build_program(lowered, shared.weights, shared.target, loras, tables)
        self._loras, self._hidden_size = loras, model.hidden_size
        # With huge pages, each of many variants would take 2 MB for its first token.
        huge, shared.has_backend = not shared.has_backend, True
        self._file = shared.weights.file if huge else None  # A variant does not wait for it.
        full, windowed = (self.layout.part(windowed=each) for each in (False, True))
        super().__init__(program, shared.workers, full, memory, huge)
        self.windows = (
            CpuPages(program, shared.workers, windowed, memory, huge) if windowed.window else None
        )
        snapshot = self.layout.snapshot_bytes
        self.snapshots = Pool(
            memory // snapshot if snapshot else 0, snapshot // 4, np.float32, huge
        )

    def launch(self, batch: Batch) -> Callable[[], Results]:
        shared, vocab, asks = self.shared, self.shared.model.vocab_size, batch.asks
        windows: tuple[Any, ...] = ()
        if system.Reservation.needs_commit:
            self.pool.commit(int(batch.pages.max(initial=-1)))
            self.snapshots.commit(int(batch.spans[:, _SLOT_COLUMNS].max(initial=-1)))
        self.copy_pages(batch.copies)
        if self.windows is not None:
            window_pages = batch.pages if batch.window_pages is None else batch.window_pages
            windows = window_pages, self.windows.pool.values
            self.windows.pool.commit(int(window_pages.max()))
            self.windows.copy_pages(batch.window_copies)
        values = shared.room_for_logits(len(asks.targets))
        taps = sorted({layer for extra in asks.extras.values() for layer in extra.layers})
        hidden = np.empty((len(values), len(taps), self._hidden_size), np.float32)
        state = self.pool.values, values, self.snapshots.values
        self._program.run(
            shared.workers, batch.tokens, batch.spans, batch.pages, *state, taps, hidden, *windows
        )
        best, normalizers = np.empty(len(values), np.int32), np.empty((len(values), 2), np.float32)
        shared.target.normalize(shared.workers, values, vocab, best, normalizers)
        logits = Logits(values[:, :vocab], best, normalizers[:, 0], normalizers[:, 1])
        if len(values) > 1:
            asks = self._draw_together(asks, values)
        by_layer = {layer: hidden[:, index] for index, layer in enumerate(taps)}
        results = answer(asks, logits, shared.target.draw, by_layer)
        return lambda: results

    def lens(self, states: NDArray[np.float32]) -> NDArray[np.float32]:
        shared, count, vocab = self.shared, len(states), self.shared.model.vocab_size
        program = build_lens(self._lowered, shared.weights, shared.target, self._loras, states)
        # It has no attention, so it never reads these pages.
        pages, pool = np.zeros(-(-count // PAGE_SIZE), np.int32), np.empty(0, np.uint16)
        spans = np.array([[0, count, count, 0, len(pages), *Scan()]], np.int32)
        logits = np.empty((count, whole_panels(vocab)), np.float32)
        program.run(shared.workers, np.arange(count, dtype=np.int32), spans, pages, pool, logits)
        return logits[:, :vocab]

    def key_centers(self, tokens: int) -> dict[int, NDArray[np.float32]]:
        return {slot: each.of_tokens(tokens) for slot, each in self._centers.items()}

    def read_snapshot(self, slot: int) -> memoryview:
        copy: NDArray[np.uint8] = self.snapshots.entries[slot].view(np.uint8).copy()
        return copy.data

    def write_snapshot(self, slot: int, state: memoryview) -> None:
        self.snapshots.commit(slot)
        self.snapshots.entries[slot].view(np.uint8)[:] = np.frombuffer(state, np.uint8)

    def release_snapshots(self, slots: Iterable[int]) -> None:
        self.snapshots.release(slots)

    def close(self) -> None:
        """Free the memory now: a closed engine may stay referenced for long."""
        if self._file is not None:
            self._file.wait()
        del (
            self._file,
            self.pool,
            self.windows,
            self.snapshots,
            self._program,
            self._workers,
            self._loras,
            self.shared,
        )

    def _draw_together(self, asks: Asks, logits: NDArray[np.float32]) -> Asks:
        """`asks` with the tokens filled in that need no more than a draw, made on all threads."""
        width, targets = len(DRAW_COLUMNS), list(asks.targets)
        rows = [
            row
            for row, target in enumerate(targets)
            if target == DRAWN and asks.draws[row * width] and row not in asks.extras
        ]
        if not rows:
            return asks
        shared, settings = self.shared, np.array(asks.draws, np.float64).reshape(-1, width)[rows]
        tokens = shared.target.draw_rows(
            shared.workers, logits, shared.model.vocab_size, np.array(rows, np.int32), settings
        )
        for row, token in zip(rows, tokens, strict=True):
            targets[row] = token
        return replace(asks, targets=targets)
