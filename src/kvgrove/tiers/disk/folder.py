"""The block files of a cache folder. No file with another kind of name is ever touched."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from kvgrove import system
from kvgrove.files import PRIVATE_FILE, open_regular
from kvgrove.tiers.blocks import HEAD_BYTES, Block, block_in

# A later format takes a folder beside this one, so that releases can share a `cache_dir`.
SUBFOLDER = "kvgrove-v1"

_WHOLE = ".kvblock"
_UNFINISHED = ".kvpart"
_NAME = re.compile(r"([0-9a-f]{64})\.kv(?:block|part)")
# Windows refuses to replace or delete a file that is open, and to open one that is being deleted.
_OUT_OF_REACH = (FileNotFoundError, PermissionError)


class BlockFolder:
    """One file per block, named by its key."""

    def __init__(self, cache_dir: Path) -> None:
        self.path = cache_dir / SUBFOLDER

    def create(self) -> None:
        system.make_private_folder(self.path.parent)
        system.make_private_folder(self.path)

    def exists(self) -> bool:
        """Whether it is there. Raises if another owns it, who could read prompts or plant state."""
        try:
            system.check_owner(self.path)
        except FileNotFoundError:
            return False
        return True

    def file_of(self, key: bytes, suffix: str = _WHOLE) -> str:
        return f"{self.path}{os.sep}{key.hex()}{suffix}"

    def list_keys(self) -> Iterator[bytes]:
        """The key of every block file, whole or not."""
        names = (_NAME.fullmatch(name) for name in os.listdir(self.path))
        return (bytes.fromhex(key) for key in {name[1] for name in names if name})

    def read(self, key: bytes, size: int) -> bytes | None:
        """The file's bytes, if it has exactly `size` of them."""
        try:
            with open_regular(self.file_of(key)) as file:
                return file.readall() if os.fstat(file.fileno()).st_size == size else None
        except _OUT_OF_REACH:
            return None

    def describe(self, key: bytes) -> tuple[Block, os.stat_result] | None:
        """The block in a file, if its head agrees with its name. The state is not checked."""
        try:
            with open_regular(self.file_of(key)) as file:
                block, status = block_in(file.read(HEAD_BYTES)), os.fstat(file.fileno())
        except _OUT_OF_REACH:
            return None
        return (block, status) if block is not None and block.key == key else None

    def write(self, key: bytes, record: bytes) -> None:
        """Give the file its name once it is whole. No fsync: the checksum shows a power cut.

        Processes that write one block at once write equal bytes to the same file, so none may
        truncate it on opening, and the first rename serves them all.
        """
        unfinished = self.file_of(key, _UNFINISHED)
        with open(unfinished, "wb", opener=_open_untruncated) as file:
            file.write(record)
        with contextlib.suppress(*_OUT_OF_REACH):
            os.replace(unfinished, self.file_of(key))

    def remove(self, key: bytes) -> None:
        """Delete a block's files. One that cannot go now is left for `kvgrove cache prune`."""
        for suffix in (_UNFINISHED, _WHOLE):
            with contextlib.suppress(*_OUT_OF_REACH):
                os.unlink(self.file_of(key, suffix))


def _open_untruncated(name: str, flags: int) -> int:
    return os.open(name, flags & ~os.O_TRUNC | system.NO_FOLLOW, PRIVATE_FILE)
