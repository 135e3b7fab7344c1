"""Opens a runner's tiers, and asks them in order: the disk, then the shared store."""

import os
import sys
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from kvgrove.errors import InvalidRequest
from kvgrove.runtime.loop import Loop
from kvgrove.runtime.request import Request
from kvgrove.runtime.runner import Runner, Stored, TierCounts, TierLink
from kvgrove.tiers.client import TierClient
from kvgrove.tiers.link import Link
from kvgrove.tiers.valkey.address import Address

_DISK_TIMEOUT = 2.0


@dataclass
class Places:
    """Where an engine and its variants keep state outside memory."""

    model_name: str  # For people who list the disk tier.
    cache_dir: str | os.PathLike[str] | None
    disk: int
    address: Address | None
    clients: dict[str, TierClient] = field(default_factory=dict)  # The first runner opens them.


def open_tiers(places: Places, runner: Runner, loop: Loop) -> TierLink | None:
    """Link a runner to its tiers. Touches no file and no socket before a request comes."""
    if is_first := not places.clients:
        places.clients = _open_clients(places)
    links = {
        name: Link(runner, loop, client, places.disk if name == "disk" else sys.maxsize, is_first)
        for name, client in places.clients.items()
    }
    return _Stack(links) if links else None


def _open_clients(places: Places) -> dict[str, TierClient]:
    clients = {}
    if places.cache_dir is not None:
        from kvgrove.tiers.disk.tier import DiskTier

        if Path(path := os.path.expanduser(places.cache_dir)).parts[:1] == ("~",):
            raise InvalidRequest("cache_dir begins with ~, but there is no home folder. Set HOME.")
        folder = Path(os.path.abspath(path))
        tier = DiskTier(folder, places.disk, places.model_name)
        clients["disk"] = TierClient(tier, f"the cache folder {folder}", _DISK_TIMEOUT)
    if (address := places.address) is not None:
        from kvgrove.tiers.valkey.tier import ValkeyTier

        description = f"the shared store at {address.place}"
        clients["shared"] = TierClient(ValkeyTier(address), description, address.timeout)
    return clients


class _Stack:
    """A `TierLink`. Each tier fetches what memory still lacks, and is given what it lacks."""

    def __init__(self, links: Mapping[str, Link]) -> None:
        self._links = links

    def counts(self) -> dict[str, TierCounts]:
        return {name: link.counts() for name, link in self._links.items()}

    def ready(self, request: Request) -> bool:
        return all(link.ready(request) for link in self._links.values())

    def computed(self, request: Request, start: int, stop: int) -> None:
        for link in self._links.values():
            link.computed(request, start, stop)

    def finished(self, request: Request) -> None:
        for link in self._links.values():
            link.finished(request)

    def stored(self, tokens: Sequence[int], scope: Hashable, resumed: int) -> Stored:
        found = [link.stored(tokens, scope, resumed) for link in self._links.values()]
        return Stored(max(each.matched for each in found), max(each.resumable for each in found))

    def flush(self) -> None:
        for link in self._links.values():
            link.flush()

    def close(self) -> None:
        with ExitStack() as stack:
            for link in self._links.values():
                stack.callback(link.close)
