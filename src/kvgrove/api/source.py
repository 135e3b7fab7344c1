"""What `load` and `variant` need of loaded weights, whichever backend holds them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from kvgrove.backends import Backend
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.errors import InvalidRequest, ModelError
from kvgrove.models.adapter import Adapter
from kvgrove.models.ops import Model
from kvgrove.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Request:
    """The checked keywords of `load` that concern the weights."""

    context_size: int | None
    threads: int
    portable: bool
    rope_scaling: Mapping[str, Any] | None
    quantize: str | None
    device: object
    tokenizer: Tokenizer | None


@dataclass(frozen=True)
class Recipe:
    """How an engine or a variant uses the weights."""

    layers: tuple[int, ...]
    rope_scaling: Mapping[str, Any] | None
    adapter: Adapter | None = None


class Opened(NamedTuple):
    backend: Backend
    context_size: int
    identity: Mapping[str, str]  # The fingerprint's weights, config, rope and quantization.
    arithmetic: str


class Source(Protocol):
    exact: bool
    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    vocab_size: int
    layer_count: int
    chunk_size: int  # The default.
    context_bytes: int  # The state of one full context.

    def free_and_total_memory(self) -> tuple[int, int]:
        """Where the state will be."""

    def open(self, recipe: Recipe, memory: int) -> Opened: ...

    def check_weights(self) -> None:
        """Raise StateError if they are no longer the ones that were loaded."""


def plan_identity(plan: Model) -> dict[str, str]:
    return {"config": digest(json.dumps(plan.settings, sort_keys=True)), "rope": plan.rope}


def check_context(asked: int | None, most: int, rope: str) -> None:
    if asked is not None and asked > most:
        remedy = "" if rope == "none" else ", or stretch its positions with rope_scaling"
        raise InvalidRequest(
            f"context_size is {asked}, but the model has {most} positions. Ask for fewer{remedy}."
        )


def read_eos_ids(
    configs: list[Mapping[str, Any]], tokenizer: Tokenizer, vocab_size: int
) -> frozenset[int]:
    """From the first of the configs and the tokenizer that names any."""
    named = [*(config.get("eos_token_id") for config in configs), tokenizer.eos_id]
    given: Any = next((ids for ids in named if ids is not None), [])
    ids = given if isinstance(given, list) else [given]
    if not all(type(token) in (int, float) and token % 1 == 0 for token in ids):
        raise ModelError(
            "In the model's config, eos_token_id must be a token id or a list of them, "
            f"but is {given!r}."
        )
    return frozenset(int(token) for token in ids if 0 <= token < vocab_size)
