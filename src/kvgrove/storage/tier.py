"""What a store must do to be a tier."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from kvgrove.storage.blocks import Block


class Tier(Protocol):
    """A store of records by block, which may forget any of them at any time.

    One thread calls it at a time. A failure is an `OSError`. The caller checks every record, so
    a store that returns wrong bytes causes a miss and nothing worse.
    """

    def match(self, chain: Sequence[Block]) -> list[Block]:
        """The stored blocks that hold the longest start of `chain`.

        All but the last are those of `chain`. The last may be a sibling that begins alike.
        """

    def read(self, blocks: Sequence[Block], sizes: Sequence[int]) -> list[bytes | None]:
        """The record of each block, or None. One that is not of its size need not be read."""

    def write(self, chain: Sequence[Block], records: Mapping[bytes, bytes]) -> None:
        """Mark `chain` as just used, and store `records` (by key) for blocks of it."""

    def discard(self, block: Block) -> None:
        """Forget a block whose record was missing or damaged."""

    def close(self) -> None:
        """Let go of files and connections."""
