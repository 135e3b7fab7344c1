"""Opens a lane's tiers, and asks them in order: the disk, then the shared store."""

import os
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from kvgrove.checkpoint.fingerprint import Fingerprint
from kvgrove.runtime.lane import Lane, TierCounts, TierLink
from kvgrove.runtime.thread import Runtime
from kvgrove.runtime.tiers import Link
from kvgrove.runtime.tiers_shared import SharedLink
from kvgrove.scheduling.request import Request
from kvgrove.storage.address import Address
from kvgrove.storage.shared_store import SharedStore
from kvgrove.storage.store import Store


class Places(NamedTuple):
    """Where state is kept outside memory."""

    cache_dir: str | os.PathLike[str] | None
    disk: int
    address: Address | None


def open_tiers(
    runtime: Runtime, lane: Lane, fingerprint: Fingerprint, places: Places, name: str
) -> TierLink | None:
    """Touches no file and no socket before a request comes."""
    token_bytes = lane.backend.kv.bytes_per_token
    links: dict[str, Link] = {}
    if places.cache_dir is not None:
        from kvgrove.storage.disk import DiskTier

        folder = Path(os.path.abspath(os.path.expanduser(places.cache_dir)))
        store = Store(
            DiskTier(folder, places.disk, name), f"the cache folder {folder}", token_bytes
        )
        links["disk"] = Link(runtime, lane, store, fingerprint.digest, places.disk // token_bytes)
    if (address := places.address) is not None:
        from kvgrove.storage.valkey_tier import ValkeyTier

        description = f"the shared store at {address.place}"
        shared = SharedStore(ValkeyTier(address), description, token_bytes, address.timeout)
        links["shared"] = SharedLink(runtime, lane, shared, fingerprint.digest)
    return _Stack(links) if links else None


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

    def stored(self, tokens: Sequence[int], scope: Hashable) -> int:
        return max(link.stored(tokens, scope) for link in self._links.values())

    def close(self) -> None:
        with ExitStack() as stack:
            for link in self._links.values():
                stack.callback(link.close)
