"""How `fill` scales with its rows, and what it and `score` cost over a bare batch of logits.

python -m benchmarks.fill_scaling rows     # kvgrove fill on 1,000 and 10,000 rows; a tiny model
python -m benchmarks.fill_scaling rubric   # 64 items behind 2,000 tokens; SmolLM2-135M
python -m benchmarks.fill_scaling replicas # two replicas against one process; SmolLM2-135M
"""

import argparse
import csv
import multiprocessing
import random
import re
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import kvgrove
from benchmarks.common.machine import cpu_name, peak_memory
from benchmarks.common.measuring import timed
from benchmarks.common.text import natural_tokens
from kvgrove import LowMassWarning
from kvgrove.checkpoint import open_checkpoint
from kvgrove.cli import main as run_command
from kvgrove.cli.options import DEFAULT_MODEL
from tests.support.network import only_loopback
from tests.support.tiny import write_tiny

WORDS = ["the", "good", "bad", "water", "story", "was", "very", "not", "long", "little", "and"]
FORM = "Say what people made of it. " * 20 + (
    "\nReview: {review}\nMood: {mood:good|bad}\nStars: {stars:1..5}\nWhy: {why:text(4)}\n"
)


def scale_rows(counts: list[int], disk_tier: bool) -> None:
    """The model is tiny so that all that is not arithmetic shows."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = ["-m", str(write_tiny(folder / "model")), "--memory", "8MB", "--threads", "1"]
        results = []
        for run, count in enumerate(counts):
            rows = write_rows(folder / f"rows-{run}.csv", count)
            tier = ["--cache-dir", f"{folder}/cache-{run}"] if disk_tier else ["--no-cache-dir"]
            arguments = ["fill", FORM, str(rows), "-o", f"{folder}/out-{run}.csv", *flags, *tier]
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                results.append(fresh.submit(measure_command, arguments).result())
    print(f"{'rows':>8} {'seconds':>8} {'ratio':>6} {'peak MB':>8} {'ratio':>6}")
    for count, (seconds, peak) in zip(counts, results, strict=True):
        time_ratio, peak_ratio = seconds / results[0][0], peak / results[0][1]
        print(f"{count:8,} {seconds:8.2f} {time_ratio:6.2f} {peak / 1e6:8.1f} {peak_ratio:6.2f}")


def write_rows(path: Path, count: int) -> Path:
    draw = random.Random(0)
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "review"])
        writer.writerows((n, " ".join(draw.choices(WORDS, k=20))) for n in range(count))
    return path


def measure_command(arguments: list[str]) -> tuple[float, int]:
    warnings.simplefilter("ignore", LowMassWarning)  # A random model gives options a low mass.
    start = time.perf_counter()
    if status := run_command(arguments):
        raise SystemExit(status)
    return time.perf_counter() - start, peak_memory()


def compare_replicas(model: str, count: int) -> None:
    """The rate is the command's own, which counts from when an engine begins its rows."""
    ways = {
        "one process, 1 thread": ["--threads", "1"],
        "one process, 2 threads": ["--threads", "2"],
        "2 replicas, 1 thread each": ["--threads", "1", "--replicas", "2"],
    }
    with open_checkpoint(model) as checkpoint:  # The hub is out of reach below.
        command = [sys.executable, "-m", "kvgrove", "fill", "-m", str(checkpoint.folder), FORM]
    outputs, rates = set(), []
    print(f"{'':26} {'seconds':>8} {'to start and end':>17} {'rows/s':>7} {'ratio':>6}")
    with tempfile.TemporaryDirectory() as name, only_loopback():
        command += [str(write_rows(Path(name, "rows.csv"), count)), "--no-cache-dir"]
        for way, flags in ways.items():
            seconds, done = timed(subprocess.run, command + flags, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(done.stderr)
            outputs.add(done.stdout)
            rate = float(re.findall(r"([\d.,]+) rows/s;", done.stderr)[-1].replace(",", ""))
            rates.append(rate)
            rest = seconds - count / rate
            print(f"{way:26} {seconds:8.1f} {rest:17.1f} {rate:7.1f} {rate / rates[0]:6.2f}")
    if len(outputs) != 1:
        raise SystemExit("The outputs differ.")


def rate_behind_rubric(model: str) -> None:
    """All get the same items over the same warm rubric, and nothing else in the cache."""
    warnings.simplefilter("ignore", LowMassWarning)
    with open_checkpoint(model) as checkpoint:
        tokens = natural_tokens(checkpoint.folder)
    with kvgrove.load(model) as engine:
        rubric = engine.detokenize(list(islice(tokens, 2000))).rstrip() + "\nItem:"
        items = [engine.detokenize(list(islice(tokens, 36))) for _ in range(64)]
        form = rubric.replace("{", "{{").replace("}", "}}") + " {item}\nRating: {rating:0..10}"
        prompts = [engine.tokenize(f"{rubric} {item}\nRating: ") for item in items]
        head = engine.context(rubric)
        ways = {
            "logits": lambda: engine.logits(prompts),
            "score": lambda: engine.score([head + f" {i}\nRating: " for i in items], range(11)),
            "fill": lambda: list(engine.fill(form, ({"item": item} for item in items))),
        }
        seconds = {}
        with head.pin():
            for name, way in ways.items():
                engine.clear()
                before, start = engine.stats().computed_tokens, time.perf_counter()
                way()
                seconds[name] = time.perf_counter() - start
                computed = engine.stats().computed_tokens - before
                ratio = seconds[name] / seconds["logits"]
                print(
                    f"{name:8} {seconds[name]:6.2f} s {ratio:5.2f}x {computed:7,} tokens computed"
                )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    measures = parser.add_subparsers(dest="measure", required=True)
    rows = measures.add_parser("rows")
    rows.add_argument("--counts", type=int, nargs="+", default=[1000, 10_000])
    rows.add_argument("--disk-tier", action="store_true")
    measures.add_parser("rubric").add_argument("--model", default=DEFAULT_MODEL)
    replicas = measures.add_parser("replicas")
    replicas.add_argument("--model", default=DEFAULT_MODEL)
    replicas.add_argument("--count", type=int, default=1000)
    arguments = parser.parse_args()
    print(cpu_name())
    if arguments.measure == "rows":
        scale_rows(arguments.counts, arguments.disk_tier)
    elif arguments.measure == "replicas":
        compare_replicas(arguments.model, arguments.count)
    else:
        rate_behind_rubric(arguments.model)


if __name__ == "__main__":
    main()
