"""The SQLite index of a cache folder: which blocks it has, their sizes, and their last use.

The index is only a guide. Records are checked when read, and a lost index is made again from the
files. So it is never synced, and it uses a rollback journal: WAL fails on network file systems.
"""

import errno
import math
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kvgrove.files import PRIVATE_FILE
from kvgrove.tiers.blocks import Block
from kvgrove.tiers.disk.folder import BlockFolder
from kvgrove.tiers.tier import Locked

_FILE_NAME = "index.sqlite"
_EVICTED_AT_ONCE = 16
_KEYS_PER_STATEMENT = 500
_ALLOCATION_BYTES = 4096

# A row is added before its file and deleted after it, so a kill leaves no file uncounted.
# `ready` says that the file is whole. A parent's `used` is never older than its child's.
_SCHEMA = (
    """CREATE TABLE blocks (
        key BLOB PRIMARY KEY, fingerprint BLOB NOT NULL, parent BLOB NOT NULL,
        start INTEGER NOT NULL, tokens BLOB NOT NULL, bytes INTEGER NOT NULL,
        used INTEGER NOT NULL, ready INTEGER NOT NULL) WITHOUT ROWID""",
    "CREATE INDEX siblings ON blocks (parent, tokens)",
    "CREATE INDEX eviction ON blocks (used, start DESC)",
    "CREATE TABLE models (fingerprint BLOB PRIMARY KEY, name TEXT NOT NULL) WITHOUT ROWID",
    "CREATE TABLE total (bytes INTEGER NOT NULL)",
    "INSERT INTO total VALUES (0)",
    """CREATE TRIGGER added AFTER INSERT ON blocks
        BEGIN UPDATE total SET bytes = bytes + new.bytes; END""",
    """CREATE TRIGGER removed AFTER DELETE ON blocks
        BEGIN UPDATE total SET bytes = bytes - old.bytes; END""",
    "PRAGMA user_version = 1",
)

# SQLite's words for trouble around the file. Python has its error codes only from 3.11 on.
_OUTSIDE_TROUBLE = {
    "disk is full": errno.ENOSPC,
    "disk I/O": errno.EIO,
    "readonly": errno.EACCES,
    "unable to open": errno.EACCES,
}


def outside_cause(error: Exception) -> OSError | None:
    """The lock or the disk that made the index fail. None means that its file is damaged."""
    if "is locked" in str(error):
        return Locked("another process has locked its index")
    numbers = (number for words, number in _OUTSIDE_TROUBLE.items() if words in str(error))
    return next((OSError(number, f"its index fails: {error}") for number in numbers), None)


class Index:
    """One connection. Changes belong inside `transaction`."""

    def __init__(self, folder: BlockFolder, lock_seconds: float) -> None:
        self._folder = folder
        self._path = folder.path / _FILE_NAME
        self._db = sqlite3.connect(
            self._path, timeout=lock_seconds, isolation_level=None, check_same_thread=False
        )
        try:
            self._inode = self._path.stat().st_ino
            self._db.execute("PRAGMA synchronous = OFF")
            self._db.execute("PRAGMA secure_delete = ON")  # The rows are users' prompts.
            self._db.execute("PRAGMA temp_store = MEMORY")  # Or a full TMPDIR would stop it.
            if not self._number("PRAGMA user_version"):
                self._create()
        except BaseException:
            self._db.close()
            raise

    @staticmethod
    def delete(folder: BlockFolder) -> None:
        for name in (f"{_FILE_NAME}-journal", _FILE_NAME):
            (folder.path / name).unlink(missing_ok=True)

    def close(self) -> None:
        self._db.close()

    def is_current(self) -> bool:
        """False once the file was deleted or replaced, by another process or by the user."""
        try:
            return self._path.stat().st_ino == self._inode
        except FileNotFoundError:
            return False

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    def journal_in_memory(self) -> None:
        """Lets this connection delete on a full disk. A kill may then damage the index."""
        self._db.execute("PRAGMA journal_mode = MEMORY")

    def select(self, query: str, *values: object) -> list[Any]:
        return self._db.execute(query, values).fetchall()

    def present(self, blocks: Sequence[Block], *, ready: bool) -> set[bytes]:
        """The keys of `blocks` that have a row, or with `ready`, a whole file."""
        # One row for all: Python gives up the GIL for each, and may wait 5 ms to get it back.
        query = f"SELECT group_concat(hex(key), ' ') FROM blocks WHERE ready >= {ready:d} AND"
        rows = self._for_keys(query, [block.key for block in blocks])
        return {bytes.fromhex(key) for (keys,) in rows for key in (keys or "").split()}

    def closest(self, block: Block) -> Block | None:
        """The stored sibling that shares the longest start with `block`, if any shares a token."""
        siblings = "SELECT CAST(tokens AS BLOB) FROM blocks WHERE parent = ? AND ready AND tokens"
        neighbours = self.select(
            f"SELECT ({siblings} >= ? ORDER BY tokens LIMIT 1),"
            f" ({siblings} < ? ORDER BY tokens DESC LIMIT 1)",
            *(block.parent, block.packed) * 2,  # Python 3.12.3 warns of numbered placeholders.
        )[0]
        found = (block.sibling(packed) for packed in neighbours if packed and len(packed) % 4 == 0)
        best = max(found, key=block.shared, default=None)
        return best if best is not None and block.shared(best) else None

    def starts_of(self, blocks: Sequence[Block]) -> list[Block]:
        """See `Tier.starts_of`. No two of `blocks` are siblings."""
        by_parent = {block.parent: block for block in blocks}
        query = "SELECT parent, tokens FROM blocks WHERE ready AND"
        rows = self._for_keys(query, list(by_parent), "parent")
        return [
            by_parent[parent].sibling(packed)
            for parent, packed in rows
            if parent in by_parent and by_parent[parent].begins_with(packed)
        ]

    def redundant_beside(self, block: Block) -> list[bytes]:
        """The keys of the listed siblings that `block` makes redundant."""
        shorter = block.shorter()
        query = "SELECT CAST(key AS BLOB) FROM blocks WHERE parent = ? AND tokens IN"
        rows = self.select(f"{query} ({','.join('?' * len(shorter))})", block.parent, *shorter)
        return [key for (key,) in rows]

    def next_stamp(self) -> int:
        """Nanoseconds since 1970, but later than every use so far, even if the clock went back."""
        return max(time.time_ns(), self._number("SELECT max(used) FROM blocks") + 1)

    def touch(self, blocks: Sequence[Block], stamp: int) -> None:
        self._for_keys(f"UPDATE blocks SET used = {stamp:d} WHERE", [b.key for b in blocks])

    def add(self, block: Block, size: int, stamp: int, *, ready: bool = False) -> None:
        charged = size + -size % _ALLOCATION_BYTES
        identity = (block.key, block.fingerprint, block.parent, block.stored_start, block.packed)
        self._db.execute(
            "INSERT OR IGNORE INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (*identity, charged, stamp, ready),
        )

    def mark_ready(self, blocks: Sequence[Block]) -> None:
        self._for_keys("UPDATE blocks SET ready = 1 WHERE", [block.key for block in blocks])

    def name_model(self, fingerprint: bytes, name: str) -> None:
        printable = name.encode(errors="replace").decode()
        self._db.execute("INSERT OR IGNORE INTO models VALUES (?, ?)", (fingerprint, printable))

    def remove(self, keys: Iterable[bytes]) -> None:
        """Delete the files, then their rows."""
        keys = list(keys)
        for key in keys:
            self._folder.remove(key)
        self._for_keys("DELETE FROM blocks WHERE", keys)

    def bytes_used(self) -> int:
        """The block files, each rounded up as a file system does, and the index itself."""
        return self._number(
            "SELECT bytes + (page_count - freelist_count) * page_size"
            " FROM total, pragma_page_count, pragma_freelist_count, pragma_page_size"
        )

    def evict(self, limit: int, seconds: float = math.inf) -> bool:
        """Remove the least recently used blocks, last tokens first, until `limit` is kept.

        Returns True if it stopped after `seconds` with more to do.
        """
        deadline = time.monotonic() + seconds
        while (excess := self.bytes_used() - limit) > 0:
            oldest = self.select(
                "SELECT CAST(key AS BLOB), CAST(bytes AS INTEGER) FROM blocks"
                " ORDER BY used, start DESC LIMIT ?",
                min(excess // _ALLOCATION_BYTES + 1, _EVICTED_AT_ONCE),
            )
            if not oldest:
                self.recount()
                break
            while sum(size or 0 for _, size in oldest[:-1]) >= excess:
                oldest.pop()
            changes = self._db.total_changes
            self.remove(key for key, _ in oldest)
            if self._db.total_changes == changes:
                raise sqlite3.DatabaseError("a row is listed that cannot be deleted")
            if time.monotonic() > deadline:
                return True
        return False

    def check(self) -> None:
        """Read the whole index, and raise if it is damaged."""
        mistyped = """SELECT count(*) FROM blocks WHERE typeof(key) || typeof(tokens)
            || typeof(start) || typeof(bytes) || typeof(used) != 'blobblobintegerintegerinteger'"""
        if self.select("PRAGMA integrity_check(1)") != [("ok",)] or self._number(mistyped):
            raise sqlite3.DatabaseError("the index fails its integrity check")

    def recount(self) -> None:
        self._db.execute("UPDATE total SET bytes = (SELECT coalesce(sum(bytes), 0) FROM blocks)")

    def forget_unused_models(self) -> None:
        self._db.execute(
            "DELETE FROM models WHERE fingerprint NOT IN (SELECT fingerprint FROM blocks)"
        )

    def _create(self) -> None:
        """Make the tables, and list the files that an earlier index knew."""
        if not self._number("PRAGMA page_count"):
            self._db.execute("PRAGMA auto_vacuum = FULL")  # The file shrinks with the cache.
        os.chmod(self._path, PRIVATE_FILE)
        with self.transaction():
            if self._number("PRAGMA user_version"):
                return  # Another process came first.
            for statement in _SCHEMA:
                self._db.execute(statement)
            stamp = time.time_ns()
            for key in self._folder.list_keys():
                if found := self._folder.describe(key):
                    self.add(found[0], found[1].st_size, stamp, ready=True)
                else:
                    self._folder.remove(key)

    def _number(self, query: str) -> int:
        rows = self.select(query)
        value = (rows[0][0] or 0) if rows else None
        if not isinstance(value, int) or not 0 <= value < (1 << 63) - 1:
            raise sqlite3.DatabaseError(f"the index holds a wrong number: {value!r}")
        return value

    def _for_keys(self, statement: str, keys: Sequence[bytes], column: str = "key") -> list[Any]:
        rows = []
        for start in range(0, len(keys), _KEYS_PER_STATEMENT):
            some = keys[start : start + _KEYS_PER_STATEMENT]
            rows += self.select(f"{statement} {column} IN ({','.join('?' * len(some))})", *some)
        return rows
