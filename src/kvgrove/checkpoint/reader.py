"""Opens a model by hub name or folder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvgrove.checkpoint import hub
from kvgrove.checkpoint.fingerprint import digest
from kvgrove.checkpoint.folder import (
    CONFIG,
    GENERATION_CONFIG,
    no_weights_error,
    read_json,
    weights_files,
)
from kvgrove.checkpoint.tensor import Tensor, WeightsFile
from kvgrove.errors import ModelError

ConfigCheck = Callable[[dict[str, Any]], object]


class Checkpoint:
    """A model's configs and weights. Every header is checked on opening; no tensor is read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / CONFIG)
        generation = folder / GENERATION_CONFIG
        self.generation_config = read_json(generation) if generation.exists() else {}
        self._files: list[WeightsFile] = []
        self._homes: dict[str, WeightsFile] = {}
        self._tensors: dict[str, Tensor] = {}
        try:
            for path in weights_files(folder):
                self._add(WeightsFile(path))
        except BaseException:
            self.close()
            raise
        if not self._files:
            raise no_weights_error(folder)

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    @property
    def names(self) -> list[str]:
        return sorted(self._homes)

    def tensor(self, name: str) -> Tensor:
        if name not in self._homes:
            raise ModelError(
                f"Tensor {name!r} is missing from the weights in {self.folder}. "
                f"Check that they belong to its {CONFIG}."
            )
        return self._tensors.setdefault(name, Tensor(name, self._homes[name]))

    def weights_digest(self) -> str:
        """Hash the tensors that were read, whatever their order and their sharding."""
        tensors = (self._tensors[name] for name in sorted(self._tensors))
        return digest(*(tensor.digest() for tensor in tensors if tensor.was_read))

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _add(self, file: WeightsFile) -> None:
        self._files.append(file)
        for name in file.entries:
            if self._homes.setdefault(name, file) is not file:
                raise ModelError(
                    f"The weights are damaged: tensor {name!r} is in both "
                    f"{self._homes[name].path} and {file.path.name}. Download the model again."
                )


def open_checkpoint(
    model: str | os.PathLike[str], check_config: ConfigCheck = lambda config: None
) -> Checkpoint:
    """Open a folder or, failing that, a hub name, which is downloaded once.

    `check_config` may raise to refuse a model before its weights are downloaded or opened.
    """

    def inspect(folder: Path) -> None:
        check_config(read_json(folder / CONFIG))

    if not isinstance(model, str | os.PathLike):
        raise ModelError(
            f"A model given as {type(model).__name__} is unsupported. Give a hub name or a folder."
        )
    try:
        folder = _local_folder(model)
        if folder is None:
            return Checkpoint(hub.download(os.fspath(model), inspect))
        inspect(folder)
        return Checkpoint(folder)
    except OSError as error:
        raise ModelError(f"Cannot read the model {os.fspath(model)!r}: {error}.") from error


def _local_folder(model: str | os.PathLike[str]) -> Path | None:
    """The model's folder on this machine, or None for a hub name that must be downloaded."""
    text = os.fspath(model)
    path = os.path.expanduser(text)
    if os.path.isdir(path):
        return Path(path)
    if text.lower().endswith(".gguf"):
        raise ModelError(f"{text}: GGUF is unsupported. Give a hub name or a safetensors folder.")
    if os.path.exists(path):
        raise ModelError(
            f"{text} is a file, which is unsupported. Give the folder that holds {CONFIG}, "
            "the tokenizer and the weights."
        )
    if isinstance(model, str) and hub.is_hub_name(model):
        return hub.cached_folder(model)
    raise ModelError(
        f"The model folder {text!r} is missing. Give a folder that exists, "
        "or a hub name such as 'HuggingFaceTB/SmolLM2-135M-Instruct'."
    )
