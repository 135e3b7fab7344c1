"""Runs steps through a transformers model: one forward pass each, on a flat batch."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.backends.base import page_runs, spans_of
from kvgrove.backends.cpu.targets import choose_kernels
from kvgrove.backends.transformers import flash
from kvgrove.backends.transformers.attention import Step
from kvgrove.backends.transformers.device import return_memory, running_on, to_host
from kvgrove.backends.transformers.plug import Plugged
from kvgrove.backends.transformers.pool import KvShape, Pool
from kvgrove.backends.transformers.residual import lens_logits
from kvgrove.backends.transformers.twin import recording
from kvgrove.batch import PAGE_SIZE, Batch, Paged, Results, Span, StateLayout
from kvgrove.errors import CacheFull, ModelError
from kvgrove.sampling import Logits, answer, rows_on_host


class TransformersBackend:
    """A twin with a pool of up to `memory` bytes. See `Backend`."""

    def __init__(self, model: Plugged, kv: KvShape, memory: int, threads: int | None) -> None:
        self.kv = kv
        self.layout = StateLayout((Paged(kv.heads, kv.head_dim),) * kv.layers, kv.dtype)
        self._device = model.twin.device
        self.pool = Pool(kv, memory, self._device)
        self.page_bytes = self.pool.page_bytes
        self._has_flash = flash.is_usable(self.pool.layers[0])
        self.max_rows = rows_on_host(model.twin.config.get_text_config().vocab_size)
        self.overlaps = False
        self._draw = choose_kernels(False).target.draw
        self._model = model
        self._threads = threads
        # A thread takes torch's default when it first asks. Let the caller's ask before we set it.
        torch.get_num_threads()

    def launch(self, batch: Batch) -> Callable[[], Results]:
        if self._threads not in (None, torch.get_num_threads()):
            torch.set_num_threads(self._threads)
        for source, target in batch.copies:
            self.copy_page(source, target)
        # Not `CacheFull`: that blames the request, and says that to try again is no use.
        spans = list(spans_of(batch))
        layers = {layer for extra in batch.asks.extras.values() for layer in extra.layers}
        with running_on(self._device), recording(self._model.twin, layers) as states:
            tensors = to_host(*_with_totals(self.forward(spans)))
            rows = _wanted_rows(spans) if states else []
            hidden = {n: state[0, rows].float().cpu().numpy() for n, state in states.items()}
        logits = Logits(*(each.numpy() for each in tensors))
        results = answer(batch.asks, logits, self._draw, hidden)
        return lambda: results

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        """The wanted logits, on the device. Call it in inference mode."""
        step = Step(spans, self.pool, self._has_flash)
        logits = self._model.logits(step.tokens, step.positions, step.wanted, step.attend)
        if step.layers_done != self.kv.layers:
            raise ModelError(f"The model ran {step.layers_done} of its {self.kv.layers} layers.")
        return logits.float().contiguous()

    def lens(self, states: NDArray[np.float32]) -> NDArray[np.float32]:
        with running_on(self._device):
            logits = lens_logits(self._model.twin, torch.from_numpy(states))
            found: NDArray[np.float32] = logits.cpu().numpy()
        return found

    def copy_page(self, source: int, target: int) -> None:
        self.pool.copy(source, target)

    def read_state(self, pages: Sequence[int], positions: range) -> memoryview:
        state = np.empty(len(positions) * self.layout.bytes_per_token, np.uint8).data
        for start, stop in page_runs(positions):
            part = self._by_head(state)[:, :, :, start - positions.start : stop - positions.start]
            with running_on(self._device):
                self.pool.read(pages[start // PAGE_SIZE], start % PAGE_SIZE, part)
        return state

    def write_state(
        self, pages: Sequence[int], positions: range, state: memoryview, start: int
    ) -> None:
        for first, stop in page_runs(positions):
            part = self._by_head(state)[:, :, :, first - start : stop - start]
            with running_on(self._device, if_full=CacheFull):
                self.pool.write(pages[first // PAGE_SIZE], first % PAGE_SIZE, part)

    def release_pages(self, pages: Iterable[int]) -> None:
        with torch.inference_mode():
            self.pool.release(pages)

    def close(self) -> None:
        """Free the memory now: a closed engine may stay referenced for long."""
        del self.pool, self._model
        return_memory(self._device)

    def _by_head(self, state: memoryview) -> NDArray[np.uint16]:
        kv = self.kv
        return np.frombuffer(state, np.uint16).reshape(kv.layers, 2, kv.heads, -1, kv.head_dim)


def _wanted_rows(spans: Sequence[Span]) -> list[int]:
    ends = accumulate(len(span.tokens) for span in spans)
    pairs = zip(spans, ends, strict=True)
    return [row for span, end in pairs for row in range(end - span.wanted, end)]


def _with_totals(logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
    top, best = logits.max(1)
    return logits, best, top, (logits - top[:, None]).exp_().sum(1).log_()
