"""An immutable sequence whose end can be read and replaced without copying the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

Part = TypeVar("Part", str, tuple[int, ...])


class Rope(Generic[Part]):
    """The first `kept` items of an `earlier` rope, and then `part`. Thread-safe."""

    __slots__ = ("_join", "_length", "_state")

    def __init__(
        self,
        part: Part,
        join: Callable[..., Part],
        earlier: Rope[Part] | None = None,
        kept: int = 0,
    ) -> None:
        self._join: Callable[..., Part] = join
        self._length = kept + len(part)
        # One attribute, so that `whole` can replace it while another thread reads.
        self._state: tuple[Rope[Part] | None, int, Part] = earlier, kept, part

    def __len__(self) -> int:
        return self._length

    def extended(self, part: Part, dropping: int = 0) -> Rope[Part]:
        """This without its last `dropping` items, and then `part`."""
        return Rope(part, self._join, self, self._length - dropping)

    def last(self, count: int) -> Part:
        start, stop = max(self._length - count, 0), self._length
        parts = []
        rope: Rope[Part] | None = self
        while rope is not None and stop > start:
            rope, kept, part = rope._state
            if stop > kept:
                parts.append(part[max(start - kept, 0) : stop - kept])
                stop = kept
        return self._join(*reversed(parts))

    def whole(self) -> Part:
        """Joined on the first call, after which the earlier ropes are let go."""
        earlier, _, part = self._state
        if earlier is not None:
            part = self.last(self._length)
            self._state = None, 0, part
        return part
