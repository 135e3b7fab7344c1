"""The pages of keys and values, on the model's device."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.batch import PAGE_SIZE, KvShape

_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}


class Pool:
    """A tensor of [slots, keys or values, heads, head_dim] per layer, which grows with use.

    It grows layer by layer, so there are never two copies of the whole. Call it in inference mode.
    """

    def __init__(self, kv: KvShape, memory: int, device: torch.device) -> None:
        self.page_bytes = kv.bytes_per_token * PAGE_SIZE
        self._most_pages = max(1, memory // self.page_bytes)
        empty = torch.empty((0, 2, kv.heads, kv.head_dim), dtype=_TYPES[kv.dtype], device=device)
        self.layers = [empty] * kv.layers
        self._capacity = 0
        self._used: set[int] = set()

    def prepare(self, pages: Iterable[int]) -> None:
        """Make room for pages that are about to be written."""
        pages = set(pages)
        needed = max(pages, default=-1) + 1
        if needed > self._capacity:
            self._resize(max(needed, min(self._capacity * 3 // 2, self._most_pages)))
        self._used |= pages

    def release(self, pages: Iterable[int]) -> None:
        """Only the free pages above the highest used one can be given back."""
        self._used.difference_update(pages)
        needed = max(self._used, default=-1) + 1
        if needed < self._capacity // 2 + 1:
            self._resize(needed)

    def store(self, layer: int, slots: torch.Tensor, state: torch.Tensor) -> None:
        """Values too large for the stored type saturate."""
        pages = self.layers[layer]
        if state.dtype != pages.dtype:
            largest = torch.finfo(pages.dtype).max
            state = state.clamp(-largest, largest).to(pages.dtype)
        pages.index_copy_(0, slots, state)

    def copy(self, source: int, target: int) -> None:
        self.prepare([target])
        for pages in self.layers:
            pages[_slots(target)] = pages[_slots(source)]

    def read(self, page: int, first: int, out: NDArray[np.uint16]) -> None:
        slots = _slots(page, first, out.shape[3])
        state = torch.stack([pages[slots] for pages in self.layers]).permute(0, 2, 3, 1, 4)
        out[...] = state.cpu().view(torch.int16).numpy().view(np.uint16)

    def write(self, page: int, first: int, state: NDArray[np.uint16]) -> None:
        self.prepare([page])
        bits = torch.from_numpy(state.transpose(0, 3, 1, 2, 4).copy().view(np.int16))
        moved = bits.view(self.layers[0].dtype).to(self.layers[0].device)
        for pages, part in zip(self.layers, moved, strict=True):
            pages[_slots(page, first, len(part))] = part

    def _resize(self, capacity: int) -> None:
        # If the device runs out of memory midway, every layer still holds this many pages.
        self._capacity = min(self._capacity, capacity)
        kept = self._capacity * PAGE_SIZE
        for index, old in enumerate(self.layers):
            new = old.new_empty((capacity * PAGE_SIZE, *old.shape[1:]))
            new[:kept] = old[:kept]
            self.layers[index] = new
        self._capacity = capacity


def _slots(page: int, first: int = 0, count: int = PAGE_SIZE) -> slice:
    return slice(page * PAGE_SIZE + first, page * PAGE_SIZE + first + count)
