"""A store across a network, which nobody waits long for and which is soon tried again."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

from kvgrove.storage.blocks import Block
from kvgrove.storage.store import Store
from kvgrove.storage.tier import Tier
from kvgrove.storage.worker import Worker

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 10.0
_LAGGING_SECONDS = 0.05
_QUEUE_TIMEOUTS = 5  # For so many timeouts a call may stand in the queue, and closing may take.


class SharedStore(Store):
    """A `Store` that never makes its caller wait. What it cannot do in time, it drops."""

    _REMEDY = "It will be tried again."

    def __init__(self, tier: Tier, description: str, bytes_per_token: int, timeout: float) -> None:
        super().__init__(tier, description, bytes_per_token)
        self.failures["late"] = 0
        self.failed_at = -math.inf  # What it held before then may be gone.
        self._worker = Worker(daemon=True)  # At exit the engine closes, and that has a deadline.
        self._timeout = timeout
        self._pauses = dict.fromkeys(self._paused_until, _FIRST_PAUSE_SECONDS)
        self._lagging = False
        self._ends_at = math.inf

    @property
    def accepts_writes(self) -> bool:
        """Also False while it is far behind. For the thread that calls `put`."""
        return super().accepts_writes and not self._is_behind()

    @property
    def patience(self) -> float:
        """Short after a slow answer, so that a stalled store delays one request and not each."""
        return min(_LAGGING_SECONDS, self._timeout) if self._lagging else self._timeout

    def match(self, chain: Sequence[Block]) -> Future[list[Block] | None]:
        asked_at = time.monotonic()

        def look_up() -> list[Block]:
            found = self._tier.match(chain)
            self._lagging = time.monotonic() - asked_at > self._timeout / 2
            self._pauses["read"] = _FIRST_PAUSE_SECONDS
            return found

        return self._submit("read", look_up, None)

    def give_up(self) -> None:
        """Note that a request went on without the answer to its lookup."""
        self._lagging = True
        self.failures["late"] += 1

    def drain(self) -> bool:
        """Begin to close, and wait for all calls so far. False if the time for closing is up."""
        self._ends_at = min(self._ends_at, time.monotonic() + _QUEUE_TIMEOUTS * self._timeout)
        wait([self._worker.submit(lambda: None)], max(self._ends_at - time.monotonic(), 0))
        return time.monotonic() < self._ends_at

    def close(self) -> None:
        self._worker.submit(self._tier.close)
        self.drain()

    def _limit_backlog(self, newest: int) -> None:
        """`accepts_writes` does that."""

    def _write(self, chain: Sequence[Block], states: Sequence[tuple[Block, memoryview]]) -> None:
        super()._write(chain, states)
        if states:  # A full server still lets blocks be marked as used.
            self._pauses["write"] = _FIRST_PAUSE_SECONDS
            self._warned = False

    def _submit(self, kind: str, action: Callable[[], T], miss: T) -> Future[T]:
        stale_at = time.monotonic() + _QUEUE_TIMEOUTS * self._timeout

        def unless_stale() -> T:
            if time.monotonic() < min(stale_at, self._ends_at):
                return action()
            self.failures["late"] += 1
            return miss

        return super()._submit(kind, unless_stale, miss)

    def _pause(self, kind: str, error: Exception) -> None:
        """A server that refuses writes is still read. Any other failure pauses both."""
        self.failed_at = time.monotonic()
        until = self.failed_at + self._pauses[kind]
        self._pauses[kind] = min(2 * self._pauses[kind], _LONGEST_PAUSE_SECONDS)
        self._paused_until["write"] = max(self._paused_until["write"], until)
        if kind == "read" or isinstance(error, ConnectionError | TimeoutError):
            self._paused_until["read"] = until
        self._lagging |= isinstance(error, TimeoutError)
