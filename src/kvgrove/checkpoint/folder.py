"""The files of a model folder, as transformers lays them out."""

import json
from pathlib import Path
from typing import Any

from kvgrove.errors import ModelError

ADAPTER_CONFIG = "adapter_config.json"
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


def read_text(path: Path) -> str:
    """Read a file in UTF-8, -16 or -32, as `json.loads` reads bytes."""
    stored = _read_bytes(path)
    try:
        return stored.decode(json.detect_encoding(stored))
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is damaged, or not Unicode text. Save it as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object."""
    if not path.is_file():
        raise ModelError(f"{path} is missing. Give the folder that holds the model's files.")
    try:
        value = json.loads(_read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is damaged: it is not valid JSON ({error}). Correct it and save it as "
            "UTF-8, or download it again."
        ) from error
    if not isinstance(value, dict):
        raise ModelError(f"{path} is damaged: it holds no JSON object. Download it again.")
    return value


def tokenizer_file(folder: Path) -> Path:
    """The path of the folder's tokenizer. Raises ModelError if it has none that kvgrove reads."""
    if not (path := folder / TOKENIZER).is_file():
        raise ModelError(
            f"{path} is missing, and kvgrove reads no other form of tokenizer, such as "
            "tekken.json or tokenizer.model. Write one with transformers' "
            "AutoTokenizer.from_pretrained(model).save_pretrained(folder), and give that folder "
            "as tokenizer=."
        )
    return path


def weights_files(folder: Path) -> list[Path]:
    """List the files that should hold the weights. Shards may be absent; [] if none is named."""
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    return [folder / name for name in sorted(set(read_index(folder).values()))]


def read_index(folder: Path) -> dict[str, str]:
    """The name of the file that holds each tensor, if the folder has an index."""
    index = folder / WEIGHTS_INDEX
    if not index.exists():
        return {}
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(map(_is_file_name, shards.values())):
        raise ModelError(
            f"{index} is damaged: its weight_map must map tensors to files in the same folder. "
            "Download it again."
        )
    return shards


def no_weights_error(folder: Path) -> ModelError:
    """The error for a folder without safetensors. It names any weights in another format."""
    for found in folder.glob("*.gguf"):
        return ModelError(f"{folder / WEIGHTS} is missing. For GGUF, give a file: {found}")
    for pattern in ("pytorch_model*.bin", "*.pth", "*.onnx", "*.h5", "*.msgpack"):
        for found in folder.glob(pattern):
            return ModelError(
                f"{found} holds weights in an unsupported format. kvgrove reads safetensors, "
                "which transformers writes with `save_pretrained`."
            )
    return ModelError(
        f"The weights are missing from {folder}: it has neither {WEIGHTS} nor {WEIGHTS_INDEX}. "
        "Download the whole model."
    )


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error


def _is_file_name(value: object) -> bool:
    return (
        isinstance(value, str)
        and value.isprintable()
        and 0 < len(value.encode()) < 256
        and Path(value).name == value
    )
