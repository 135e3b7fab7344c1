"""The runtime's thread, and the ways for other threads to reach it."""

import atexit
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from queue import SimpleQueue
from typing import TypeVar

from kvgrove.cache.budget import Budget
from kvgrove.errors import Error
from kvgrove.runtime.lane import Lane
from kvgrove.runtime.stepper import Stepper, step_failure
from kvgrove.runtime.work import Work

T = TypeVar("T")


class Closed(Error):
    def __init__(self) -> None:
        super().__init__("The engine is closed. Load a new one.")


class Runtime:
    """Runs steps until it is closed, and obeys commands between them.

    Callers never change the cache themselves, so a Ctrl-C cannot leave it half changed.
    """

    def __init__(self, budget: Budget, chunk_size: int, max_rows: int) -> None:
        self.budget = budget
        self.stepper = Stepper(budget, chunk_size, max_rows)
        self.lock = self.stepper.lock  # Hold it to read the cache. It is free while a step runs.
        self._lanes: list[Lane] = []
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._door = threading.Lock()  # No command is let in after the last ones are taken.
        self._open = True
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="kvgrove", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    @property
    def on_own_thread(self) -> bool:
        """The garbage collector may run a caller's clean-up here, which must then not wait."""
        return threading.current_thread() is self._thread

    def check_process(self) -> None:
        if self.forked:
            raise Error(
                "An engine cannot be used in a forked child, which lacks its threads. Load one in "
                "the child, or start processes with 'spawn'."
            )

    def post(self, command: Callable[[], object]) -> None:
        """Run `command` soon, or never if closed. Takes no lock, so a finalizer may call it."""
        if self._open and not self.forked:
            self._inbox.put(command)

    def wake(self) -> None:
        self.post(lambda: None)

    def call(self, lane: Lane | None, function: Callable[[], T]) -> T:
        """Run `function` between two steps, and wait for it. Raises if `lane` is closed by then."""
        future: Future[T] = Future()

        def command() -> None:
            try:
                if not self._open or (lane is not None and lane.closed):
                    raise Closed
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self._send(command)
        return future.result()

    def submit(self, works: Sequence[Work]) -> None:
        """They arrive in the same step."""

        def command() -> None:
            for work in works:
                if work.lane.closed:
                    self.stepper.end(work, Closed())
                else:
                    self.stepper.scheduler.add(work)

        self._send(command)

    def cancel(self, works: Sequence[Work], error: Error | None = None) -> None:
        def command() -> None:
            for work in works:
                self.stepper.end(work, error, cancelled=True)

        self.post(command)

    def open_lane(self, lane: Lane) -> None:
        self.call(None, lambda: self._lanes.append(lane))

    def close_lane(self, lane: Lane) -> None:
        """On the runtime's thread only."""
        if lane in self._lanes:
            for work in self.stepper.works:
                if work.lane is lane:
                    self.stepper.end(work, cancelled=True)
            self._lanes.remove(lane)
            lane.close()

    def close_soon(self) -> None:
        self.post(self._shut)

    def close(self) -> None:
        """Cancel all work, close every lane, and wait until the thread is gone."""
        self.close_soon()
        if not self.forked and not self.on_own_thread:
            self._thread.join()

    def _send(self, command: Callable[[], None]) -> None:
        self.check_process()
        with self._door:
            if not self._open:
                raise Closed
            self._inbox.put(command)

    def _serve(self) -> None:
        busy = False
        while self._open or not self._inbox.empty():
            try:
                # Only the commands that are there now, so that a stream of them cannot stall steps.
                for _ in range(max(self._inbox.qsize(), not busy and self._open)):
                    self._obey(self._inbox.get())
                busy = self.stepper.step()
                for lane in self._lanes:
                    lane.trim()
            except Exception as cause:  # A fault of ours: no caller may be left waiting.
                with self.lock:
                    for work in self.stepper.works:
                        self.stepper.end(work, step_failure(cause))
        atexit.unregister(self.close)

    def _obey(self, command: Callable[[], object]) -> None:
        with self.lock:
            command()

    def _shut(self) -> None:
        with self._door:
            self._open = False
        with ExitStack() as stack:  # Each is closed even if another fails.
            for lane in self._lanes:
                stack.callback(self.close_lane, lane)
