"""Gets a model: from a folder, without running any code in it, or from the caller."""

import copy
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel
from transformers import __version__ as transformers_version
from transformers.quantizers import AutoHfQuantizer

from kvgrove.backends.transformers.device import free_memory, return_memory
from kvgrove.backends.transformers.plug import check_family
from kvgrove.backends.transformers.twin import Module
from kvgrove.checkpoint import Checkpoint
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.errors import InvalidRequest, ModelError
from kvgrove.models import NATIVE_TYPES

_TYPE_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
# By these a config.json could have transformers fetch code, or read another file than we checked.
_IGNORED_FIELDS = (
    "auto_map",
    "transformers_weights",
    "attn_implementation",
    "experts_implementation",
)
_FULL_TYPE = torch.float32
_HASHED_BYTES = 16 << 20  # Of a tensor on the host at once.
MOST_HASHERS = 8


def read_config(fields: Mapping[str, Any]) -> Any:
    """The config of a causal model, in one of transformers' own classes. Needs no weights."""
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in CONFIG_MAPPING:
        remote = " kvgrove never runs code from a model's repository." * ("auto_map" in fields)
        raise ModelError(
            f"The model_type {family!r} is unsupported: transformers {transformers_version} does "
            f"not know it.{remote} Upgrade transformers, or choose another model."
        )
    try:
        config = CONFIG_MAPPING[family].from_dict(_without_ignored(fields))
    except Exception as error:
        raise ModelError(f"The model's config.json is not valid: {error}") from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(
            f"The model_type {family!r} is unsupported: it is no causal language model. "
            "Choose a model that generates text."
        )
    check_family(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)
    quantization = fields.get("quantization_config") or fields.get("quantization")  # Or MLX's.
    if quantization and isinstance(quantization, Mapping):
        _check_quantization(quantization)
    return config


def load_model(folder: Path, config: Any, device: torch.device, portable: bool) -> Module:
    """Load a folder's model: in float32 on the CPU or if `portable`, and else as stored."""
    if (folder / "adapter_config.json").exists():
        raise ModelError(
            f"{folder} holds an adapter beside the model, which transformers would apply by "
            "itself. Move it to a folder of its own, and use engine.variant(adapter=...)."
        )
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    try:
        model, report = model_class.from_pretrained(
            folder,
            config=config,
            dtype=_FULL_TYPE if portable or device.type == "cpu" else "auto",
            attn_implementation="eager",
            trust_remote_code=False,
            local_files_only=True,
            use_safetensors=True,
            key_mapping=_key_mapping(folder) if config.model_type in NATIVE_TYPES else None,
            ignore_mismatched_sizes=True,  # We name them below.
            output_loading_info=True,
        )
        wrong = sorted(name for name, *_ in report["mismatched_keys"])
        missing = sorted(report["missing_keys"])
    except Exception as error:
        raise ModelError(f"transformers cannot load {folder}: {error}") from error
    if wrong or missing:  # transformers fills these with random numbers.
        raise ModelError(
            f"Tensor {(wrong or missing)[0]!r} {'has the wrong shape' if wrong else 'is missing'} "
            f"in {folder}. Check that the weights belong to its config.json."
        )
    _move(model, device)
    return model


def borrow_model(model: object, device: torch.device | None) -> Module:
    """The transformers model in what the caller gave. It is neither moved nor changed."""
    inner: Any = getattr(model, "_orig_mod", model)  # From torch.compile.
    if not isinstance(inner, PreTrainedModel) and hasattr(inner, "get_base_model"):
        if inner.active_peft_config.is_prompt_learning:
            raise ModelError("PEFT's prompt learning is unsupported. Use a LoRA adapter.")
        inner = inner.get_base_model()
    if not isinstance(inner, PreTrainedModel) or inner.get_output_embeddings() is None:
        raise ModelError(
            f"A model given as {type(model).__name__} is unsupported. Give a hub name, a folder, "
            "or a model from transformers' AutoModelForCausalLM."
        )
    check_family(type(inner), inner.config)
    places = sorted({str(parameter.device) for parameter in inner.parameters()})
    if len(places) > 1 or places == ["meta"]:
        raise ModelError(
            f"The model's weights are on {' and '.join(places)}, which is unsupported. "
            "Load all of it on one device."
        )
    if device not in (None, inner.device):
        raise InvalidRequest(
            f"device is {str(device)!r}, but the model is on {inner.device}, and kvgrove does not "
            "move it. Move it first, and omit device."
        )
    return inner


def weights_digest(model: Module, threads: int) -> str:
    """Hash the weights, as a checkpoint of the same tensors in the same types does."""
    unique = {id(t): (name, t) for name, t in reversed(model.state_dict(keep_vars=True).items())}
    tensors = {name: tensor for name, tensor in unique.values() if torch.is_tensor(tensor)}
    with ThreadPoolExecutor(min(threads, MOST_HASHERS)) as pool:
        return digest(*pool.map(lambda name: _tensor_digest(name, tensors[name]), sorted(tensors)))


def describe_arithmetic(model: Module) -> str:
    dtype = _TYPE_NAMES.get(model.dtype, model.dtype)
    return f"transformers {transformers_version} in {dtype} on {model.device.type}"


def _check_quantization(fields: Any) -> None:
    """Refuse a scheme that transformers cannot load here, before its weights are downloaded."""
    try:
        quantizer = AutoHfQuantizer.from_config(copy.deepcopy(fields), pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
    except Exception as error:
        raise ModelError(f"transformers cannot load the model's quantisation: {error}") from error


def _key_mapping(folder: Path) -> dict[str, str] | None:
    """Patterns that take a training tool's prefixes off the names of the tensors."""
    with Checkpoint(folder) as checkpoint:
        names = checkpoint.stored_names.items()
    return {f"^{re.escape(stored)}$": usual for usual, stored in names if usual != stored} or None


def _tensor_digest(name: str, tensor: torch.Tensor) -> str:
    hasher = blake3()
    for block in tensor.detach().reshape(-1).view(torch.uint8).split(_HASHED_BYTES):
        hasher.update(block.cpu().numpy().data)
    dtype = _TYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
    return digest(name, dtype, ",".join(map(str, tensor.shape)), hasher.digest())


def _move(model: Module, device: torch.device) -> None:
    size = sum(parameter.nbytes for parameter in model.parameters())
    try:
        model.to(device)
    except torch.OutOfMemoryError as error:
        error.__traceback__ = None
        model.to("meta")  # Or whoever keeps the error keeps the weights.
        return_memory(device)
        raise ModelError(
            f"The model's weights take {size:,} bytes, and do not fit in the memory of {device}, "
            f"which has {free_memory(device) or 0:,} free. Free some, or choose a smaller model."
        ) from error
    if device.type == "cpu":  # A weight may still be a view of the file, which can change.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()


def _without_ignored(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_ignored(value) if isinstance(value, Mapping) else copy.deepcopy(value)
        for name, value in fields.items()
        if not str(name).lstrip("_").startswith(_IGNORED_FIELDS)
    }
