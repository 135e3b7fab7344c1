"""What a store must do to be a tier."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from kvgrove.storage.blocks import Block


class Tier(Protocol):
    """A store of records by block, which may forget any of them at any time.

    One thread calls it at a time. A failure is an `OSError`. The caller checks every record, so
    a store that returns wrong bytes causes a miss and nothing worse. A key-value store needs a
    value per `Block.key` and, to match inside a block, a sorted set of `Block.packed` per parent.
    """

    def match(self, chain: Sequence[Block]) -> list[Block]:
        """The stored blocks that hold the longest start of `chain`.

        All but the last are those of `chain`. The last may be a sibling that begins alike.
        """

    def read(self, block: Block, size: int) -> bytes | None:
        """The record of `block`, or None if there is none of that size."""

    def write(self, chain: Sequence[Block], records: Mapping[bytes, bytes]) -> None:
        """Mark `chain` as just used, and store `records` (by key) for blocks of it."""

    def discard(self, block: Block) -> None:
        """Forget a block whose record was missing or damaged."""

    def close(self) -> None:
        """Let go of files and connections."""
