"""The bar of `progress=True`. It shows on a terminal or in a notebook, and never in a log."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any, TypeVar

from kvgrove.runtime.generation import Generation
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.work import Work

T = TypeVar("T")
W = TypeVar("W", bound=Work)

_REFRESH_SECONDS = 0.1


def with_bar(items: Iterable[T], total: int | None, unit: str, label: str = "") -> Iterator[T]:
    """Pass `items` on, and count them on a bar."""
    with _bar(total, unit, label) as bar:
        for item in items:
            bar.update()
            yield item


def each_with_bar(
    instance: Instance, works: Iterable[W], count: int, total: int, unit: str
) -> Iterator[W]:
    """`instance.each` for `total` works, on a bar of `count` units. One unit shows its tokens."""
    if count == 1:
        yield from _each_with_tokens(instance, iter(works))
    elif count:
        with _bar(count, unit) as bar:
            for done, work in enumerate(instance.each(works), 1):
                bar.update(done * count // total - bar.n)
                yield work


def _each_with_tokens(instance: Instance, works: Iterator[W]) -> Iterator[W]:
    first = next(works)

    def tokens_done() -> int:
        return first.prompt_done + (len(first.reply) if isinstance(first, Generation) else 0)

    most = first.prompt_length + (first.options.max_tokens if isinstance(first, Generation) else 0)
    with _bar(most, "token") as bar:
        try:
            with ticking(lambda: bar.update(tokens_done() - bar.n), _REFRESH_SECONDS):
                yield from instance.each(chain([first], works))
            bar.total = tokens_done()  # A reply may stop before its limit.
        finally:
            bar.update(tokens_done() - bar.n)


@contextmanager
def ticking(tick: Callable[[], object], seconds: float, first: float = 0) -> Iterator[None]:
    """Call `tick` from another thread every so many `seconds`, while the block runs."""
    ended = threading.Event()

    def run() -> None:
        pause = first or seconds
        while not ended.wait(pause):
            tick()
            pause = seconds

    thread = threading.Thread(target=run, name="kvgrove-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _bar(total: int | None, unit: str, label: str = "") -> AbstractContextManager[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of a notebook without widgets, where the bar is text.
        from tqdm.auto import tqdm

    is_notebook = "ipykernel" in sys.modules
    bar: AbstractContextManager[Any] = tqdm(
        desc=label, total=total, unit=unit, disable=False if is_notebook else None
    )
    return bar
