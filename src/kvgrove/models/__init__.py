"""Model families: each turns a config and the names of weights into a list of ops."""

from collections.abc import Container, Mapping
from typing import Any

from kvgrove.checkpoint.packed.scheme import SUPPORTED, UnsupportedSchemeError, read_scheme
from kvgrove.models import gpt2, ops
from kvgrove.models.gemma3 import Gemma3
from kvgrove.models.gemma4 import Gemma4, Gemma4Unified
from kvgrove.models.gpt_oss import GptOss
from kvgrove.models.granite import Granite
from kvgrove.models.granite_moe import GraniteMoe
from kvgrove.models.lfm2 import Lfm2
from kvgrove.models.llama import Llama
from kvgrove.models.ministral3 import Ministral3
from kvgrove.models.mistral import Mistral
from kvgrove.models.olmo2 import Olmo2
from kvgrove.models.phi3 import Phi3
from kvgrove.models.qwen2 import Qwen2
from kvgrove.models.qwen3 import Qwen3, Qwen3Vl
from kvgrove.models.qwen3_moe import Qwen3Moe
from kvgrove.models.qwen3_next import Qwen3Next, Qwen35, Qwen35Moe
from kvgrove.models.rope import RopeScaling
from kvgrove.models.settings import ConfigFields
from kvgrove.models.smollm3 import SmolLm3

_DECODERS: dict[str, type[Llama]] = {
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "lfm2": Lfm2,
    "llama": Llama,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "olmo2": Olmo2,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_vl_text": Qwen3Vl,
    "smollm3": SmolLm3,
}
# Multimodal models: the family of the text model, and whether its head is tied by default.
_WRAPPERS = {
    "gemma3": ("gemma3", True),
    "gemma4": ("gemma4_text", True),
    "gemma4_unified": ("gemma4_unified_text", True),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
    "qwen3_vl": ("qwen3_vl_text", False),
}
NATIVE_TYPES = sorted({*_DECODERS, *_WRAPPERS, "gpt2"})


def build_model(
    config: Mapping[str, Any],
    tensors: Container[str],
    rope_scaling: Mapping[str, Any] | None,
    context_size: int | None = None,
) -> ops.Model:
    """The ops of the model that `config` describes, in the form that `tensors` store it.

    It reads no weights, so it also tells whether a model is supported before they are fetched.
    `context_size` fixes the regime of a RoPE that depends on the length.
    """
    scaling = RopeScaling(rope_scaling, context_size)
    family, settings = _text_model(ConfigFields(config), tensors)
    settings.used["model_type"] = family
    if family == "gpt2":
        model = gpt2.build(settings, tensors, scaling)
    else:
        model = _DECODERS[family](settings, tensors, scaling).build()
    head_dims = [op.head_dim for op in model.ops if isinstance(op, ops.Attend)]
    if not head_dims:
        raise settings.unsupported("layer_types without attention", "at least one full_attention")
    if max(head_dims) > ops.MOST_HEAD_DIM:
        raise settings.unsupported(f"a head size of {max(head_dims)}", f"up to {ops.MOST_HEAD_DIM}")
    return model


def _text_model(config: ConfigFields, tensors: Container[str]) -> tuple[str, ConfigFields]:
    """The family and the config of the model, or of the text model in a multimodal one."""
    family, text = config.fields.get("model_type"), config
    if isinstance(family, str) and family in _WRAPPERS:
        wrapper, (family, ties) = family, _WRAPPERS[family]
        if isinstance(fields := config.fields.get("text_config"), Mapping):
            text = ConfigFields(fields)
            if wrapper == "mistral3":  # It wraps several families.
                family = fields.get("model_type", family)
            says_nothing = "tie_word_embeddings" not in fields
            has_head = any(head in tensors for head in ops.HEADS)
            if config.flag("tie_word_embeddings", ties) and (says_nothing or not has_head):
                text = text.with_fields(tie_word_embeddings=True)
    if not isinstance(family, str):
        raise text.wrong("model_type", "the name of a model family")
    if family not in (*_DECODERS, "gpt2"):
        raise config.unsupported(f"the model_type {family!r}", ", ".join(NATIVE_TYPES))
    try:
        read_scheme(config.fields)
    except UnsupportedSchemeError as error:
        raise config.unsupported(str(error), SUPPORTED) from None
    for each in (config, text):
        _check_common_fields(each, family)
    return family, text


def _check_common_fields(config: ConfigFields, family: str) -> None:
    """Refuse the fields that change the forward pass of any family."""
    if config.fields.get("is_causal") not in (None, True):
        raise config.wrong("is_causal", "true, as state is cached only for causal attention")
    if config.fields.get("per_layer_config") and not family.startswith("gemma4"):
        raise config.unsupported("per_layer_config", "the same settings for all layers")
