"""Models by their name on the Hugging Face hub."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from kvgrove.checkpoint.folder import (
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
    weights_files,
)
from kvgrove.checkpoint.gguf.files import all_parts, model_files, tagged_files
from kvgrove.errors import ModelError

_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_ALWAYS_THERE = (CONFIG, "tokenizer.json", "tokenizer_config.json")
_SMALL_FILES = (
    *_ALWAYS_THERE,
    GENERATION_CONFIG,
    WEIGHTS_INDEX,
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
)


def is_hub_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def cached_folder(name: str) -> Path | None:
    """Find a complete earlier download, without the network or the hub library's slow import."""
    repository = _repository(name)
    try:
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
        weights = weights_files(folder)
        needed = [*weights, *(folder / file for file in _ALWAYS_THERE)]
        return folder if weights and all(path.is_file() for path in needed) else None
    except (OSError, ValueError):
        return None


def download(name: str, inspect: Callable[[Path], object]) -> Path:
    """Fetch the files that kvgrove reads. `inspect` may raise before any weights are fetched."""
    folder = _fetch(name, list(_SMALL_FILES), revision=None)
    if not (folder / CONFIG).is_file():
        raise ModelError(
            f"{name!r} on the hub is unsupported: it has no {CONFIG}. "
            "Choose a model in the format of transformers, with safetensors weights; "
            f"if it holds GGUF files, name one, as in '{name}:Q4_K_M'."
        )
    inspect(folder)
    weights = [path.name for path in weights_files(folder)] or [WEIGHTS]
    _fetch(name, weights, revision=folder.name)
    if not weights_files(folder):
        raise ModelError(
            f"The weights of {name!r} are missing: no {WEIGHTS} could be downloaded, and other "
            "formats are unsupported. Check the connection, or choose another model; "
            f"if it holds GGUF files, name one, as in '{name}:Q4_K_M'."
        )
    return folder


def cached_gguf(name: str, tag: str) -> Path | None:
    """As `cached_folder`. The repository may have changed since, so every snapshot is searched."""
    snapshots = (_repository(name) / "snapshots").glob("*")
    for folder in sorted(snapshots, key=os.path.getmtime, reverse=True):
        files = tagged_files((str(path.relative_to(folder)) for path in folder.rglob("*")), tag)
        if len(files) == 1 and all(part.is_file() for part in all_parts(folder / files[0])):
            return folder / files[0]
    return None


def download_gguf(name: str, tag: str) -> Path:
    """Fetch the one model whose file's name ends with `tag`, and nothing else."""
    from huggingface_hub import list_repo_files

    with _as_model_errors(name):
        listed = list_repo_files(name)
    files = tagged_files(listed, tag)
    if len(files) != 1:
        choices = ", ".join(files or model_files(listed))
        problem = f"has {len(files) or 'no'} GGUF files for {tag!r}"
        remedy = f"After the colon, give one of: {choices}" if choices else "Check its name"
        raise ModelError(f"The repository {name!r} {problem}. {remedy}.")
    parts = [glob.escape(str(part)) for part in all_parts(PurePosixPath(files[0]))]
    return _fetch(name, parts, revision=None) / files[0]


def _fetch(name: str, files: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    with _as_model_errors(name):
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=files, cache_dir=_cache_folder()
            )
        )


@contextmanager
def _as_model_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{name!r} is gated. Accept its terms on the hub, then log in with `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"The model {name!r} is missing: it is no folder here and no model on the hub. "
            "Check the spelling; for a private model, log in with `hf auth login`."
        ) from error
    except Exception as error:  # The HTTP library, and so its errors, changes between releases.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"The model {name!r} is missing: it is no folder here, and downloading it failed "
            f"({reason}). Check the spelling, the connection and the free disk space."
        ) from error


def _repository(name: str) -> Path:
    return _cache_folder() / f"models--{name.replace('/', '--')}"


def _cache_folder() -> Path:
    """The hub's cache, by the rules that huggingface_hub documents."""
    home = os.getenv("HF_HOME") or f"{os.getenv('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(cache)))
