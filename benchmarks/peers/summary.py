"""From single runs to medians, ratios, agreement and shares of the CPU's limits."""

from statistics import median
from typing import Any

from benchmarks.common.workloads import NAMES
from benchmarks.peers.engines import ENGINES, OUR_TORCH, OURS, PEERS

Run = dict[str, Any]

DISTURBING_LOAD = 0.1  # Cores.


def summarize(results: dict[str, Any]) -> dict[str, Any]:
    """An entry for each workload that has a finished run."""
    summary = {}
    for name in NAMES:
        runs = [run for run in results["runs"] if run["workload"] == name and "error" not in run]
        if runs:
            summary[name] = _workload(runs, results["work"][name], results["limits"])
    return summary


def _workload(
    runs: list[Run], work: dict[str, float], limits: dict[str, float] | None
) -> dict[str, Any]:
    ours = {run["round"]: run for run in runs if run["engine"] == OURS}
    engines = {}
    for engine in ENGINES:
        if own := [run for run in runs if run["engine"] == engine]:
            engines[engine] = {
                "seconds": _spread([run["seconds"] for run in own]),
                "estimated": any(run["share_run"] < 1 for run in own),
                "peak_memory": max(run["peak_memory"] for run in own),
            }
            if engine != OURS:
                engines[engine] |= _against(own, ours)

    summary: dict[str, Any] = {"engines": engines}
    fastest: dict[int, Run] = {}
    for run in sorted(runs, key=lambda run: run["seconds"]):
        if run["engine"] in PEERS and run["round"] in ours:
            fastest.setdefault(run["round"], run)
    if fastest:
        summary["ratio"] = _against(list(fastest.values()), ours)["ratio"]
        summary["fastest_peers"] = sorted({run["engine"] for run in fastest.values()})
        summary["estimated"] = any(run["share_run"] < 1 for run in fastest.values())
    backend = {run["round"]: run for run in runs if run["engine"] == OUR_TORCH}
    if backend and (plain := [run for run in runs if run["engine"] == "transformers"]):
        estimated = engines["transformers"]["estimated"]
        summary["plain_transformers"] = {**_against(plain, backend), "estimated": estimated}
    if ours and limits:
        seconds = engines[OURS]["seconds"]["median"]
        summary["share_of_limit"] = {key: work[key] / limits[key] / seconds for key in work}
    return summary


def _against(peer: list[Run], ours: dict[int, Run]) -> dict[str, Any]:
    """Compare runs only within a round: they had the same text, and ran minutes apart at most."""
    pairs = [(run, ours[run["round"]]) for run in peer if run["round"] in ours]
    tokens = {"equal": 0, "near_tie": 0, "different": 0}
    for theirs, own in pairs:
        for index, token in enumerate(theirs["first_tokens"] or ()):
            if token == own["first_tokens"][index]:
                tokens["equal"] += 1
            else:
                tokens["near_tie" if token in own["near_ties"][index] else "different"] += 1
    ratios = [theirs["seconds"] / own["seconds"] for theirs, own in pairs]
    return {"ratio": _spread(ratios) if ratios else None, "first_tokens": tokens}


def _spread(values: list[float]) -> dict[str, float]:
    return {"median": median(values), "min": min(values), "max": max(values), "count": len(values)}


def disturbed(results: dict[str, Any]) -> list[str]:
    """The runs during which other programs used the CPU."""
    return [
        f"{run['engine']} {run['workload']} in round {run['round']}"
        for run in results["runs"]
        if run.get("others_load", 0) > DISTURBING_LOAD
    ]


def problems(results: dict[str, Any]) -> list[str]:
    """What makes the figures unfit to report."""
    found = [
        f"{run['engine']} failed on {run['workload']}: {run['error']}"
        for run in results["runs"]
        if "error" in run
    ]
    for name, workload in summarize(results).items():
        for engine, entry in workload["engines"].items():
            if count := entry.get("first_tokens", {}).get("different"):
                found.append(f"{engine} and {OURS} disagree on {count} first token(s) of {name}.")
    return found
