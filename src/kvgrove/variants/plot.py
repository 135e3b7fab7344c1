"""Draws a sweep's gains with their noise. This module needs matplotlib."""

import math
import numbers
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from kvgrove.variants.gains import Gain

_BARS_BESIDE_MAP, _BARS_ALONE = 12, 40
_MOST_TICKS = 16
_BETTER, _WORSE, _UNCLEAR = "#2166ac", "#b2182b", "#b0b0b0"
_MARKS = {"within the noise": "o", "failed": "x"}


def draw(gains: Mapping[Any, Gain | None], held_out: Gain | None, title: str) -> Figure:
    """`gains` has the leader first, and None for each candidate that failed."""
    if all(isinstance(key, tuple) and len(key) == 2 for key in gains):
        figure = Figure(figsize=(12, 6), layout="constrained")
        left, right = figure.subplots(1, 2, width_ratios=[3, 2])
        _draw_map(figure, left, gains, held_out is not None)
        _draw_bars(right, gains, held_out, _BARS_BESIDE_MAP)
    else:
        height = 2 + 0.3 * min(len(gains), _BARS_ALONE)
        figure = Figure(figsize=(9, height), layout="constrained")
        _draw_bars(figure.add_subplot(), gains, held_out, _BARS_ALONE)
    figure.suptitle(textwrap.fill(title, 90), weight="bold", parse_math=False)
    return figure


def _draw_map(
    figure: Figure, axes: Axes, gains: Mapping[Any, Gain | None], has_leader: bool
) -> None:
    rows, columns = (_axis_values(values) for values in zip(*gains, strict=True))
    means = np.full((len(rows), len(columns)), np.nan)
    marked: dict[str, list[tuple[int, int]]] = {label: [] for label in _MARKS}
    for (first, second), gain in gains.items():
        row, column = rows[first], columns[second]
        if gain is None:
            marked["failed"].append((column, row))
            continue
        means[row, column] = gain.mean
        if abs(gain.mean) <= gain.noise:
            marked["within the noise"].append((column, row))
    # A few broken variants must not leave all the others white.
    sizes = np.abs(means[np.isfinite(means)])
    reach = float(np.quantile(sizes, 0.9) or sizes.max() or 1) if len(sizes) else 1
    image = axes.imshow(means, cmap="RdBu", vmin=-reach, vmax=reach, aspect="auto")
    figure.colorbar(image, ax=axes, shrink=0.8, extend="both", label="gain over the base")

    handles: list[Artist] = []
    for label, cells in marked.items():
        if cells:
            x, y = zip(*cells, strict=True)
            handles += axes.plot(x, y, _MARKS[label], color="#333333", ms=3, label=label)
    if has_leader:
        first, second = next(iter(gains))
        corner = columns[second] - 0.5, rows[first] - 0.5
        handles.append(axes.add_patch(Rectangle(corner, 1, 1, fill=False, lw=2, label="leader")))
    axes.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3)
    for axis, values in ((axes.yaxis, rows), (axes.xaxis, columns)):
        shown = list(values)[:: math.ceil(len(values) / _MOST_TICKS)]
        axis.set_ticks([values[v] for v in shown], [*map(_label, shown)], parse_math=False)
    axes.set(ylabel="i", xlabel="j", title="Each candidate (i, j), on the items that it got")


def _draw_bars(
    axes: Axes, gains: Mapping[Any, Gain | None], held_out: Gain | None, most: int
) -> None:
    bars = [(_label(key), gain) for key, gain in gains.items()][:most]
    if held_out is not None:
        bars.insert(0, (f"{bars[0][0]}, held out", held_out))
    labels = [f"{name}: {f'{gain.items} items' if gain else 'failed'}" for name, gain in bars]
    for place, (_, gain) in enumerate(bars):
        if gain is not None:
            is_clear = abs(gain.mean) > gain.noise
            color = (_BETTER if gain.mean > 0 else _WORSE) if is_clear else _UNCLEAR
            noise = gain.noise if math.isfinite(gain.noise) else None
            axes.barh(place, gain.mean, xerr=noise, color=color, capsize=3)
    if held_out is not None:
        axes.axhline(0.5, color="black", lw=0.8, ls=":")
    axes.axvline(0, color="black", lw=0.8)
    axes.set_yticks(range(len(bars)), labels, parse_math=False)
    axes.set(ylim=(len(bars) - 0.4, -0.6), xlabel="gain over the base, ± two standard errors")
    axes.set_title(f"The best {most} of {len(gains)}" if len(gains) > most else "All candidates")


def _axis_values(values: tuple[Any, ...]) -> dict[Any, int]:
    """The place of each value on an axis: numbers in rising order, and others by their text."""
    are_numbers = all(isinstance(value, numbers.Real) for value in values)
    ordered = sorted(set(values), key=float if are_numbers else str)
    return {value: place for place, value in enumerate(ordered)}


def _label(key: object) -> str:
    text = str(key)
    return text if len(text) <= 40 else f"{text[:19]}…{text[-20:]}"
