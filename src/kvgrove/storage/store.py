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

    def __init__(self, tier: Tier, description: str, bytes_per_token: int) -> None:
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

    def match(self, chain: Sequence[Block]) -> Future[list[Block]]:
        """See `Tier.match`."""
        return self._submit("read", lambda: self._tier.match(chain), [])

    def get(self, blocks: Sequence[Block]) -> Future[list[memoryview]]:
        """The state of `blocks`, up to the first that is missing or damaged."""
        return self._submit("read", lambda: self._get(blocks), [])

    def put(self, chain: Sequence[Block], states: Sequence[tuple[Block, memoryview]]) -> None:
        """Mark `chain` as used, and store blocks of it. Waits only if the tier is far behind.

        For one thread only.
        """

        def write() -> None:
            self._tier.write(chain, {block.key: seal(block, state) for block, state in states})

        size = sum(state.nbytes for _, state in states)
        self._backlog.append((self._submit("write", write, None), size))
        self._backlog_bytes += size
        while self._backlog and (
            self._backlog[0][0].done() or self._backlog_bytes - size > _BACKLOG_BYTES
        ):
            oldest, freed = self._backlog.popleft()
            oldest.result()
            self._backlog_bytes -= freed

    def close(self) -> None:
        """Wait for all that is still to be written."""
        self._worker.submit(self._tier.close).result()

    def _get(self, blocks: Sequence[Block]) -> list[memoryview]:
        # Damage seldom comes alone, so go on after the first bad block: all are then rewritten.
        states = [self._read(block) for block in blocks]
        good = next((i for i, state in enumerate(states) if state is None), len(states))
        return [state for state in states[:good] if state is not None]

    def _read(self, block: Block) -> memoryview | None:
        record = self._tier.read(block, record_size(block.count * self._bytes_per_token))
        state = None if record is None else unseal(block, record)
        if state is None:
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
            self._paused_until[kind] = time.monotonic() + _RETRY_SECONDS
            self._warn(kind, error)
            return miss

    def _paused(self, kind: str) -> bool:
        return time.monotonic() < self._paused_until[kind]

    def _warn(self, kind: str, error: Exception) -> None:
        if self._warned:
            return
        self._warned = True
        message = (
            f"cannot {kind} {self._description} ({error}). Results are not affected, but prefixes "
            "will be computed again. Free some space, fix its permissions, or choose another."
        )
        with contextlib.suppress(RuntimeWarning):  # Raised under -W error, with nobody to catch it.
            warnings.warn(message, RuntimeWarning, stacklevel=1)
