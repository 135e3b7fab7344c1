"""Models by their name on the Hugging Face hub.

A model that is in the hub's cache stays at the commit that it has there: a newer one would have
another fingerprint, and outdate the user's stored state.
"""

import glob
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

import huggingface_hub as client
from huggingface_hub import constants, errors

from kvgrove.checkpoint.folder import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    WEIGHTS,
    WEIGHTS_INDEX,
    weights_files,
)
from kvgrove.checkpoint.gguf.files import all_parts, model_files, tagged_files
from kvgrove.checkpoint.gguf.header import GgufHeader, read_header
from kvgrove.checkpoint.gguf.reader import check_header
from kvgrove.errors import ModelError

_SMALL_FILES = [
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    WEIGHTS_INDEX,
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
]


def fetch_folder(name: str, revision: str | None, inspect: Callable[[Path], object]) -> Path:
    """Download the files that kvgrove reads. `inspect` sees their folder before the weights."""
    folder = _cached(name, revision)
    if folder is not None and (folder / CONFIG).is_file() and _has_weights(folder):
        _complete(name, folder)
        inspect(folder)
        return folder
    folder = _fetch(name, _SMALL_FILES, revision)
    if not (folder / CONFIG).is_file():
        raise ModelError(
            f"{name!r} on the hub is unsupported: it has no {CONFIG}. "
            "Choose a model in the format of transformers, with safetensors weights; "
            f"if it holds GGUF files, name one, as in '{name}:Q4_K_M'."
        )
    inspect(folder)
    weights = [glob.escape(path.name) for path in weights_files(folder)] or [WEIGHTS]
    _fetch(name, weights, folder.name)
    if not weights_files(folder):
        raise ModelError(
            f"The weights of {name!r} are missing: no {WEIGHTS} could be downloaded, and other "
            "formats are unsupported. Check the connection, or choose another model; "
            f"if it holds GGUF files, name one, as in '{name}:Q4_K_M'."
        )
    return folder


def fetch_gguf(name: str, tag: str, revision: str | None) -> Path:
    """Download the one GGUF model whose name ends with `tag`, and return its first file."""
    if (cached := _cached_gguf(name, tag, revision)) is not None:
        return cached
    with _as_model_errors(name, revision):
        listed = client.list_repo_files(name, revision=revision)
    files = tagged_files(listed, tag)
    if len(files) != 1:
        choices = ", ".join(files or model_files(listed))
        problem = f"has {len(files) or 'no'} GGUF files for {tag!r}"
        remedy = f"After the colon, give one of: {choices}" if choices else "Check its name"
        raise ModelError(f"The repository {name!r} {problem}. {remedy}.")
    parts = [str(part) for part in all_parts(PurePosixPath(files[0]))]
    for part in parts:
        if (header := _remote_header(name, part, revision)) is not None:
            check_header(Path(name, part), header)
    return _fetch(name, list(map(glob.escape, parts)), revision) / files[0]


def _remote_header(name: str, file: str, revision: str | None) -> GgufHeader | None:
    """A GGUF file's header, without its weights. After None, the downloaded file is checked."""
    try:
        files = client.HfFileSystem(skip_instance_cache=True)
        with files.open(f"{name}/{file}", revision=revision, cache_type="none") as remote:
            return read_header(remote)
    except Exception:  # The HTTP library, and so its errors, changes between releases.
        return None


def _cached(name: str, revision: str | None) -> Path | None:
    """The revision's folder in the cache, whatever it holds."""
    with _as_model_errors(name, revision), suppress(errors.LocalEntryNotFoundError):
        return Path(
            client.snapshot_download(
                name, revision=revision, allow_patterns=[], local_files_only=True
            )
        )
    return None


def _has_weights(folder: Path) -> bool:
    files = weights_files(folder)
    return bool(files) and all(map(Path.is_file, files))


def _complete(name: str, folder: Path) -> None:
    """Fetch the small files that another tool left out, or warn that they cannot be had."""
    if _missing(name, folder) == []:
        return
    with suppress(ModelError):
        _fetch(name, _SMALL_FILES, folder.name)
    missing = _missing(name, folder)
    if (
        missing is None
        and client.try_to_load_from_cache(name, GENERATION_CONFIG, None, folder.name) is None
    ):
        missing = [GENERATION_CONFIG]
    if missing:
        warnings.warn(
            f"The cached copy of {name!r} lacks {', '.join(missing)}, and the hub cannot be "
            "reached. So a reply may not end where it should. Load it once with a connection.",
            RuntimeWarning,
            stacklevel=2,
        )


def _missing(name: str, folder: Path) -> list[str] | None:
    """The small files that the hub has and `folder` lacks. None if the cache has no list."""
    try:
        listed = [file.path for file in client.get_cached_repo_tree(name, revision=folder.name)]
    except errors.CachedRepoTreeNotFoundError:
        return None
    wanted = (file for file in listed if any(fnmatchcase(file, each) for each in _SMALL_FILES))
    return [file for file in wanted if not (folder / file).is_file()]


def _cached_gguf(name: str, tag: str, revision: str | None) -> Path | None:
    if (own := _cached(name, revision)) is None:
        return None
    # To fetch another tag moves the cache on to the newest commit, and leaves this one behind.
    others = [] if revision else sorted(own.parent.iterdir(), key=os.path.getmtime, reverse=True)
    for folder in (own, *others):
        files = tagged_files((p.relative_to(folder).as_posix() for p in folder.rglob("*")), tag)
        if len(files) == 1 and all(part.is_file() for part in all_parts(folder / files[0])):
            return folder / files[0]
    return None


def _fetch(name: str, files: list[str], revision: str | None) -> Path:
    with _as_model_errors(name, revision):
        return Path(client.snapshot_download(name, revision=revision, allow_patterns=files))


@contextmanager
def _as_model_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{name!r} is gated. Accept its terms on the hub, then log in with `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(
            f"{name!r} has no revision {revision!r} on the hub. Give a commit, a tag or a branch."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"The model {name!r} is missing: it is no folder here and no model on the hub. "
            "Check the spelling; for a private model, log in with `hf auth login`."
        ) from error
    except Exception as error:  # The HTTP library, and so its errors, changes between releases.
        if constants.HF_HUB_CACHE.startswith("~") or isinstance(error, PermissionError):
            raise ModelError(
                f"There is no folder to keep {name!r} in: {constants.HF_HUB_CACHE} cannot be "
                "written. Set HF_HOME, or HOME, to a folder that can."
            ) from error
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        shown = repr(name) if revision is None else f"{name!r} at the revision {revision!r}"
        raise ModelError(
            f"The model {shown} is missing: it is no folder here, and downloading it failed "
            f"({reason}). Check the spelling, the connection and the free disk space."
        ) from error
