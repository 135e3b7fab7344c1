"""The card's memory for the step that runs. Variants take turns, so they share it."""

from collections.abc import Hashable

import torch
from torch import Tensor

from kvgrove.backends.cuda.card import Card
from kvgrove.backends.cuda.kernels.common import power_of_two
from kvgrove.backends.cuda.kernels.sampling import RESULT_COLUMNS

CHUNK_SIZE = 2048  # The default, and the rows that buffers start with.
_INPUT_SIZE = 1 << 20
_PART_BYTES = 96 << 20
_LOGITS_BYTES = 128 << 20
_LARGE_CARD = 20 << 30


class Workspace:
    """Buffers at fixed addresses. If one must grow, `version` changes, and graphs are outdated."""

    def __init__(self, card: Card, vocab_size: int) -> None:
        self._device = device = card.device
        self.max_rows = 1024 if card.total_bytes >= _LARGE_CARD else 256
        self.version, self._rows = 0, CHUNK_SIZE
        self._buffers: dict[Hashable, Tensor] = {}
        self.inputs = torch.zeros(_INPUT_SIZE, dtype=torch.int32, device=device)
        # For results that a second kernel merges: of attention, or of a product's parts.
        self.parts = torch.empty(_PART_BYTES // 4, dtype=torch.float32, device=device)
        size = self.max_rows, len(RESULT_COLUMNS)
        self.results = torch.zeros(size, dtype=torch.int32, device=device)
        # Logits are computed for a slab of rows at a time. Penalties change a copy of them.
        stride = vocab_size + -vocab_size % 16
        slab = min(self.max_rows, max(16, _LOGITS_BYTES // (4 * stride) // 16 * 16))
        both = torch.empty((2, slab, stride), dtype=torch.float32, device=device)
        self.logits, self.adjusted = both[0, :, :vocab_size], both[1, :, :vocab_size]

    def fit(self, rows: int, inputs: int) -> None:
        """Make room for a step."""
        if rows > self._rows:
            self._buffers.clear()
            self._rows, self.version = power_of_two(rows), self.version + 1
        if inputs > len(self.inputs):
            self.inputs = self.inputs.new_zeros(power_of_two(inputs))
            self.version += 1

    def shrink(self) -> None:
        """Let go of what a step that failed has grown, so that smaller ones can still run."""
        if self._rows > CHUNK_SIZE:
            self._buffers.clear()
            self._rows, self.version = CHUNK_SIZE, self.version + 1

    def buffer(self, name: Hashable, width: int, dtype: torch.dtype) -> Tensor:
        """[rows, width]. It is made on its first use."""
        if (key := (name, width, dtype)) not in self._buffers:
            self._buffers[key] = torch.zeros((self._rows, width), dtype=dtype, device=self._device)
        return self._buffers[key]
