"""Sets a transformers model's RoPE scaling, and keeps it from changing with a prompt's length."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from kvgrove.backends.transformers.twin import Module, replace_module
from kvgrove.errors import InvalidRequest
from kvgrove.models.rope import RopeScaling, read_rope
from kvgrove.models.settings import ConfigFields, Unsupported

_SCALED_LAYERS = "full_attention"  # Where a model has RoPE for each kind of layer.
_ORIGINAL = "original_max_position_embeddings"
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")


class _FixedRegime(torch.nn.Module):  # type: ignore[misc]
    """A RoPE module that always sees the context's last position, so its frequencies stay fixed."""

    def __init__(self, rotary: Module, context_size: int) -> None:
        super().__init__()
        self.rotary = rotary
        self.last = context_size - 1

    def forward(self, x: Any, position_ids: Any, *others: Any, **keywords: Any) -> Any:
        positions = torch.nn.functional.pad(position_ids, (0, 1), value=self.last)
        return tuple(table[..., :-1, :] for table in self.rotary(x, positions, *others, **keywords))


def read_positions(
    config: Any, head_dim: int, override: Mapping[str, Any] | None, context_size: int | None
) -> tuple[int, str]:
    """The longest sequence that the model allows, and its RoPE in words."""
    settings = ConfigFields(
        {"max_position_embeddings": getattr(config, "max_position_embeddings", 0)}
    )
    if not (own := _scaled_parameters(config)):
        if override is not None:
            raise InvalidRequest(f"A {config.model_type} model has no RoPE. Omit rope_scaling.")
        return settings.size("max_position_embeddings", most=2**31), "none"
    with contextlib.suppress(Unsupported):  # A kind that only transformers knows.
        fields = ConfigFields({**settings.fields, "rope_parameters": own})
        rope = read_rope(fields, head_dim, RopeScaling(override, context_size), partial=True)
        return rope.context_size, rope.description
    if override is not None:
        raise InvalidRequest(f"This model's RoPE, {own}, cannot be replaced. Omit rope_scaling.")
    return settings.size("max_position_embeddings", most=2**31), "as configured"


def set_rope(twin: Module, override: Mapping[str, Any] | None, context_size: int) -> None:
    config = twin.config.get_text_config(decoder=True)
    parameters = _scaled_parameters(config)
    if override is not None:
        kept = {name: parameters[name] for name in _NOT_SCALING if name in parameters}
        parameters.clear()
        parameters.update(kept, **override)
        parameters["rope_type"] = override.get("rope_type") or override.get("type") or "default"
        if parameters["rope_type"] in ("llama3", "yarn", "longrope"):
            original = parameters.setdefault(_ORIGINAL, config.max_position_embeddings)
            if hasattr(config, _ORIGINAL):  # It would win over the parameter.
                setattr(config, _ORIGINAL, original)
            parameters.setdefault("factor", config.max_position_embeddings / original)
    by_length = parameters.get("rope_type") in ("dynamic", "longrope")
    if override is None and not by_length:
        return
    rotaries = {
        name: module
        for name, module in twin.named_modules()
        if type(module).__name__.endswith("RotaryEmbedding")
        and getattr(module, "config", None) is config
    }
    if not rotaries:
        raise InvalidRequest(f"The RoPE of a {config.model_type} model cannot be scaled.")
    for name, module in rotaries.items():
        rotary = type(module)(config).to(twin.device)
        replace_module(twin, name, _FixedRegime(rotary, context_size) if by_length else rotary)


def _scaled_parameters(config: Any) -> dict[str, Any]:
    parameters = getattr(config, "rope_parameters", None) or {}
    return parameters.get(_SCALED_LAYERS, parameters) or {}
