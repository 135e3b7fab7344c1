"""The CPU's measured limits, and the least that each workload asks of them."""

import ctypes
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.common.workloads import Job
from kvgrove.checkpoint import Checkpoint

_MEMORY_BYTES = 2**29  # Far more than a CPU's caches hold.
_TRIES = 5
_ARITHMETIC = ("multiply_add", "bf16_dot", "int16_dot")


def measure_limits(threads: int) -> dict[str, float] | None:
    """Peak `flops` and `bytes` read per second on `threads` threads; None without a C compiler."""
    kernels = _build()
    if kernels is None:
        return None

    def best_rate(work: Callable[[int], float]) -> float:
        rates = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(_TRIES):
                started = time.perf_counter()
                rates.append(sum(pool.map(work, range(threads))) / (time.perf_counter() - started))
        return max(rates)

    def arithmetic(name: str) -> float:
        kernel = kernels[name]
        kernel.restype = ctypes.c_double
        steps, seed = ctypes.c_size_t(30_000_000), ctypes.c_float(0.5)
        return best_rate(lambda _: kernel(steps, seed, ctypes.byref(ctypes.c_float())))

    parts = np.ones((threads, _MEMORY_BYTES // threads), np.uint8)

    def memory(streams: int) -> float:
        kernel = kernels["read_memory"]
        kernel.restype = ctypes.c_double
        kernel.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_void_p]
        size = parts.shape[1]
        return best_rate(
            lambda i: kernel(parts[i].ctypes.data, size, streams, ctypes.byref(ctypes.c_uint64()))
        )

    families = [name for name in _ARITHMETIC if hasattr(kernels, name)]
    return {"flops": max(map(arithmetic, families)), "bytes": max(map(memory, (1, 2, 4, 8)))}


def least_work(checkpoint: Checkpoint, job: Job) -> dict[str, float]:
    """The `flops` of the job's matrices and attention, and the `bytes` it must read from memory.

    The bytes are the weights and the state so far, once for each pass that has to wait for the
    pass before it. A prefix that the parts share counts once.
    """
    config = checkpoint.config
    hidden, heads, layers = (
        config[key] for key in ("hidden_size", "num_attention_heads", "num_hidden_layers")
    )
    head_dim = config.get("head_dim") or hidden // heads
    query_width, kv_width = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim
    body = layers * hidden * (2 * query_width + 2 * kv_width + 3 * config["intermediate_size"])
    head = hidden * config["vocab_size"]
    weight_bytes = 4 if checkpoint.tensor("model.embed_tokens.weight").dtype == "f32" else 2

    flops = read = 0.0
    for sequences, before, new in _passes(job):
        pairs = new * (len(job.prefix) + before + (new + 1) / 2)
        flops += sequences * (2 * body * new + 4 * layers * query_width * pairs + 2 * head)
        held = len(job.prefix) + sequences * before
        read += (body + head) * weight_bytes + held * 4 * layers * kv_width
    return {"flops": flops, "bytes": read}


def _passes(job: Job) -> list[tuple[int, int, int]]:
    """For each pass: its sequences, and each one's own tokens before it and in it."""
    length = len(job.parts[0])
    if job.kind == "fill":
        step = len(job.slots[0]) + 1
        first = length + step - 1
        later = [(1, first + slot * step, step) for slot in range(len(job.slots) - 1)]
        return [(1, 0, first), *later] * len(job.parts)
    later = [(len(job.parts), length + step, 1) for step in range(job.new_tokens - 1)]
    return [(len(job.parts), 0, length), *later]


def _build() -> ctypes.CDLL | None:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/limits.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-o", library]
        compiler = shlex.split(os.getenv("CC", "cc"))
        try:
            subprocess.run([*compiler, *flags, Path(__file__).with_suffix(".c")], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"The CPU's limits are not measured: {error}", file=sys.stderr)
            return None
        return ctypes.CDLL(library)
