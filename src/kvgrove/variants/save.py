"""`Engine.save`: a variant as a standard checkpoint, copied from the model's files in blocks."""

import json
import math
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove.backends.base import Variant
from kvgrove.backends.identity import distinct_names, plan_identity
from kvgrove.checkpoint import Checkpoint, GgufCheckpoint, Tensor, open_checkpoint
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.checkpoint.folder import CONFIG, GENERATION_CONFIG, WEIGHTS
from kvgrove.checkpoint.tensor import as_float32
from kvgrove.checks import refuse
from kvgrove.errors import InvalidRequest, ModelError
from kvgrove.models import build_model, ops
from kvgrove.models.adapter import Lora
from kvgrove.runtime.instance import Instance
from kvgrove.text.load import read_tokenizer_folder
from kvgrove.text.tokenizer import Tokenizer
from kvgrove.variants.config import LAYER_NAME, variant_config

_BLOCK_VALUES = 1 << 20
_VALUE_BYTES = {"f32": 4, "bf16": 2, "f16": 2}
_COPIED_FILES = (
    *(GENERATION_CONFIG, "tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("added_tokens.json", "special_tokens_map.json", "merges.txt", "vocab.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)


class _SavedTensor(NamedTuple):
    """A tensor of the model's files, with an adapter's product added if it has one."""

    source: Tensor
    lora: Lora | None = None  # Oriented as the tensor is stored.

    @property
    def dtype(self) -> str:
        """bf16 would round much of an adapter's change away. f16 is as small, and 8 times finer."""
        return "f16" if self.lora and self.source.dtype == "bf16" else self.source.dtype

    @property
    def size(self) -> int:
        return math.prod(self.source.shape) * _VALUE_BYTES[self.dtype]

    def blocks(self) -> Iterator[NDArray[Any]]:
        rows = max(1, _BLOCK_VALUES // max(1, math.prod(self.source.shape[1:])))
        for index, block in enumerate(self.source.blocks(rows)):
            if self.lora is None:
                yield block
                continue
            a, b, scale = self.lora
            merged = as_float32(block) + b[index * rows :][:rows] * np.float32(scale) @ a
            dtype = np.float32 if self.dtype == "f32" else np.float16
            if not np.abs(merged).max() <= np.finfo(dtype).max:
                raise ModelError(f"With the adapter, {self.source.name!r} overflows {self.dtype}.")
            yield merged.astype(dtype)


def save_variant(instance: Instance, path: str | os.PathLike[str]) -> None:
    """Write the engine's model into a new or empty folder, where it appears only when complete."""
    instance.check_open()
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise refuse("path", path, "the path of a new folder")
    folder, variant = Path(os.path.realpath(os.path.expanduser(path))), instance.variant
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InvalidRequest(f"{path} exists already. Give a new folder, or an empty one.")
    with open_checkpoint(_source_of(instance)) as checkpoint:
        model = _read_model(checkpoint, variant)
        tensors, config = _saved_tensors(checkpoint, model, variant)
        config = variant_config(config, model, variant, tensors)
        # A folder that exists is never replaced: it may be a working directory or a mount point.
        parent = folder if folder.exists() else folder.parent
        partial = parent / f"{folder.name}.{secrets.token_hex(4)}.partial"
        partial.mkdir(parents=True)
        try:
            (partial / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
            _write_tokenizer(partial, checkpoint.folder, instance.tokenizer)
            _write_weights(partial / WEIGHTS, tensors)
            _check_unchanged(checkpoint, model, instance.fingerprint.model)
            if parent == folder:
                _move_up(partial)
            else:
                partial.rename(folder)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise


def _move_up(partial: Path) -> None:
    """Move the files into the parent folder. The config goes last, since it marks a model."""
    if any(other != partial for other in partial.parent.iterdir()):
        raise InvalidRequest(f"{partial.parent} is no longer empty. Give a new folder.")
    for file in sorted(partial.iterdir(), key=lambda file: file.name == CONFIG):
        file.rename(partial.parent / file.name)
    partial.rmdir()


def _source_of(instance: Instance) -> Path:
    if instance.variant.steering:
        raise _unsavable("is steered, and a checkpoint has no place for the vectors")
    if "quantization" in instance.fingerprint.model:
        raise InvalidRequest("A quantised variant cannot be saved. Load it without quantize.")
    if instance.model.source is None:
        raise _unsavable("runs a loaded model, which has no files to copy. Load the model by name")
    return instance.model.source


def _read_model(checkpoint: Checkpoint, variant: Variant) -> ops.Model:
    if isinstance(checkpoint, GgufCheckpoint):
        raise _unsavable("comes from a GGUF file. Load the model's safetensors")
    if any(checkpoint.config.get(field) for field in ("quantization_config", "quantization")):
        raise _unsavable("comes from a quantised checkpoint. Load the model's float weights")
    if any(name.endswith(".experts.gate_proj") for name in checkpoint.names):
        raise _unsavable("has its experts in MLX's layout. Load the model's original weights")
    try:
        return build_model(checkpoint.config, distinct_names(checkpoint), variant.rope_scaling)
    except ModelError as error:
        raise InvalidRequest(f"Only a native family's variants can be saved. {error}") from None


def _saved_tensors(
    checkpoint: Checkpoint, model: ops.Model, variant: Variant
) -> tuple[dict[str, _SavedTensor], dict[str, Any]]:
    """The tensors by their new names, and the model's config, untied if the head was adapted."""
    config, own, needed = dict(checkpoint.config), {}, model.tensor_names
    for name in checkpoint.names:
        try:
            tensor = checkpoint.tensor(name)
        except ModelError:
            continue  # A buffer of whole numbers, such as a mask, which transformers makes anew.
        if tensor.dtype in _VALUE_BYTES or name in needed:
            own[name] = _SavedTensor(tensor)
    matched = {} if variant.adapter is None else variant.adapter.match(model)
    for op, pairs in matched.items():
        for part, pair in zip(op.matrix.parts, pairs, strict=True):
            if pair is not None:
                lora = Lora(pair.b.T, pair.a.T, pair.scale) if op.matrix.transposed else pair
                name = _untie(config, own, model) if op.output == ops.LOGITS else part.name
                own[name] = _SavedTensor(checkpoint.tensor(part.name), lora)

    first_norm = next(vector for op in model.layers[0] for vector in ops.vectors_of(op))
    stack = LAYER_NAME.findall(first_norm.name or "")[0][0]
    saved = {name: tensor for name, tensor in own.items() if not name.startswith(stack)}
    for place, layer in enumerate(variant.layers):
        for name in (name for name in own if name.startswith(f"{stack}{layer}.")):
            saved[name.replace(f"{stack}{layer}.", f"{stack}{place}.", 1)] = own[name]
    return saved, config


def _untie(config: dict[str, Any], tensors: dict[str, _SavedTensor], model: ops.Model) -> str:
    """Give the head a tensor apart from the embedding's, and return the head's name."""
    [table], [head] = ops.matrices_of(model.opening[0]), ops.matrices_of(model.closing[-1])
    config["tie_word_embeddings"] = False
    config.pop("tie_embedding", None)
    if config.get("text_config"):
        config["text_config"] = {**config["text_config"], "tie_word_embeddings": False}
    if table != head:
        return head.parts[0].name
    if table.parts[0].name in ops.HEADS:
        raise _unsavable("adapts a head that is also the checkpoint's only embedding")
    return ops.HEADS[table.parts[0].name.startswith("language_model.")]


def _write_tokenizer(folder: Path, source: Path, tokenizer: Tokenizer) -> None:
    for name in _COPIED_FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
    for name, template in tokenizer.chat_templates.items():  # `load` may have replaced them.
        file = folder / "additional_chat_templates" / f"{Path(name).name}.jinja"
        file = folder / "chat_template.jinja" if name == "default" else file
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(template.encode())
    has_one = (folder / "tokenizer.json").exists()
    if not has_one or read_tokenizer_folder(folder).digest != tokenizer.digest:
        raise _unsavable(f"has another tokenizer than {source}. Put its files there")


def _write_weights(path: Path, tensors: Mapping[str, _SavedTensor]) -> None:
    """Write a safetensors file. Wider types come first, which keeps every tensor aligned."""
    names = sorted(tensors, key=lambda name: -_VALUE_BYTES[tensors[name].dtype])
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        dtype, offsets = tensor.dtype.upper(), [end, end := end + tensor.size]
        header[name] = {"dtype": dtype, "shape": tensor.source.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.writelines(block.tobytes() for block in tensors[name].blocks())
        file.flush()
        os.fsync(file.fileno())


def _check_unchanged(checkpoint: Checkpoint, model: ops.Model, loaded: Mapping[str, str]) -> None:
    """The tensors were hashed as they were copied, so only those of dropped layers are read."""
    weights = digest(*(checkpoint.tensor(name).digest() for name in sorted(model.tensor_names)))
    if (weights, plan_identity(model)["config"]) != (loaded["weights"], loaded["config"]):
        raise ModelError(f"The files in {checkpoint.path} have changed since they were loaded.")


def _unsavable(reason: str) -> InvalidRequest:
    return InvalidRequest(f"The variant cannot be saved: it {reason}.")
