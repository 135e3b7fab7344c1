"""The I/O thread."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class Worker:
    """Runs tasks one at a time, in the order given.

    Its thread lives only while there is work. So unless it is a daemon, the interpreter waits at
    exit for what is still to be written, and for nothing else. (A ThreadPoolExecutor would refuse
    the tasks of an engine that closes at exit.)
    """

    def __init__(self, *, daemon: bool = False) -> None:
        self._daemon = daemon
        self._tasks: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._running = False

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)

        with self._lock:
            self._tasks.append(run)
            if self._running:
                return future
        try:
            threading.Thread(target=self._drain, name="kvgrove-io", daemon=self._daemon).start()
        except RuntimeError:  # No thread can start while the interpreter exits.
            self._drain()
        return future

    def _drain(self) -> None:
        with self._lock:  # Claimed here, where a Ctrl-C in `submit` cannot leave it claimed.
            if self._running:
                return
            self._running = True
        while True:
            with self._lock:
                if not self._tasks:
                    self._running = False
                    return
                task = self._tasks.popleft()
            task()
