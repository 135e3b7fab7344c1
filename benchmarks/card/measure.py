"""One part of the benchmark, in its own process: python -m benchmarks.card.measure PART FOLDER.

Each figure is printed at once, as a line of JSON, so that a crash loses only the rest.
"""

import contextlib
import json
import os
import statistics
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.common.workloads import FULL, NAMES, Job, Sizes, distinct_tokens, make_jobs
from benchmarks.peers.engines import kvgrove_driver
from benchmarks.peers.engines.base import Driver, Setup
from kvgrove.selftest import checking_again, ways

ON_CARD = os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = "cuda" if ON_CARD else "cpu"
_TOY = Sizes(6, 8, 3, 2, 1, 3, 1, 2, 4, 2, 2, 4, 2, 2)
_WIDE = (16000, 1024, 32) if ON_CARD else (5, 2, 1)  # Its prefix, branches and new tokens.
_WARM_UPS, _ROUNDS = (2, 3) if ON_CARD else (0, 1)  # A graph is captured on its second use.


def report(name: str, value: object) -> None:
    print(json.dumps({name: value}), flush=True)


@contextlib.contextmanager
def attempt(name: str) -> Iterator[None]:
    """One error must not cost the measurements after it."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        report(f"error in {name}", f"{type(error).__name__}: {error}"[:400])


def jobs_of(folder: Path, round_: int = 0) -> dict[str, Job]:
    vocab = json.loads((folder / "config.json").read_bytes())["vocab_size"]
    text = iter(np.random.default_rng(round_).integers(16, vocab, 40000).tolist())
    jobs = make_jobs(FULL if ON_CARD else _TOY, text)
    prefix, branches = [next(text) for _ in range(_WIDE[0])], distinct_tokens(text, _WIDE[1])
    return jobs | {"wide": Job("wide", "generate", prefix, [[t] for t in branches], _WIDE[2])}


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Milliseconds until the card is idle again, and the result."""
    wait = torch.cuda.synchronize if ON_CARD else lambda: None
    wait()
    started, result = time.perf_counter(), work()
    wait()
    return 1000 * (time.perf_counter() - started), result


def time_driver(label: str, driver: Driver, job: Job, warm_ups: int, rounds: int) -> None:
    with attempt(label):
        times = []
        for _ in range(warm_ups + rounds):
            driver.prepare([])
            driver.prepare(job.prefix)
            milliseconds, answers = timed(partial(driver.run, job))
            times.append(milliseconds)
        report(f"tokens {label}", [answer[0] for answer in answers])
        report(label, statistics.median(times[warm_ups:]))


def load(folder: Path, memory: int, **keywords: Any) -> kvgrove_driver.EngineDriver:
    keywords |= {"device": "cuda", "backend": "native", "memory": memory}
    return kvgrove_driver.EngineDriver(Setup(str(folder), 8, 0, 0, keywords))


def check(folder: Path, **keywords: Any) -> None:
    """Run the check at load, so that the timed load finds its verdict and its kernels stored."""
    with checking_again(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*one tile")
        load(folder, 256 << 20, **keywords).generate([], [[5, 6, 7]], 2)


def ours(folder: Path) -> None:
    from kvgrove.backends.cuda.weights import Weights

    peak, arrived, loaded, read = [0], [], threading.Event(), Weights.read

    def watch_host() -> None:
        while not loaded.wait(0.02):
            peak[0] = max(peak[0], psutil.Process().memory_info().rss)

    def read_and_note(*given: Any) -> None:
        read(*given)
        arrived.append(time.perf_counter())

    stored = (folder / "model.safetensors").stat().st_size
    free, total = torch.cuda.mem_get_info() if ON_CARD else (0, 0)
    memory = min(12 << 30, free - stored - (2 << 30)) if ON_CARD else 1 << 20
    Weights.read, before = read_and_note, psutil.Process().memory_info().rss  # type: ignore[method-assign]
    threading.Thread(target=watch_host, daemon=True).start()
    driver = load(folder, memory)
    driver.generate([], [[5, 6, 7]], 1)
    report("first token", time.perf_counter() - arrived[0])
    loaded.set()
    report("host share", max(peak[0] - before, 0) / stored)
    jobs = jobs_of(folder)
    for name in (*NAMES, "wide"):
        time_driver(f"ours {name}", driver, jobs[name], _WARM_UPS, _ROUNDS)
    held = total - torch.cuda.mem_get_info()[0] if ON_CARD else stored + memory
    report("card overhead", (held - stored - memory) / 1e9)
    with attempt("exact bits"):  # Of the whole model, in an arena that has been filled.
        ways.check_exact(driver.engine, *((4000, 64) if ON_CARD else (6, 2)))
    driver.engine._instance.backend.shares_reads = False  # type: ignore[attr-defined]
    time_driver("unshared wide", driver, jobs["wide"], 0, 1)


def four_bits(folder: Path) -> None:
    driver = load(folder, 256 << 20, quantize="int4")
    time_driver("int4 decode", driver, jobs_of(folder)["decode"], _WARM_UPS, _ROUNDS)


@torch.inference_mode()
def peers(folder: Path) -> None:
    from transformers import AutoModelForCausalLM

    from benchmarks.card import baseline
    from benchmarks.peers.engines import transformers_driver

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE).eval()
    weights, jobs = baseline.Weights(model), jobs_of(folder)
    for job in (jobs[name] for name in (*NAMES, "wide") if name != "fill"):
        times = []
        prefix, parts = (torch.tensor(ids, device=DEVICE).long() for ids in (job.prefix, job.parts))
        for long in (baseline.flash, baseline.cudnn)[: 1 + (ON_CARD and job.name != "decode")]:
            with attempt(f"baseline {job.name} with {long.__name__}"):
                room = parts.shape[1] + job.new_tokens
                engine = baseline.Baseline(weights, prefix, len(parts), room, long)
                times.append(_time_graph(partial(engine.generate, parts, job.new_tokens), job.name))
                report(f"baseline {job.name}", min(times))
            engine = None  # type: ignore[assignment]
    plain = transformers_driver.EngineDriver(Setup(model, 8, 0, 0, {"copies": 1}))  # type: ignore[arg-type]
    plain.run(jobs["warm-up"])
    for name in NAMES:
        with attempt(f"plain {name}"):
            again = ON_CARD and name in ("cold", "long", "rate")  # Short, so the first is too slow.
            runs = [run for _ in range(1 + again) for run in _plain_times(plain, jobs[name])]
            report(f"plain {name}", min(runs))


def _plain_times(driver: Any, job: Job) -> Iterator[float]:
    """With each setting that can be the fastest, as far as the card has room for it."""
    for cudnn in (False, True):
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        for driver.copies in (64, 32, 16, 4, 1):
            with contextlib.suppress(torch.OutOfMemoryError):
                driver.prepare(job.prefix)
                yield timed(partial(driver.run, job))[0]
                break


def fallback(folder: Path) -> None:
    """kvgrove on its transformers backend."""
    keywords = {"device": DEVICE, "backend": "transformers"}
    driver = kvgrove_driver.EngineDriver(Setup(str(folder), 8, 0, 0, keywords))
    jobs = jobs_of(folder)
    for name in NAMES:
        time_driver(f"fallback {name}", driver, jobs[name], min(_WARM_UPS, 1), 1)


def _time_graph(work: Callable[[], Any], name: str) -> float:
    milliseconds, tokens = timed(work)  # It compiles what the capture needs.
    report(f"tokens baseline {name}", tokens[:, 0].tolist())
    if not ON_CARD:
        return milliseconds
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return min(timed(graph.replay)[0] for _ in range(2))


PARTS = {
    "check": check,
    "check-int4": partial(check, quantize="int4"),
    "ours": ours,
    "peers": peers,
    "int4": four_bits,
    "fallback": fallback,
}

if __name__ == "__main__":
    if not ON_CARD:
        import pytest

        from tests.support import cards

        cards.use_interpreter(patch := pytest.MonkeyPatch())
        cards.skip_check(patch)
    PARTS[sys.argv[1]](Path(sys.argv[2]))
