"""Run the CUDA backend's tests and its benchmark on a card, with random weights and no network.

Every test and every part of the benchmark has its own process, so no fault stops the others. The
run ends within its time limit, with one verdict on correctness and one on speed. Only the first
decides the exit status.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.card.checkpoint import SHAPES, write_model
from benchmarks.card.targets import table, targets
from kvgrove import system

_ROOT = Path(__file__).parents[2]
_PYTEST = ("-m", "pytest", "-q", "-n0", "-m", "triton", "-p", "no:cacheprovider", "--tb=short")
_FILES = ("exact", "answers", "load", "models", "products", "packed", "steering", "draft")
# The benchmark's loads run the check on a Llama. These run it on the other ops.
_CHECK = "tests/selftest/test_card.py::test_the_true_kernels_pass_and_become_the_default"
_TESTS = [f"{_CHECK}[{model}]" for model in ("experts", "hybrid", "windows")]
_TESTS += [f"tests/backends/cuda/test_{name}.py" for name in _FILES]
# What goes wrong in these is no fault of the kernels. It only leaves a time unmeasured.
_OTHERS = re.compile(r"(error in )?(peers|baseline|plain|fallback)")
_CARD = """
import torch, triton
free, total = torch.cuda.mem_get_info()
print(torch.cuda.get_device_name(), "sm_%d%d," % torch.cuda.get_device_capability(),
      "torch", torch.__version__, "and Triton", triton.__version__)
print(free)
"""
_TEST_SHARE = 0.5  # Of the time.
_PROCESS_BYTES = 2 << 30  # What a test takes on the card, with room to spare.


class Outcome(NamedTuple):
    name: str
    problem: str | None
    output: str


class Runner:
    """Runs Python in child processes, and adds what each printed to the log."""

    def __init__(self, log: Path, dry_run: bool) -> None:
        self.log, self.outcomes, self.started = log, list[Outcome](), time.monotonic()
        self._environment = os.environ | {
            "KVGROVE_TEST_DEVICE": "cpu" if dry_run else "cuda",
            "TRITON_INTERPRET": str(int(dry_run)),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
        }
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_bytes(b"")

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def run(self, name: str, until: float, *arguments: str) -> Outcome:
        """`until` counts in seconds from the start."""
        problem: str | None = "not run: no time was left"
        with tempfile.TemporaryFile() as log:
            if (left := until - self.elapsed) > 0:
                try:
                    status = subprocess.call(
                        [sys.executable, *arguments],
                        stdout=log,
                        stderr=log,
                        cwd=_ROOT,
                        env=self._environment,
                        timeout=left,
                    )
                    problem = f"exit status {status}" if status else None
                except subprocess.TimeoutExpired:
                    problem = f"stopped after {left:.0f} s, at the time limit"
            log.seek(0)
            output = log.read().decode(errors="replace")
        if problem and problem.startswith("exit"):
            problem = f"{problem}: {_cause(output)}"
        with self.log.open("a", encoding="utf-8") as file:
            file.write(f"==== {name}, at {self.elapsed:.0f} s: {problem or 'passed'}\n{output}\n")
        self.outcomes.append(outcome := Outcome(name, problem, output))
        return outcome


def _cause(output: str) -> str:
    """The last lines that name an error, without the test's own name, so that equals group."""
    lines = re.findall(r"^E +(\S.*)$", output, re.MULTILINE)
    named = [line for line in lines if re.match(r"[\w.]*(Error|Exception|Warning)\b|assert", line)]
    return " | ".join((named or lines)[-2:] or output.strip().splitlines()[-2:])[:500]


def _run_tests(runner: Runner, until: float, pool: ThreadPoolExecutor, chosen: str) -> None:
    listed = runner.run("collect", until, *_PYTEST, "--collect-only", "-k", chosen, *_TESTS)
    tests = [line for line in listed.output.splitlines() if re.match(r"tests\S+::", line)]
    outcomes = pool.map(lambda t: runner.run(t.rpartition("/")[2], until, *_PYTEST, t), tests)
    passed = sum(outcome.problem is None for outcome in outcomes)
    print(f"{passed} of {len(tests)} tests passed, at {runner.elapsed:.0f} s", flush=True)


def summarize(runner: Runner, figures: dict[str, Any], measured: bool) -> bool:
    """Print the results, what failed, and the two verdicts. Returns that on correctness."""
    problems: dict[str, list[str]] = {}
    for outcome in runner.outcomes:
        if outcome.problem:
            problems.setdefault(outcome.problem, []).append(outcome.name)
    for name in (name for name in figures if name.startswith("error in")):
        problems.setdefault(figures[name], []).append(name)
    aims = list(targets(figures)) if measured else []
    lines = [*(table(figures) if measured else ()), ""]
    lines += [f"{'met   ' if aim.is_met else 'MISSED'} {aim}" for aim in aims]
    for problem, names in problems.items():
        more = f" and {len(names) - 6} more" if len(names) > 6 else ""
        lines += ["", f"FAILED {', '.join(names[:6])}{more}", f"  {problem}"]
    wrong = [name for names in problems.values() for name in names if not _OTHERS.match(name)]
    speed = f"{sum(aim.is_met for aim in aims)} of {len(aims)} targets met" if aims else "not run"
    lines += [
        f"\nCorrectness: {f'FAILED in {len(wrong)} places' if wrong else 'passed'}",
        f"Speed: {speed}",
        f"That took {runner.elapsed:.0f} s. All output is in {runner.log}.",
    ]
    print(summary := "\n".join(lines))
    with runner.log.open("a", encoding="utf-8") as file:
        file.write(summary)
    return not wrong


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.card", description=__doc__)
    add = parser.add_argument
    add("--only", choices=["tests", "benchmark"])
    add("-k", default="", metavar="WORDS", help="choose tests, as pytest does")
    add("--shape", choices=list(SHAPES), default="Llama-3-8B")
    add("--seconds", type=float, default=470, help="the time limit (default: 470)")
    add("--log", type=Path, default=Path("build/card.log"), help="(default: build/card.log)")
    add("--dry-run", action="store_true", help="without a card, at toy sizes in the interpreter")
    options = parser.parse_args(arguments)
    runner, limit = Runner(options.log, options.dry_run), options.seconds
    workers, measures = system.physical_cores(), options.only != "tests"
    if not options.dry_run:
        card = runner.run("card", limit, "-c", _CARD)
        if card.problem:
            parser.error(f"torch and Triton find no card ({card.problem})")
        *_, description, free = card.output.splitlines()
        print(description, flush=True)
        workers = max(1, min(os.cpu_count() or 1, int(free) // 2 // _PROCESS_BYTES))

    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(workers) as pool:

        def measure(part: str, until: float) -> None:
            output = runner.run(part, until, "-m", "benchmarks.card.measure", part, folder).output
            for line in re.findall(r'^\{".*\}$', output, re.MULTILINE):
                figures.update(json.loads(line))
            print(f"{part} ended at {runner.elapsed:.0f} s", flush=True)

        def prepare(until: float) -> None:
            """Beside the tests. Compiling does not disturb them, nor they it."""
            write_model(Path(folder), "toy" if options.dry_run else options.shape)
            with ThreadPoolExecutor() as both:
                list(both.map(measure, ("check", "check-int4"), (until, until)))

        tests_end = limit * _TEST_SHARE if measures else limit
        prepared = pool.submit(prepare, tests_end) if measures else None
        if options.only != "benchmark":
            _run_tests(runner, tests_end, pool, options.k)
        if prepared is not None:
            if error := prepared.exception():
                figures["error in writing the model"] = repr(error)
            # Each may take its share of what is left, so one that hangs leaves time for the others.
            for part, share in (("ours", 0.45), ("int4", 0.4), ("peers", 0.8), ("fallback", 1)):
                measure(part, runner.elapsed + share * (limit - runner.elapsed))
    return 0 if summarize(runner, figures, measures) else 1


if __name__ == "__main__":
    sys.exit(main())
