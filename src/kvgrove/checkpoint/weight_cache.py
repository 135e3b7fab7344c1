"""Packed weights in a cache folder, which later loads map in place of reading the checkpoint.

A file is the packed bytes, a note in JSON, the note's length, and a BLAKE3 hash of all three. It is
never changed in place. Any failure here is a miss, and only costs time.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from kvgrove import system
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.checkpoint.stored import Checkpoint
from kvgrove.files import PRIVATE_FILE, open_regular

SUBFOLDER = "kvgrove-weights-v1"
SMALLEST = 16 << 20  # Fewer bytes are packed about as fast as a file is checked.

_NAME = re.compile(r"[0-9a-f]{64}(?:\.kvweights|\.[0-9a-f]{16}\.kvpart)")
_LENGTH_BYTES, _HASH_BYTES = 4, 32
_CHUNK = 8 << 20  # Large writes let the system keep the file in huge pages.


class WeightCache(NamedTuple):
    """A cache folder, and how many bytes of packed weights it may hold."""

    cache_dir: Path
    limit: int


class PackedFile:
    """The cached file of one checkpoint's packed weights.

    Each `form` of packing has a file of its own. A file with another `layout` is stale.
    """

    def __init__(self, cache: WeightCache, checkpoint: Checkpoint, form: str, layout: str) -> None:
        self._cache, self._checkpoint = cache, checkpoint
        self._stamps = checkpoint.file_stamps()
        name = digest(form, *map(os.path.realpath, self._stamps))
        self._path = cache.cache_dir / SUBFOLDER / f"{name}.kvweights"
        config = json.dumps(checkpoint.config, sort_keys=True, default=str)
        self._source = digest(layout, config, repr(list(self._stamps.values())))
        self._writer: threading.Thread | None = None

    def map(self, size: int, threads: int) -> NDArray[np.uint8] | None:
        """Return the `size` packed bytes, if the file is sound and its source is unchanged."""
        with contextlib.suppress(OSError, ValueError):
            system.check_owner(self._path.parent)
            whole = _map(self._path)
            note, length = _note_of(whole)
            if note.get("source") == self._source and length == size and _is_sound(whole, threads):
                self._checkpoint.assume_read(note["tensors"])
                with contextlib.suppress(OSError):
                    os.utime(self._path)  # The least recently used file goes first.
                return whole[:size]
        return None

    def write_in_background(self, packed: NDArray[np.uint8]) -> None:
        """Store what was just packed. The interpreter's exit waits for it."""
        if self._checkpoint.file_stamps() == self._stamps:  # Or it changed while it was read.
            model, tensors = str(self._checkpoint.path), self._checkpoint.tensor_digests()
            note = json.dumps({"model": model, "source": self._source, "tensors": tensors}).encode()
            self._writer = threading.Thread(
                target=self._write, args=(packed, note), name="kvgrove-weights", daemon=False
            )
            with contextlib.suppress(RuntimeError):  # The system has no thread left.
                self._writer.start()

    def wait(self) -> None:
        if self._writer is not None and self._writer.is_alive():
            self._writer.join()

    def _write(self, packed: NDArray[np.uint8], note: bytes) -> None:
        unfinished = self._path.with_suffix(f".{secrets.token_hex(8)}.kvpart")
        parts = [packed[at : at + _CHUNK].data for at in range(0, len(packed), _CHUNK)]
        parts.append(memoryview(note + len(note).to_bytes(_LENGTH_BYTES, "little")))
        with contextlib.suppress(OSError):
            if not self._make_room(sum(map(len, parts)) + _HASH_BYTES):
                return
            try:
                with open(unfinished, "xb", opener=partial(os.open, mode=PRIVATE_FILE)) as file:
                    system.try_lock(file)  # Shows that its writer lives.
                    checksum = blake3()
                    for part in parts:
                        checksum.update(part)
                        file.write(part)
                    file.write(checksum.digest())  # No fsync: the checksum shows a power cut.
                os.replace(unfinished, self._path)
            finally:
                unfinished.unlink(missing_ok=True)

    def _make_room(self, size: int) -> bool:
        """Remove old files to make room for `size` bytes, and return whether to write them.

        All files together stay within the limit, and within half of the disk's room for them.
        """
        cache_dir, folder = self._cache.cache_dir, self._path.parent
        system.make_private_folder(cache_dir)
        system.make_private_folder(folder)
        system.check_owner(folder)
        self._path.unlink(missing_ok=True)  # It is stale or damaged.
        prune(cache_dir, None)
        files = _files(cache_dir)
        if any(path.name.startswith(self._path.stem) for path, _ in files):
            return False  # Another process is writing the same.
        held = sum(status.st_size for _, status in files)
        limit = min(self._cache.limit, (shutil.disk_usage(folder).free + held) // 2)
        return size <= limit and prune(cache_dir, limit - size) <= limit - size


class PackedModel(NamedTuple):
    """A whole file of packed weights. `used` is a Unix time."""

    model: str
    bytes: int
    used: float


def list_models(cache_dir: Path) -> list[PackedModel]:
    """Describe a folder's packed weights, the most recently used first."""
    found = []
    for path, status in _files(cache_dir, ".kvweights"):
        model = "unknown"
        with contextlib.suppress(OSError, ValueError):
            model = str(_note_of(_map(path))[0].get("model"))
        found.append(PackedModel(model, status.st_size, status.st_mtime))
    return found


def check_files(cache_dir: Path) -> Iterator[tuple[Path, bool]]:
    """Read every whole file. Yields its path, and whether it is sound."""
    for path, status in _files(cache_dir, ".kvweights"):
        with contextlib.suppress(FileNotFoundError):
            yield path, status.st_size > 0 and _is_sound(_map(path), system.physical_cores())


def prune(cache_dir: Path, limit: int | None, unused_seconds: float | None = None) -> int:
    """Keep at most `limit` bytes, and nothing unused for that long. Returns the bytes left.

    What a killed writer left always goes. A process that has mapped a file keeps its bytes.
    """
    kept, oldest = 0, 0 if unused_seconds is None else time.time() - unused_seconds
    for path, status in _files(cache_dir):
        with contextlib.suppress(OSError):  # Windows keeps a file that is mapped.
            if path.suffix == ".kvpart":
                with open_regular(path) as file:
                    goes = system.try_lock(file)
            else:
                goes = limit is not None and kept + status.st_size > limit
                goes |= status.st_mtime < oldest
            if goes:
                path.unlink(missing_ok=True)
                continue
        kept += status.st_size
    return kept


def _files(cache_dir: Path, suffix: str = "") -> list[tuple[Path, os.stat_result]]:
    """Our own files, the most recently used first."""
    folder, found = cache_dir / SUBFOLDER, []
    for name in os.listdir(folder) if folder.is_dir() else ():
        if _NAME.fullmatch(name) and name.endswith(suffix):
            with contextlib.suppress(FileNotFoundError):
                found.append((folder / name, (folder / name).stat()))
    return sorted(found, key=lambda each: -each[1].st_mtime)


def _map(path: Path) -> NDArray[np.uint8]:
    with open_regular(path) as file:
        return np.frombuffer(system.map_file(file), np.uint8)


def _note_of(whole: NDArray[np.uint8]) -> tuple[Mapping[str, Any], int]:
    """The note, which is not checked yet, and how many bytes lie before it."""
    end = len(whole) - _HASH_BYTES - _LENGTH_BYTES
    length = int.from_bytes(whole[end : end + _LENGTH_BYTES].tobytes(), "little")
    if not 0 < length < min(end, 64 << 20) or whole[end - length] != ord("{"):
        raise ValueError("The file is damaged.")
    return json.loads(whole[end - length : end].tobytes()), end - length


def _is_sound(whole: NDArray[np.uint8], threads: int) -> bool:
    checksum = blake3(whole[:-_HASH_BYTES].data, max_threads=threads).digest()
    return checksum == whole[-_HASH_BYTES:].tobytes()
