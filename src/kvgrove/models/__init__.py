"""Model families: each turns a config and the names of weights into a list of ops."""

from collections.abc import Container, Mapping
from typing import Any

from kvgrove.models import gpt2, llama
from kvgrove.models.ops import Model
from kvgrove.models.settings import Settings

_FAMILIES = {"gpt2": gpt2.build, "llama": llama.build}


def build_model(
    config: Mapping[str, Any], tensors: Container[str], rope_scaling: Mapping[str, Any] | None
) -> Model:
    """Reads no weights, so it also tells whether a model is supported before they are fetched."""
    settings = Settings(config)
    family = config.get("model_type")
    if not isinstance(family, str):
        raise settings.wrong("model_type", "the name of a model family")
    if family not in _FAMILIES:
        raise settings.unsupported(f"the model_type {family!r}", ", ".join(_FAMILIES))
    if config.get("quantization_config"):
        raise settings.unsupported("quantization_config", "weights stored as bf16, f16 or f32")
    settings.used["model_type"] = family
    return _FAMILIES[family](settings, tensors, rope_scaling)
