"""How soon a restore or a disk hit answers, and what the disk tier and the fingerprint cost."""

import argparse
import multiprocessing
import os
import random
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, nullcontext
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import kvgrove
from benchmarks.common.measuring import show, spread, text_for, timed
from benchmarks.common.options import parser_with_model, positive
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.tiers.blocks import BLOCK_TOKENS, chain_of, seal
from kvgrove.tiers.disk.tier import DiskTier
from kvgrove.tiers.tier import Write

Rows = list[list[str]]
STRETCH = 512
FINGERPRINT = digest("benchmark")


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def load(options: argparse.Namespace, **keywords: Any) -> "kvgrove.Engine":
    return kvgrove.load(options.model, threads=options.threads, **keywords)


def resume(options: argparse.Namespace, tokens: list[int], path: Path) -> tuple[float, bytes, int]:
    """Seconds to the first logits from a state file or a cache folder; those; tokens computed."""
    with load(options, cache_dir=path if path.is_dir() else None) as engine:
        seconds, logits = timed(
            lambda: engine.logits(tokens if path.is_dir() else engine.restore(path))
        )
        return seconds, logits.tobytes(), engine.stats().computed_tokens


def forget_pages(path: Path) -> None:
    """Make the system read these files from the device again."""
    for file in path.rglob("*.*") if path.is_dir() else [path]:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_resuming(options: argparse.Namespace, scratch: Path) -> Rows:
    tokens = list(islice(text_for(options.model), options.tokens))
    file, folder = scratch / "state.safetensors", scratch / "resume"
    with load(options) as engine:
        prefill, logits = timed(engine.logits, tokens)
        saving, _ = timed(engine.context(tokens).save, file)
        state_bytes = len(tokens) * engine._instance.layout.bytes_per_token
    with load(options, cache_dir=folder) as engine:
        engine.logits(engine.restore(file))  # Fills the folder without a second prefill.
    size = file.stat().st_size
    rows = [
        [f"prefill of {len(tokens):,} tokens", f"{prefill:.2f} s", ""],
        ["save", f"{saving:.2f} s", f"{size:,} bytes, {size / state_bytes:.4f} of its state"],
    ]
    for name, path in (("restore", file), ("disk hit", folder)):
        for cold in (False, True) if hasattr(os, "posix_fadvise") else (False,):
            times = []
            for _ in range(options.rounds):
                if cold:
                    forget_pages(path)
                seconds, again, computed = in_new_process(resume, options, tokens, path)
                if again != logits.tobytes() or computed > 1:
                    raise SystemExit(f"The {name} gave other bits, or computed {computed} tokens.")
                times.append(seconds)
            source = "the device" if cold else "the page cache"
            sooner = f"{prefill / median(times):.0f} times sooner"
            rows.append([f"first logits, {name} from {source}", f"{spread(times)} s", sooner])
    return rows


def measure_spilling(options: argparse.Namespace, scratch: Path) -> Rows:
    """Two engines take turns along one prompt, so that drift in the machine's speed hits both."""
    tokens = list(islice(text_for(options.model), options.tokens))
    with load(options) as plain, load(options, cache_dir=scratch / "spill") as tiered:
        seconds = {plain: 0.0, tiered: 0.0}
        turns = [plain, tiered]
        for stop in range(STRETCH, len(tokens) + STRETCH, STRETCH):
            for engine in turns:
                seconds[engine] += timed(engine.logits, tokens[:stop])[0]
                # This waits for the writes, which would otherwise run in the other's time.
                seconds[engine] += timed(engine.explain, tokens)[0]
            turns.reverse()
    share = f"{seconds[tiered] / seconds[plain] - 1:+.1%} on {seconds[plain]:.2f} s"
    return [["prefill with the tier, writes included", f"{seconds[tiered]:.2f} s", share]]


class NoHash:
    def update(self, data: memoryview) -> None:
        pass

    def digest(self) -> bytes:
        return b""


def time_load(options: argparse.Namespace, hashing: bool, cache_dir: Path | None) -> float:
    with nullcontext() if hashing else mock.patch("kvgrove.checkpoint.tensor.blake3", NoHash):
        seconds, engine = timed(lambda: load(options, cache_dir=cache_dir))
    engine.close()
    return seconds


def measure_loading(options: argparse.Namespace, scratch: Path) -> Rows:
    ways = {
        "load without hashing the weights": (False, None),
        "load": (True, None),
        "load with `cache_dir`": (True, scratch / "load"),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(3 * options.rounds):
        for name, way in ways.items():
            times[name].append(in_new_process(time_load, options, *way))
    rows, before = [], None
    for name, seconds in times.items():
        change = f"{median(seconds) / before - 1:+.1%} on the row above" if before else ""
        rows.append([name, f"{spread(seconds, '.3f')} s", change])
        before = median(seconds)
    return rows


def made_up_prompt(number: int) -> list[int]:
    """Fifty blocks, the first of which is a sibling of every other prompt's."""
    return random.Random(number).choices(range(50_000), k=50 * BLOCK_TOKENS)


def fill_folder(folder: Path, blocks: int) -> None:
    with closing(DiskTier(folder, 10**12)) as tier:
        for number in range(blocks // 50):
            chain = chain_of(FINGERPRINT, None, made_up_prompt(number))
            tier.write([Write(chain, {block.key: seal(block, bytes(64)) for block in chain})])


def open_and_look_up(folder: Path, prompts: int, rng: random.Random) -> tuple[float, float]:
    """Seconds for the first lookup, which opens the index, and for a later one."""
    asked = [[*made_up_prompt(rng.randrange(prompts))[:-7], 0] for _ in range(2)]
    chains = [chain_of(FINGERPRINT, None, tokens) for tokens in asked]
    with closing(DiskTier(folder, 10**12)) as tier:
        (first, _), (later, found) = (timed(tier.match, chain) for chain in chains)
    if len(found) != 50:
        raise SystemExit("A stored prompt was not found.")
    return first, later


def measure_scaling(options: argparse.Namespace, scratch: Path) -> Rows:
    sizes = (100, 1000) if options.quick else (10_000, 100_000)
    for size in sizes:
        fill_folder(scratch / str(size), size)
    rng = random.Random(0)
    runs = [[open_and_look_up(scratch / str(n), n // 50, rng) for n in sizes] for _ in range(200)]
    rows = []
    for column, name in enumerate(("open and look up", "look up again")):
        small, large = (median(run[size][column] for run in runs) for size in (0, 1))
        ratio = f"{large / small:.2f} times that among {sizes[0]:,}"
        rows.append([f"{name} among {sizes[1]:,} blocks", f"{large * 1e3:.2f} ms", ratio])
    return rows


PARTS = {
    "resume": measure_resuming,
    "spill": measure_spilling,
    "load": measure_loading,
    "scale": measure_scaling,
}


def main(arguments: list[str] | None = None) -> None:
    parser = parser_with_model(__doc__)
    parser.add_argument("--tokens", type=positive, help="default: 4000")
    parser.add_argument("--rounds", type=positive, default=3, help="new processes for each way")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--folder", type=Path, help="a folder on the disk to measure")
    options = parser.parse_args(arguments)
    options.tokens = options.tokens or (200 if options.quick else 4000)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        rows = [row for part in options.only for row in PARTS[part](options, Path(scratch))]
    show(options, [["", "time", "comparison"], *rows])


if __name__ == "__main__":
    main()
