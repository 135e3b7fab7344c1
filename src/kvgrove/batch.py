"""The plain data that passes between the scheduler and a backend."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE = 32
# If every layer is windowed, a page of the tree holds no state. It counts for its node's memory.
EMPTY_PAGE_BYTES = 1024


@dataclass(frozen=True)
class Paged:
    """A layer that keeps a key and a value for each head of each token."""

    heads: int
    head_dim: int
    window: int = 0  # If only so many of the last tokens are ever read.


@dataclass(frozen=True)
class Recurrent:
    """A layer that keeps float32 tensors of fixed shapes, however many tokens it has seen."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # Each tensor's name and shape.


@dataclass(frozen=True)
class StateLayout:
    """What each layer keeps of the tokens that it has seen. None keeps nothing of its own.

    Outside a backend, the state of a run of tokens is bytes: its `tensors`, one after another.
    So is a snapshot, the state of all recurrent layers at one position: its `snapshot_tensors`.
    """

    layers: tuple[Paged | Recurrent | None, ...]
    dtype: Literal["f16", "bf16"]

    def tensors(self, tokens: int) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the 16-bit tensors that hold a run of `tokens`."""
        return {
            f"layers.{index}.{side}": (1, layer.heads, tokens, layer.head_dim)
            for index, layer in enumerate(self.layers)
            if isinstance(layer, Paged)
            for side in ("keys", "values")
        }

    @cached_property
    def bytes_per_token(self) -> int:
        return 2 * sum(map(math.prod, self.tensors(1).values()))

    @cached_property
    def window(self) -> int:
        """The longest sliding window, or 0 for a model without any."""
        return max((each.window for each in self.layers if isinstance(each, Paged)), default=0)

    def part(self, *, windowed: bool) -> "StateLayout":
        """The layers that lie in window pages, or else those that lie in the tree's own pages."""
        own = (
            each if isinstance(each, Paged) and bool(each.window) == windowed else None
            for each in self.layers
        )
        return StateLayout(tuple(own), self.dtype)

    def by_tensor(self, state: memoryview) -> dict[str, memoryview]:
        """The bytes of each tensor in the state of a run of tokens."""
        shapes = self.tensors(len(state) // (self.bytes_per_token or 1))
        ends = accumulate((2 * math.prod(shape) for shape in shapes.values()), initial=0)
        return {name: state[a:b] for name, (a, b) in zip(shapes, pairwise(ends), strict=True)}

    def split(self, state: memoryview) -> tuple[memoryview, memoryview]:
        """The state of a run of tokens as that of its two parts: the full layers, the windowed."""
        if not self.window:
            return state, memoryview(b"")
        tensors = self.by_tensor(state)
        full, windowed = (
            memoryview(
                bytearray().join(tensors[name] for name in self.part(windowed=each).tensors(0))
            )
            for each in (False, True)
        )
        return full, windowed

    def join(self, full: memoryview, windowed: memoryview) -> memoryview:
        """Undo `split`."""
        if not self.window:
            return full
        tensors = self.part(windowed=False).by_tensor(full)
        tensors |= self.part(windowed=True).by_tensor(windowed)
        return memoryview(bytearray().join(tensors[name] for name in self.tensors(0)))

    def snapshot_tensors(self) -> dict[str, tuple[int, ...]]:
        return {
            f"layers.{index}.{name}": shape
            for index, layer in enumerate(self.layers)
            if isinstance(layer, Recurrent)
            for name, shape in layer.shapes
        }

    @cached_property
    def snapshot_bytes(self) -> int:
        """0 for a model without recurrent layers."""
        return 4 * sum(map(math.prod, self.snapshot_tensors().values()))


class Scan(NamedTuple):
    """Where a span's recurrent state comes from and where it goes. A slot of -1 is none.

    The state at a position is that after the tokens before it.
    """

    state_in: int = -1  # The slot with the state at the span's start. Without one, it is zeros.
    state_out: int = -1  # The slot for the state at `out_at`. It may be `state_in`.
    out_at: int = 0
    save_slot: int = -1  # Another, for a snapshot at `save_at`.
    save_at: int = 0


class Span(NamedTuple):
    """One sequence's part of a step."""

    tokens: Sequence[int]  # A negative one, t, is the token of row ~t of the step before.
    start: int  # The position of the first of them.
    wanted: int  # How many of the last of them give a row of results.
    write_from: int  # The pages already hold the positions before this one.
    pages: "array[int]"
    scan: Scan = Scan()


# The columns of `Batch.spans` and of `Asks.draws`.
SPAN_COLUMNS = ("start", "count", "wanted", "write_from", "page_count", *Scan._fields)
DRAW_COLUMNS = ("temperature", "top_k", "top_p", "min_p", "uniform")
DRAWN = -1  # In `Asks.targets`.


class Penalties(NamedTuple):
    """Changes to a few logits before a draw. They apply in this order, each in float64."""

    biased: NDArray[np.int64]
    biases: NDArray[np.float64]  # Added. Minus infinity bans a token.
    seen: NDArray[np.int64]
    repetition: float  # Divides the positive logits of `seen`, and multiplies the others.
    counted: NDArray[np.int64]
    counts: NDArray[np.float64]
    frequency: float  # Subtracted for each count.
    presence: float  # Subtracted once.


class Extra(NamedTuple):
    """What a row asks for that most rows do not."""

    penalties: Penalties | None = None
    mask: NDArray[np.uint8] | None = None  # A bit for each token that may be drawn, lowest first.
    ids: Sequence[int] | None = None  # The tokens whose logprobs it wants.
    top: int = 0  # How many top logprobs.
    logits: bool = False  # All of them.
    layers: Sequence[int] = ()  # Hidden states: 0 is the embedding, the last is after the norm.


@dataclass
class Asks:
    """What each row of a step wants: a token, given or drawn, its logprob, and maybe extras."""

    targets: list[int] = field(default_factory=list)
    draws: list[float] = field(default_factory=list)  # `DRAW_COLUMNS`, row after row.
    extras: dict[int, Extra] = field(default_factory=dict)  # By row.


class Batch(NamedTuple):
    """One step as flat arrays. Spans that share pages are neighbours, so each is read once."""

    tokens: NDArray[np.int32]
    spans: NDArray[np.int32]  # [spans, SPAN_COLUMNS]
    pages: NDArray[np.int32]  # The spans' page tables, one after another.
    copies: Sequence[tuple[int, int]]  # Source and target pages, to copy first and in this order.
    asks: Asks
    # The same two for the windowed layers. By default their pages have the numbers of `pages`.
    window_pages: NDArray[np.int32] | None = None
    window_copies: Sequence[tuple[int, int]] = ()


class Answer(NamedTuple):
    """The answer to an `Extra`. Its arrays are valid until the backend's next step ends."""

    logprobs: NDArray[np.float32] | None = None
    top: dict[int, float] | None = None  # The likeliest first, and of equals the lowest id.
    logits: NDArray[np.float32] | None = None
    hidden: NDArray[np.float32] | None = None  # [layers, hidden size]


class Results(NamedTuple):
    """What a step gives for each row. Logprobs are the model's own, before any penalty."""

    tokens: list[int]  # -1 if none was left to draw.
    logprobs: list[float]
    best: list[int]  # The lowest id with the top logit.
    best_logprobs: list[float]  # Not finite if a logit is NaN or +inf.
    answers: dict[int, Answer]  # By row, for those with an `Extra`.
