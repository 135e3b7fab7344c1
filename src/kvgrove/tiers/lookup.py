"""Asking a tier about a sequence, without waiting for the answer."""

import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from kvgrove.runtime.runner import Runner
from kvgrove.tiers.blocks import BLOCK_TOKENS, Block, chain_of
from kvgrove.tiers.client import Found

_PIECE_BYTES = 8 << 20  # State moves in pieces, so that I/O overlaps with copying it.


@dataclass
class Lookup:
    """A question to the tier about one sequence, and what was sent to it since."""

    answer: Future[Found | None]
    writes_before: int  # It sees this many of our own writes.
    sent: int = 0  # Leading tokens.
    asked_at: float = field(default_factory=time.monotonic)

    @property
    def found(self) -> Found:
        """The answer, which is empty until it has come, and if the tier failed."""
        return (self.answer.result() if self.answer.done() else None) or Found()

    @property
    def stored(self) -> int:
        return max(self.found.tokens, self.sent)


def chain_for(runner: Runner, tokens: Sequence[int], scope: Hashable) -> list[Block]:
    assert scope is None or isinstance(scope, str)
    return chain_of(runner.fingerprint.digest, scope, tokens)


def in_pieces(runner: Runner, blocks: Sequence[Block]) -> list[Sequence[Block]]:
    size = max(1, _PIECE_BYTES // (BLOCK_TOKENS * runner.layout.bytes_per_token or 1))
    return [blocks[first : first + size] for first in range(0, len(blocks), size)]
