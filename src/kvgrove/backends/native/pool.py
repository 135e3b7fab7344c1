"""The memory of the pages, and their layout as seen from outside the kernels."""

from collections.abc import Iterable
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from kvgrove import _core
from kvgrove.backends.native.memory import Region
from kvgrove.batch import PAGE_SIZE, KvShape

_PANEL = _core.PANEL_WIDTH


class Pool:
    """`pages` is [page, layer, head, keys or values, panels]; csrc/kernels.h has the panels."""

    def __init__(self, kv: KvShape, memory: int) -> None:
        self._kv = kv
        self._padded_dim = -(-kv.head_dim // _PANEL) * _PANEL
        self._pair = 2 if kv.dtype == "bf16" else 1
        self.page_bytes = kv.layers * kv.heads * 2 * PAGE_SIZE * self._padded_dim * 2
        count = max(1, memory // self.page_bytes)
        self._region = Region(count * self.page_bytes)
        self.values = self._region.bytes.view(np.uint16)
        self.pages = self.values.reshape(count, kv.layers, kv.heads, 2, -1)

    def read(self, page: int, first: int, out: NDArray[np.uint16]) -> None:
        slots = slice(first, first + out.shape[3])
        for side, view in enumerate(self._by_slot(page)):
            out[:, side] = self._flatten(view)[:, :, slots, : self._kv.head_dim]

    def write(self, page: int, first: int, state: NDArray[np.uint16]) -> None:
        slots = slice(first, first + state.shape[3])
        for side, view in enumerate(self._by_slot(page)):
            flat = state[:, side]
            if flat.shape[2:] != (PAGE_SIZE, self._padded_dim):
                flat = self._flatten(view).copy()
                flat[:, :, slots] = 0  # The padding of a key is multiplied, so it must be finite.
                flat[:, :, slots, : self._kv.head_dim] = state[:, side]
            view[...] = flat.reshape(view.shape)

    def release(self, pages: Iterable[int]) -> None:
        for _, run in groupby(enumerate(sorted(pages)), lambda pair: pair[1] - pair[0]):
            ids = [page for _, page in run]
            self._region.release(ids[0] * self.page_bytes, (ids[-1] + 1) * self.page_bytes)

    def _by_slot(self, page: int) -> tuple[NDArray[np.uint16], NDArray[np.uint16]]:
        """Views of keys and of values, whose axes run over layers, heads, slots and dimensions."""
        heads, pair = (self._kv.layers, self._kv.heads), self._pair
        keys = self.pages[page, :, :, 0].reshape(*heads, -1, PAGE_SIZE, pair)
        values = self.pages[page, :, :, 1].reshape(*heads, -1, PAGE_SIZE // pair, _PANEL, pair)
        return keys.transpose(0, 1, 3, 2, 4), values.transpose(0, 1, 3, 5, 2, 4)

    def _flatten(self, view: NDArray[np.uint16]) -> NDArray[np.uint16]:
        return view.reshape(self._kv.layers, self._kv.heads, PAGE_SIZE, self._padded_dim)
