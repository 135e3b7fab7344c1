"""What differs between operating systems: cores, memory, waits, pipes, locks and folders.

Outside this file and cluster/, ruff bans the calls that Windows lacks.
"""

import contextlib
import ctypes
import errno
import io
import math
import mmap
import os
import queue
import re
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeVar

import psutil

_CPUS = Path("/sys/devices/system/cpu")
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")

# Flags for `os.open`, in an `opener`. Windows has neither, nor pipes among its files.
NO_WAIT: int = getattr(os, "O_NONBLOCK", 0)  # Opening a pipe does not wait for a writer.
NO_FOLLOW: int = getattr(os, "O_NOFOLLOW", 0)  # Opening a link fails.

STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT]

T = TypeVar("T")

if sys.platform == "win32":
    STOP_SIGNALS.append(signal.SIGBREAK)  # The one that another program can send to us alone.

    _COMMIT, _RESERVE, _RELEASE, _RESET, _READ_WRITE = 0x1000, 0x2000, 0x8000, 0x80000, 4
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _range = ctypes.c_void_p, ctypes.c_size_t
    _kernel.VirtualAlloc.argtypes = *_range, ctypes.c_ulong, ctypes.c_ulong
    _kernel.VirtualAlloc.restype = ctypes.c_void_p
    _kernel.VirtualFree.argtypes = *_range, ctypes.c_ulong
    _kernel.VirtualUnlock.argtypes = _range

    def _allocate(address: int | None, size: int, how: int) -> int:
        if not (start := _kernel.VirtualAlloc(address, size, how, _READ_WRITE)):
            raise ctypes.WinError(ctypes.get_last_error())
        return int(start)

    class Reservation:
        """Addresses. Windows counts all that is committed against its memory, touched or not."""

        needs_commit = True

        def __init__(self, size: int, huge: bool) -> None:
            self._start, self._committed = _allocate(None, size, _RESERVE), 0
            array = (ctypes.c_ubyte * size).from_address(self._start)
            # Not at exit, when an engine's threads may still be at work in it.
            weakref.finalize(array, _kernel.VirtualFree, self._start, 0, _RELEASE).atexit = False
            self.buffer = memoryview(array)

        def commit(self, stop: int) -> None:
            if (stop := min(stop, len(self.buffer))) > self._committed:
                _allocate(self._start + self._committed, stop - self._committed, _COMMIT)
                self._committed = stop

        def release(self, start: int, stop: int) -> None:
            if (size := min(stop, self._committed) - start) > 0:
                _allocate(self._start + start, size, _RESET)
                _kernel.VirtualUnlock(self._start + start, size)  # They leave the working set.

    # Ctrl-C does not end a wait for a lock on Windows, so these two wait a moment at a time.
    _MOMENT = 0.1

    def _moments(timeout: float | None) -> Iterator[float]:
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        while (left := end - time.monotonic()) > _MOMENT:
            yield _MOMENT
        yield max(left, 0)

    class Event(threading.Event):
        def wait(self, timeout: float | None = None) -> bool:
            return any(map(super().wait, _moments(timeout)))

    class SimpleQueue(queue.SimpleQueue[T]):
        def get(self, block: bool = True, timeout: float | None = None) -> T:
            for moment in _moments(timeout if block else 0):
                with contextlib.suppress(queue.Empty):
                    return super().get(timeout=moment)
            raise queue.Empty

else:
    Event = threading.Event
    SimpleQueue = queue.SimpleQueue

    class Reservation:
        """Addresses for `size` zeros, which cost nothing until they are touched.

        `huge` asks Linux for pages of 2 MB, which are faster and are touched whole.
        """

        needs_commit = False

        def __init__(self, size: int, huge: bool) -> None:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            flags |= getattr(mmap, "MAP_NORESERVE", 0x4000) if sys.platform == "linux" else 0
            self._map = mmap.mmap(-1, size, flags=flags)
            if sys.platform == "linux":
                with contextlib.suppress(AttributeError, OSError):  # Only speed depends on it.
                    self._map.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
            self.buffer = memoryview(self._map)

        def commit(self, stop: int) -> None:
            """Make the bytes before `stop` usable. Here they all are."""

        def release(self, start: int, stop: int) -> None:
            """Let the system have these whole pages back. They stay usable, with any contents."""
            # By macOS's madvise(2), its MADV_DONTNEED keeps the contents and MADV_FREE does not.
            advice = mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED
            self._map.madvise(advice, start, stop - start)


_SEEKING = threading.Lock()


def read_at(file: io.RawIOBase, buffer: memoryview, offset: int) -> int:
    """Read some bytes from `offset`, and return how many. On Windows, threads take turns."""
    if sys.platform != "win32" and isinstance(file, io.FileIO):
        return os.preadv(file.fileno(), [buffer], offset)
    with _SEEKING:
        file.seek(offset)
        return file.readinto(buffer) or 0


def map_file(file: io.RawIOBase) -> memoryview:
    """A whole file as read-only memory, which processes share. It outlives `file`."""
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):  # Only speed depends on it.
            mapped.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapped)


def physical_cores() -> int:
    """The cores that this process may use, without hyperthreads or a Mac's efficiency cores."""
    if sys.platform == "linux":
        return _linux_cores()
    fast = _performance_cores() if sys.platform == "darwin" else 0
    return fast or psutil.cpu_count(logical=False) or 1


def total_memory() -> int:
    return int(psutil.virtual_memory().total)


def free_memory() -> int:
    """The bytes that this process can still take. File caches count as free."""
    free = [psutil.virtual_memory().available, free_address_space()]
    limits = [(group, "memory.max", "anon") for group in _cgroups()]
    for group, name, used in [*limits, (_CGROUPS / "memory", "memory.limit_in_bytes", "total_rss")]:
        if (limit := _read(group / name)).isdigit():
            free.append(int(limit) - _field(_read(group / "memory.stat"), used))
    return max(min(free), 0)


def free_address_space() -> int:
    """What `ulimit -v` and `ulimit -d` leave. They count memory that is reserved and untouched."""
    free = [sys.maxsize]
    if sys.platform == "linux":
        process = psutil.Process()
        taken = process.memory_info()
        for kind, used in ((psutil.RLIMIT_AS, taken.vms), (psutil.RLIMIT_DATA, taken.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - used)
    return max(min(free), 0)


def write_utf8_to_pipes() -> None:
    """Windows gives a redirected stream a code page, which lacks most scripts."""
    if not os.environ.get("PYTHONIOENCODING"):
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def try_lock(file: IO[bytes]) -> bool:
    """Lock an open file until it is closed or the process dies. False if another holds it.

    On Windows, the file's first byte can meanwhile be read only through `file`.
    """
    from filelock import lock_descriptor  # It imports asyncio, which is slow.

    return lock_descriptor(file.fileno(), blocking=False)


def cache_folder() -> Path | None:
    """kvgrove's place in the user's cache folder, or None without a home. Creates nothing."""
    import platformdirs

    try:
        folder = platformdirs.user_cache_path("kvgrove", appauthor=False)
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None


def make_private_folder(folder: Path) -> None:
    """Create a folder that only this user can open, unless it exists.

    On Windows that takes Python 3.12.4, 3.11.10 or 3.10.15; before, it is as open as its parent.
    """
    folder.mkdir(0o700, parents=True, exist_ok=True)


def check_owner(folder: Path) -> None:
    """Raise OSError if the folder is missing or another user's. Windows reports no owner."""
    owner = folder.stat().st_uid
    if sys.platform != "win32" and owner != os.geteuid():
        raise OSError(errno.EACCES, "It belongs to another user", str(folder))


def around_fork(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Call `before` ahead of each fork, and `after` on both sides of it. Windows has no fork."""
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def _linux_cores() -> int:
    cores = {
        _read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in psutil.Process().cpu_affinity()
    }
    quotas = [_read(group / "cpu.max").split() for group in _cgroups()]
    quotas.append([_read(_CGROUPS / "cpu" / f"cpu.cfs_{name}_us") for name in ("quota", "period")])
    shares = [int(q[0]) / int(q[1]) for q in quotas if len(q) == 2 and all(map(str.isdigit, q))]
    return max(1, math.floor(min([len(cores), *shares])))


def _performance_cores() -> int:
    """A Mac's cores of every level but the efficient one, or 0 if it reports no levels.

    Apple's "Determining system capabilities" describes hw.perflevelN. Some chips have three.
    """
    import subprocess

    try:
        table = subprocess.check_output(["/usr/sbin/sysctl", "hw"], encoding="utf-8", timeout=5)
    except (OSError, subprocess.SubprocessError):
        return 0
    levels = re.findall(r"hw\.perflevel(\d+)\.physicalcpu: (\d+)", table)
    return sum(int(n) for level, n in levels if f"perflevel{level}.name: Efficiency" not in table)


def _cgroups() -> Iterator[Path]:
    """This process's group and those above it: the limits of all of them apply."""
    for line in _read(_OWN_CGROUPS).splitlines():
        if line.startswith("0::/"):
            own = Path(line.removeprefix("0::/"))
            yield from (_CGROUPS / group for group in (own, *own.parents))


def _field(table: str, name: str) -> int:
    rows = map(str.split, table.splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), 0)


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8").strip()
    return ""
