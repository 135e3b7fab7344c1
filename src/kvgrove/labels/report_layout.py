"""The blocks of a report, and how they look on a terminal and in a notebook."""

import html
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

WIDTH = 100


class Title(str):
    """The heading of one slot's part."""


class Grid(NamedTuple):
    """Cells under a header. Only the last column may hold long text."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class Curve(NamedTuple):
    """A line plot of shares, which only a notebook shows."""

    x_label: str
    y_label: str
    points: Sequence[tuple[float, float]]


Block = str | Grid | Curve  # A plain str is a paragraph.


def as_lines(blocks: Iterable[Block]) -> str:
    lines: list[str] = []
    for block in blocks:
        if isinstance(block, Grid):
            lines += _aligned(block)
        elif isinstance(block, Title):
            lines += ["", block]
        elif isinstance(block, str):
            indent = "  " if lines else ""
            lines += textwrap.wrap(block, WIDTH, initial_indent=indent, subsequent_indent=indent)
    return "\n".join(lines)


def as_html(blocks: Iterable[Block]) -> str:
    def cells(tag: str, texts: Iterable[str]) -> str:
        each = (f'<{tag} style="text-align:left">{html.escape(t)}</{tag}>' for t in texts)
        return f"<tr>{''.join(each)}</tr>"

    parts = []
    for block in blocks:
        if isinstance(block, Grid):
            rows = "".join(cells("td", row) for row in block.rows)
            parts.append(f"<table>{cells('th', block.header)}{rows}</table>")
        elif isinstance(block, Curve):
            parts.append(_svg(block))
        else:
            tag = "h4" if isinstance(block, Title) else "p"
            parts.append(f"<{tag}>{html.escape(block)}</{tag}>")
    # Notebooks would set the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def short(text: str, width: int = 30) -> str:
    """The start of a text on one line, without characters that a terminal would obey."""
    line = " ".join(text[: 2 * WIDTH].split())
    return _cut("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), width) or "(empty)"


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def _aligned(grid: Grid) -> list[str]:
    rows = [grid.header, *grid.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return [_cut(f"  {line}", WIDTH) for line in lines]


def _svg(curve: Curve) -> str:
    """The plot in the text's own colour, so that it suits light and dark themes."""
    left, top, width, height = 60, 10, 360, 160
    bottom = top + height
    low = min(int(5 * min(y for _, y in curve.points)), 4) / 5

    def text(x: float, y: float, words: str, turn: int = 0) -> str:
        place = f"translate({x:.0f} {y:.0f}) rotate({turn})"
        return f'<text transform="{place}">{html.escape(words)}</text>'

    parts = [text(left + width / 2, bottom + 36, curve.x_label)]
    parts.append(text(12, top + height / 2, curve.y_label, -90))
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y = left + share * width, bottom - share * height
        rules = f"M{left} {y}h{width}M{x} {top}v{height}"
        parts.append(f'<path d="{rules}" stroke="currentColor" opacity="0.2"/>')
        parts.append(text(x, bottom + 16, f"{share:.0%}"))
        parts.append(text(left - 20, y + 4, f"{low + share * (1 - low):.0%}"))
    points = " ".join(
        f"{left + x * width:.1f},{bottom - (y - low) / (1 - low) * height:.1f}"
        for x, y in curve.points
    )
    parts.append(f'<polyline points="{points}" fill="none" stroke="#2b83ba" stroke-width="2"/>')
    style = 'fill="currentColor" font-size="12" text-anchor="middle"'
    size = f'width="{left + width + 20}" height="{bottom + 44}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>{"".join(parts)}</svg>'
