"""Opens the lane of an engine or of a variant: a list of layers over the loaded weights."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from kvgrove.api.core import Core, Setup
from kvgrove.backends.native import NativeBackend, NativeModel
from kvgrove.batch import PAGE_SIZE
from kvgrove.checkpoint.fingerprint import Fingerprint
from kvgrove.config import refuse, whole_number
from kvgrove.errors import InvalidRequest
from kvgrove.models.ops import MOST_LAYERS
from kvgrove.runtime.lane import Lane


@dataclass(frozen=True)
class Blueprint:
    setup: Setup
    native: NativeModel
    identity: Mapping[str, str]  # The model's part of the fingerprint, but for its layers.
    cache_dir: str | os.PathLike[str] | None
    disk: int

    def open(self, layers: Sequence[int]) -> Core:
        runtime = self.setup.runtime
        backend = NativeBackend(self.native, layers, runtime.budget.limit)
        if backend.page_bytes > runtime.budget.limit:
            raise InvalidRequest(
                f"memory is {runtime.budget.limit:,} bytes, but one page of {PAGE_SIZE} tokens "
                f"takes {backend.page_bytes:,}. Load with more, such as memory='512MB'."
            )
        model = {**self.identity, "layers": _describe(layers)}
        fingerprint = Fingerprint(model, self.native.arithmetic)
        lane = Lane(backend, runtime.budget)
        if self.cache_dir is not None:
            from kvgrove.runtime.tiers import open_tiers

            lane.tier = open_tiers(
                runtime,
                lane,
                fingerprint,
                cache_dir=self.cache_dir,
                disk=self.disk,
                name=self.setup.name,
            )
        runtime.open_lane(lane)
        return Core(self.setup, lane, fingerprint)


def pick_layers(own: Sequence[int], layers: Any) -> tuple[int, ...]:
    """The model's layers for a variant whose `layers` count those of the engine that makes it."""
    layers = layers.tolist() if hasattr(layers, "tolist") else layers
    if not isinstance(layers, Sequence) or not 1 <= len(layers) <= MOST_LAYERS:
        raise refuse("layers", layers, f"a list of 1 to {MOST_LAYERS} layer numbers")
    return tuple(own[whole_number("Each of layers", layer, 0, len(own) - 1)] for layer in layers)


def _describe(layers: Sequence[int]) -> str:
    """Like "0-19,10-29"."""
    runs = (
        [layer for _, layer in run]
        for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])
    )
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
