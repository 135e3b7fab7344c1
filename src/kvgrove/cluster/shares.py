"""A replica's share of its machine. Given `threads` and `memory` count for each replica."""

from collections.abc import Mapping
from typing import Any

from kvgrove.api import machine
from kvgrove.api.engine import Engine
from kvgrove.api.loading import load
from kvgrove.config import whole_number
from kvgrove.errors import InvalidRequest

_LEAST_MEMORY = 64 << 20
_PROCESS_BYTES = 200 << 20  # Python and Ray, before any model.


def threads_of_each(keywords: Mapping[str, Any], replicas: int, *, one_machine: bool) -> int:
    """By default the replicas divide this machine's cores. Of other machines nothing is known."""
    if one_machine and replicas > (most := max(1, machine.free_memory() // _PROCESS_BYTES)):
        raise InvalidRequest(
            f"This machine's free memory holds at most {most} replicas, not {replicas}. "
            "Ask for fewer, or give the --ray-address of a cluster."
        )
    if keywords.get("threads") is not None:
        return whole_number("threads", keywords["threads"], 1, 1024)
    return max(1, machine.physical_cores() // replicas) if one_machine else 1


def load_replica(model: str, keywords: Mapping[str, Any], threads: int) -> Engine:
    """By default, a quarter of the free RAM is divided as the cores are."""
    keywords = {**keywords, "threads": threads}
    if keywords.get("memory") is None and str(keywords.get("device") or "cpu") == "cpu":
        share = min(1, threads / machine.physical_cores())
        keywords["memory"] = max(int(machine.free_memory() / 4 * share), _LEAST_MEMORY)
    return load(model, **keywords)
