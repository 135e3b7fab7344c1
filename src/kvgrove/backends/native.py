"""What the native backends share: from a checkpoint to a model's ops and its fingerprint."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kvgrove.backends import identity
from kvgrove.backends.base import Backend, LoadOptions, Variant, check_context, key_centers
from kvgrove.backends.generation_config import read_eos_ids, read_generation_defaults
from kvgrove.batch import PAGE_SIZE
from kvgrove.cache.tree import WindowShape
from kvgrove.checkpoint import Checkpoint, open_checkpoint
from kvgrove.checkpoint.fingerprint import Fingerprint
from kvgrove.checkpoint.folder import ADAPTER_CONFIG
from kvgrove.checkpoint.quantized import BLOCKS
from kvgrove.checkpoint.rounding import KINDS
from kvgrove.checkpoint.tensor import as_float32
from kvgrove.errors import InvalidRequest
from kvgrove.models import build_model
from kvgrove.models.adapter import COMPARED_ROWS, Adapter
from kvgrove.models.lowering import lower
from kvgrove.models.ops import LOGITS, Embed, Linear, Model, Op, matrices_of
from kvgrove.models.tensors import StoredPart
from kvgrove.text.gguf import read_tokenizer


class LoadedNatively(ABC):
    """A checkpoint's weights, read for kernels of our own. See `LoadedModel`."""

    exact = True
    watch = None
    chunk_size: int
    kernels: str
    source: Path | None
    arithmetic: str
    _arena: Any = None  # The one block for all state, in a backend that takes `memory` at once.

    def __init__(self, model: str | os.PathLike[str], options: LoadOptions) -> None:
        scaling, asked = options.rope_scaling, options.context_size
        check = partial(build_model, tensors=(), rope_scaling=scaling)
        with open_checkpoint(
            model, check, options.revision, needs_tokenizer=options.tokenizer is None
        ) as checkpoint:
            self.source = self._path = checkpoint.path.absolute()
            self._config, self._names = checkpoint.config, identity.distinct_names(checkpoint)
            plan = build_model(self._config, self._names, scaling, asked)
            check_context(asked, plan.context_size, plan.rope)
            self._prepare(plan, checkpoint, options)
            self.tokenizer = options.tokenizer or read_tokenizer(checkpoint)
            configs = checkpoint.generation_config, checkpoint.config
            self.eos_ids = read_eos_ids(*configs, self.tokenizer, plan.vocab_size)
            self.generation_defaults = read_generation_defaults(
                checkpoint.generation_config, self.eos_ids, plan.vocab_size
            )
            self._read(plan, checkpoint, options)
            copies = {*checkpoint.names} - self._names
            self._identity = {"weights": checkpoint.weights_digest(copies)}
        if (self._path / ADAPTER_CONFIG).exists():
            warnings.warn(
                f"{self._path} holds an adapter beside the model, which transformers would apply "
                "and kvgrove does not. To apply it, give adapter=that folder.",
                RuntimeWarning,
                stacklevel=4,
            )
        if options.quantize is not None:
            self._identity["quantization"] = options.quantize
        self._plan, self._options = plan, options
        self.vocab_size, self.layer_count = plan.vocab_size, len(plan.layers)
        layout, tokens = lower(plan).layout("f16"), (asked or plan.context_size) + 64
        windowed = layout.part(windowed=True).bytes_per_token
        held = WindowShape(layout.window, 0, self.chunk_size).most_pages * PAGE_SIZE
        self.context_bytes = layout.bytes_per_token * tokens - windowed * max(tokens - held, 0)

    def open(self, variant: Variant, memory: int) -> tuple[Backend, int, Fingerprint]:
        plan, asked = self._plan, self._options.context_size
        if variant.rope_scaling != self._options.rope_scaling:
            plan = build_model(self._config, self._names, variant.rope_scaling, asked)
        if variant.adapter is not None and variant.adapter.copies:
            self._check_copies(variant.adapter, plan)
        parts = self._identity | identity.plan_identity(plan)
        backend = self._open_backend(plan, variant, memory)
        arithmetic = self.arithmetic + (", centered keys" if key_centers(backend, 1) else "")
        return (
            backend,
            min(asked or plan.context_size, plan.context_size),
            Fingerprint(parts, arithmetic),
        )

    def check_weights(self) -> None:  # noqa: B027
        """Nothing to check: the weights are our own copy, which nobody else can change."""

    def _prepare(self, plan: Model, checkpoint: Checkpoint, options: LoadOptions) -> None:  # noqa: B027
        """Start what can go on while the tokenizer is built."""

    @abstractmethod
    def _read(self, plan: Model, checkpoint: Checkpoint, options: LoadOptions) -> None:
        """Read the weights, and set `kernels` and `arithmetic`."""

    @abstractmethod
    def _open_backend(self, plan: Model, variant: Variant, memory: int) -> Backend: ...

    def _check_copies(self, adapter: Adapter, plan: Model) -> None:
        """Against the model's files, as the weights in memory are packed and may be rounded."""
        ops: dict[str, Embed | Linear] = {
            "embedding": next(op for op in plan.ops if isinstance(op, Embed)),
            "head": next(op for op in plan.ops if isinstance(op, Linear) and op.output == LOGITS),
        }
        with open_checkpoint(self._path) as checkpoint:
            for role, name in adapter.copies.items():
                (matrix,) = matrices_of(ops[role])
                tensor = checkpoint.tensor(matrix.parts[0].name)
                if tensor.dtype not in BLOCKS:
                    adapter.check_copy(role, map(as_float32, tensor.blocks(COMPARED_ROWS)))
                    continue
                warnings.warn(
                    f"The adapter's {name!r} cannot be compared with the model's quantised {role}, "
                    "and is left out. If it was trained, merge the adapter into the model instead.",
                    RuntimeWarning,
                    stacklevel=5,
                )


def share_memory(guest: object, host: object) -> None:
    """Let a model keep its state in the arena that `host` has opened, if any, under one budget."""
    if isinstance(guest, LoadedNatively) and isinstance(host, LoadedNatively):
        guest._arena = host._arena


def rounded_type(op: Op, parts: Sequence[StoredPart], quantize: str | None) -> str | None:
    """The type that `quantize` rounds an op's matrix to."""
    if quantize is None:
        return None
    for part in parts:
        if part.dtype in BLOCKS:
            raise InvalidRequest(
                f"quantize={quantize!r} does not apply: the model is quantised already "
                f"({part.name} is {part.dtype.upper()}). Leave the keyword out."
            )
    # Four bits cost the most accuracy in the embedding and the output head.
    is_head = isinstance(op, Linear) and op.output == LOGITS
    return KINDS["int8" if is_head or isinstance(op, Embed) else quantize]
