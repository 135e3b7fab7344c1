"""Perplexity and memory of quantised models. docs/performance.md has the method."""

import argparse
import ctypes
import logging
import math
import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np

import kvgrove
from benchmarks.common.gguf_file import write_gguf
from benchmarks.common.machine import ROOT
from benchmarks.common.options import parser_with_model
from benchmarks.common.text import natural_tokens
from kvgrove.checkpoint import open_checkpoint

WINDOW = 512
MOST_PERPLEXITY = 1.01
SPARE_BYTES = 250e6

Windows = list[list[int]]


def quantized_file(model: str, kind: str, folder: Path) -> Path:
    """Made on first use by the function behind `llama-quantize`."""
    path = folder / f"{Path(model).name}-{kind}.gguf"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "bf16":
        with open_checkpoint(model) as checkpoint:
            write_gguf(checkpoint, path, kind)
        return path
    llama, source, partial = _llama(), quantized_file(model, "bf16", folder), path.with_suffix("")
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp cannot make {path}.")
    return partial.replace(path)


def our_perplexity(model: str | Path, windows: Windows, **keywords: object) -> float:
    with kvgrove.load(model, memory="256MB", **keywords) as engine:
        return _perplexity(windows, (engine.logits(ids, last=len(ids)) for ids in windows))


def llama_perplexity(path: Path, windows: Windows, threads: int) -> float:
    model = _llama().Llama(
        str(path),
        n_ctx=WINDOW,
        n_threads=threads,
        n_threads_batch=threads,
        logits_all=True,
        flash_attn=True,
        verbose=False,
    )

    def logits(ids: list[int]) -> np.ndarray:
        model.reset()
        model.eval(ids)
        return model.scores[: len(ids)]

    return _perplexity(windows, map(logits, windows))


def _perplexity(windows: Windows, all_logits: Iterator[np.ndarray]) -> float:
    losses = []
    for ids, logits in zip(windows, all_logits, strict=True):
        for row, token in zip(logits, ids[1:], strict=False):
            top = row.max()
            losses.append(math.log(np.exp(row - top).sum()) + float(top - row[token]))
    return math.exp(np.mean(losses))


def _llama():
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    return llama_cpp


def _peak_memory(path: Path, prompt: list[int], threads: int) -> tuple[int, int]:
    """The most bytes that this process ever had resident, and the bytes of its state."""
    with kvgrove.load(path, threads=threads) as engine:
        engine.generate(prompt, max_tokens=8, ignore_eos=True)
        # Unlike getrusage's, this peak is not inherited from the parent process.
        status = dict(
            line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines()
        )
        return int(status["VmHWM"].split()[0]) * 1024, engine.stats().memory_used


def check_memory(path: Path, windows: Windows, threads: int) -> bool:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        peak, kv = process.submit(_peak_memory, path, windows[0], threads).result()
    size = path.stat().st_size
    limit = size + kv + SPARE_BYTES
    print(
        f"{path.name}: file {size / 1e6:,.0f} MB, state {kv / 1e6:,.0f} MB, "
        f"peak resident {peak / 1e6:,.0f} MB, limit {limit / 1e6:,.0f} MB"
    )
    return peak <= limit


def check_perplexity(path: Path, windows: Windows, threads: int) -> bool:
    ours = our_perplexity(path, windows, threads=threads)
    theirs = llama_perplexity(path, windows, threads)
    print(f"{path.name}: kvgrove {ours:.3f}, llama.cpp {theirs:.3f} ({ours / theirs - 1:+.2%})")
    return ours <= MOST_PERPLEXITY * theirs


def check_quantize(model: str, windows: Windows, threads: int) -> bool:
    stored, int8, int4 = (
        our_perplexity(model, windows, threads=threads, quantize=quantize)
        for quantize in (None, "int8", "int4")
    )
    print(
        f"as stored {stored:.3f}, int8 {int8:.3f} ({int8 / stored - 1:+.2%}), "
        f"int4 {int4:.3f} ({int4 / stored - 1:+.2%})"
    )
    return int8 <= MOST_PERPLEXITY * stored


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = parser_with_model(__doc__, prog="python -m benchmarks.quantized")
    add = parser.add_argument
    add("task", choices=["files", "perplexity", "memory", "quantize"])
    add("--types", nargs="+", default=["Q8_0", "Q4_K_M"], help="as llama-quantize names them")
    add("--work-dir", type=Path, default=ROOT / "build" / "benchmarks", help="for GGUF files")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    with open_checkpoint(options.model) as checkpoint:
        tokens = list(islice(natural_tokens(checkpoint.folder), WINDOW if options.quick else 8000))
    windows = [tokens[first : first + WINDOW] for first in range(0, len(tokens), WINDOW)]
    if options.task == "quantize":
        return 0 if check_quantize(options.model, windows, options.threads) else 1
    paths = [quantized_file(options.model, kind, options.work_dir) for kind in options.types]
    if options.task == "files":
        print(*paths, sep="\n")
        return 0
    check = check_memory if options.task == "memory" else check_perplexity
    met = [check(path, windows, options.threads) for path in paths]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
