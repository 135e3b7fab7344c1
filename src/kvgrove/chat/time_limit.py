"""A bound on the CPU time that one chat may take on its way to a prompt.

A template is a stranger's code, and the sender of a chat chooses how much there is to do.
"""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar

from kvgrove.errors import InvalidRequest

SECONDS = 2.0
# Some templates take quadratic time: Gemma 4's needs about 1 s for 1,000 messages.
_SECONDS_A_MESSAGE = 0.002
_MOST_SECONDS = 6.0


class TemplateTimeout(InvalidRequest):
    """A chat has used up its time."""


class _Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, time.thread_time() + seconds
        self._next_check = 0.0

    def check(self) -> None:
        # The wall clock is cheaper to read, and never runs slower than the thread's.
        if (now := time.monotonic()) > self._next_check:
            if (left := self._end - time.thread_time()) < 0:
                raise TemplateTimeout(
                    f"The model's chat template did not finish this chat in {self._seconds:.0f} s. "
                    "Send fewer messages and tools, or correct the template if it loops."
                )
            self._next_check = now + left


_deadline: ContextVar[_Deadline | None] = ContextVar("deadline", default=None)


@contextlib.contextmanager
def time_limit(messages: int = 0) -> Iterator[None]:
    """A block in which `check_time` raises once a chat of so many `messages` has had its time.

    An inner block gets no new time.
    """
    seconds = min(SECONDS + messages * _SECONDS_A_MESSAGE, _MOST_SECONDS)
    token = _deadline.set(_deadline.get() or _Deadline(seconds))
    try:
        yield
    finally:
        _deadline.reset(token)


def check_time() -> None:
    if (deadline := _deadline.get()) is not None:
        deadline.check()
