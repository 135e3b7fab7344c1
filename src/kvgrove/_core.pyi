"""The kernels, and the loop that runs a list of ops. A bad size or index raises ValueError."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

PANEL_WIDTH: int
PAGE_SIZE: int
SEGMENT_SIZE: int
NO_BUFFER: int

_Floats = NDArray[np.float32]
_Slice = tuple[int, int, int]  # A buffer, its first column, and how many.

class WeightType(enum.Enum):
    f32 = ...
    f16 = ...
    bf16 = ...
    int16 = ...
    q8_0 = ...
    q4_0 = ...
    q4_1 = ...
    q5_0 = ...
    q5_1 = ...
    q4_k = ...
    q5_k = ...
    q6_k = ...
    q2_k = ...
    q3_k = ...
    iq4_nl = ...
    iq4_xs = ...
    mxfp4 = ...
    iq3_xxs = ...
    iq3_s = ...

class Family(enum.Enum):
    portable = ...
    int16 = ...

class Activation(enum.Enum):
    none = ...
    silu = ...
    gelu_tanh = ...
    sigmoid = ...

def supported_targets() -> list[str]: ...

class Workers:
    def __init__(self, threads: int, /) -> None: ...
    def copy_pages(self, pages: NDArray[np.uint16], pairs: NDArray[np.int32]) -> None:
        """Copy a row of `pages` for each source and target, as if in their order."""

class Matrix:
    def __init__(
        self, packed: NDArray[np.uint8], type: WeightType, in_features: int, out_features: int
    ) -> None: ...

def pack_rows(
    packed: NDArray[np.uint8],
    type: WeightType,
    in_features: int,
    out_features: int,
    rows: NDArray[np.uint8],
    columns: NDArray[np.int32],
) -> None:
    """Write the bytes of stored rows to their columns of a matrix. For int16, rows are bf16."""

def round_blocks(
    source: WeightType, type: WeightType, values: NDArray[np.uint8], blocks: NDArray[np.uint8]
) -> None:
    """Round the bytes of f32 or bf16 values to GGUF's blocks of Q8_0 or Q4_1."""

class Target:
    def __init__(self, name: str, /) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def family(self) -> Family: ...
    def convert_to_int16(
        self, packed: NDArray[np.uint8], in_features: int, out_features: int
    ) -> None: ...
    def unpack(self, matrix: Matrix, out: _Floats) -> None:
        """Write the values of a quantised matrix, as [out features, in features]."""
    def probe(self, tokens: int, chunk: int, threads: int, hybrid: bool = False) -> list[float]: ...
    def draw_rows(
        self,
        workers: Workers,
        logits: _Floats,
        vocab: int,
        rows: NDArray[np.int32],
        settings: NDArray[np.float64],
    ) -> list[int]:
        """What `draw` gives for each of `rows`. A row of `settings` is its last five arguments."""
    def normalize(
        self,
        workers: Workers,
        logits: _Floats,
        vocab: int,
        best: NDArray[np.int32],
        normalizers: _Floats,
    ) -> None: ...
    def draw(
        self,
        logits: _Floats,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        uniform: float,
        /,
    ) -> int: ...

class Program:
    """A list of ops on numbered buffers. csrc/ops.h describes them."""

    def __init__(
        self,
        target: Target,
        widths: Sequence[int],
        kv_shapes: Sequence[tuple[int, int]],
        snapshot_size: int = 0,
        windowed: Sequence[int] = (),
    ) -> None:
        """Each of `kv_shapes` is a layer's heads and their size. A snapshot is so many floats.

        The layers numbered in `windowed` lie in a second pool, with a page table of their own.
        """
    def embed(
        self,
        table: Matrix,
        output: int,
        by_position: bool,
        scale: float = 1,
        accumulate: bool = False,
    ) -> None: ...
    def norm(
        self,
        input: int,
        output: int,
        scale: _Floats,
        bias: _Floats | None,
        epsilon: float,
        centered: bool,
        first: int = 0,
        groups: int = 1,
        accumulate: bool = False,
    ) -> None: ...
    def linear(
        self,
        matrix: Matrix,
        input: int,
        output: int,
        bias: _Floats | None,
        activation: Activation,
        gated: bool,
        accumulate: bool,
        scale: float = 1,
        addend: int = ...,
        first: int = 0,
        softcap: float = 0,
    ) -> None: ...
    def rotary(self, output: int, frequencies: _Floats, scale: float = 1) -> None: ...
    def gate(
        self, input: _Slice, gate: _Slice, output: int, activation: Activation, accumulate: bool, /
    ) -> None: ...
    def scale(
        self, input: _Slice, output: int, first: int, factor: float, accumulate: bool, /
    ) -> None: ...
    def shift(self, buffer: int, vector: _Floats, /) -> None: ...
    def permute(self, input: int, output: int, order: NDArray[np.int32], /) -> None: ...
    def experts(
        self,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        gate_bias: _Floats | None,
        up_bias: _Floats | None,
        down_bias: _Floats | None,
        input: int,
        router: int,
        output: int,
        top_k: int,
        renormalize: bool,
        scales: _Floats,
        activation: Activation,
        alpha: float,
        limit: float,
        accumulate: bool,
        gate_up_order: NDArray[np.int32] | None = None,
        down_order: NDArray[np.int32] | None = None,
    ) -> None: ...
    def tap(self, input: int, /) -> None: ...
    def attend(
        self,
        queries: _Slice,
        keys: _Slice | None,
        values: _Slice | None,
        output: int,
        rotary: int,
        layer: int,
        window: int,
        scale: float,
        sinks: _Floats | None = None,
        growth: float = 0,
        period: int = 1,
        key_centers: _Floats | None = None,
    ) -> None: ...
    def conv(
        self,
        input: _Slice,
        output: int,
        weights: _Floats,
        bias: _Floats | None,
        activation: Activation,
        state_offset: int,
    ) -> None: ...
    def delta_net(
        self,
        input: int,
        beta: _Slice,
        step: _Slice,
        output: int,
        key_heads: int,
        key_dim: int,
        value_dim: int,
        rate: _Floats,
        step_bias: _Floats,
        tiled: bool,
        state_offset: int,
    ) -> None: ...
    @property
    def page_size(self) -> int: ...
    @property
    def window_page_size(self) -> int: ...
    def read_slots(
        self,
        page: NDArray[np.uint16],
        slot: int,
        out: NDArray[np.uint16],
        first: int,
        count: int,
        windowed: bool = False,
    ) -> None:
        """Copy `count` tokens from `slot` on into a run of tokens' state, from its `first` on."""
    def write_slots(
        self,
        page: NDArray[np.uint16],
        slot: int,
        state: NDArray[np.uint16],
        first: int,
        count: int,
        windowed: bool = False,
    ) -> None: ...
    def run(
        self,
        workers: Workers,
        tokens: NDArray[np.int32],
        spans: NDArray[np.int32],
        pages: NDArray[np.int32],
        pool: NDArray[np.uint16],
        logits: _Floats,
        snapshots: _Floats | None = None,
        taps: Sequence[int] = (),
        hidden: _Floats | None = None,
        window_pages: NDArray[np.int32] | None = None,
        window_pool: NDArray[np.uint16] | None = None,
    ) -> None:
        """One step. `hidden` gets [wanted row, entry of `taps`, column].

        A span is start, count, wanted, write_from, page_count, state_in, state_out, out_at,
        save_slot and save_at.
        """
