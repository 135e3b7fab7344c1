"""The I/O thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")

_NAME = "kvgrove-io"
_QUIET_SECONDS = 0.01  # Also the gap between two chores, in which other processes get their turn.


def in_background() -> bool:
    """Whether this is an I/O thread that nobody waits for, so that it may take its time."""
    return threading.current_thread().name == _NAME and threading.main_thread().is_alive()


class Worker:
    """Runs tasks one at a time in the order given, and when none comes, `chore` until it is False.

    Its thread lives only while there is work. So the interpreter waits at exit for what is still
    to be written, and for nothing else. (A ThreadPoolExecutor would refuse the tasks of an engine
    that closes at exit.)
    """

    def __init__(self, chore: Callable[[], bool]) -> None:
        self._chore = chore
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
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
            self._tasks.put(run)
            if self._running:
                return future
        try:
            threading.Thread(target=self._serve, name=_NAME, daemon=False).start()
        except RuntimeError:  # No thread can start while the interpreter exits.
            self._serve()
        return future

    def _serve(self) -> None:
        with self._lock:  # Claimed here, where a Ctrl-C in `submit` cannot leave it claimed.
            if self._running:
                return
            self._running = True
        while True:
            try:
                self._tasks.get(in_background(), _QUIET_SECONDS)()
            except Empty:
                if in_background() and self._chore():
                    continue
                with self._lock:
                    if self._tasks.empty():
                        self._running = False
                        return
