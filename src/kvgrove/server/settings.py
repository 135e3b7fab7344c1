"""What an operator chooses, and the limits that every request meets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvgrove.labels.window import MOST_ROWS

MAX_SAMPLES = 128
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_TOOLS = 1024
MAX_OPTIONS = 1024
MAX_SCORED = 16_384  # Options, over all prompts of a batch.
MAX_QUESTIONS = 64
MAX_RECORDS = 1024
MAX_FIELDS = 256
MAX_PIN_SECONDS = 86_400
MAX_TOKENIZED = 131_072  # Tokens in /tokenize and /detokenize, or the context size if larger.
FILL_BATCH = MOST_ROWS  # The records that the library has in flight.


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 4 << 20
    small_body_bytes: int = 64 << 10
    all_bodies_bytes: int = 32 << 20  # Of the larger bodies, from their reading to their answer.
    nesting: int = 64
    json_parts: int = 50_000  # Objects, lists and keys in a body.
    answer_tokens: int = 1 << 20  # Echoed tokens and top logprobs, over all choices.
    queue: int = 256  # Sequences that run or wait, over all requests.
    pinned_share: float = 0.5  # Of `memory`, split evenly between the tenants.
    stored_bytes: int = 64 << 20  # Of stored responses, for each tenant.
    header_seconds: float = 10
    keep_alive_seconds: int = 75  # Longer than clients keep a connection, so they close it first.
    stall_seconds: float = 60  # To send a body, or to take the next part of an answer.
    ping_seconds: float = 5  # The longest silence in a stream.
    drain_seconds: int = 30  # For running requests, after SIGTERM.


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    api_keys: tuple[str, ...] = ()
    allow_remote: bool = False
    aliases: tuple[str, ...] = ()  # Other names that `model` may have in a request.
    limits: Limits = Limits()
    token: str = field(default="", repr=False)  # The operator's: see `Access`. Empty is none.
    template_keywords: Mapping[str, Any] = field(default_factory=dict)  # Defaults for chats.
