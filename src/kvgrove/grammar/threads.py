"""The threads on which llguidance works, so that a slow grammar holds up only its own call."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kvgrove.errors import Error

T = TypeVar("T")

STACK_BYTES = 64 << 20  # llguidance recurses as deep as a grammar nests.
_STACK_SIZE_LOCK = threading.Lock()  # The size is a setting of the whole process.


class GrammarThread:
    """Runs functions in order, on a thread with a large stack that exists only while some wait."""

    def __init__(self) -> None:
        self._tasks: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.Lock()
        self._is_running = False

    def last_unfinished(self) -> "list[Future[Any]]":
        """The future of the last function that has not ended, if there is one."""
        with self._lock:
            return [self._tasks[-1][1]] if self._tasks else []

    def submit(self, function: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._lock:
            if not self._is_running:
                self._start()
                self._is_running = True
            self._tasks.append((function, future))
        return future

    def _start(self) -> None:
        # Not a daemon: Python's exit would unwind such a thread through llguidance's frames.
        thread = threading.Thread(target=self._run, name="kvgrove grammar", daemon=False)
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(STACK_BYTES)
            try:
                thread.start()
            finally:
                threading.stack_size(usual)

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._tasks:
                    self._is_running = False
                    return
                function, future = self._tasks[0]
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
                except BaseException as panic:  # A panic in Rust is no Exception.
                    future.set_exception(Error(f"llguidance failed on this grammar: {panic}"))
            with self._lock:
                self._tasks.popleft()
