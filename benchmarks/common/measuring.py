"""A clock, medians and ratios, and a way to print them."""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

from benchmarks.common.machine import cpu_name
from benchmarks.common.text import natural_tokens
from kvgrove.checkpoint import open_checkpoint

T = TypeVar("T")


def text_for(model: str) -> Iterator[int]:
    with open_checkpoint(model) as checkpoint:
        return natural_tokens(checkpoint.folder)


def timed(work: Callable[..., T], *arguments: Any, **keywords: Any) -> tuple[float, T]:
    started = time.perf_counter()
    result = work(*arguments, **keywords)
    return time.perf_counter() - started, result


def spread(values: Sequence[float], style: str = ".2f") -> str:
    """The median, with the lowest and the highest."""
    extremes = f" ({min(values):{style}}-{max(values):{style}})" if len(values) > 1 else ""
    return f"{median(values):{style}}{extremes}"


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its header."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(
        f"| {' | '.join(cell.ljust(width) for cell, width in zip(line, widths, strict=True))} |"
        for line in lines
    )


def show(options: argparse.Namespace, rows: Sequence[Sequence[str]]) -> None:
    sizes = ", quick sizes" if options.quick else ""
    print(f"{Path(options.model).name} on {cpu_name()}, threads={options.threads}{sizes}\n")
    print(markdown(rows))
