"""Each peer's best settings: measured by `--tune`, or else chosen from the CPU's features."""

import json
from pathlib import Path
from typing import Any

from benchmarks.common.machine import has_flag
from benchmarks.common.workloads import Job
from benchmarks.peers.engines import OUR_TORCH, OURS
from benchmarks.peers.engines.base import Cap
from benchmarks.peers.runner import Runner

Settings = dict[str, Any]

CHOICES: dict[str, dict[str, list[Any]]] = {
    "llama.cpp": {
        "weights": ["f16", "bf16"],
        "ubatch": [128, 256, 512],
        "flash_attention": [True, False],
        "items_together": [4, 16, 64],
    },
    "openvino": {"batch_tokens": [256, 512, 2048], "kv": ["f16", "bf16"]},
    "transformers": {"dtype": ["float32", "bfloat16"], "copies": [4, 8, 16]},
}
CLEAR_GAIN = 1.03  # A smaller one is likely to be noise.


def default_settings(engine: str, workload: str) -> Settings:
    bf16 = has_flag("avx512_bf16") or has_flag("amx_bf16")
    half = "bf16" if bf16 else "f16"
    if engine == "llama.cpp":
        flash = workload != "fan"  # With one token a sequence, the plain path is faster on AVX2.
        return {"weights": half, "ubatch": 512, "flash_attention": flash, "items_together": 16}
    if engine == "openvino":
        return {"weights": "f16", "batch_tokens": 2048, "kv": half}
    if engine == "transformers":
        return {"dtype": "bfloat16" if bf16 else "float32", "copies": 8}
    return {}


class BestSettings:
    """Tuned settings in a file, which is particular to a model, a CPU and a number of threads."""

    def __init__(self, path: Path, ours: Settings) -> None:
        self.path, self.ours = path, ours
        self.tuned = json.loads(path.read_bytes()) if path.exists() else {}

    def get(self, engine: str, workload: str) -> Settings:
        if engine == OURS:
            return self.ours
        if engine == OUR_TORCH:
            return {"backend": "transformers"}
        return default_settings(engine, workload) | self.tuned.get(engine, {}).get(workload, {})

    def tune(self, runner: Runner, engine: str, warm_up: Job, jobs: list[Job]) -> None:
        """Change one setting at a time, and keep for each workload the changes that gain."""
        for job in jobs:
            best = self.get(engine, job.name)
            fastest = _seconds(runner, engine, best, warm_up, job)
            for key, values in CHOICES.get(engine, {}).items():
                for settings in [best | {key: value} for value in values if value != best[key]]:
                    seconds = _seconds(runner, engine, settings, warm_up, job)
                    if seconds * CLEAR_GAIN < fastest:
                        best, fastest = settings, seconds
            self.tuned.setdefault(engine, {})[job.name] = best
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps(self.tuned, indent=1))


def _seconds(runner: Runner, engine: str, settings: Settings, warm_up: Job, job: Job) -> float:
    (run,) = runner.run(engine, settings, warm_up, [job], {job.name: Cap(10, 0)})
    seconds = run.get("seconds", float("inf"))
    print(f"{job.name:7} {engine:13} {seconds:7.2f} s  {settings}", flush=True)
    return seconds
