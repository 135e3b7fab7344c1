"""What an operator chooses, and the limits that every request meets."""

from dataclasses import dataclass

MAX_SAMPLES = 128
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_OPTIONS = 1024
MAX_SCORED = 16_384  # Options, over all prompts of a batch.
MAX_RECORDS = 1024
MAX_FIELDS = 256
MAX_PIN_SECONDS = 86_400
FILL_BATCH = 64  # The most records that the library has in flight.


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 4 << 20
    nesting: int = 64
    json_parts: int = 50_000  # Objects, lists and keys in a body.
    queue: int = 256  # Sequences that run or wait, over all requests.
    pinned_share: float = 0.5  # Of `memory`, split evenly between the tenants.
    stored_bytes: int = 64 << 20  # Of stored responses, for each tenant.
    stall_seconds: float = 60  # To send a body, or to take the next part of an answer.
    drain_seconds: int = 30  # For running requests, after SIGTERM.


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    api_keys: tuple[str, ...] = ()
    allow_remote: bool = False
    aliases: tuple[str, ...] = ()  # Other names that `model` may have in a request.
    limits: Limits = Limits()
