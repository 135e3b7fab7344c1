"""What the commands show people: progress, notes and errors on stderr, and aligned tables."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from textwrap import fill
from typing import Any

import typer
from tqdm import tqdm

from kvgrove.calls.progress import ticking

_TERMINAL_PAUSE = 0.25
_LOG_FIRST_PAUSE, _LOG_PAUSE = 2.0, 10.0
_BAR_FORMAT = "{bar:16} {desc} {remaining}"

tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which not every system allows.


class Progress:
    """A bar on stderr while the block runs: redrawn in a terminal, now and then in a log.

    `describe` gives its text, the work done and all the work. Quick work shows nothing.
    """

    def __init__(self, describe: Callable[[], tuple[str, int, int]]) -> None:
        self._describe, self._pace, self._stack = describe, Pace(), ExitStack()
        self._bar: Any = None

    def __enter__(self) -> "Progress":
        pauses = (_TERMINAL_PAUSE,) if sys.stderr.isatty() else (_LOG_PAUSE, _LOG_FIRST_PAUSE)
        self._stack.callback(self._erase)
        self._stack.enter_context(ticking(self._draw, *pauses))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @staticmethod
    def hidden() -> AbstractContextManager[object]:
        """Take any bar away while the block prints."""
        hiding: AbstractContextManager[object] = tqdm.external_write_mode(sys.stderr)
        return hiding

    def _draw(self) -> None:
        text, done, total = self._describe()
        if done >= total:
            self._erase()
        elif not sys.stderr.isatty():
            seconds = self._pace.seconds()
            show(tqdm.format_meter(done, total, seconds, None, text, True, bar_format=_BAR_FORMAT))
        elif self._bar is None:
            self._bar = tqdm(
                desc=text,
                total=total,
                initial=done,
                leave=False,
                bar_format=_BAR_FORMAT,
                dynamic_ncols=True,
            )
        else:
            self._bar.n, self._bar.total = done, total
            self._bar.set_description_str(text)

    def _erase(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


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


def prefill_progress(position: Callable[[], tuple[int, int]]) -> Progress:
    """Show how far a prompt is computed. `position` gives the tokens done, and all."""

    def describe() -> tuple[str, int, int]:
        done, total = position()
        return f"reading the prompt, {done:,}/{total:,} tokens", done, total

    return Progress(describe)


def print_table(rows: Iterable[Sequence[Any]], right: Container[int] = ()) -> None:
    """Print aligned columns to stdout. Those numbered in `right` are aligned to the right."""
    from rich import console, table  # Only now, since it would slow every short command.

    grid = table.Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*row)
    for index, column in enumerate(grid.columns):
        column.justify, column.overflow = "right" if index in right else "left", "fold"
    width = None if sys.stdout.isatty() else 10_000  # In a file, no line is folded.
    screen = console.Console(markup=False, emoji=False, highlight=False, width=width)
    with screen.capture() as captured:
        screen.print(grid)
    for line in captured.get().splitlines():
        typer.echo(line.rstrip())


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def reused(cached_tokens: int, prompt_tokens: int) -> str:
    share = 100 * cached_tokens // max(prompt_tokens, 1)
    return f"{cached_tokens:,} of {prompt_tokens:,} prompt tokens reused ({share}%)"


def note(text: str) -> None:
    """Print a line about the work, set apart from its results."""
    show(typer.style(text, dim=True))


def show(text: str) -> None:
    """Print text for a person to read, set apart from the results."""
    with Progress.hidden():
        typer.echo(text, sys.stderr)


def report(kind: str, message: object) -> None:
    """Print an error or a warning."""
    lines = f"{kind}: {message}".split("\n")
    if sys.stderr.isatty():  # Wrap between words, but keep paths and flags whole.
        width = shutil.get_terminal_size().columns
        lines = [fill(x, width, break_long_words=False, break_on_hyphens=False) for x in lines]
    label = typer.style(f"{kind}:", fg="red" if kind == "error" else "yellow", bold=True)
    show(label + "\n".join(lines).removeprefix(f"{kind}:"))
