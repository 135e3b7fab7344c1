"""What the runtime needs of a backend, and what the backends' loaders share."""

import copy
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from kvgrove.backends.generation_config import GenerationDefaults
from kvgrove.batch import PAGE_SIZE, Batch, Results, Scan, Span, StateLayout
from kvgrove.checkpoint.fingerprint import Fingerprint
from kvgrove.checkpoint.weight_cache import WeightCache
from kvgrove.checks import refuse, unwrap, whole_number
from kvgrove.errors import Error, InvalidRequest
from kvgrove.models.adapter import Adapter, read_adapter
from kvgrove.models.ops import MOST_LAYERS
from kvgrove.models.steering import Steering, follow_layers, read_steering, steering_digest
from kvgrove.text.tokenizer import Tokenizer


class DeviceLost(Error):
    """A fault has left the device unusable for the rest of this process."""


class Pages(Protocol):
    """A pool of pages, for the full layers of a model or for its windowed ones."""

    page_bytes: int

    def copy_page(self, source: int, target: int) -> None: ...

    def read_state(self, pages: Sequence[int], positions: range) -> memoryview:
        """The state at `positions` of the sequence in `pages`, for this pool's layers."""

    def write_state(
        self, pages: Sequence[int], positions: range, state: memoryview, start: int
    ) -> None:
        """Store `positions`, out of `state`, which is that of a run of tokens from `start` on."""

    def release_pages(self, pages: Iterable[int]) -> None:
        """Give their memory back to the system. Their contents are lost."""


class Backend(Pages, Protocol):
    """One model with its own pools of pages. One thread at a time may use it.

    Calls take effect in their order, even if a step is still running. So a page that a step in
    flight uses may be given to another at once.
    """

    layout: StateLayout
    max_rows: int  # The most rows of a step, and so the most sequences that run at once.
    overlaps: bool  # Whether `launch` returns before its step is done, and takes negative tokens.

    def launch(self, batch: Batch) -> Callable[[], Results]:
        """Start a step. Returns a function that waits for its results."""

    def lens(self, states: NDArray[np.float32]) -> NDArray[np.float32]:
        """Pass hidden states through the final norm and the head. At most `max_rows` of them."""

    def close(self) -> None: ...


@runtime_checkable
class ArenaBackend(Protocol):
    """A backend whose pages and snapshots lie in one fixed block, with those of its variants."""

    def watch_free(self, pages: set[int], slots: set[int], windows: set[int]) -> None:
        """Give it the sets that always hold its free numbers, to release when the block is full."""


@runtime_checkable
class CenteringBackend(Protocol):
    """A backend that may store a layer's keys less something that depends on the position alone."""

    def key_centers(self, tokens: int) -> dict[int, NDArray[np.float32]]:
        """For each such layer, what the first keys lack, as [head][token][dimension]."""


class WindowedBackend(Backend, Protocol):
    """A backend whose layout has sliding windows. Those layers lie in a pool of their own."""

    windows: Pages


class RecurrentBackend(Backend, Protocol):
    """A backend whose layout has recurrent layers. It has a slot for each snapshot."""

    def read_snapshot(self, slot: int) -> memoryview: ...

    def write_snapshot(self, slot: int, state: memoryview) -> None: ...

    def release_snapshots(self, slots: Iterable[int]) -> None: ...


@dataclass(frozen=True)
class LoadOptions:
    """The checked keywords of `load` that concern the weights."""

    context_size: int | None
    threads: int
    portable: bool
    rope_scaling: Mapping[str, Any] | None
    quantize: str | None
    device: object
    tokenizer: Tokenizer | None
    revision: str | None = None
    cache: WeightCache | None = None


@dataclass(frozen=True)
class Variant:
    """One way to run the loaded weights: which layers, and what is added to them."""

    layers: tuple[int, ...]
    rope_scaling: Mapping[str, Any] | None
    adapter: Adapter | None = None
    steering: Steering = field(default_factory=dict)

    def changed(
        self, layers: Any = None, adapter: Any = None, rope_scaling: Any = None, steer: Any = None
    ) -> "Variant":
        """A copy with the keywords of `Engine.variant` applied. None keeps what this one has."""
        places = range(len(self.layers)) if layers is None else self._read_places(unwrap(layers))
        return Variant(
            tuple(self.layers[place] for place in places),
            self.rope_scaling if rope_scaling is None else read_rope_scaling(rope_scaling),
            self.adapter if adapter is None else read_adapter(adapter),
            follow_layers(self.steering, places)
            if steer is None
            else read_steering(steer, len(places)),
        )

    def fingerprint_parts(self) -> dict[str, str]:
        """What the variant adds to a fingerprint. The backend adds RoPE, as it resolves it."""
        parts = {"layers": describe_layers(self.layers)}
        if self.adapter is not None:
            parts["adapter"] = self.adapter.digest
        if self.steering:
            parts["steer"] = steering_digest(self.steering)
        return parts

    def differences(self, layer_count: int) -> list[str]:
        """In words, how it differs from the plain model, which has `layer_count` layers."""
        found = []
        if self.layers != tuple(range(layer_count)):
            found.append(f"layers {describe_layers(self.layers)}")
        if self.adapter is not None:
            found.append(f"adapter {str(self.adapter.path.parent)!r}")
        if self.steering:
            found.append(f"steered at {describe_layers(list(self.steering))}")
        if self.rope_scaling is not None:
            found.append(f"rope_scaling {self.rope_scaling}")
        return found

    def _read_places(self, layers: Any) -> list[int]:
        if not isinstance(layers, Sequence) or not 1 <= len(layers) <= MOST_LAYERS:
            raise refuse("layers", layers, f"a list of 1 to {MOST_LAYERS} layer numbers")
        return [whole_number("Each of layers", n, 0, len(self.layers) - 1) for n in layers]


class LoadedModel(Protocol):
    """A model's weights in one backend, which an engine shares with its variants."""

    kernels: str  # For people.
    exact: bool
    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    generation_defaults: GenerationDefaults
    vocab_size: int
    layer_count: int
    chunk_size: int  # The default.
    context_bytes: int  # The state of one full context.
    source: Path | None  # The folder or the GGUF file. None for a model that the caller loaded.

    @property
    def watch(self) -> Callable[[], object] | None:
        """For a model that its owner can change: a function whose result changes if it may have."""

    def free_and_total_memory(self) -> tuple[int, int]:
        """Where the state will be."""

    def open(self, variant: Variant, memory: int) -> tuple[Backend, int, Fingerprint]:
        """A backend, its context size, and what the weights and the config add to a fingerprint."""

    def check_weights(self) -> None:
        """Raise StateError if they are no longer the ones that were loaded."""


def describe_layers(layers: Sequence[int]) -> str:
    """Spell a list of layers in runs, like "0-19,10-29"."""
    runs = (
        [layer for _, layer in run]
        for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])
    )
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def key_centers(backend: Backend, tokens: int) -> dict[int, NDArray[np.float32]]:
    return backend.key_centers(tokens) if isinstance(backend, CenteringBackend) else {}


def spans_of(batch: Batch) -> Iterator[Span]:
    """The spans that a batch was made from."""
    token = page = 0
    for start, count, wanted, write_from, page_count, *scan in batch.spans.tolist():
        pages = array("i", batch.pages[page : page + page_count].tobytes())
        tokens = batch.tokens[token : token + count].tolist()
        yield Span(tokens, start, wanted, write_from, pages, Scan(*scan))
        token, page = token + count, page + page_count


def page_runs(positions: range) -> Iterator[tuple[int, int]]:
    """The start and the stop of each part of `positions` that lies in one page."""
    start = positions.start
    while start < positions.stop:
        stop = min(start - start % PAGE_SIZE + PAGE_SIZE, positions.stop)
        yield start, stop
        start = stop


def read_rope_scaling(given: Any) -> Mapping[str, Any] | None:
    if given is not None and not isinstance(given, Mapping):
        raise refuse("rope_scaling", given, "like {'rope_type': 'linear', 'factor': 4}")
    return None if given is None else copy.deepcopy(dict(given))


def check_context(asked: int | None, most: int, rope: str) -> None:
    if asked is not None and asked > most:
        remedy = "" if rope == "none" else ", or stretch its positions with rope_scaling"
        raise InvalidRequest(
            f"context_size is {asked}, but the model has {most} positions. Ask for fewer{remedy}."
        )
