"""The one block of the card's memory that holds the pages and snapshots of all variants.

The block never moves, so captured graphs stay valid. Its entries have several sizes and may move:
kernels get their places with each step. The caller keeps the sum of the sizes within the block.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.backends.cuda.plan import PLACE_BYTES, Ints
from kvgrove.errors import Error


class Arena:
    """Gives out runs of units of `PLACE_BYTES`. It leaves the first `skipped` bytes unused."""

    def __init__(self, size: int, device: torch.device, skipped: int = 0) -> None:
        self._first = skipped // PLACE_BYTES
        self._units = self._first + size // PLACE_BYTES
        self.bytes = torch.empty(self._units * PLACE_BYTES, dtype=torch.uint8, device=device)
        self.pools: list[Pool] = []
        # Holes that are known. What has been released since is found when these run out.
        self._starts, self._ends = np.array([self._first]), np.array([self._units])

    def take(self, units: int) -> int:
        """The place of a free run. The caller must record it before it takes another."""
        if not (fits := self._ends - self._starts >= units).any():
            self._make_room(units)
            fits = self._ends - self._starts >= units
        hole = fits.argmax()
        self._starts[hole] += units
        return int(self._starts[hole]) - units

    def view(self, place: int, units: int) -> Tensor:
        return self.bytes[place * PLACE_BYTES : (place + units) * PLACE_BYTES]

    def _make_room(self, units: int) -> None:
        """Find all holes. If none is large enough, slide as few entries as possible together."""
        pools = list(self.pools)
        for pool in pools:
            pool.release(pool.free)
        numbers = [np.flatnonzero(pool.places >= 0) for pool in pools]
        owners = np.arange(len(pools)).repeat([*map(len, numbers)])
        places = np.concatenate([p.places[n] for p, n in zip(pools, numbers, strict=True)])
        order = places.argsort()
        entries, owners, places = np.concatenate(numbers)[order], owners[order], places[order]
        sizes = np.array([pool.units for pool in pools])[owners]
        # Hole i lies just before entry i.
        starts, ends = np.append(self._first, places + sizes), np.append(places, self._units)
        before = np.append(0, (ends - starts).cumsum())
        if before[-1] < units:
            raise Error("The card's arena is full, though `memory` has room. This is a bug.")
        lasts = before.searchsorted(before[:-1] + units) - 1
        first = int(np.where(lasts < len(starts), lasts - np.arange(len(lasts)), 1 << 62).argmin())
        for index in range(first, lasts[first]):
            pool, target = pools[owners[index]], int(starts[index])
            moved = self.view(int(ends[index]), pool.units)
            overlaps = ends[index] - target < pool.units
            self.view(target, pool.units).copy_(moved.clone() if overlaps else moved)
            pool.places[entries[index]] = ends[index] = target
            starts[index + 1] = target + pool.units
        self._starts, self._ends = starts[ends > starts], ends[ends > starts]


class Pool:
    """One backend's pages, or its snapshots, by their numbers. An entry gets a place when used."""

    def __init__(self, arena: Arena, size: int, zeroed: bool = False) -> None:
        self._zeroed = zeroed  # Whether a new entry starts as zeros.
        self.units = -(-size // PLACE_BYTES)
        self.places: NDArray[np.int64] = np.full(0, -1)
        self.free: Iterable[int] = ()  # The numbers that may be released at any time.
        self._arena = arena
        self.sources: set[int] = set()  # Of the copies that are being made.
        self.rescued: dict[int, Tensor] = {}  # Those of them that lost their place meanwhile.
        arena.pools.append(self)

    def place(self, numbers: Ints | Sequence[int]) -> None:
        """Give each of them a place, which may move any entry of the arena."""
        numbers = np.asarray(numbers, np.intp)
        if (missing := numbers.max(initial=-1) + 1 - len(self.places)) > 0:
            self.places = np.append(self.places, np.full(max(missing, len(self.places)), -1))
        for number in np.unique(numbers[self.places[numbers] < 0]).tolist():
            self.places[number] = self._arena.take(self.units)
            if self._zeroed:
                self.entry(number).zero_()

    def entry(self, number: int) -> Tensor:
        """Its bytes, until the next call of `place` on any pool."""
        return self._arena.view(int(self.places[number]), self.units)

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number < len(self.places) and self.places[number] >= 0:
                if number in self.sources:
                    self.rescued[number] = self.entry(number).clone()
                self.places[number] = -1

    def close(self) -> None:
        self._arena.pools.remove(self)


def copy_entries(copies: Sequence[tuple[Pool, Sequence[tuple[int, int]]]]) -> None:
    """In each pool, copy each source to its target, in order. A source may just have been freed."""
    for pool, pairs in copies:
        pool.sources = {source for source, _ in pairs}
    try:
        for pool, pairs in copies:
            pool.place([target for _, target in pairs])
            for source, target in pairs:
                rescued = pool.rescued.get(source)
                pool.entry(target).copy_(pool.entry(source) if rescued is None else rescued)
    finally:
        for pool, _ in copies:
            pool.sources, pool.rescued = set(), {}
