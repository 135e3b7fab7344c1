"""The names of GGUF files: the parts of a split one, and the one that a tag like Q8_0 means."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import TypeVar

SomePath = TypeVar("SomePath", bound=PurePath)

_PART = re.compile(r"(.*)-\d{5}-of-(?!0{5})(\d{5})(\.gguf)", re.ASCII | re.IGNORECASE)
# Files that go beside a model: its projector of images, drafters, and data for quantising.
_NO_MODEL = re.compile(r"mmproj|imatrix\.gguf$|(^|/)(mtp|eagle3|dflash)-[^/]*$", re.IGNORECASE)
_MTP = re.compile(r"(?<![a-z])mtp(?![a-z])", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """Whether a file is GGUF, by its suffix or by its first bytes. Ollama's have no suffix."""
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def all_parts(path: SomePath) -> list[SomePath]:
    if not (match := _PART.fullmatch(path.name)):
        return [path]
    stem, count, suffix = match.groups()
    numbers = range(1, int(count) + 1)
    return [path.with_name(f"{stem}-{number:05}-of-{count}{suffix}") for number in numbers]


def model_files(files: Iterable[str]) -> list[str]:
    """The GGUF models among `files`. A split model is listed once, and projectors not at all."""
    models: dict[str, str] = {}
    for file in sorted(files, key=lambda file: (len(file), file)):  # A whole file before its parts.
        if file.lower().endswith(".gguf") and not _NO_MODEL.search(file):
            models.setdefault(_stem(file), file)
    return sorted(models.values())


def tagged_files(files: Iterable[str], tag: str) -> list[str]:
    """The models whose file is named `tag`, or whose name ends with it."""
    ending = re.compile(rf"(.*[-._/])?{re.escape(_stem(tag))}", re.IGNORECASE)
    found = [file for file in model_files(files) if ending.fullmatch(_stem(file))]
    exact = [file for file in found if _stem(file) == _stem(tag)]
    return exact or [file for file in found if not _MTP.search(file)] or found


def _stem(file: str) -> str:
    match = _PART.fullmatch(file)
    return match[1] if match else re.sub(r"(?i)\.gguf$", "", file)
