"""llama.cpp's own programs: its converter, `llama-quantize`, `llama-bench` and `llama-server`."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.common.workloads import WARM_UP_PROMPT, WARM_UP_TOKENS, Tokens

# For llama-bench: with and without flash attention. The fork ik_llama.cpp, with and without
# repacking its weights.
LLAMA_SETTINGS = ("--no-warmup -fa 0,1",)
IK_SETTINGS = ("-w 0 -fa 1 -rtr 0", "-w 0 -fa 1 -rtr 1")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class LlamaTools:
    """The folder of a build for this CPU, and the source tree, which has the converter."""

    programs: Path
    source: Path | None
    threads: int
    settings: tuple[str, ...] = LLAMA_SETTINGS

    def convert(self, folder: Path, path: Path, *flags: str) -> None:
        if self.source is None:
            raise SystemExit(f"To make {path}, give llama.cpp's source tree with --llama-source.")
        partial = path.with_suffix(".partial")
        script = [sys.executable, self.source / "convert_hf_to_gguf.py", folder]
        _run([*script, *flags, "--outtype", "bf16", "--outfile", partial])
        partial.replace(path)

    def quantize(self, source: Path, kind: str, path: Path) -> None:
        partial = path.with_suffix(".partial")
        _run([self.programs / "llama-quantize", source, partial, kind, self.threads])
        partial.replace(path)

    def seconds(self, path: Path, prompt: int, new_tokens: int) -> float:
        """The best of its times over its settings, each after a warm-up as short as ours."""
        warm_up = f"{WARM_UP_PROMPT},{WARM_UP_TOKENS}"
        work = ["-p", 0, "-n", 0, "-pg", warm_up, "-pg", f"{prompt},{new_tokens}"]
        command = [self.programs / "llama-bench", "-m", path, *work, "-t", self.threads, "-r", 1]
        reports = [_run([*command, *flags.split(), "-o", "json"]) for flags in self.settings]
        runs = [run for report in reports for run in json.loads(report)]
        return min(run["avg_ns"] for run in runs if run["n_prompt"] == prompt) / 1e9

    @contextmanager
    def server(self, path: Path) -> Iterator[Callable[[list[Tokens]], object]]:
        """Yields a function that gets one greedy token for each prompt, in one request."""
        # A random model may pick a part of a character, which the server takes for an error.
        settings = {"n_predict": 1, "temperature": 0, "logit_bias": [["a", 100]]}
        with self.serving(path, "-c", 8192) as complete:
            yield lambda prompts: complete(prompt=prompts, **settings)

    @contextmanager
    def serving(self, path: Path, *flags: object) -> Iterator[Callable[..., Any]]:
        """Yields a function that sends its keywords to /completion, and returns the answer."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        address = f"http://127.0.0.1:{port}"
        command = [self.programs / "llama-server", "-m", path, "-t", self.threads, *flags]
        command += ["--host", "127.0.0.1", "--port", port, "--offline"]

        def complete(**body: object) -> Any:
            with _DIRECT.open(f"{address}/completion", json.dumps(body).encode()) as answer:
                return json.load(answer)

        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(list(map(str, command)), **quiet) as process:
            try:
                while not _is_up(address):
                    if process.poll() is not None:
                        raise SystemExit(f"llama-server cannot serve {path}.")
                    time.sleep(0.5)
                yield complete
            finally:
                process.kill()


def _is_up(address: str) -> bool:
    with suppress(OSError), _DIRECT.open(f"{address}/health"):
        return True
    return False


def _run(command: list[object]) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-1500:]}")
    return done.stdout
