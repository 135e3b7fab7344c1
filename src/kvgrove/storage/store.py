"""A tier as the runtime sees it: on the I/O thread, checked, and a miss whenever it fails."""

import contextlib
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from kvgrove.storage.blocks import Block, record_size, seal, unseal
from kvgrove.storage.tier import Tier
from kvgrove.storage.worker import Worker

T = TypeVar("T")

_BACKLOG_BYTES = 256 << 20
_RETRY_SECONDS = 60.0


class Store:
    """Calls take effect in order, so a lookup sees every earlier `put`. No future ever fails."""

    _REMEDY = "Free some space, fix its permissions, or choose another."

    def __init__(self, tier: Tier, description: str, bytes_per_token: int) -> None:
        self.failures = {"read": 0, "write": 0, "damaged": 0}
        self._tier = tier
        self._description = description
        self._bytes_per_token = bytes_per_token
        self._worker = Worker()
        self._backlog: deque[tuple[Future[None], int]] = deque()
        self._backlog_bytes = 0
        self._paused_until = {"read": 0.0, "write": 0.0}
        self._warned = False

    @property
    def accepts_writes(self) -> bool:
        """False for a while after a write failed, so that nobody copies state in vain."""
        return not self._paused("write")

    @property
    def patience(self) -> float | None:
        """The seconds that the answer to a lookup is worth waiting for, if there is a limit."""
        return None

    def match(self, chain: Sequence[Block]) -> Future[list[Block] | None]:
        """See `Tier.match`. None if the tier could not say."""
        return self._submit("read", lambda: self._tier.match(chain), None)

    def get(self, blocks: Sequence[Block]) -> Future[list[memoryview]]:
        """The state of `blocks`, up to the first that is missing or damaged."""
        return self._submit("read", lambda: self._get(blocks), [])

    def put(
        self, chain: Sequence[Block], states: Sequence[tuple[Block, memoryview]]
    ) -> Future[None]:
        """Mark `chain` as used, and store blocks of it. For one thread only."""
        written = self._submit("write", lambda: self._write(chain, states), None)
        size = sum(state.nbytes for _, state in states)
        self._backlog.append((written, size))
        self._backlog_bytes += size
        self._limit_backlog(size)
        return written

    def close(self) -> None:
        """Wait for all that is still to be written."""
        self._worker.submit(self._tier.close).result()

    def _limit_backlog(self, newest: int) -> None:
        """Waits if the tier is far behind."""
        while self._is_behind(beside=newest):
            self._backlog[0][0].result()

    def _is_behind(self, beside: int = 0) -> bool:
        while self._backlog and self._backlog[0][0].done():
            self._backlog_bytes -= self._backlog.popleft()[1]
        return self._backlog_bytes - beside > _BACKLOG_BYTES

    def _write(self, chain: Sequence[Block], states: Sequence[tuple[Block, memoryview]]) -> None:
        self._tier.write(chain, {block.key: seal(block, state) for block, state in states})

    def _get(self, blocks: Sequence[Block]) -> list[memoryview]:
        sizes = [record_size(block.count * self._bytes_per_token) for block in blocks]
        records = self._tier.read(blocks, sizes)
        # Damage seldom comes alone, so go on after the first bad block: all are then rewritten.
        states = list(map(self._open, blocks, sizes, records))
        good = next((i for i, state in enumerate(states) if state is None), len(states))
        return [state for state in states[:good] if state is not None]

    def _open(self, block: Block, size: int, record: bytes | None) -> memoryview | None:
        state = unseal(block, record) if record and len(record) == size else None
        if state is None:
            self.failures["damaged"] += record is not None
            self._attempt("write", lambda: self._tier.discard(block), None)
        return state

    def _submit(self, kind: str, action: Callable[[], T], miss: T) -> Future[T]:
        return self._worker.submit(lambda: self._attempt(kind, action, miss))

    def _attempt(self, kind: str, action: Callable[[], T], miss: T) -> T:
        if self._paused(kind):
            return miss
        try:
            return action()
        except Exception as error:  # Whatever went wrong, the state can be computed again.
            self._pause(kind, error)
            self._warn(kind, error)
            self.failures[kind] += 1
            return miss

    def _pause(self, kind: str, error: Exception) -> None:
        self._paused_until[kind] = time.monotonic() + _RETRY_SECONDS

    def _paused(self, kind: str) -> bool:
        return time.monotonic() < self._paused_until[kind]

    def _warn(self, kind: str, error: Exception) -> None:
        if self._warned:
            return
        self._warned = True
        message = (
            f"cannot {kind} {self._description} ({error}). Results are not affected, but prefixes "
            f"will be computed again. {self._REMEDY}"
        )
        with contextlib.suppress(RuntimeWarning):  # Raised under -W error, with nobody to catch it.
            warnings.warn(message, RuntimeWarning, stacklevel=1)
