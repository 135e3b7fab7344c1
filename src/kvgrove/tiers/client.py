"""A tier as the runtime sees it: on the I/O thread, checked, and a miss if it fails or is slow."""

import contextlib
import errno
import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

from kvgrove.tiers.blocks import Block, matched_tokens, record_size, seal, unseal
from kvgrove.tiers.tier import Locked, Tier, Write
from kvgrove.tiers.worker import Worker, in_background

T = TypeVar("T")

_BACKLOG_BYTES = 256 << 20
_BLOCK_OBJECT_BYTES = 400  # What a put holds for each block of its chain.
_BATCH_BYTES = 1 << 20  # Small puts go to the tier together, so that they share a transaction.
_BYTES_PER_TIMEOUT = 8 << 20
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 10.0
_LAGGING_SECONDS = 0.05
_STUCK_TIMEOUTS = 5  # Closing does not wait for a call that has taken so many.


class Found(NamedTuple):
    """What a tier has of a sequence."""

    blocks: Sequence[Block] = ()  # See `Tier.match`.
    tokens: int = 0  # How many leading tokens they hold.
    snapshots: Sequence[Block] = ()  # Within those tokens, by rising position.


class _Put(NamedTuple):
    chain: Sequence[Block]
    states: Sequence[tuple[Block, memoryview]]
    size: int
    written: Future[bool]


class TierClient:
    """Runs a tier's calls on the I/O thread, and says whether they are worth making.

    A lookup sees every earlier `put`. No future ever fails, and only `drain` and `close` wait.
    """

    def __init__(self, tier: Tier, description: str, timeout: float) -> None:
        self.failures = {"read": 0, "write": 0, "damaged": 0, "late": 0}
        self.failed_at = -math.inf  # What the tier held before then may be gone.
        self._tier = tier
        self._description = description
        self._timeout = timeout
        self._worker = Worker(chore=lambda: not self._closed and self._shrink())
        self._puts: deque[_Put] = deque()
        self._put_bytes = self._done_bytes = 0  # Each is raised by one thread only.
        self._pauses = {"read": 0.0, "write": 0.0}  # The last one's length, or 0 after a success.
        self._paused_until = dict(self._pauses)
        self._overdue: Future[Any] | None = None
        self._busy_since = math.inf
        self._locked = self._lagging = self._warned = self._closed = False

    @property
    def is_available(self) -> bool:
        """False while it is locked, pauses after a failure, or owes an answer that is overdue."""
        is_stalled = self._overdue is not None and not self._overdue.done()
        return not (self._locked or is_stalled or self._paused("read"))

    @property
    def accepts_writes(self) -> bool:
        """False while it is far behind. After a failure it takes one put at a time, as a trial."""
        room = 0 if self._pauses["write"] else _BACKLOG_BYTES
        return self.backlog_bytes <= room and not self._paused("write")

    @property
    def backlog_bytes(self) -> int:
        return self._put_bytes - self._done_bytes

    def patience(self, size: int = 0) -> float:
        """The seconds to wait for a lookup, or for a read of `size` bytes.

        Short after a slow lookup, so that a slow tier delays one request and not each.
        """
        if self._lagging and not size:
            return min(_LAGGING_SECONDS, self._timeout)
        return self._timeout * (1 + size / _BYTES_PER_TIMEOUT)

    def give_up(self, call: Future[Any]) -> None:
        """Note that a request went on without the answer to `call`."""
        self.failures["late"] += 1
        if self.is_available:
            self._lagging, self._overdue = True, call

    def match(self, chain: Sequence[Block], snapshots: bool = False) -> Future[Found | None]:
        """Look up `chain`, and with `snapshots` those too. None if the tier could not say."""
        asked_at = time.monotonic()

        def look_up() -> Found | None:
            blocks = self._tier.match(chain)
            tokens, kept = matched_tokens(chain, blocks), []
            if snapshots and blocks:
                ends = [block.snapshot(min(block.stop, tokens)) for block in chain[: len(blocks)]]
                kept = sorted(self._tier.starts_of(ends), key=lambda block: block.stop)
            self._lagging = time.monotonic() - asked_at > self._timeout / 2
            self._pauses["read"] = 0
            return Found(blocks, tokens, kept)

        return self._worker.submit(lambda: self._attempt("read", look_up, None))

    def get(self, blocks: Sequence[Block], sizes: Sequence[int]) -> Future[list[memoryview]]:
        """The state of `blocks`, of these `sizes`, up to the first that is missing or damaged."""
        return self._worker.submit(
            lambda: self._attempt("read", lambda: self._get(blocks, sizes), [])
        )

    def put(
        self, chain: Sequence[Block], states: Sequence[tuple[Block, memoryview]]
    ) -> Future[bool]:
        """Mark `chain` as used, and store blocks of it. Says if it worked. For one thread only."""
        size = sum(state.nbytes for _, state in states) + len(chain) * _BLOCK_OBJECT_BYTES
        put = _Put(chain, states, size, Future())
        self._put_bytes += size
        self._puts.append(put)
        self._worker.submit(self._write_batch)
        return put.written

    def resume(self) -> None:
        """End the pause after a failure now."""
        self._paused_until = dict.fromkeys(self._paused_until, 0.0)

    def drain(self) -> bool:
        """Wait for all calls so far while the tier moves on. False if it is stuck or locked."""
        drained = self._worker.submit(lambda: None)
        while not wait([drained], _LAGGING_SECONDS).done:
            timeouts = 1 if self._locked else _STUCK_TIMEOUTS
            if time.monotonic() - self._busy_since > timeouts * self._timeout:
                return False
        return True

    def close(self) -> None:
        """Finish writing. A tier that is too large shrinks for a moment, and goes on next time."""

        def finish() -> None:
            deadline = time.monotonic() + self._timeout / 4
            while self._shrink() and time.monotonic() < deadline:
                pass
            self._tier.close()

        self._closed = True
        self._worker.submit(finish)
        self.drain()

    def _shrink(self) -> bool:
        return self._attempt("write", self._tier.shrink, False)

    def _write_batch(self) -> None:
        batch, size = [], 0
        while self._puts and size < _BATCH_BYTES:
            batch.append(self._puts.popleft())
            size += batch[-1].size
        written = bool(batch) and self._attempt("write", lambda: self._write(batch), False)
        self._done_bytes += size
        for put in batch:
            put.written.set_result(written)

    def _write(self, puts: Sequence[_Put]) -> bool:
        self._tier.write(
            [Write(put.chain, {b.key: seal(b, state) for b, state in put.states}) for put in puts]
        )
        if any(put.states for put in puts):  # A full tier still lets blocks be marked as used.
            self._pauses["write"] = 0
            self._warned = False
        return True

    def _get(self, blocks: Sequence[Block], sizes: Sequence[int]) -> list[memoryview]:
        sizes = list(map(record_size, sizes))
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

    def _attempt(self, kind: str, action: Callable[[], T], miss: T) -> T:
        if self._paused(kind):
            return miss
        self._busy_since = time.monotonic()
        try:
            return self._when_unlocked(kind, action)
        except Exception as error:  # Whatever went wrong, the state can be computed again.
            self._pause(kind, error)
            self._warn(kind, error)
            self.failures[kind] += 1
            return miss
        finally:
            self._locked, self._busy_since = False, math.inf

    def _when_unlocked(self, kind: str, action: Callable[[], T]) -> T:
        """Try until the lock is free, so that no write is lost. Requests do not wait meanwhile."""
        while True:
            try:
                return action()
            except Locked as error:
                self._locked = True
                if time.monotonic() - self._busy_since > self._timeout:
                    self._warn(kind, error)
                    if self._closed or not in_background():
                        raise

    def _pause(self, kind: str, error: Exception) -> None:
        """Leave the tier alone, for longer each time. One that refuses writes is still read."""
        self.failed_at = time.monotonic()
        pause = min(max(2 * self._pauses[kind], _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        self._pauses[kind], until = pause, self.failed_at + pause
        self._paused_until["write"] = max(self._paused_until["write"], until)
        if kind == "read" or isinstance(error, ConnectionError | TimeoutError | Locked):
            self._paused_until["read"] = until
        self._lagging |= isinstance(error, TimeoutError)

    def _paused(self, kind: str) -> bool:
        return time.monotonic() < self._paused_until[kind]

    def _warn(self, kind: str, error: Exception) -> None:
        if self._warned:
            return
        self._warned = True
        message = (
            f"cannot {kind} {self._description} ({error}). Results are not affected, but prefixes "
            f"will be computed again. {_remedy(error)}"
        )
        with contextlib.suppress(RuntimeWarning):  # Raised under -W error, with nobody to catch it.
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _remedy(error: Exception) -> str:
    if isinstance(error, Locked):
        return "Resume or end that process, which may have been suspended with Ctrl-Z."
    match getattr(error, "errno", None):
        case errno.ENOSPC | errno.EDQUOT | errno.EFBIG:
            return "Free some space, as with `kvgrove cache prune --all`, or set a smaller `disk`."
        case errno.EACCES | errno.EPERM | errno.EROFS | errno.ENOTDIR | errno.EEXIST:
            return "Choose a folder of your own that you may write to."
    return "It will be tried again."
