"""Time kvgrove and its peers on six workloads. docs/performance.md has the method."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks.common.machine import ROOT, cpu_name
from benchmarks.common.options import parser_with_model
from benchmarks.common.text import natural_tokens
from benchmarks.common.workloads import FULL, GROUPS, NAMES, QUICK, Job, make_jobs
from benchmarks.peers.engines import ENGINES, OURS, PEERS, installed_version
from benchmarks.peers.engines.base import Cap
from benchmarks.peers.limits import least_work, measure_limits
from benchmarks.peers.results import Results
from benchmarks.peers.runner import Runner
from benchmarks.peers.settings import BestSettings
from benchmarks.peers.summary import DISTURBING_LOAD, problems
from benchmarks.peers.table import report
from kvgrove.checkpoint import open_checkpoint
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.errors import Error, ModelError

CAPPED = "transformers"
CLOSE_TO_FASTEST = 1.15  # An estimate within this of the fastest peer decides nothing.


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = parser_with_model(__doc__, prog="python -m benchmarks")
    add = parser.add_argument
    add("--engines", nargs="+", choices=list(ENGINES), default=[OURS, *PEERS])
    add("--workloads", nargs="+", choices=NAMES, default=NAMES)
    add("--rounds", type=int, default=1, help="0 only reports what --out holds (default: 1)")
    add("--text", type=Path, help="natural text (default: Python's help topics)")
    add("--cap", type=float, default=6, help=f"seconds before {CAPPED} may be stopped (default: 6)")
    add("--tune", action="store_true", help="first find and keep each peer's fastest settings")
    add("--out", type=Path, help="folder for the results; one that has some gains more rounds")
    add("--work-dir", type=Path, default=ROOT / "build" / "benchmarks", help="for GGUF files")
    add("--load", nargs="+", type=_keyword, default=[], metavar="KEY=VALUE", help="for our `load`")
    add("--gguf", type=Path, help="a GGUF file of the model, for each engine that reads one")
    add("--tie", type=float, default=0.5, help="logits this close may swap places (default: 0.5)")
    options = parser.parse_args(arguments)
    options.load = dict(options.load)
    if options.gguf and not options.gguf.is_file():
        parser.error(f"{options.gguf} is no file")
    if missing := [name for name in _peer_packages(options) if not installed_version(name)]:
        parser.error(
            f"not installed: {' '.join(missing)}. Install them with pip, or choose --engines."
        )
    return options


def _keyword(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("expected KEY=VALUE, such as chunk_size=256")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def _peer_packages(options: argparse.Namespace) -> list[str]:
    peers = [ENGINES[name] for name in options.engines if name != OURS]
    return [peer.package for peer in peers] + ["gguf"] * any(peer.needs_gguf for peer in peers)


def check_family(config: dict[str, Any]) -> None:
    if config.get("model_type") != "llama":
        raise ModelError("The benchmark needs a model of the Llama family, such as SmolLM2.")


def run_round(
    options: argparse.Namespace,
    runner: Runner,
    best: BestSettings,
    jobs: dict[str, Job],
    results: Results,
) -> None:
    number = results.next_round()
    # The order turns round each time, so that a drift in the machine's speed favours no engine.
    # The capped engine comes last, because its cap depends on the others' times.
    order = [name for name in ENGINES if name in options.engines][:: 1 if number % 2 else -1]
    order.sort(key=lambda name: name == CAPPED)
    for group in GROUPS:
        chosen = [jobs[name] for name in group if name in options.workloads]
        peer_times: dict[str, list[float]] = {job.name: [] for job in chosen}
        for engine in order:
            caps = {
                name: Cap(options.cap, CLOSE_TO_FASTEST * min(times, default=0))
                for name, times in peer_times.items()
            }
            for settings, alike in groupby(chosen, lambda job, e=engine: best.get(e, job.name)):
                for run in runner.run(engine, settings, jobs["warm-up"], list(alike), caps):
                    results.add({"round": number, **run})
                    print(f"round {number}  {_progress(run)}", file=sys.stderr, flush=True)
                    if engine in PEERS and "seconds" in run:
                        peer_times[run["workload"]].append(run["seconds"])


def _progress(run: dict[str, Any]) -> str:
    outcome = run.get("error") or f"{run['seconds']:8.2f} s"
    if run.get("share_run", 1) < 1:
        outcome += f", estimated from {run['share_run']:.0%} of the work"
    if run.get("others_load", 0) > DISTURBING_LOAD:
        outcome += f", while other programs used {run['others_load']:.1f} cores"
    return f"{run['workload']:7} {run['engine']:13} {outcome}"


def benchmark(options: argparse.Namespace, runner: Runner) -> Results:
    sizes = QUICK if options.quick else FULL
    machine = {"model": Path(options.model).name, "cpu": cpu_name(), "threads": options.threads}
    machine["gguf"] = options.gguf and options.gguf.name
    folder = options.out or options.work_dir / time.strftime("%Y%m%d-%H%M%S")
    setup = {**machine, "load": options.load, "quick": options.quick, "sizes": asdict(sizes)}
    results = Results(folder, setup)
    tuned = options.work_dir / f"settings-{digest(repr(machine))[:16]}.json"
    best = BestSettings(tuned, ours=options.load)
    # Quantized weights are fewer bytes, and use integer arithmetic with limits of its own.
    has_limits = not options.gguf and "quantize" not in options.load
    text = natural_tokens(runner.checkpoint.folder, options.text)
    if options.tune:
        jobs = make_jobs(sizes, text)
        for engine in [name for name in options.engines if name in PEERS]:
            best.tune(runner, engine, jobs["warm-up"], [jobs[name] for name in options.workloads])
    for _ in range(1, results.next_round()):
        make_jobs(sizes, text)  # Pass the text that earlier rounds had.
    try:
        for _ in range(options.rounds):
            jobs = make_jobs(sizes, text)
            results.data["work"] = {n: least_work(runner.checkpoint, jobs[n]) for n in NAMES}
            for package in (ENGINES[name].package for name in options.engines):
                results.data["versions"][package] = installed_version(package) or "from source"
            if has_limits:
                results.add_limits(measure_limits(options.threads))
            run_round(options, runner, best, jobs, results)
        if has_limits and options.rounds > 0:
            results.add_limits(measure_limits(options.threads))
    finally:
        results.save()
        results.draw()
        print(report(results.data))
        print(f"The table, the JSON and the chart are in {folder}", file=sys.stderr)
    return results


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    try:
        with open_checkpoint(options.model, check_family) as checkpoint:
            runner = Runner(
                checkpoint, options.threads, options.work_dir, options.gguf, options.tie
            )
            results = benchmark(options, runner)
    except (Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    found = problems(results.data)
    for problem in found:
        print(f"problem: {problem}", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
