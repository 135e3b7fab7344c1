"""What a store must do to be a tier."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from kvgrove.tiers.blocks import Block


class Locked(OSError):
    """Another process holds the tier for now. The same call may be made again."""


class Write(NamedTuple):
    """Blocks to mark as just used, and the records, by key, of those among them to store."""

    chain: Sequence[Block]  # The blocks of one sequence from its start, or else snapshots.
    records: Mapping[bytes, bytes]


class Tier(Protocol):
    """A store of records by block, which may forget any of them at any time.

    One thread calls it at a time. A failure is an `OSError`. The caller checks every record, so
    a store that returns wrong bytes causes a miss and nothing worse.
    """

    def match(self, chain: Sequence[Block]) -> list[Block]:
        """The stored blocks that hold the longest start of `chain`.

        All but the last are those of `chain`. The last may be a sibling that begins alike.
        """

    def starts_of(self, blocks: Sequence[Block]) -> list[Block]:
        """Every stored block that is one of `blocks`, or a sibling that it begins with."""

    def read(self, blocks: Sequence[Block], sizes: Sequence[int]) -> list[bytes | None]:
        """The record of each block, or None. One that is not of its size need not be read."""

    def write(self, writes: Sequence[Write]) -> None:
        """Make the writes, of which a later one counts as the later use."""

    def discard(self, block: Block) -> None:
        """Forget a block whose record was missing or damaged."""

    def shrink(self) -> bool:
        """Evict for a moment if the last write found too much. True while more must go."""

    def close(self) -> None:
        """Let go of files and connections."""
