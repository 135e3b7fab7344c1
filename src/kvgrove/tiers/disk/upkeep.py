"""List, check and prune a cache folder. All of it is safe while engines use the folder."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from kvgrove.tiers.blocks import SNAPSHOT_FLAG, unseal
from kvgrove.tiers.disk.folder import BlockFolder
from kvgrove.tiers.disk.index import Index
from kvgrove.tiers.disk.tier import DiskTier
from kvgrove.tiers.tier import Locked

T = TypeVar("T")

_NANOSECONDS = 10**9
_JOURNAL_ROOM = 100 << 20
_LOCK_SECONDS = 10
_BATCH_SECONDS = 0.05
_BATCH_BLOCKS = 500
_ABANDONED_SECONDS = 60  # A block that is unfinished for this long lost its writer.


@dataclass(frozen=True)
class Holding:
    """Tokens in a cache folder: all those of a model, or one prefix. `used` is a Unix time."""

    model: str
    fingerprint: str
    tokens: int
    bytes: int
    used: float


@dataclass(frozen=True)
class Usage:
    blocks: int = 0
    bytes: int = 0


def usage(cache_dir: Path) -> Usage:
    return _with_index(cache_dir, _usage, Usage())


def list_models(cache_dir: Path) -> list[Holding]:
    """What each model has stored, the most recently used first."""
    query = """SELECT name, hex(fingerprint), sum(length(tokens) * (start < ?)) / 4, sum(bytes),
        max(used) FROM blocks LEFT JOIN models USING (fingerprint) WHERE ready
        GROUP BY fingerprint ORDER BY max(used) DESC"""
    return _holdings(cache_dir, query, SNAPSHOT_FLAG)


def list_prefixes(cache_dir: Path, limit: int) -> list[Holding]:
    """The most recently used sequences that no other continues. Sizes include what they share."""
    query = """SELECT name, hex(fingerprint), start + length(tokens) / 4,
            (WITH RECURSIVE path(parent, bytes) AS (
                SELECT leaf.parent, leaf.bytes
                UNION SELECT up.parent, up.bytes FROM path JOIN blocks up ON up.key = path.parent
            ) SELECT sum(bytes) FROM path), used
        FROM blocks leaf LEFT JOIN models USING (fingerprint)
        WHERE ready AND start < ?
            AND NOT EXISTS (SELECT 1 FROM blocks WHERE parent = leaf.key AND ready)
        ORDER BY used DESC LIMIT ?"""
    return _holdings(cache_dir, query, SNAPSHOT_FLAG, limit)


def check_blocks(cache_dir: Path) -> Iterator[tuple[bytes, bool]]:
    """Read every block file. Yields its key, and whether it is sound."""
    folder = BlockFolder(cache_dir)
    for key in sorted(folder.list_keys()) if folder.exists() else ():
        sound = False
        if found := folder.describe(key):
            record = folder.read(key, found[1].st_size)
            sound = record is not None and unseal(found[0], record) is not None
        if sound or Path(folder.file_of(key)).exists():  # Or else unfinished, or just evicted.
            yield key, sound


def repair(cache_dir: Path, damaged: list[bytes]) -> None:
    """Remove these blocks, and make the index agree with the files that remain."""

    def action(index: Index) -> None:
        with index.transaction():
            index.remove(damaged)
            _reconcile(index, BlockFolder(cache_dir))

    _with_index(cache_dir, action, None)


def prune(cache_dir: Path, limit: int | None, unused_seconds: float | None = None) -> Usage:
    """Keep at most `limit` bytes, and nothing unused for that long. Returns what is left."""

    def action(index: Index) -> Usage:
        if shutil.disk_usage(cache_dir).free < _JOURNAL_ROOM:
            index.journal_in_memory()
        with index.transaction():
            _reconcile(index, BlockFolder(cache_dir))
        # In many transactions, so that engines get their turn and a Ctrl-C undoes little.
        stamp = 0 if unused_seconds is None else _stamp_before(unused_seconds)
        more = True
        while more:
            with index.transaction():
                old = _keys(
                    index, "used < ? ORDER BY used, start DESC LIMIT ?", stamp, _BATCH_BLOCKS
                )
                index.remove(old)
                more = len(old) == _BATCH_BLOCKS
                more = more or (limit is not None and index.evict(limit, _BATCH_SECONDS))
                if not more:
                    index.forget_unused_models()
        return _usage(index)

    return _with_index(cache_dir, action, Usage())


def _reconcile(index: Index, folder: BlockFolder) -> None:
    """Drop rows without files, files without rows, and the leftovers of killed writers."""
    index.check()
    files, rows = set(folder.list_keys()), _keys(index, "1")
    abandoned = _keys(index, "NOT ready AND used < ?", _stamp_before(_ABANDONED_SECONDS))
    index.remove((files - rows) | (_keys(index, "ready") - files) | abandoned)
    index.recount()


def _keys(index: Index, condition: str, *values: object) -> set[bytes]:
    rows = index.select(f"SELECT CAST(key AS BLOB) FROM blocks WHERE {condition}", *values)
    return {key for (key,) in rows}


def _stamp_before(seconds: float) -> int:
    return int(max(0, time.time() - seconds) * _NANOSECONDS)


def _usage(index: Index) -> Usage:
    [(blocks,)] = index.select("SELECT count(*) FROM blocks WHERE ready")
    return Usage(blocks, index.bytes_used())


def _holdings(cache_dir: Path, query: str, *values: object) -> list[Holding]:
    def action(index: Index) -> list[Holding]:
        index.check()
        return [
            Holding(name or "unknown", fingerprint.lower(), tokens, size, used / _NANOSECONDS)
            for name, fingerprint, tokens, size, used in index.select(query, *values)
        ]

    return _with_index(cache_dir, action, [])


def _with_index(cache_dir: Path, action: Callable[[Index], T], empty: T) -> T:
    with closing(DiskTier(cache_dir, 0, lock_seconds=_LOCK_SECONDS)) as tier:
        try:
            return tier.with_index(action) if tier.folder.exists() else empty
        except Locked as error:
            raise Locked(f"{cache_dir}: {error}. Resume or end that process.") from None
