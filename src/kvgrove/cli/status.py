"""What goes to stderr: a line of progress while work runs, then a line on the tokens reused."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from textwrap import TextWrapper

import typer

_TERMINAL_PAUSE = 0.25
_LOG_FIRST_PAUSE, _LOG_PAUSE = 2.0, 10.0
_CLEAR_LINE = "\r\x1b[K"
_EIGHTHS = " ▏▎▍▌▋▊▉"


class Progress:
    """Shows `describe()` while the block runs: redrawn in a terminal, now and then in a log.

    Quick work shows nothing. Neither does an empty description.
    """

    def __init__(self, describe: Callable[[], str]) -> None:
        self._describe = describe
        self._redraws = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._lock = threading.Lock()
        self._drawn = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Progress":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()
        self._erase()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Take the line away while the block prints."""
        with self._lock:
            self._erase()
            yield

    def _run(self) -> None:
        pause = _TERMINAL_PAUSE if self._redraws else _LOG_FIRST_PAUSE
        while not self._stopped.wait(pause):
            pause = _TERMINAL_PAUSE if self._redraws else _LOG_PAUSE
            with self._lock:
                if text := self._describe():
                    self._draw(text)

    def _draw(self, text: str) -> None:
        if self._redraws:
            line = text[: _terminal_width() - 1]
            # The cursor waits at the start, where a warning overwrites the line.
            print(_CLEAR_LINE + line, end="\r", file=sys.stderr, flush=True)
            self._drawn = True
        else:
            print(text, file=sys.stderr, flush=True)

    def _erase(self) -> None:
        if self._drawn:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
            self._drawn = False


class Pace:
    """Times work that began when this was made."""

    def __init__(self) -> None:
        self._start = time.perf_counter()

    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def leave_out(self, seconds: float) -> None:
        self._start += seconds

    def rate(self, count: int) -> str:
        rate = count / self.seconds()
        return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}" if rate >= 1 else f"{rate:.2f}"

    def time_left(self, done: int, to_do: int) -> str:
        return f", {duration(self.seconds() / done * to_do)} left" if done > 0 else ""


def prefill_progress(position: Callable[[], tuple[int, int]]) -> Progress:
    """Show how far a prompt is computed. `position` gives the tokens done, and all."""
    first: tuple[int, Pace] | None = None  # Hits take no time, so the pace counts from here.

    def describe() -> str:
        nonlocal first
        done, total = position()
        if done >= total:
            return ""
        if done and not first:
            first = done, Pace()
        left = first[1].time_left(done - first[0], total - done) if first else ""
        return f"reading the prompt {gauge(done, total)} {done:,}/{total:,} tokens{left}"

    return Progress(describe)


def bar(share: float, width: int) -> str:
    """Draw `share` of `width` characters, to an eighth of one."""
    if not _can_print_blocks():
        return ("#" * round(share * width)).ljust(width)
    whole, eighths = divmod(round(share * width * 8), 8)
    return ("█" * whole + _EIGHTHS[eighths]).ljust(width)[:width]


def gauge(done: int, total: int) -> str:
    return f"|{bar(done / max(total, 1), 16)}|"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def reused(cached_tokens: int, prompt_tokens: int) -> str:
    share = 100 * cached_tokens // max(prompt_tokens, 1)
    return f"{cached_tokens:,} of {prompt_tokens:,} prompt tokens reused ({share}%)"


def note(text: str) -> None:
    """Print a line about the work, set apart from its results."""
    typer.secho(text, dim=True, err=True)


def report(kind: str, message: object) -> None:
    """Print an error or a warning."""
    lines = f"{kind}: {message}".split("\n")
    if sys.stderr.isatty():  # Wrap between words, but keep paths and flags whole.
        wrap = TextWrapper(_terminal_width(), break_long_words=False, break_on_hyphens=False)
        lines = list(map(wrap.fill, lines))
    label = typer.style(f"{kind}:", fg="red" if kind == "error" else "yellow", bold=True)
    typer.echo(label + "\n".join(lines).removeprefix(f"{kind}:"), err=True)


def _terminal_width() -> int:
    return os.get_terminal_size(sys.stderr.fileno()).columns or 80


def _can_print_blocks() -> bool:
    return (sys.stdout.encoding or "").lower().startswith("utf")
