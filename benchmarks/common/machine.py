"""What the benchmarks need to know about this machine and this process."""

import os
import platform
import re
import resource
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]  # Of the repository.
_FEATURES = (
    *("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16"),
    *("asimddp", "i8mm"),
)


def cpu_name() -> str:
    """The model, and the vector extensions that decide the speed."""
    model = re.search(r"^model name\s*: (.*)", _cpuinfo(), re.MULTILINE)
    features = [flag for flag in _FEATURES if has_flag(flag)]
    name = model[1] if model else platform.processor() or platform.machine()
    return f"{name} ({', '.join(features)})" if features else name


def has_flag(flag: str) -> bool:
    return flag in _cpuinfo().split()


def usable_cores() -> int:
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else physical
    return min(physical, allowed)


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "linux":  # There getrusage starts at the parent's peak.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def others_cpu_seconds() -> float:
    """A running total of the CPU time that went to other programs, and to other guests."""
    times = psutil.cpu_times()
    parts = ("user", "nice", "system", "steal")
    return sum(getattr(times, part, 0) for part in parts) - time.process_time()


def _cpuinfo() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""
