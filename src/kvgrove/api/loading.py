"""`load`: from a model's name to a running engine."""

import json
import os
from collections.abc import Mapping
from typing import Any, Literal

from kvgrove.api import machine
from kvgrove.api.core import Setup
from kvgrove.api.engine import Engine
from kvgrove.api.lanes import Blueprint
from kvgrove.backends.native import NativeModel
from kvgrove.cache.budget import Budget
from kvgrove.checkpoint import Checkpoint, open_checkpoint
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.config import byte_size, choice, flag, refuse, whole_number
from kvgrove.errors import InvalidRequest, ModelError
from kvgrove.models import build_model
from kvgrove.models.ops import Model
from kvgrove.runtime.thread import Runtime
from kvgrove.text.tokenizer import Tokenizer

_CHUNK_SIZE = 288
_LARGEST_CHUNK = 2**20
_MOST_THREADS = 1024
_LOGITS_BYTES = 48 << 20  # For one step. This also bounds how many sequences run at once.


def load(
    model: str | os.PathLike[str],
    *,
    memory: int | str | None = None,
    context_size: int | None = None,
    chunk_size: int | None = None,
    threads: int | None = None,
    precision: Literal["auto", "portable"] = "auto",
    speculate: bool = True,
    cache_dir: str | os.PathLike[str] | None = None,
    disk: int | str = "10GB",
    rope_scaling: Mapping[str, Any] | None = None,
) -> Engine:
    """Load a model from a hub name or a folder.

    Args:
        memory: The most KV state in memory, as bytes or like "2GiB". It is taken only as needed.
            By default, a quarter of the free RAM, or more if one full context needs it.
        context_size: The longest sequence. By default the model's, after RoPE scaling.
        chunk_size: The most tokens in one forward pass.
        threads: By default, the physical cores that this process may use.
        precision: "auto" is the fastest on this CPU; "portable" gives the same bits on every CPU.
        speculate: Draft tokens from the prompt and the cache. This changes speed only.
        cache_dir: A folder for the disk tier, which keeps state for other processes.
        disk: The size of that tier.
        rope_scaling: As in config.json, such as {"rope_type": "linear", "factor": 4}.
    """
    limit = None if memory is None else min(byte_size("memory", memory), machine.total_memory())
    if context_size is not None:
        context_size = whole_number("context_size", context_size, 1)
    chunk_size = _CHUNK_SIZE if chunk_size is None else whole_number("chunk_size", chunk_size, 1)
    threads = machine.physical_cores() if threads is None else threads
    threads = whole_number("threads", threads, 1, _MOST_THREADS)
    portable = choice("precision", precision, ("auto", "portable")) == "portable"
    speculate, disk = flag("speculate", speculate), byte_size("disk", disk)
    if cache_dir is not None and (not isinstance(cache_dir, str | os.PathLike) or cache_dir == ""):
        raise refuse("cache_dir", cache_dir, "the path of a folder")
    if rope_scaling is not None and not isinstance(rope_scaling, Mapping):
        raise refuse("rope_scaling", rope_scaling, "like {'rope_type': 'linear', 'factor': 4}")

    with open_checkpoint(model, lambda config: build_model(config, (), rope_scaling)) as checkpoint:
        plan = build_model(checkpoint.config, checkpoint, rope_scaling)
        context_size = _fit_context(plan, context_size)
        tokenizer = Tokenizer.from_folder(checkpoint.folder)
        eos_ids = _eos_ids(checkpoint, tokenizer, plan.vocab_size)
        native = NativeModel(plan, checkpoint, threads, portable)
        identity = {
            "weights": checkpoint.weights_digest(),
            "tokenizer": tokenizer.digest,
            "config": digest(json.dumps(plan.settings, sort_keys=True)),
            "rope": plan.rope,
        }

    budget = Budget(limit or _default_memory(plan, context_size))
    max_rows = min(max(_LOGITS_BYTES // (4 * plan.vocab_size), 64), 256)
    runtime = Runtime(budget, min(chunk_size, _LARGEST_CHUNK), max_rows)
    try:
        name = os.fspath(model)
        setup = Setup(name, runtime, tokenizer, plan.vocab_size, context_size, eos_ids, speculate)
        blueprint = Blueprint(setup, native, identity, cache_dir, disk)
        return Engine(blueprint, tuple(range(len(plan.layers))), base=None)
    except BaseException:
        runtime.close()
        raise


def _fit_context(plan: Model, asked: int | None) -> int:
    if asked is not None and asked > plan.context_size:
        remedy = "" if plan.rope == "none" else ", or stretch its positions with rope_scaling"
        raise InvalidRequest(
            f"context_size is {asked}, but the model has {plan.context_size} positions. "
            f"Ask for fewer{remedy}."
        )
    return asked or plan.context_size


def _default_memory(plan: Model, context_size: int) -> int:
    one_context = len(plan.layers) * plan.kv_heads * plan.head_dim * 4 * (context_size + 64)
    free = machine.free_memory()
    return max(free // 4, min(one_context, free * 3 // 4), 64 << 20)


def _eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int) -> frozenset[int]:
    """From the first of generation_config.json, config.json and the tokenizer that names any."""
    sources = (checkpoint.generation_config, checkpoint.config, {"eos_token_id": tokenizer.eos_id})
    named = (source.get("eos_token_id") for source in sources)
    given = next((ids for ids in named if ids is not None), [])
    ids = given if isinstance(given, list) else [given]
    if not all(type(token) in (int, float) and token % 1 == 0 for token in ids):
        raise ModelError(
            f"In the config of {checkpoint.folder}, eos_token_id must be a token id or a list of "
            f"them, but is {given!r}."
        )
    return frozenset(int(token) for token in ids if 0 <= token < vocab_size)
