"""The results as Markdown, which reads as well in a terminal."""

from collections.abc import Callable
from typing import Any

from benchmarks.common.measuring import markdown
from benchmarks.peers.engines import ENGINES, OUR_TORCH, OURS, PEERS
from benchmarks.peers.summary import disturbed

Workload = dict[str, Any]


def caption(results: dict[str, Any]) -> str:
    setup = results["setup"]
    parts = [f"{setup['model']} on {setup['cpu']}", f"threads={setup['threads']}", setup["gguf"]]
    parts += [f"{key}={value}" for key, value in setup["load"].items()]
    return ", ".join(filter(None, [*parts, setup["quick"] and "quick sizes"]))


def report(results: dict[str, Any]) -> str:
    summary = results["summary"]
    engines = [name for name in ENGINES if any(name in w["engines"] for w in summary.values())]
    peers = [name for name in engines if name in PEERS]

    def row(label: str, cell: Callable[[Workload], str]) -> list[str]:
        return [label, *map(cell, summary.values())]

    def engine_rows(names: list[str], cell: Callable[[dict[str, Any]], str]) -> list[list[str]]:
        return [
            row(
                ENGINES[name].label,
                lambda w, name=name: cell(w["engines"][name]) if name in w["engines"] else "",
            )
            for name in names
        ]

    tables = {
        "seconds": engine_rows(engines, lambda e: _figure(e["seconds"], e["estimated"], ".3g"))
    }
    if peers and OURS in engines:
        tables["peer's time over ours"] = [
            *engine_rows(peers, lambda e: _figure(e["ratio"], e["estimated"], ".2f")),
            row("**fastest peer**", lambda w: _figure(w.get("ratio"), w.get("estimated"), ".2f")),
        ]
        tables["first tokens equal to ours"] = engine_rows(peers, _agreement)
    if any("plain_transformers" in workload for workload in summary.values()):
        tables["plain transformers' time over"] = [row(ENGINES[OUR_TORCH].label, _over_plain)]
    tables["peak memory, MB"] = engine_rows(engines, lambda e: f"{e['peak_memory'] / 1e6:,.0f}")
    if (limits := results["limits"]) and OURS in engines:
        tables["our share of the limit"] = [
            row(f"arithmetic, {limits['flops'] / 1e9:.0f} GFLOP/s", lambda w: _share(w, "flops")),
            row(f"memory, {limits['bytes'] / 1e9:.1f} GB/s", lambda w: _share(w, "bytes")),
        ]
    parts = [markdown([[title, *summary], *rows]) for title, rows in tables.items()]
    return "\n\n".join([caption(results), *parts, "\n".join(_notes(results))]) + "\n"


def _figure(spread: dict[str, float] | None, estimated: bool | None, style: str) -> str:
    if spread is None:
        return ""
    middle, low, high = (
        f"{spread[key]:{',.0f' if spread[key] >= 100 else style}}"
        for key in ("median", "min", "max")
    )
    return ("~" if estimated else "") + middle + (f" ({low}-{high})" if spread["count"] > 1 else "")


def _over_plain(workload: Workload) -> str:
    plain = workload.get("plain_transformers", {})
    return _figure(plain.get("ratio"), plain.get("estimated"), ".2f")


def _agreement(entry: dict[str, Any]) -> str:
    tokens = entry["first_tokens"]
    if not (total := sum(tokens.values())):
        return "not compared"
    ties = f", {tokens['near_tie']} near" if tokens["near_tie"] else ""
    return f"{tokens['equal']}/{total}{ties}"


def _share(workload: Workload, limit: str) -> str:
    return f"{workload['share_of_limit'][limit]:.0%}" if "share_of_limit" in workload else ""


def _notes(results: dict[str, Any]) -> list[str]:
    entries = [entry for w in results["summary"].values() for entry in w["engines"].values()]
    notes = ["Medians, with the lowest and highest in brackets where there was more than a round."]
    if any(entry["estimated"] for entry in entries):
        notes.append("~ marks an estimate: the run was capped, and its time scaled to the whole.")
    if runs := disturbed(results):
        notes.append(f"Other programs used the CPU during: {', '.join(runs)}.")
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return [*notes, f"Versions: {versions}."]
