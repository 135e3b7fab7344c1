"""A replica's share of its machine. Given `threads` and `memory` count for each replica."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kvgrove import Engine, load, system
from kvgrove.checks import whole_number
from kvgrove.errors import InvalidRequest

_LEAST_MEMORY = 64 << 20
_PROCESS_BYTES = 200 << 20  # Python and Ray, before any model.


class Replicas(NamedTuple):
    """How many engines a command runs, and on which Ray. With no address, it starts its own."""

    number: int
    ray_address: str | None


def threads_of_each(keywords: Mapping[str, Any], replicas: int, *, one_machine: bool) -> int:
    """A replica's threads: as given, or its share of this machine's cores, or 1 on a cluster."""
    if one_machine and replicas > (most := max(1, system.free_memory() // _PROCESS_BYTES)):
        raise InvalidRequest(
            f"This machine's free memory holds at most {most} replicas, not {replicas}. "
            "Ask for fewer, or give the --ray-address of a cluster."
        )
    if keywords.get("threads") is not None:
        return whole_number("threads", keywords["threads"], 1, 1024)
    return max(1, system.physical_cores() // replicas) if one_machine else 1


def needs_of_each(
    keywords: Mapping[str, Any], threads: int, *, one_machine: bool
) -> dict[str, Any]:
    """The options of a replica's actor. On one machine the replicas share the GPU."""
    takes_gpu = not one_machine and str(keywords.get("device")).startswith("cuda")
    return {"num_cpus": threads} | ({"num_gpus": 1} if takes_gpu else {})


def warn_if_crowded(
    needs: Mapping[str, int], replicas: int, nodes: Iterable[Mapping[str, Any]]
) -> None:
    """Warn if the `ray.nodes` lack room for all replicas. It is no error: a cluster may grow."""
    machines = [node["Resources"] for node in nodes if node["Alive"]]
    cpus, takes_gpu = needs["num_cpus"], "num_gpus" in needs
    room = sum(
        int(min(has.get("CPU", 0) // cpus, has.get("GPU", 0) if takes_gpu else math.inf))
        for has in machines
    )
    if room < replicas:
        warnings.warn(
            f"The cluster has room for {room} of the {replicas} replicas, and the rest will wait. "
            "Add machines, or lower --replicas or --threads.",
            RuntimeWarning,
            stacklevel=2,
        )


def with_whole_paths(model: str, keywords: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Make the paths absolute, since a cluster's workers have a current folder of their own."""
    keywords = dict(keywords)
    if keywords.get("cache_dir") is not None:
        keywords["cache_dir"] = os.path.abspath(os.path.expanduser(keywords["cache_dir"]))
    if keywords.get("draft") is not None and os.path.exists(keywords["draft"]):
        keywords["draft"] = os.path.abspath(keywords["draft"])
    return os.path.abspath(model) if os.path.exists(model) else model, keywords


def load_replica(model: str, keywords: Mapping[str, Any], threads: int) -> Engine:
    """Load a replica's engine. By default a quarter of the free RAM is divided as the cores are."""
    keywords = {**keywords, "threads": threads}
    if keywords.get("memory") is None and str(keywords.get("device") or "cpu") == "cpu":
        share = min(1, threads / system.physical_cores())
        keywords["memory"] = max(int(system.free_memory() / 4 * share), _LEAST_MEMORY)
    return load(model, **keywords)
