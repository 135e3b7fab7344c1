"""Draws the result of layer_sweep.py. Needs matplotlib, which the `plot` extra installs."""

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure


@dataclass(frozen=True)
class Cell:
    """The mean rating of one model's stories, and how many of them went wrong in each way."""

    rating: float
    loops: int
    early_stops: int

    def marks(self) -> str:
        counts = {"↻": self.loops, "■": self.early_stops}
        return "  ".join(f"{mark} {count}" for mark, count in counts.items() if count)

    def __str__(self) -> str:
        return f"rating {self.rating:.2f}, {self.loops} looped, {self.early_stops} stopped early"


def draw(cells: dict[tuple[int, int], Cell], baseline: Cell, stories: int, path: str) -> None:
    starts, ends = (sorted(set(values)) for values in zip(*cells, strict=True))
    change = np.full((len(starts), len(ends)), np.nan)
    for (i, j), cell in cells.items():
        change[starts.index(i), ends.index(j)] = cell.rating - baseline.rating
    reach = max(np.nanmax(np.abs(change)), 0.5)  # A tiny change must not get a strong colour.

    side = max(5.5, 0.75 * len(ends))
    figure = Figure(figsize=(side + 2, side + 1), layout="constrained")
    axes = figure.add_subplot()
    colors = axes.pcolormesh(change, cmap="RdBu", vmin=-reach, vmax=reach, edgecolor="white")
    for (i, j), cell in cells.items():
        row, column = starts.index(i), ends.index(j)
        color = "white" if abs(change[row, column]) > 0.6 * reach else "black"
        style = {"ha": "center", "va": "center", "color": color}
        axes.text(column + 0.5, row + 0.42, f"{change[row, column]:+.1f}", size=13, **style)
        axes.text(column + 0.5, row + 0.74, cell.marks(), size=10, **style)

    axes.set_xticks(np.arange(len(ends)) + 0.5, ends)
    axes.set_yticks(np.arange(len(starts)) + 0.5, starts)
    axes.set(xlabel="j: the repeat ends before this layer", ylabel="i: the repeat starts here")
    axes.xaxis.set(label_position="top", ticks_position="top")
    axes.yaxis.set(label_position="left", inverted=True)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.colorbar(
        colors, shrink=0.7, label="← worse     rating against the base model     better →"
    )
    figure.suptitle("Stories written with layers i to j − 1 run twice", weight="bold")
    figure.supxlabel(
        f"Of {stories} stories, ↻ looped and ■ stopped early.\nBase model: {baseline}.", size=10
    )
    figure.savefig(path, dpi=110)
