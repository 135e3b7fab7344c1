"""Peak memory beside the weights and the KV state, CPU use when idle, and the command's start."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import kvgrove
from benchmarks.common.machine import peak_memory
from benchmarks.common.measuring import show, spread, text_for
from benchmarks.common.options import parser_with_model, positive
from kvgrove.checkpoint import open_checkpoint
from kvgrove.checkpoint.folder import weights_files

PROMPT = "Name three rivers in Europe."


def use_engine(model: str, threads: int, tokens: list[int], idle: float) -> tuple[int, int, float]:
    """The peak bytes, the KV bytes, and the share of a core used while idle afterwards."""
    with kvgrove.load(model, threads=threads) as engine:
        engine.sample(tokens, n=16, temperature=1, seed=0, max_tokens=8, ignore_eos=True)
        time.sleep(idle / 10)  # The threads spin briefly before they sleep.
        before = time.process_time()
        time.sleep(idle)
        return peak_memory(), engine.stats().memory_used, (time.process_time() - before) / idle


def first_token_seconds(model: str, threads: int) -> float:
    """From starting `kvgrove generate` to its first byte of output, with an empty disk tier."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile() as log:
        command = [sys.executable, "-m", "kvgrove", "generate", PROMPT, "--max-tokens", "16"]
        command += ["-m", model, "--threads", str(threads), "--cache-dir", cache]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
            process.stdout.read(1)
            seconds = time.perf_counter() - started
            process.stdout.read()
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read().decode(errors="replace"))
    return seconds


def main(arguments: list[str] | None = None) -> None:
    parser = parser_with_model(__doc__)
    parser.add_argument("--rounds", type=positive, default=5)
    options = parser.parse_args(arguments)
    with open_checkpoint(options.model) as checkpoint:
        weights = sum(path.stat().st_size for path in weights_files(checkpoint.folder))
        room = checkpoint.config.get("n_positions", sys.maxsize) - 8  # GPT-2 holds only 1,024.
    tokens = list(islice(text_for(options.model), min(room, 128 if options.quick else 2048)))
    # A fresh process, so that tokenizing the text above is no part of the peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pause = 0.2 if options.quick else 2
        peak, kv, idle = pool.submit(
            use_engine, options.model, options.threads, tokens, pause
        ).result()
    starts = [first_token_seconds(options.model, options.threads) for _ in range(options.rounds)]

    megabytes = {
        f"peak memory: 16 samples after {len(tokens):,} tokens": peak,
        "weights as stored": weights,
        "KV state in use": kv,
        "all the rest": peak - weights - kv,
    }
    rows = [
        ["what", "measured"],
        *([name, f"{size / 1e6:,.0f} MB"] for name, size in megabytes.items()),
        ["CPU while idle", f"{idle:.2%} of a core"],
        ["first token of `kvgrove generate`", f"{spread(starts)} s"],
    ]
    show(options, rows)


if __name__ == "__main__":
    main()
