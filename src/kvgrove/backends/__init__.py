"""What the runtime needs of a model: run a batch, and copy, read and write pages."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvgrove.batch import KvShape, Logits, Span


class Backend(Protocol):
    """One model with its own pool of pages. One thread at a time may use it."""

    kv: KvShape
    page_bytes: int

    def run(self, spans: Sequence[Span]) -> Logits:
        """Spans that share pages should be neighbours: then each page is read once."""

    def draw(
        self,
        logits: NDArray[np.float32],
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        uniform: float,
        /,
    ) -> int:
        """The token at `uniform`, in [0, 1), of what the filters leave. -1 if nothing is left."""

    def copy_page(self, source: int, target: int) -> None: ...

    def read_slots(self, page: int, first: int, out: NDArray[np.uint16]) -> None:
        """Fill `out`, [layers, 2, heads, tokens, head_dim], from the slot `first` on."""

    def write_slots(self, page: int, first: int, state: NDArray[np.uint16]) -> None: ...

    def release_pages(self, pages: Iterable[int]) -> None:
        """Give their memory back to the system. Their contents are lost."""

    def close(self) -> None: ...
