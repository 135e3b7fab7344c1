"""Starts the engines' processes, one at a time."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.common.gguf_file import write_gguf
from benchmarks.common.machine import ROOT
from benchmarks.common.workloads import Job
from benchmarks.peers.engines import ENGINES, OURS
from benchmarks.peers.engines.base import Cap, Setup
from kvgrove.checkpoint import Checkpoint
from kvgrove.checkpoint.fingerprint import digest


@dataclass(frozen=True)
class Runner:
    checkpoint: Checkpoint
    threads: int
    work_folder: Path
    gguf: Path | None = None
    tie: float = 0.5

    def run(
        self,
        engine: str,
        settings: dict[str, Any],
        warm_up: Job,
        jobs: list[Job],
        caps: Mapping[str, Cap],
    ) -> Iterator[dict[str, Any]]:
        """Yield a result for each job as it ends. If the engine dies, the rest have an "error"."""
        setup = Setup(
            model=str(self.model_path(engine, settings).absolute()),
            threads=self.threads,
            positions=max(job.positions() for job in [warm_up, *jobs]),
            sequences=max(len(job.parts) for job in jobs),
            settings=settings,
            tie=self.tie,
        )
        order = {
            "engine": engine,
            "setup": setup,
            "warm_up": warm_up,
            "jobs": jobs,
            "caps": [caps.get(job.name) for job in jobs],
        }
        left = [job.name for job in jobs]
        for result in _worker(json.dumps(order, default=asdict)):
            for name in left if "error" in result else [left.pop(0)]:
                yield {"engine": engine, "workload": name, "settings": settings, **result}

    def model_path(self, engine: str, settings: dict[str, Any]) -> Path:
        """The model's folder, the given GGUF file, or one that is written on first use."""
        folder = self.checkpoint.folder
        reads_gguf = "quantize" not in settings if engine == OURS else ENGINES[engine].needs_gguf
        if self.gguf and reads_gguf:
            return self.gguf
        if not ENGINES[engine].needs_gguf:
            return folder
        files = sorted([*folder.glob("*.safetensors"), folder / "config.json"])
        version = digest(*(f"{file.resolve()} {file.stat().st_mtime_ns}" for file in files))
        path = self.work_folder / f"{version[:16]}-{settings['weights']}.gguf"
        if not path.exists():
            print(f"Writing {path}", file=sys.stderr)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_gguf(self.checkpoint, path, settings["weights"])
        return path


def _worker(order: str) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryFile("w+") as source, tempfile.TemporaryFile() as log:
        source.write(order)
        source.seek(0)
        with subprocess.Popen(
            [sys.executable, "-m", "benchmarks.peers.worker"],
            cwd=ROOT,
            env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
            stdin=source,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as process:
            try:
                yield from map(json.loads, process.stdout)
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            log.seek(0)
            last_lines = log.read()[-1500:].decode(errors="replace")
            yield {"error": f"exit status {process.returncode}\n{last_lines}"}
