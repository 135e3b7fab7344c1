"""Opens the lane of an engine or of a variant: one recipe over the loaded weights."""

import copy
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from kvgrove.api.core import Core, Setup
from kvgrove.api.source import Recipe, Source
from kvgrove.batch import PAGE_SIZE
from kvgrove.checkpoint.fingerprint import Fingerprint
from kvgrove.config import refuse, whole_number
from kvgrove.errors import InvalidRequest
from kvgrove.models.adapter import read_adapter
from kvgrove.models.ops import MOST_LAYERS
from kvgrove.runtime.lane import Lane
from kvgrove.runtime.thread import Runtime
from kvgrove.runtime.tiers_stack import Places, open_tiers
from kvgrove.sampling.constraint import Grammars


@dataclass(frozen=True)
class Blueprint:
    """What an engine has in common with its variants."""

    name: str
    runtime: Runtime
    source: Source
    speculate: bool
    places: Places

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.source.tokenizer, self.source.vocab_size, self.source.eos_ids)

    def open(self, recipe: Recipe) -> Core:
        runtime, source = self.runtime, self.source
        backend, context_size, identity, arithmetic = source.open(recipe, runtime.budget.limit)
        if backend.page_bytes > runtime.budget.limit:
            raise InvalidRequest(
                f"memory is {runtime.budget.limit:,} bytes, but one page of {PAGE_SIZE} tokens "
                f"takes {backend.page_bytes:,}. Load with more, such as memory='512MB'."
            )
        model = {**identity, "tokenizer": source.tokenizer.digest}
        model["layers"] = _describe(recipe.layers)
        if recipe.adapter is not None:
            model["adapter"] = recipe.adapter.digest
        fingerprint = Fingerprint(model, arithmetic)
        lane = Lane(backend, runtime.budget)
        lane.tier = open_tiers(runtime, lane, fingerprint, self.places, self.name)
        runtime.open_lane(lane)
        setup = Setup(
            self.name,
            runtime,
            source.tokenizer,
            self.grammars,
            source.vocab_size,
            context_size,
            source.eos_ids,
            self.speculate,
            source.exact,
            weakref.WeakMethod(source.check_weights),
        )
        return Core(setup, lane, fingerprint)


def vary(own: Recipe, layers: Any, adapter: Any, rope_scaling: Any) -> Recipe:
    """What is None stays as it is."""
    return Recipe(
        own.layers if layers is None else _pick_layers(own.layers, layers),
        own.rope_scaling if rope_scaling is None else read_rope_scaling(rope_scaling),
        own.adapter if adapter is None else read_adapter(adapter),
    )


def read_rope_scaling(given: Any) -> Mapping[str, Any] | None:
    if given is not None and not isinstance(given, Mapping):
        raise refuse("rope_scaling", given, "like {'rope_type': 'linear', 'factor': 4}")
    return None if given is None else copy.deepcopy(dict(given))


def _pick_layers(own: Sequence[int], layers: Any) -> tuple[int, ...]:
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
