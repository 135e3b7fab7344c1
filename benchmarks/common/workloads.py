"""The six workloads, as token ids that every engine gets alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

NAMES = ("cold", "long", "decode", "fill", "rate", "fan")

# Each group runs in one process. The warm prefix of a second workload is the start of the first
# one's prompt, so no engine spends minutes on computing it again.
GROUPS = (("decode", "fill"), ("cold", "rate"), ("long", "fan"))

WARM_UP_PROMPT, WARM_UP_TOKENS = 48, 4

Tokens = list[int]


@dataclass(frozen=True)
class Sizes:
    cold: int = 2048
    long: int = 8000
    decode_prompt: int = 32
    decode_tokens: int = 128
    fill_rows: int = 8
    fill_head: int = 200
    fill_slots: int = 8
    fill_fixed: int = 6
    rate_prefix: int = 2000
    rate_items: int = 64
    rate_item: int = 40
    fan_prefix: int = 4000
    fan_branches: int = 64
    fan_tokens: int = 32


FULL = Sizes()
# Its prefixes are whole blocks of 32, since OpenVINO can go wrong behind any other.
QUICK = Sizes(
    cold=512,
    long=1024,
    decode_tokens=32,
    fill_rows=1,
    rate_prefix=480,
    rate_items=8,
    fan_prefix=992,
    fan_tokens=4,
)


@dataclass(frozen=True)
class Job:
    """One timed piece of work. `prefix` is computed before the clock starts.

    - "generate": continue `prefix + part` by `new_tokens` greedy tokens, for all parts together.
    - "logits": the next-token logits of `prefix + part`, for all parts together.
    - "fill": for one part after another, append each run of `slots` and generate one token.
    """

    name: str
    kind: Literal["generate", "logits", "fill"]
    prefix: Tokens
    parts: list[Tokens]
    new_tokens: int = 1
    slots: Sequence[Tokens] = ()

    def prompts(self) -> list[Tokens]:
        """What each part's first new token follows."""
        first_slot = self.slots[0] if self.slots else []
        return [self.prefix + part + first_slot for part in self.parts]

    def positions(self) -> int:
        """The most tokens that an engine which shares the prefix holds at once."""
        if self.kind == "fill":
            return max(map(len, self.parts)) + sum(len(slot) + 1 for slot in self.slots)
        return len(self.prefix) + sum(len(part) + self.new_tokens for part in self.parts)


def make_jobs(sizes: Sizes, text: Iterator[int]) -> dict[str, Job]:
    """Cut all six jobs, and a short "warm-up", from the next stretch of an endless text."""

    def take(count: int) -> Tokens:
        return list(islice(text, count))

    cold, long = take(sizes.cold), take(sizes.long)
    rows = [take(sizes.fill_head) for _ in range(sizes.fill_rows)]
    slots = [take(sizes.fill_fixed) for _ in range(sizes.fill_slots)]
    items = [take(sizes.rate_item) for _ in range(sizes.rate_items)]
    branches = [[token] for token in distinct_tokens(text, sizes.fan_branches)]
    jobs = [
        Job("warm-up", "generate", [], [take(WARM_UP_PROMPT)], WARM_UP_TOKENS),
        Job("cold", "generate", [], [cold]),
        Job("long", "generate", [], [long]),
        Job("decode", "generate", [], [take(sizes.decode_prompt)], sizes.decode_tokens),
        Job("fill", "fill", [], rows, len(slots), slots),
        Job("rate", "logits", cold[: sizes.rate_prefix], items),
        Job("fan", "generate", long[: sizes.fan_prefix], branches, sizes.fan_tokens),
    ]
    return {job.name: job for job in jobs}


def distinct_tokens(text: Iterator[int], count: int) -> Tokens:
    found: dict[int, None] = {}
    for token in islice(text, 1_000_000):
        found[token] = None
        if len(found) == count:
            return list(found)
    raise SystemExit(f"The text has fewer than {count} different tokens. Give another with --text.")
