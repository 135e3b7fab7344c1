"""One engine's process: reads an order on stdin, and prints a line of JSON for each job."""

import importlib
import json
import os
import sys
import time
from typing import Any

from benchmarks.common.machine import others_cpu_seconds, peak_memory
from benchmarks.common.workloads import Job
from benchmarks.peers.engines import ENGINES
from benchmarks.peers.engines.base import Cap, Driver, Setup, Stopped

CLOCK_ERROR = 0.03  # The system counts CPU time in ticks of 10 ms.


def measure(driver: Driver, job: Job, cap: Cap | None) -> dict[str, Any]:
    driver.prepare(job.prefix)
    driver.cap = cap
    others_before, started = others_cpu_seconds(), time.perf_counter()
    try:
        answers, share = driver.run(job), 1.0
    except Stopped as stopped:
        answers, share = None, stopped.share
    elapsed, others = time.perf_counter() - started, others_cpu_seconds() - others_before
    if answers is not None and list(map(len, answers)) != [job.new_tokens] * len(job.parts):
        raise RuntimeError(f"{job.name}: the engine did not write {job.new_tokens} tokens a part")
    return {
        "workload": job.name,
        "seconds": elapsed / share,
        "others_load": max(0, others - CLOCK_ERROR) / elapsed,
        "share_run": share,
        "peak_memory": peak_memory(),
        "first_tokens": answers and [tokens[0] for tokens in answers],
        **driver.notes(job),
    }


def main() -> None:
    order = json.load(sys.stdin)
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Native code in the peers prints to stdout.
    module = importlib.import_module(f"benchmarks.peers.engines.{ENGINES[order['engine']].module}")
    driver = module.EngineDriver(Setup(**order["setup"]))
    driver.run(Job(**order["warm_up"]))
    for fields, cap in zip(order["jobs"], order["caps"], strict=True):
        result = measure(driver, Job(**fields), cap and Cap(**cap))
        print(json.dumps(result), file=results, flush=True)


if __name__ == "__main__":
    main()
