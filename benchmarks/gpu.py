"""Time the transformers backend and plain transformers on a GPU, with one model that both use."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.common.options import parser_with_model, positive
from benchmarks.common.text import natural_tokens
from benchmarks.common.workloads import FULL, NAMES, QUICK, Job, Tokens, make_jobs
from benchmarks.peers.engines import kvgrove_driver, transformers_driver
from benchmarks.peers.engines.base import Driver, Setup

_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "SmolLM2-135M": (30, 576, 1536, 9, 3, 49152),
    "Llama-3-8B": (32, 4096, 14336, 32, 8, 128256),
}
OURS = "kvgrove"


def random_model(shape: str, dtype: str, device: str) -> Any:
    fields = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    config = LlamaConfig(**fields, max_position_embeddings=8192)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


def timed(driver: Driver, job: Job) -> tuple[float, list[Tokens]]:
    """Both drivers end with their tokens on the host, so the device is idle by then."""
    driver.prepare(job.prefix)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    started = time.perf_counter()
    answers = driver.run(job)
    return time.perf_counter() - started, answers


def plain_runs(driver: Any, job: Job) -> Iterator[tuple[str, float, list[Tokens]]]:
    """With each setting that can be the fastest, as far as the device has room for it."""
    default = torch.backends.cuda.cudnn_sdp_enabled()
    for cudnn in (False, True):
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        for driver.copies in (64, 32, 16, 4, 1):
            try:
                yield (
                    f"cuDNN {'on' if cudnn else 'off'}, {driver.copies} copies",
                    *timed(driver, job),
                )
                break
            except torch.OutOfMemoryError:
                continue
    torch.backends.cuda.enable_cudnn_sdp(default)


def compare(ours: Driver, plain: Driver, jobs: list[Job]) -> str:
    """One job for each round. The first round warms up, and is not counted."""
    times, same = defaultdict(list), []
    for job in jobs:
        seconds, answers = timed(ours, job)
        times[OURS].append(seconds)
        ours.prepare([])
        for setting, seconds, theirs in plain_runs(plain, job):
            times[setting].append(seconds)
            same += [a[0] == b[0] for a, b in zip(answers, theirs, strict=True)]
    counted = {name: [1000 * t for t in each[1:] or each] for name, each in times.items()}
    own = counted.pop(OURS)
    best = min(counted, key=lambda name: statistics.median(counted[name]))
    cells = [
        f"{statistics.median(t):.0f} ({min(t):.0f}-{max(t):.0f})" for t in (own, counted[best])
    ]
    ratio = statistics.median(counted[best]) / statistics.median(own)
    cells += [f"{ratio:.2f}", f"{statistics.mean(same):.0%}", best]
    return f"| {jobs[0].name} | {' | '.join(cells)} |"


def main(arguments: list[str] | None = None) -> None:
    parser = parser_with_model(__doc__, prog="python -m benchmarks.gpu")
    add = parser.add_argument
    add("--random", choices=list(SHAPES), help="random weights; --model gives only the tokenizer")
    add("--device", default="cuda")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--workloads", nargs="+", choices=NAMES, default=NAMES)
    add("--rounds", type=positive, default=3, help="after one to warm up (default: 3)")
    add("--chunk-size", type=positive)
    options = parser.parse_args(arguments)
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch finds no GPU")

    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=["*.json"]))
    if options.random:
        model = random_model(options.random, options.dtype, options.device)
    else:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
        model.to(options.device)
    keywords = {"tokenizer": folder, "chunk_size": options.chunk_size}
    ours = kvgrove_driver.EngineDriver(Setup(model, options.threads, 0, 0, keywords))
    plain = transformers_driver.EngineDriver(Setup(model, options.threads, 0, 0, {"copies": 1}))
    text = natural_tokens(folder)
    rounds = [make_jobs(QUICK if options.quick else FULL, text) for _ in range(options.rounds + 1)]

    card = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device
    name = f"random weights shaped as {options.random}" if options.random else options.model
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{name}, {options.dtype}, {card}, {versions}\n")
    print("| | kvgrove, ms | transformers, ms | ratio | same first token | transformers' best |")
    print("| --- " * 6 + "|")
    with ours.engine:
        for workload in options.workloads:
            print(compare(ours, plain, [jobs[workload] for jobs in rounds]), flush=True)


if __name__ == "__main__":
    main()
