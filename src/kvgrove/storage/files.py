"""Replace a file all at once, and open one without waiting on a pipe or a device."""

import contextlib
import errno
import io
import os
import secrets
import stat
from collections.abc import Sequence
from pathlib import Path

PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700

Bytes = bytes | memoryview


def replace_atomically(path: str | os.PathLike[str], parts: Sequence[Bytes]) -> None:
    """Make `path` hold `parts`, durably, or raise `OSError` and leave it as it was.

    A new file is private to the user. A replaced one keeps its mode, and a link stays a link.
    """
    try:
        _replace(Path(os.path.realpath(path)), parts)
    except OSError as error:
        # The user knows nothing of the temporary file that the error may name.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def open_regular(path: str | os.PathLike[str]) -> io.FileIO:
    """Open a regular file for reading. Anything else is an `OSError`."""
    file = io.FileIO(path, "r", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    return file


def write_all(descriptor: int, parts: Sequence[Bytes]) -> None:
    """Write every byte or raise: a nearly full disk takes only the start of a buffer."""
    for part in parts:
        rest = memoryview(part).cast("B")
        while rest:
            rest = rest[os.write(descriptor, rest) :]


def _replace(target: Path, parts: Sequence[Bytes]) -> None:
    mode = _mode_for(target)
    temporary = target.with_name(f".kvgrove-{secrets.token_hex(8)}.tmp")
    try:
        if not _write_unnamed(temporary, parts, mode):
            _write_named(temporary, parts, mode)
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    _sync_folder(target.parent)


def _mode_for(target: Path) -> int:
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return PRIVATE_FILE
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file")  # A rename would destroy the device.
    return stat.S_IMODE(mode)


def _write_unnamed(path: Path, parts: Sequence[Bytes], mode: int) -> bool:
    """Name the file only once it is whole, so that a kill leaves no large leftover.

    Returns False where the system or the file system cannot do that.
    """
    unnamed = getattr(os, "O_TMPFILE", None)
    if unnamed is None or not os.path.isdir("/proc/self/fd"):
        return False
    try:
        descriptor = os.open(path.parent, unnamed | os.O_WRONLY, PRIVATE_FILE)
    except OSError:
        return False
    try:
        _fill(descriptor, parts, mode)
        try:
            # The source is absolute, so src_dir_fd only makes Python call linkat, which follows it.
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
        except OSError:
            return False
        return True
    finally:
        os.close(descriptor)


def _write_named(path: Path, parts: Sequence[Bytes], mode: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, PRIVATE_FILE)
    try:
        _fill(descriptor, parts, mode)
    finally:
        os.close(descriptor)


def _fill(descriptor: int, parts: Sequence[Bytes], mode: int) -> None:
    write_all(descriptor, parts)
    with contextlib.suppress(PermissionError):  # Some file systems have no modes.
        os.fchmod(descriptor, mode)
    os.fsync(descriptor)


def _sync_folder(folder: Path) -> None:
    """Make the rename outlive a power cut, where the file system lets a folder be synced."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
