"""What belongs to one API key: a scope of the cache, its pins and its stored responses.

Used on the event loop only, so nothing here needs a lock.
"""

import asyncio
import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvgrove.server.stored import ResponseStore
from kvgrove.server.wire import Refusal, too_busy


def scope_of(api_key: bytes) -> str:
    """The key's part of the cache. The name goes to disk, so it must not give the key away."""
    return f"key:{hashlib.sha256(api_key).hexdigest()}"


@dataclass
class _TimedPin:
    size: int
    ends_at: float
    release: Callable[[], None] | None = None  # None while the prompt is being computed.
    timer: asyncio.TimerHandle | None = None


class Pins:
    """Pins that end by themselves, within a budget of bytes."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._pins: dict[str, _TimedPin] = {}

    @property
    def used(self) -> int:
        return sum(pin.size for pin in self._pins.values())

    def reserve(self, size: int, seconds: float) -> str:
        """Take `size` from the budget before any work starts, and return the pin's id."""
        if size > self.budget:
            raise Refusal(
                400,
                f"This pin needs {size:,} bytes and a tenant may pin {self.budget:,}. "
                "Pin a shorter prompt, or start the server with more --memory.",
                param="prompt",
                code="pin_too_large",
            )
        now = asyncio.get_running_loop().time()
        if self.used + size > self.budget:
            raise too_busy(
                f"This pin needs {size:,} bytes, and {self.used:,} of your {self.budget:,} are "
                "pinned. Delete a pin, or wait until one ends.",
                "pinned_share_exceeded",
                max(1, min(pin.ends_at for pin in self._pins.values()) - now),
            )
        pin_id = f"pin_{secrets.token_hex(12)}"
        self._pins[pin_id] = _TimedPin(size, now + seconds)
        return pin_id

    def hold(self, pin_id: str, release: Callable[[], None], seconds: float) -> None:
        loop, pin = asyncio.get_running_loop(), self._pins[pin_id]
        pin.release, pin.ends_at = release, loop.time() + seconds
        pin.timer = loop.call_later(seconds, self.end, pin_id)

    def end(self, pin_id: str) -> "asyncio.Future[None]":
        """Give the bytes back at once. The future is done when the engine has let go too."""
        pin = self._pins.pop(pin_id, None)
        if pin is None:
            raise Refusal(404, f"There is no pin '{pin_id}'. It may have ended.", code="not_found")
        if pin.timer:
            pin.timer.cancel()
        return asyncio.get_running_loop().run_in_executor(None, pin.release or (lambda: None))


class Access(NamedTuple):
    """What a request may see of the server, beyond its own answer."""

    cached_text: bool  # The tenant's cached prompts. Without keys, that takes the token.
    totals: bool  # Figures over all tenants. With several keys, that takes the token.


@dataclass
class Tenant:
    scope: str | None
    pins: Pins
    responses: ResponseStore
    queued: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0

    def count(self, prompt_tokens: int, cached_tokens: int) -> None:
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
