"""The limit on what a flood of short requests may ask of a tier."""

import time

from kvgrove.tiers.blocks import BLOCK_TOKENS

SHORT_TOKENS = 256  # A request is short if memory lacks fewer of its tokens.

_BURST = 1024
_PER_SECOND = 150  # Each costs about half a millisecond.


class RateLimit:
    """A token bucket that counts lookups and blocks to write.

    An engine that empties it computes a short request in about the time that a tier needs to
    store one. The requests that pass still store any prefix that the flood shares.
    """

    def __init__(self) -> None:
        self._level = float(_BURST)
        self._filled_at = time.monotonic()

    def take(self, new_tokens: int) -> int:
        """Charge for a request that computes `new_tokens`. Returns the charge, or 0 to skip it."""
        now = time.monotonic()
        self._level = min(self._level + (now - self._filled_at) * _PER_SECOND, _BURST)
        self._filled_at = now
        is_hit = new_tokens <= 1  # Hits in memory leave half for requests that have more to gain.
        if self._level <= (_BURST / 2 if is_hit else 0):
            return 0
        charge = 1 if is_hit else 2 + new_tokens // BLOCK_TOKENS
        self._level -= charge
        return charge

    def refund(self, charge: int) -> None:
        """Give back the charge of a request that hit in the tier."""
        self._level += charge
