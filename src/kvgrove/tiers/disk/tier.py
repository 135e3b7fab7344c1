"""The disk tier: block files and their index, in a folder that processes may share."""

import contextlib
import itertools
import sqlite3
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from kvgrove import system
from kvgrove.tiers.blocks import Block
from kvgrove.tiers.disk.folder import BlockFolder
from kvgrove.tiers.disk.index import Index, outside_cause
from kvgrove.tiers.tier import Locked, Write

T = TypeVar("T")

_LOCK_SECONDS = 0.1  # Far longer than another engine's transaction.
_SHRINK_SECONDS = 0.02


class DiskTier:
    """A `Tier` of at most `limit` bytes. It creates nothing until it has something to keep."""

    def __init__(
        self, cache_dir: Path, limit: int, model_name: str = "", lock_seconds: float = _LOCK_SECONDS
    ) -> None:
        self.folder = BlockFolder(cache_dir)
        self._limit = limit
        self._model_name = model_name
        self._lock_seconds = lock_seconds
        self._index: Index | None = None
        self._too_large = False

    def match(self, chain: Sequence[Block]) -> list[Block]:
        if not self.folder.exists():
            return []
        return self.with_index(lambda index: _match(index, chain))

    def starts_of(self, blocks: Sequence[Block]) -> list[Block]:
        return self.with_index(lambda index: index.starts_of(blocks))

    def read(self, blocks: Sequence[Block], sizes: Sequence[int]) -> list[bytes | None]:
        pairs = zip(blocks, sizes, strict=True)
        return [self.folder.read(block.key, size) for block, size in pairs]

    def write(self, writes: Sequence[Write]) -> None:
        """Write the files between two transactions, so that no process waits for our disk."""
        records = {key: record for write in writes for key, record in write.records.items()}
        if not self.folder.exists():
            if not records:
                return
            self.folder.create()
        if not (blocks := self.change(lambda index: self._reserve(index, writes))):
            return
        try:
            for block in blocks:
                self.folder.write(block.key, records[block.key])
            self.change(lambda index: _publish(index, blocks))
        except Locked:
            raise
        except OSError:
            with contextlib.suppress(OSError):
                for block in blocks:  # First: on a full disk, the index's journal needs their room.
                    self.folder.remove(block.key)
                self.change(lambda index: index.remove(block.key for block in blocks))
            raise

    def discard(self, block: Block) -> None:
        if self.folder.exists():
            self.change(lambda index: index.remove([block.key]))

    def shrink(self) -> bool:
        """Evict in a short transaction, so that others get their turn and a kill undoes little."""
        self._too_large = (
            self._too_large
            and self.folder.exists()
            and self.change(lambda index: index.evict(self._limit, _SHRINK_SECONDS))
        )
        return self._too_large

    def close(self) -> None:
        with _FORKS.held_off():
            if self._index is not None:
                self._index.close()
                self._index = None

    def change(self, action: Callable[[Index], T]) -> T:
        """Run `action` in a transaction."""

        def in_transaction(index: Index) -> T:
            with index.transaction():
                return action(index)

        return self.with_index(in_transaction)

    def with_index(self, action: Callable[[Index], T]) -> T:
        """Run `action`, once more on a new index if this one is damaged or was replaced."""
        with _FORKS.held_off():
            try:
                return action(self._current_index())
            except (sqlite3.Error, UnicodeError) as error:
                replaced = self._index is not None and not self._index.is_current()
                self.close()
                if not replaced:
                    if cause := outside_cause(error):
                        raise cause from error
                    Index.delete(self.folder)
            try:
                return action(self._current_index())
            except sqlite3.Error as error:
                raise outside_cause(error) or OSError(f"a new index fails: {error}") from error

    def _current_index(self) -> Index:
        if self._index is None or not self._index.is_current():
            self.close()
            self._index = Index(self.folder, self._lock_seconds)
        return self._index

    def _reserve(self, index: Index, writes: Sequence[Write]) -> list[Block]:
        """Mark the chains as used and make room. Returns the blocks that need a file."""
        before, first = index.bytes_used(), index.next_stamp()
        new = {
            block.key: block
            for stamp, write in enumerate(writes, first)
            for block in _add_rows(index, write, stamp)
        }
        if self._model_name:
            for fingerprint in {block.fingerprint for block in new.values()}:
                index.name_model(fingerprint, self._model_name)
        # Only as much as was added goes now. What was too much before is left to `shrink`.
        self._too_large = before > self._limit
        index.evict(max(before, self._limit))
        kept = index.present(list(new.values()), ready=False)
        return [block for key, block in new.items() if key in kept]


class _ForkGate:
    """Makes a fork wait until no thread is using an index.

    SQLite also keeps its locks in memory. A child would inherit one that nobody there lets go.
    """

    def __init__(self) -> None:
        self._idle = threading.Condition(threading.Lock())
        self._users = 0
        system.around_fork(self._shut, self._idle.release)

    @contextlib.contextmanager
    def held_off(self) -> Iterator[None]:
        with self._idle:
            self._users += 1
        try:
            yield
        finally:
            with self._idle:
                self._users -= 1
                self._idle.notify_all()

    def _shut(self) -> None:
        self._idle.acquire()
        self._idle.wait_for(lambda: not self._users)


_FORKS = _ForkGate()


def _match(index: Index, chain: Sequence[Block]) -> list[Block]:
    whole = index.present(chain, ready=True)
    found = list(itertools.takewhile(lambda block: block.key in whole, chain))
    if len(found) < len(chain) and (closest := index.closest(chain[len(found)])):
        found.append(closest)
    return found


def _add_rows(index: Index, write: Write, stamp: int) -> list[Block]:
    """Mark a chain as used, and list its new blocks as unfinished. Returns those."""
    chain, records = write
    closest = None if chain[-1].is_snapshot else index.closest(chain[-1])
    if closest is not None and closest.shared(chain[-1]) == chain[-1].count:
        chain = [*chain[:-1], closest]  # It holds all of these tokens, and perhaps more.
    listed = index.present(chain, ready=False)
    # A block after a gap could never be found.
    chain = list(itertools.takewhile(lambda b: b.key in listed or b.key in records, chain))
    offered = [block for block in chain if block.key in records]
    whole = index.present([block for block in offered if block.key in listed], ready=True)
    index.touch([block for block in chain if block.key in listed], stamp)
    new = [block for block in offered if block.key not in whole]
    for block in new:
        index.add(block, len(records[block.key]), stamp)
    return new


def _publish(index: Index, blocks: Sequence[Block]) -> None:
    index.mark_ready(blocks)
    kept = index.present(blocks, ready=True)
    # Another process may have evicted a row while its file was being written.
    index.remove(block.key for block in blocks if block.key not in kept)
    children = Counter(block.parent for block in blocks)
    for block in blocks:
        # A new parent has no children but these.
        if block.key in kept and (block.parent not in kept or children[block.parent] > 1):
            index.remove(index.redundant_beside(block))
