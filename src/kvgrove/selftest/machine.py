"""The facts about this machine that a bug report needs."""

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path

from kvgrove import system
from kvgrove.backends.cpu.targets import choose_kernels
from kvgrove.errors import Error

_PACKAGES = ("numpy", "tokenizers", "torch", "transformers", "triton")
# Only settings that are known to hold no secret.
_VARIABLES = ("KVGROVE_ISA", "CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET", "DISABLE_MMA_V3")


def describe_machine() -> dict[str, str]:
    found = []
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    free, total = system.free_memory(), system.total_memory()
    facts = {
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "packages": ", ".join(found),
        "CPU": f"{_cpu_name()}, cores: {system.physical_cores()}",
        "CPU kernels": choose_kernels(allow_pairs=True).target.name,
        "memory": f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free",
        "settings": " ".join(f"{n}={os.environ[n]}" for n in _VARIABLES if n in os.environ),
    }
    return {name: fact for name, fact in facts.items() if fact}


def describe_card(device: str) -> dict[str, str]:
    """The card and its software, or why the native backend finds none."""
    try:
        from kvgrove.backends.cuda.card import Card

        card = Card(device)
    except (ImportError, Error) as error:
        return {"card": f"none that the native backend can use. {error}"}
    return card.describe() | {"card memory": f"{card.total_bytes / 1e9:.1f} GB"}


def _cpu_name() -> str:
    with contextlib.suppress(OSError):  # On Linux, `platform` gives only the architecture.
        if named := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text("utf-8")):
            return named[1]
    return platform.processor() or platform.machine()
