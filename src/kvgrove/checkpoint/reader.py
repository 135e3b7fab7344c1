"""Opens a model by hub name, Ollama name, folder or GGUF file."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kvgrove.checkpoint.folder import ADAPTER_CONFIG, CONFIG, read_json, tokenizer_file
from kvgrove.checkpoint.gguf import ollama
from kvgrove.checkpoint.gguf.files import is_gguf, model_files
from kvgrove.checkpoint.gguf.reader import GgufCheckpoint
from kvgrove.checkpoint.stored import Checkpoint
from kvgrove.errors import InvalidRequest, ModelError

ConfigCheck = Callable[[dict[str, Any]], object]

_NAME = re.compile(
    r"(?:hf://|(?:https://)?(?:hf|huggingface)\.co/)?"
    r"(?:(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::(.+))?|(\w[\w.-]{0,95}))",
    re.ASCII,
)


def open_checkpoint(
    model: str | os.PathLike[str],
    check_config: ConfigCheck = lambda config: None,
    revision: str | None = None,
    *,
    needs_tokenizer: bool = False,
) -> Checkpoint:
    """Open a folder, a GGUF file, "ollama:NAME" or a hub name, which is downloaded once.

    `check_config` may raise to refuse a model before its weights are opened and, unless they are
    in one GGUF file with the config, before they are downloaded. With `needs_tokenizer`, a folder
    without one is refused just as early.
    """

    def inspect(folder: Path) -> None:
        check_config(read_json(folder / CONFIG))
        if needs_tokenizer:
            tokenizer_file(folder)

    if not isinstance(model, str | os.PathLike):
        raise ModelError(
            f"A model given as {type(model).__name__} is unsupported. "
            "Give a hub name, a folder or a GGUF file."
        )
    try:
        path, named = _locate(model)
        if named is not None:
            from kvgrove.checkpoint import hub  # Its client takes a quarter of a second.

            name, tag = named
            if tag is None:
                return Checkpoint(hub.fetch_folder(name, revision, inspect))
            path = hub.fetch_gguf(name, tag, revision)
        elif revision is not None:
            raise InvalidRequest(
                f"revision is for a model on the hub, but {path} is here. Omit it."
            )
        if not path.is_dir():
            with ExitStack() as undo:
                checkpoint = undo.enter_context(GgufCheckpoint(path))
                check_config(checkpoint.config)
                undo.pop_all()
            return checkpoint
        inspect(path)
        return Checkpoint(path)
    except OSError as error:
        raise ModelError(f"Cannot read the model {os.fspath(model)!r}: {error}.") from error


def names_gguf(model: str | os.PathLike[str]) -> bool:
    """Whether `open_checkpoint` would open a GGUF file."""
    path, named = Path(os.path.expanduser(model)), split_name(os.fspath(model))
    is_tagged = bool(named and named[1]) or os.fspath(model).startswith(ollama.PREFIX)
    return not os.path.isdir(path) and (is_tagged or is_gguf(path))


def split_name(text: str) -> tuple[str, str | None] | None:
    """The repository in a name like "hf.co/owner/repository:Q8_0", and the tag of a GGUF file."""
    match = _NAME.fullmatch(text)
    return match and (match[1] or match[3], match[2])


def _locate(model: str | os.PathLike[str]) -> tuple[Path, tuple[str, str | None] | None]:
    """The model's folder or GGUF file and, if it is not here, its repository and its tag."""
    text = os.fspath(model)
    path = Path(os.path.expanduser(text))
    if text and os.path.isdir(path):
        if not (path / CONFIG).exists() and (files := model_files(os.listdir(path))):
            raise ModelError(
                f"{path / CONFIG} is missing. For GGUF, give a file: {path / files[0]}"
            )
        if not (path / CONFIG).exists() and (path / ADAPTER_CONFIG).exists():
            raise ModelError(
                f"{path / CONFIG} is missing: the folder holds an adapter. Load the model that it "
                "was trained on, and then use engine.variant(adapter=...)."
            )
        return path, None
    if text and os.path.exists(path):
        if is_gguf(path):
            return path, None
        raise ModelError(
            f"{text} is a file, but not GGUF, which is unsupported. Give the folder that holds "
            f"{CONFIG}, the tokenizer and the weights."
        )
    if text.startswith(ollama.PREFIX):
        return ollama.find_blob(text.removeprefix(ollama.PREFIX)), None
    named = split_name(text) if isinstance(model, str) else None
    if text.lower().endswith(".gguf") and not (named and named[1]):
        raise ModelError(
            f"The file {text!r} is missing. Give one that exists, "
            "or one on the hub as 'owner/repository:Q4_K_M'."
        )
    if named is not None:
        return path, named
    raise ModelError(
        f"The model folder {text!r} is missing. Give a folder that exists, "
        "or a hub name such as 'HuggingFaceTB/SmolLM2-135M-Instruct'."
    )
