"""The pages of a model's full layers, or of its windowed ones, and copies to and from them."""

from collections.abc import Iterable, Sequence

import numpy as np

from kvgrove import _core, system
from kvgrove.backends.base import page_runs
from kvgrove.backends.cpu.panels import whole_panels
from kvgrove.backends.cpu.pool import Pool
from kvgrove.batch import EMPTY_PAGE_BYTES, PAGE_SIZE, Paged, StateLayout


class CpuPages:
    """Room for `memory` bytes of pages, for the layers of `part`. See `Pages`."""

    def __init__(
        self,
        program: _core.Program,
        workers: _core.Workers,
        part: StateLayout,
        memory: int,
        huge: bool,
    ) -> None:
        self._program, self._workers, self._part = program, workers, part
        # The int16 family's scales are not counted, so `memory` holds as many tokens on every CPU.
        paged = [each for each in part.layers if isinstance(each, Paged)]
        size = 4 * PAGE_SIZE * sum(kv.heads * whole_panels(kv.head_dim) for kv in paged)
        self.page_bytes = size or EMPTY_PAGE_BYTES
        numbers = program.window_page_size if part.window else program.page_size
        self.pool = Pool(max(1, memory // self.page_bytes), numbers, np.uint16, huge)

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        if not copies or not self._part.bytes_per_token:
            return
        pairs = np.array(copies, np.int32)
        if system.Reservation.needs_commit:
            self.pool.commit(int(pairs.max()))
        self._workers.copy_pages(self.pool.entries, pairs)

    def copy_page(self, source: int, target: int) -> None:
        self.copy_pages([(source, target)])

    def read_state(self, pages: Sequence[int], positions: range) -> memoryview:
        state = np.empty(len(positions) * self._part.bytes_per_token // 2, np.uint16)
        for first, stop in page_runs(positions):
            page, at = self.pool.entries[pages[first // PAGE_SIZE]], first - positions.start
            self._program.read_slots(
                page, first % PAGE_SIZE, state, at, stop - first, self._part.window > 0
            )
        return state.view(np.uint8).data

    def write_state(
        self, pages: Sequence[int], positions: range, state: memoryview, start: int
    ) -> None:
        values = np.require(np.frombuffer(state, np.uint16), requirements="A")
        if system.Reservation.needs_commit:
            self.pool.commit(max(pages, default=-1))
        for first, stop in page_runs(positions):
            page = self.pool.entries[pages[first // PAGE_SIZE]]
            self._program.write_slots(
                page, first % PAGE_SIZE, values, first - start, stop - first, self._part.window > 0
            )

    def release_pages(self, pages: Iterable[int]) -> None:
        self.pool.release(pages)
