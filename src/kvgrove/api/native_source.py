"""Weights in the native backend."""

import os

from kvgrove.api import machine
from kvgrove.api.source import (
    Opened,
    Recipe,
    Request,
    check_context,
    plan_identity,
    read_eos_ids,
)
from kvgrove.backends.native import NativeBackend, NativeModel
from kvgrove.checkpoint import open_checkpoint
from kvgrove.models import build_model
from kvgrove.text.gguf import read_tokenizer


class NativeSource:
    """See `Source`."""

    exact = True
    chunk_size = 288

    def __init__(self, model: str | os.PathLike[str], request: Request) -> None:
        scaling, asked = request.rope_scaling, request.context_size
        with open_checkpoint(model, lambda config: build_model(config, (), scaling)) as checkpoint:
            plan = build_model(checkpoint.config, checkpoint, scaling, asked)
            check_context(asked, plan.context_size, plan.rope)
            self.tokenizer = request.tokenizer or read_tokenizer(checkpoint)
            configs = checkpoint.generation_config, checkpoint.config
            self.eos_ids = read_eos_ids([*configs], self.tokenizer, plan.vocab_size)
            self._native = NativeModel(
                plan, checkpoint, request.threads, request.portable, request.quantize
            )
            self._identity = {"weights": checkpoint.weights_digest()}
            self._config, self._names = checkpoint.config, frozenset(checkpoint.names)
        if request.quantize is not None:
            self._identity["quantization"] = request.quantize
        self._request = request
        self.vocab_size, self.layer_count = plan.vocab_size, len(plan.layers)
        token_bytes = len(plan.layers) * plan.kv_heads * plan.head_dim * 4
        self.context_bytes = token_bytes * ((asked or plan.context_size) + 64)

    def free_and_total_memory(self) -> tuple[int, int]:
        return machine.free_memory(), machine.total_memory()

    def open(self, recipe: Recipe, memory: int) -> Opened:
        plan, asked = self._native.model, self._request.context_size
        if recipe.rope_scaling != self._request.rope_scaling:
            plan = build_model(self._config, self._names, recipe.rope_scaling, asked)
        return Opened(
            NativeBackend(self._native, recipe.layers, memory, model=plan, adapter=recipe.adapter),
            min(asked or plan.context_size, plan.context_size),
            self._identity | plan_identity(plan),
            self._native.arithmetic,
        )

    def check_weights(self) -> None:
        """They are our own copy."""
