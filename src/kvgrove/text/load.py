"""Reads a tokenizer from a model's folder, or from what the caller has loaded."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from kvgrove.checkpoint.folder import read_json, read_text, tokenizer_file
from kvgrove.checks import refuse
from kvgrove.errors import InvalidRequest, ModelError
from kvgrove.text.settings import TOKENIZER_CONFIG, TokenizerSettings
from kvgrove.text.tokenizer import Tokenizer


def read_tokenizer_folder(folder: Path) -> Tokenizer:
    path = tokenizer_file(folder)
    settings = TokenizerSettings.read(folder)
    templates, names = _chat_templates(folder, settings.fields), settings.names
    try:
        return Tokenizer(
            read_text(path).encode(),
            names,
            templates,
            response_template=settings.fields.get("response_template"),
            adjust=settings.apply,
        )
    except (ModelError, Warning):
        raise
    except Exception as error:  # tokenizers raises the base class.
        raise _damaged(path, error) from error


def read_given_tokenizer(given: object) -> Tokenizer:
    """The `tokenizer` keyword of `load`, copied: the caller's keeps its padding, and may change."""
    if isinstance(given, str | os.PathLike) and os.path.isdir(os.path.expanduser(given)):
        return read_tokenizer_folder(Path(given).expanduser())
    backend = getattr(given, "backend_tokenizer", given)
    if not isinstance(backend, tokenizers.Tokenizer):
        expected = "a fast tokenizer from transformers, a tokenizers.Tokenizer or a folder"
        raise refuse("tokenizer", given, expected)
    own = tokenizers.Tokenizer.from_str(backend.to_str())
    own.no_padding()  # transformers leaves these as its last call set them.
    own.no_truncation()
    named = getattr(given, "special_tokens_map", {})
    names = {name: token for name, token in named.items() if isinstance(token, str)}
    template = getattr(given, "chat_template", None) or {}
    templates = dict(template) if isinstance(template, Mapping) else {"default": template}
    return Tokenizer(
        own.to_str().encode(),
        names,
        templates,
        response_template=getattr(given, "response_template", None),
        adjust=lambda copy: setattr(copy, "encode_special_tokens", backend.encode_special_tokens),
    )


def read_given_template(path: object) -> str:
    """The `chat_template` keyword of `load`: a Jinja file, or one like `chat_template.json`."""
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(os.path.expanduser(path)):
        raise refuse("chat_template", path, "the path of a file that holds a Jinja template")
    file = Path(os.path.expanduser(path))
    try:
        is_json = file.suffix.lower() == ".json"
        template = _listed_templates(file).get("default") if is_json else _read_jinja(file)
    except ModelError as error:
        raise InvalidRequest(f"chat_template cannot be read. {error}") from None
    if not template or template.isspace():
        raise InvalidRequest(f"{file} holds no chat template. Give a file that does.")
    return template


def _chat_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """Jinja files come first, then the tokenizer's config, then a processor's file."""
    others = sorted((folder / "additional_chat_templates").glob("*.jinja"))
    templates = {path.stem: _read_jinja(path) for path in others}
    if (own_file := folder / "chat_template.jinja").exists():
        return templates | {"default": _read_jinja(own_file)}
    if config.get("chat_template"):
        return _listed_templates(folder / TOKENIZER_CONFIG) | templates
    if (processors_file := folder / "chat_template.json").exists():
        return _listed_templates(processors_file) | templates
    return templates


def _listed_templates(path: Path) -> dict[str, str]:
    """A JSON file's `chat_template`, which is one text or several by name."""
    given = read_json(path).get("chat_template") or {}
    try:
        if isinstance(given, list):
            given = {entry["name"]: entry["template"] for entry in given}
        templates = {"default": given} if isinstance(given, str) else dict(given)
        if all(isinstance(text, str) for text in (*templates, *templates.values())):
            return templates
    except (KeyError, TypeError):
        pass
    raise _damaged(path, "its chat_template is no text")


def _read_jinja(path: Path) -> str:
    return read_text(path).replace("\r\n", "\n")


def _damaged(path: Path, cause: object) -> ModelError:
    return ModelError(f"{path} is damaged or cut short ({cause}). Download or copy it again.")
