"""Chooses tokens from logits: the settings of a draw, and the draw itself on the host.

A choice depends on the settings, the tokens and the logits alone.
"""

import math
import numbers
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from kvgrove.batch import DRAW_COLUMNS, DRAWN, Answer, Asks, Extra, Penalties, Results
from kvgrove.checks import real_number, refuse, token_ids, whole_number

Floats = NDArray[np.float32]
Biases = tuple[NDArray[np.int64], NDArray[np.float64]]  # Tokens, and what is added to each.
# Logits, then `DRAW_COLUMNS`: the token at `uniform` of what the filters leave, or else -1.
Draw = Callable[[Floats, float, int, float, float, float], int]

GREEDY = (0.0, 0.0, 1.0, 0.0, 0.0)  # In `DRAW_COLUMNS`.
_HOST_LOGITS_BYTES = 48 << 20
_LARGEST_LOGIT = 1e37  # The difference of two is still a float32.


class BiasRule(NamedTuple):
    """A bias that a model's own settings put on a token. Minus infinity bans the token."""

    token: int
    bias: float
    after: tuple[int, ...] = ()  # It applies only right after these tokens,
    first: float = math.inf  # and only among this many first tokens of a reply.


@dataclass(frozen=True)
class Sampling:
    """The settings that turn logits into a token. Its fields apply in the order listed."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    bias_rules: Sequence[BiasRule] = ()  # For the tokens that `logit_bias` does not name.
    repetition_penalty: float = 1  # On the tokens of the prompt and the reply.
    presence_penalty: float = 0  # These two are on the tokens of the reply.
    frequency_penalty: float = 0
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0

    @cached_property
    def biases_vary(self) -> bool:
        """Whether the biases of a draw depend on the tokens before it."""
        return any(rule.after or rule.first < math.inf for rule in self.bias_rules)

    @cached_property
    def fixed_biases(self) -> Biases:
        """The biases of every draw, unless they vary. A call's replies share these arrays."""
        return self.biases(0, ())

    def biases(self, index: int, recent: tuple[int, ...]) -> Biases:
        """For a reply's token number `index`, which follows the `recent` tokens."""
        biases: dict[int, float] = {}
        for token, bias, after, first in self.bias_rules:
            if index < first and (not after or recent[-len(after) :] == after):
                biases[token] = biases.get(token, 0) + bias
        biases.update(self.logit_bias)
        return np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float64)


def read_sampling(
    given: Mapping[str, Any], vocab_size: int, bias_rules: Sequence[BiasRule] = ()
) -> Sampling:
    """Check the keywords of `generate` that concern a draw."""
    repetition = real_number("repetition_penalty", given.get("repetition_penalty", 1))
    if repetition <= 0:
        raise refuse("repetition_penalty", repetition, "above 0")
    return Sampling(
        logit_bias=_logit_bias(given.get("logit_bias", {}), vocab_size),
        bias_rules=bias_rules,
        repetition_penalty=repetition,
        presence_penalty=real_number("presence_penalty", given.get("presence_penalty", 0)),
        frequency_penalty=real_number("frequency_penalty", given.get("frequency_penalty", 0)),
        temperature=real_number("temperature", given.get("temperature", 0), 0, 1e30),
        top_k=min(whole_number("top_k", given.get("top_k", 0)), vocab_size),
        top_p=real_number("top_p", given.get("top_p", 1), 0, 1),
        min_p=real_number("min_p", given.get("min_p", 0), 0, 1),
    )


class Sampler:
    """Gives the random number and the penalties for each token of one reply.

    A random number is a hash of the token's place, so no batch can shift it, and it is known early.
    """

    def __init__(self, settings: Sampling, prompt: Sequence[int], seed: int, sample: int) -> None:
        self._settings = settings
        self._filters = settings.temperature, settings.top_k, settings.top_p, settings.min_p
        self._key = b""
        if settings.temperature:
            tokens = np.array(prompt, "<i4").tobytes()
            self._key = blake3(f"{seed:x},{sample};".encode() + tokens).digest()
        self._counts: Counter[int] = Counter()
        self._counting = bool(settings.presence_penalty or settings.frequency_penalty)
        self._repeating = settings.repetition_penalty != 1
        self._seen: set[int] = set()
        self._recent: deque[int] = deque(
            maxlen=max((len(rule.after) for rule in settings.bias_rules), default=0)
        )
        self._accepted = 0
        # Whether a draw depends on those before it.
        self.has_history = self._counting or self._repeating or settings.biases_vary
        self.has_penalties = self.has_history or bool(settings.logit_bias or settings.bias_rules)

    def see_window(self, tokens: Sequence[int]) -> None:
        """Set the tokens that come before the next draw."""
        self._recent.extend(tokens[len(tokens) - min(self._recent.maxlen or 0, len(tokens)) :])
        if self._repeating:
            self._seen = set(tokens)

    def draw(self, index: int) -> tuple[float, ...]:
        """The `DRAW_COLUMNS` of the reply's token number `index`."""
        if not self._key:
            return GREEDY
        bits = blake3(self._key + index.to_bytes(8, "little")).digest(8)
        return *self._filters, (int.from_bytes(bits, "little") >> 11) / 2**53

    def penalties(self, drafted: Sequence[int]) -> Penalties | None:
        """For the draw after the accepted tokens and then the `drafted` ones."""
        if not self.has_penalties:
            return None
        settings = self._settings
        seen = self._seen.union(drafted) if drafted and self._repeating else self._seen
        counts = self._counts + Counter(drafted) if drafted and self._counting else self._counts
        biases = settings.fixed_biases
        if settings.biases_vary:
            biases = settings.biases(self._accepted + len(drafted), (*self._recent, *drafted))
        return Penalties(
            *biases,
            np.fromiter(seen, np.int64),
            settings.repetition_penalty,
            np.fromiter(counts, np.int64),
            np.fromiter(counts.values(), np.float64),
            settings.frequency_penalty,
            settings.presence_penalty,
        )

    def accept(self, token: int) -> None:
        self._accepted += 1
        self._recent.append(token)
        if self._counting:
            self._counts[token] += 1
        if self._repeating:
            self._seen.add(token)


class Logits(NamedTuple):
    """A step's rows in the host's memory. A logprob is (logit - top) - log_total."""

    values: Floats  # [rows, vocabulary]
    best: NDArray[np.integer[Any]]
    top: Floats
    log_total: Floats  # The logsumexp of the logits less `top`.

    def logprobs(self, rows: Any, ids: Any) -> Floats:
        found: Floats = self.values[rows, ids] - self.top[rows] - self.log_total[rows]
        return found


def rows_on_host(vocab_size: int) -> int:
    """How many rows a step may have if all their logits come to the host."""
    return min(max(_HOST_LOGITS_BYTES // (4 * vocab_size), 64), 256)


def answer(
    asks: Asks, logits: Logits, draw: Draw, hidden: Mapping[int, Floats] | None = None
) -> Results:
    """Give each row what it asks for. `hidden` has [rows, hidden size] for each layer asked for."""
    tokens, best = list(asks.targets), logits.best.tolist()
    width, plain = len(DRAW_COLUMNS), Extra()
    for row in [row for row, target in enumerate(tokens) if target == DRAWN]:
        temperature, top_k, top_p, min_p, uniform = asks.draws[row * width : (row + 1) * width]
        extra = asks.extras.get(row, plain)
        if temperature or extra.penalties is not None or extra.mask is not None:
            values = _adjust(logits.values[row], extra)
            tokens[row] = draw(values, temperature, int(top_k), top_p, min_p, uniform)
        else:
            tokens[row] = best[row]
    rows = np.arange(len(tokens))
    with np.errstate(invalid="ignore"):  # Logits that are not finite get an error of their own.
        answers = {
            row: Answer(
                None if extra.ids is None else logits.logprobs(row, np.array(extra.ids, np.intp)),
                _top_logprobs(logits, row, extra.top) if extra.top else None,
                logits.values[row] if extra.logits else None,
                np.stack([hidden[n][row] for n in extra.layers])
                if hidden and extra.layers
                else None,
            )
            for row, extra in asks.extras.items()
        }
        logprobs = logits.logprobs(rows, np.array([tokens, best], np.intp)).tolist()
    return Results(tokens, logprobs[0], best, logprobs[1], answers)


def _adjust(logits: Floats, extra: Extra) -> Floats:
    """The logits that a draw sees."""
    if extra.penalties is not None:
        logits = _penalize(logits.copy(), extra.penalties)
    if extra.mask is not None:
        allowed = np.unpackbits(extra.mask, count=len(logits), bitorder="little").view(np.bool_)
        logits = np.where(allowed, logits, np.float32("-inf"))
    return logits


def _penalize(values: Floats, by: Penalties) -> Floats:
    def put(ids: NDArray[np.int64], changed: NDArray[np.float64]) -> None:
        values[ids] = np.clip(changed, -_LARGEST_LOGIT, _LARGEST_LOGIT)

    with np.errstate(all="ignore"):
        put(by.biased, values[by.biased] + by.biases)
        seen = values[by.seen].astype(np.float64)
        put(by.seen, np.where(seen > 0, seen / by.repetition, seen * by.repetition))
        put(by.counted, values[by.counted] - by.counts * by.frequency - by.presence)
    values[by.biased[by.biases == -np.inf]] = -np.inf
    return values


def _top_logprobs(logits: Logits, row: int, count: int) -> dict[int, float]:
    values = logits.values[row]
    ids = np.flatnonzero(values >= np.partition(values, -count)[-count])
    ids = ids[np.argsort(-values[ids], kind="stable")[:count]]
    return dict(zip(ids.tolist(), logits.logprobs(row, ids).tolist(), strict=True))


def _logit_bias(biases: Any, vocab_size: int) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise refuse("logit_bias", biases, "a dict from token ids to numbers")
    token_ids(list(biases), vocab_size, "logit_bias")
    return {
        int(token): -math.inf if _bans(bias) else real_number(f"logit_bias[{token}]", bias)
        for token, bias in biases.items()
    }


def _bans(bias: object) -> bool:
    return isinstance(bias, numbers.Real) and bias == -math.inf
