"""The pages of a model's full layers, or of its windowed ones, and copies to and from them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.backends.base import page_runs
from kvgrove.backends.cuda.arena import Arena, Pool, copy_entries
from kvgrove.backends.cuda.card import Card
from kvgrove.batch import EMPTY_PAGE_BYTES, PAGE_SIZE, Paged, StateLayout

_MOVED_BYTES = 32 << 20  # So much state goes between the card and the host at a time.


class CudaPages:
    """Pages in `arena` for the layers of `part`. See `Pages`."""

    def __init__(self, card: Card, arena: Arena, part: StateLayout) -> None:
        self._card, self._part = card, part
        self.page_bytes = PAGE_SIZE * part.bytes_per_token or EMPTY_PAGE_BYTES
        # Attention multiplies the values outside a window by 0, so they must be finite.
        self.pool = Pool(arena, self.page_bytes, zeroed=part.window > 0)

    def copy_page(self, source: int, target: int) -> None:
        with self._card.running("a copy of a page"):
            copy_entries([(self.pool, [(source, target)])])

    def read_state(self, pages: Sequence[int], positions: range) -> memoryview:
        state = np.empty(len(positions) * self._part.bytes_per_token // 2, np.uint16)
        with self._card.running("a copy of state"):
            for numbers, run in self._runs(pages, positions):
                stored = self._fetch(numbers)
                for flat, paged in self._matching(state, positions.start, stored, run):
                    flat[...] = paged
        return state.view(np.uint8).data

    def write_state(
        self, pages: Sequence[int], positions: range, state: memoryview, start: int
    ) -> None:
        values = np.require(np.frombuffer(state, np.uint16), requirements="A")
        with self._card.running("a copy of state"):
            for numbers, run in self._runs(pages, positions):
                self.pool.place(numbers)
                stored = np.empty((len(numbers), self.page_bytes // 2), np.uint16)
                if run.start % PAGE_SIZE:  # The slots before it stay.
                    stored[:1] = self._fetch(numbers[:1])
                if run.stop % PAGE_SIZE:
                    stored[-1:] = self._fetch(numbers[-1:])
                for flat, paged in self._matching(values, start, stored, run):
                    paged[...] = flat
                for number, page in zip(numbers, stored, strict=True):
                    self.pool.entry(number).copy_(torch.from_numpy(page.view(np.uint8)))

    def release_pages(self, pages: Iterable[int]) -> None:
        """Their room goes to the other variants and to snapshots. The arena keeps its size."""
        self.pool.release(pages)

    def _runs(self, pages: Sequence[int], positions: range) -> Iterator[tuple[list[int], range]]:
        """Cut `positions` into runs of a few pages. Gives each run's pages, and its positions."""
        tokens = max(1, _MOVED_BYTES // self.page_bytes) * PAGE_SIZE
        start = positions.start
        while start < positions.stop and self._part.bytes_per_token:
            stop = min(start - start % PAGE_SIZE + tokens, positions.stop)
            yield list(pages[start // PAGE_SIZE : -(-stop // PAGE_SIZE)]), range(start, stop)
            start = stop

    def _fetch(self, pages: Sequence[int]) -> NDArray[np.uint16]:
        stacked = torch.stack([self.pool.entry(page) for page in pages])
        stored: NDArray[np.uint16] = stacked.cpu().numpy().view(np.uint16)
        return stored

    def _matching(
        self, state: NDArray[Any], start: int, stored: NDArray[Any], run: range
    ) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Views of the same numbers: in `state`, which begins at `start`, and in a run's pages."""
        tokens, at = 2 * len(state) // self._part.bytes_per_token, 0
        for layer in (each for each in self._part.layers if isinstance(each, Paged)):
            heads, stop = 2 * layer.heads, at + 2 * layer.heads * layer.head_dim
            flat = state[at * tokens : stop * tokens].reshape(heads, tokens, -1)
            for page, (first, end) in zip(stored, page_runs(run), strict=True):
                paged = page[at * PAGE_SIZE : stop * PAGE_SIZE].reshape(heads, PAGE_SIZE, -1)
                slots = slice(first % PAGE_SIZE, first % PAGE_SIZE + end - first)
                yield flat[:, first - start : end - start], paged[:, slots]
            at = stop
