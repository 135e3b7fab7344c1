"""Opens a model by hub name, folder or GGUF file."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvgrove.checkpoint import hub
from kvgrove.checkpoint.folder import CONFIG, read_json
from kvgrove.checkpoint.gguf.files import is_gguf, model_files
from kvgrove.checkpoint.gguf.reader import GgufCheckpoint
from kvgrove.checkpoint.stored import Checkpoint
from kvgrove.errors import ModelError

ConfigCheck = Callable[[dict[str, Any]], object]


def open_checkpoint(
    model: str | os.PathLike[str], check_config: ConfigCheck = lambda config: None
) -> Checkpoint:
    """Open a folder, a GGUF file or, failing that, a hub name, which is downloaded once.

    `check_config` may raise to refuse a model before its weights are opened and, unless they are
    in one GGUF file with the config, before they are downloaded.
    """

    def inspect(folder: Path) -> None:
        check_config(read_json(folder / CONFIG))

    if not isinstance(model, str | os.PathLike):
        raise ModelError(
            f"A model given as {type(model).__name__} is unsupported. "
            "Give a hub name, a folder or a GGUF file."
        )
    try:
        path = _locate(model)
        if path is None:
            return Checkpoint(hub.download(os.fspath(model), inspect))
        if not path.is_dir():
            return _open_gguf(path, check_config)
        inspect(path)
        return Checkpoint(path)
    except OSError as error:
        raise ModelError(f"Cannot read the model {os.fspath(model)!r}: {error}.") from error


def _open_gguf(path: Path, check_config: ConfigCheck) -> Checkpoint:
    checkpoint = GgufCheckpoint(path)
    try:
        check_config(checkpoint.config)
    except BaseException:
        checkpoint.close()
        raise
    return checkpoint


def _locate(model: str | os.PathLike[str]) -> Path | None:
    """The model's folder or GGUF file, or None for a hub name whose folder must be downloaded."""
    text = os.fspath(model)
    path = Path(os.path.expanduser(text))
    if text and os.path.isdir(path):
        if not (path / CONFIG).exists() and (files := model_files(os.listdir(path))):
            raise ModelError(
                f"{path / CONFIG} is missing. For GGUF, give a file: {path / files[0]}"
            )
        return path
    if text and os.path.exists(path):
        if is_gguf(path):
            return path
        raise ModelError(
            f"{text} is a file, but not GGUF, which is unsupported. Give the folder that holds "
            f"{CONFIG}, the tokenizer and the weights."
        )
    name, _, tag = text.partition(":")
    if isinstance(model, str) and tag and "/" in name and hub.is_hub_name(name):
        return hub.cached_gguf(name, tag) or hub.download_gguf(name, tag)
    if text.lower().endswith(".gguf"):
        raise ModelError(
            f"The file {text!r} is missing. Give one that exists, "
            "or one on the hub as 'owner/repository:Q4_K_M'."
        )
    if isinstance(model, str) and hub.is_hub_name(model):
        return hub.cached_folder(model)
    raise ModelError(
        f"The model folder {text!r} is missing. Give a folder that exists, "
        "or a hub name such as 'HuggingFaceTB/SmolLM2-135M-Instruct'."
    )
