"""Replace a file all at once, and open one without waiting on a pipe or a device."""

import contextlib
import errno
import io
import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

from kvgrove import system

PRIVATE_FILE = 0o600


def replace_atomically(path: str | os.PathLike[str], parts: Sequence[bytes | memoryview]) -> None:
    """Make `path` hold `parts`. See `replacing`."""
    with replacing(path) as file:
        file.writelines(parts)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], *, private: bool = True) -> Iterator[BinaryIO]:
    """Give a file that durably takes the place of `path` when the block ends without an error.

    A new file is readable by its user alone if `private`. A replaced one keeps its mode, and a
    link stays a link.
    """
    try:
        yield from _replace(Path(os.path.realpath(path)), PRIVATE_FILE if private else 0o666)
    except OSError as error:
        if error.errno is None:
            raise
        # The user knows nothing of the temporary file that the error may name.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def open_regular(path: str | os.PathLike[str]) -> io.FileIO:
    """Open a regular file for reading. Anything else is an `OSError`."""
    file = io.FileIO(path, "r", opener=lambda name, flags: os.open(name, flags | system.NO_WAIT))
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    return file


def _replace(target: Path, new_mode: int) -> Iterator[BinaryIO]:
    mode = _mode_of(target)
    opener = partial(os.open, mode=new_mode if mode is None else PRIVATE_FILE)
    # Named first: a Ctrl-C inside mkstemp would leave a file whose name we never learn.
    temporary = target.with_name(f".kvgrove-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb", opener=opener) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            with contextlib.suppress(PermissionError):  # Some file systems have no modes.
                os.chmod(temporary, mode)
        try:
            os.replace(temporary, target)
        except PermissionError as error:
            cause = f"{error.strerror}, perhaps since a program has it open"  # As on Windows.
            raise OSError(error.errno, cause) from None
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    _sync_folder(target.parent)


def _mode_of(target: Path) -> int | None:
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file")  # A rename would destroy the device.
    return stat.S_IMODE(mode)


def _sync_folder(folder: Path) -> None:
    """Make the rename outlive a power cut, where the system lets a folder be synced."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
