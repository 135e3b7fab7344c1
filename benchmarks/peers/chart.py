"""The results as a chart: a panel of bars for each workload."""

from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.common.workloads import Sizes
from benchmarks.peers.engines import ENGINES, OURS
from benchmarks.peers.table import caption

OUR_COLOR, PEER_COLOR = "#1b7f5c", "#a9b1ba"
LONGEST_BAR = 8  # Times the shortest. A longer one would squeeze the others out of sight.


def draw(results: dict[str, Any], path: Path) -> None:
    summary = results["summary"]
    columns = min(3, len(summary))
    rows = -(-len(summary) // columns)
    figure = Figure(figsize=(max(7, 4.6 * columns), 0.7 + 2.1 * rows), layout="constrained")
    figure.suptitle(f"Seconds, lower is better\n{caption(results)}", fontsize=11)
    figure.get_layout_engine().set(hspace=0.1)
    work = _descriptions(Sizes(**results["setup"]["sizes"]))
    for index, (name, workload) in enumerate(summary.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        ratio = workload.get("ratio")
        lead = f": {ratio['median']:.2f}× the best peer's speed" if ratio else ""
        axes.set_title(name + lead, loc="left", fontsize=11, fontweight="bold", pad=18)
        axes.text(0, 1.03, work[name], transform=axes.transAxes, fontsize=9, color="#555555")
        _bars(axes, workload["engines"])
    if any(e["estimated"] for workload in summary.values() for e in workload["engines"].values()):
        figure.supxlabel("Hatched: estimated from a capped run", fontsize=9, color="#555555")
    figure.savefig(path, dpi=110, facecolor="white")


def draw_times(panels: dict[str, dict[str, list[float]]], caption: str, path: Path) -> None:
    """Draw a panel for each title, with the seconds of each engine's rounds."""
    rows = -(-len(panels) // 2)
    figure = Figure(figsize=(9.2, 0.7 + 1.5 * rows), layout="constrained")
    figure.suptitle(f"Seconds, lower is better\n{caption}", fontsize=11)
    for index, (title, engines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 2, index)
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        spreads = {
            n: {"median": median(t), "min": min(t), "max": max(t)} for n, t in engines.items()
        }
        _bars(axes, {n: {"seconds": each, "estimated": False} for n, each in spreads.items()})
    figure.savefig(path, dpi=110, facecolor="white")


def _bars(axes: Axes, engines: dict[str, Any]) -> None:
    medians = [entry["seconds"]["median"] for entry in engines.values()]
    edge = min(max(medians), LONGEST_BAR * min(medians))
    for place, (name, entry) in enumerate(engines.items()):
        seconds = entry["seconds"]
        middle, low, high = (min(seconds[key], edge) for key in ("median", "min", "max"))
        color = OUR_COLOR if name.startswith(OURS) else PEER_COLOR
        hatch = "///" if entry["estimated"] else None
        axes.barh(place, middle, color=color, hatch=hatch, edgecolor="white")
        axes.hlines(place, low, high, color="black", linewidth=1)
        label = f"{seconds['median']:{',.0f' if seconds['median'] >= 100 else '.3g'}}"
        cut = "▸ " if seconds["median"] > edge else ""
        axes.text(high, place, f" {cut}{'~' if hatch else ''}{label}", va="center", fontsize=9)
    axes.set_yticks(range(len(engines)), [ENGINES[n].label if n in ENGINES else n for n in engines])
    axes.set(xlim=(0, edge * 1.25), xticks=[])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _descriptions(sizes: Sizes) -> dict[str, str]:
    return {
        "cold": f"prefill {sizes.cold:,} tokens",
        "long": f"prefill {sizes.long:,} tokens",
        "decode": f"{sizes.decode_prompt} tokens in, {sizes.decode_tokens} out",
        "fill": f"{sizes.fill_rows} rows of {sizes.fill_slots} slots, one by one",
        "rate": f"{sizes.rate_items} items behind {sizes.rate_prefix:,} warm tokens",
        "fan": f"{sizes.fan_branches} branches from {sizes.fan_prefix:,} warm tokens",
    }
