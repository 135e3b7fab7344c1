"""What the disk tier costs when it cannot help: a flood of short rows, a lock, and shrinking."""

import argparse
import random
import sqlite3
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import kvgrove
from benchmarks.common.measuring import show, timed
from benchmarks.common.options import parser_with_model, positive
from benchmarks.saved_state import Rows, fill_folder, load, made_up_prompt
from kvgrove.tiers.disk import upkeep

TEMPLATE = "Review: {text}\nMood: {mood:good|bad}"
WORDS = "the a plot cast was is very not slow fine dull film story and but too long fun".split()  # noqa: SIM905


def records(count: int) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    return ({"text": f"{n} {' '.join(rng.choices(WORDS, k=12))}"} for n in range(count))


def time_fill(options: argparse.Namespace, cache_dir: Path | None) -> tuple[float, float]:
    """Seconds on the clock and on all threads, until the engine has closed."""
    with load(options, cache_dir=cache_dir) as engine, warnings.catch_warnings():
        warnings.simplefilter("ignore", kvgrove.LowMassWarning)
        wall, cpu = time.perf_counter(), time.process_time()
        for _ in engine.fill(TEMPLATE, records(options.rows)):
            pass
    return time.perf_counter() - wall, time.process_time() - cpu


def measure_fill(options: argparse.Namespace, scratch: Path) -> Rows:
    plain, tiered = time_fill(options, None), time_fill(options, scratch)
    blocks = f"{upkeep.usage(scratch).blocks:,} blocks"
    names = (f"{options.rows:,} short rows, which leave {blocks}", "their CPU time")
    return [compare(*row) for row in zip(names, plain, tiered, strict=True)]


def measure_lock(options: argparse.Namespace, scratch: Path) -> Rows:
    """The index is locked while a write waits for it."""
    prompt, other = ([token % 256 for token in made_up_prompt(n)[:100]] for n in (0, 1))
    with load(options) as plain, load(options, cache_dir=scratch) as tiered:
        for engine in (plain, tiered):
            engine.context(prompt)
        tiered.explain(prompt)  # This waits for the writes.
        with closing(sqlite3.connect(scratch / "kvgrove-v1" / "index.sqlite")) as holder:
            holder.execute("BEGIN EXCLUSIVE")
            misses = [timed(engine.context, other)[0] for engine in (plain, tiered)]
            rows = [compare("locked: the first miss", *misses)]
            for name, calls in {
                "a hit in memory": [partial(engine.logits, prompt) for engine in (plain, tiered)],
                "stats()": [engine.stats for engine in (plain, tiered)],
            }.items():
                times = list(zip(*([timed(c)[0] for c in calls] for _ in range(200)), strict=True))
                rows.append(compare(f"locked: {name}, median", *map(median, times)))
                rows.append(compare(f"locked: {name}, slowest", *map(max, times)))
    return rows


def measure_shrinking(options: argparse.Namespace, scratch: Path) -> Rows:
    """New prompts go on until a folder of many blocks is down to a tenth."""
    fill_folder(scratch, options.blocks)
    limit, times, start = upkeep.usage(scratch).bytes // 10, [], time.perf_counter()
    with load(options) as plain, load(options, cache_dir=scratch, disk=limit) as tiered:
        while not times or upkeep.usage(scratch).bytes > limit:
            prompt = [token % 256 for token in made_up_prompt(len(times))[:40]]
            times.append([timed(engine.logits, prompt)[0] for engine in (plain, tiered)])
            time.sleep(0.2)
    name = f"shrinking {options.blocks:,} blocks for {time.perf_counter() - start:.0f} s"
    return [compare(f"{name}: the slowest miss", *map(max, zip(*times, strict=True)))]


def compare(name: str, plain: float, tiered: float) -> list[str]:
    return [name, f"{plain:.3g} s", f"{tiered:.3g} s", f"{tiered / plain:.2f}"]


PARTS = {"fill": measure_fill, "lock": measure_lock, "shrink": measure_shrinking}


def main(arguments: list[str] | None = None) -> None:
    parser = parser_with_model(__doc__)
    parser.add_argument("--rows", type=positive, help="default: 100,000")
    parser.add_argument("--blocks", type=positive, help="default: 298,000")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--folder", type=Path, help="a folder on the disk to measure")
    options = parser.parse_args(arguments)
    options.rows = options.rows or (50 if options.quick else 100_000)
    options.blocks = options.blocks or (500 if options.quick else 298_000)
    rows = [["", "no tier", "disk tier", "ratio"]]
    for part in options.only:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            rows += PARTS[part](options, Path(scratch))
    show(options, rows)


if __name__ == "__main__":
    main()
