"""Weights in a transformers model. Imported only when that backend is used."""

import os
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvgrove import system
from kvgrove.backends import identity
from kvgrove.backends.base import (
    Backend,
    LoadOptions,
    Variant,
    check_context,
)
from kvgrove.backends.generation_config import read_eos_ids, read_generation_defaults
from kvgrove.backends.transformers import weights
from kvgrove.backends.transformers.backend import TransformersBackend
from kvgrove.backends.transformers.device import free_memory, read_device, return_memory
from kvgrove.backends.transformers.lora import add_adapter
from kvgrove.backends.transformers.plug import Plugged
from kvgrove.backends.transformers.residual import add_steering
from kvgrove.backends.transformers.rope import read_positions, set_rope
from kvgrove.backends.transformers.trial import try_model
from kvgrove.backends.transformers.twin import make_twin, watch_changes
from kvgrove.checkpoint import Checkpoint, Tensor, open_checkpoint
from kvgrove.checkpoint.fingerprint import Fingerprint, digest
from kvgrove.errors import Error, InvalidRequest, StateError
from kvgrove.models import build_model
from kvgrove.models.ops import Model
from kvgrove.text.load import read_tokenizer_folder


class LoadedInTransformers:
    """A transformers model, from a name or a folder, or the caller's own. See `LoadedModel`."""

    exact = False
    source: Path | None = None
    watch: Callable[[], object] | None = None

    def __init__(self, model: object, options: LoadOptions) -> None:
        device = None if options.device is None else read_device(options.device)
        self._options = options
        self._held: list[Any] = []
        weakref.finalize(self, _let_go, self._held).atexit = False
        self._borrowed = not isinstance(model, str | os.PathLike)
        if isinstance(model, str | os.PathLike):
            generation_config = self._load(model, device or read_device("cpu"))
        else:
            generation_config = self._borrow(weights.borrow_model(model, device))
        self._kv, self.vocab_size = try_model(self._model)
        self.eos_ids = read_eos_ids(
            generation_config, self._fields, self.tokenizer, self.vocab_size
        )
        self.generation_defaults = read_generation_defaults(
            generation_config, self.eos_ids, self.vocab_size
        )
        self.layer_count = self._kv.layers
        self.kernels = f"transformers on {self._model.device.type}"
        self.chunk_size = 512 if self._model.device.type == "cpu" else 2048
        most, parts = self._describe(options.rope_scaling)
        check_context(options.context_size, most, parts["rope"])
        self.context_bytes = self._kv.bytes_per_token * ((options.context_size or most) + 64)

    @property
    def _model(self) -> Any:
        return self._held[0]

    def free_and_total_memory(self) -> tuple[int, int]:
        """A device cannot swap. So state may take only what is free, less room for the steps."""
        if (free := free_memory(self._model.device)) is None:
            return system.free_memory(), system.total_memory()
        return free, free * 3 // 4

    def open(self, variant: Variant, memory: int) -> tuple[Backend, int, Fingerprint]:
        most, parts = self._describe(variant.rope_scaling)
        context_size = min(self._options.context_size or most, most)
        twin = make_twin(self._model)
        if variant.adapter is not None:
            add_adapter(twin, variant.adapter)
        twin = make_twin(twin, variant.layers)
        add_steering(twin, variant.steering)
        set_rope(twin, variant.rope_scaling, context_size)
        kv = replace(self._kv, layers=len(variant.layers))
        arithmetic = f"{weights.describe_arithmetic(twin)}, {kv.dtype} KV"
        return (
            TransformersBackend(Plugged(twin), kv, memory, self._options.threads),
            context_size,
            Fingerprint({"weights": self._weights, **parts}, arithmetic),
        )

    def check_weights(self) -> None:
        if self._borrowed and self._hash_model() != self._weights:
            raise StateError(
                "The model's weights have changed since kvgrove.load, so saved state would not "
                "match them. Load the engine again."
            )

    def _load(self, name: str | os.PathLike[str], device: Any) -> Mapping[str, Any]:
        revision, needs_tokenizer = self._options.revision, self._options.tokenizer is None
        with open_checkpoint(
            name, weights.read_config, revision, needs_tokenizer=needs_tokenizer
        ) as checkpoint:
            self.source = checkpoint.path.absolute()
            self.tokenizer = self._options.tokenizer or read_tokenizer_folder(checkpoint.folder)
            config = weights.read_config(checkpoint.config)
            portable = self._options.portable
            self._held.append(weights.load_model(checkpoint.folder, config, device, portable))
            self._fields = checkpoint.config
            self._hash_checkpoint(checkpoint)
            return checkpoint.generation_config

    def _borrow(self, model: Any) -> Mapping[str, Any]:
        if self._options.tokenizer is None:
            raise InvalidRequest(
                "A loaded model needs its tokenizer: kvgrove.load(model, tokenizer=tokenizer)."
            )
        self.tokenizer = self._options.tokenizer
        self._held.append(make_twin(model))
        self._fields, self._names = model.config.to_dict(), frozenset(model.state_dict())
        self._weights = self._hash_model()
        self.watch = watch_changes(self._model)
        generation_config = getattr(model, "generation_config", None)
        return {} if generation_config is None else dict(generation_config.to_dict())

    def _hash_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Hash the weights as the native backend does, if it has a plan that they fit."""
        self._names = frozenset(checkpoint.names)
        plan = self._plan(None)
        if plan is None or not plan.tensor_names.issubset(self._names):
            self._weights = self._hash_model()
            return
        self._names = identity.distinct_names(checkpoint)
        plan = self._plan(None) or plan
        names = sorted(plan.tensor_names)
        with ThreadPoolExecutor(min(self._options.threads, weights.MOST_HASHERS)) as pool:
            digests = list(pool.map(Tensor.digest, [checkpoint.tensor(name) for name in names]))
        self._weights = digest(*digests)

    def _hash_model(self) -> str:
        return weights.weights_digest(self._model, self._options.threads)

    def _plan(self, rope_scaling: Mapping[str, Any] | None) -> Model | None:
        """The native backend's view, if it has one: then saved contexts pass between the two."""
        try:
            return build_model(self._fields, self._names, rope_scaling, self._options.context_size)
        except Error:
            return None

    def _describe(self, rope_scaling: Mapping[str, Any] | None) -> tuple[int, dict[str, str]]:
        """The longest context, and the fingerprint's config and rope."""
        if (plan := self._plan(rope_scaling)) is not None:
            return plan.context_size, identity.plan_identity(plan)
        config = self._model.config.get_text_config(decoder=True)
        asked = self._options.context_size
        most, rope = read_positions(config, self._kv.head_dim, rope_scaling, asked)
        return most, {"config": identity.config_digest(self._fields), "rope": rope}


def _let_go(held: list[Any]) -> None:
    """The weights must be gone before their memory can be returned."""
    if held:
        device = held[0].device
        held.clear()
        return_memory(device)
