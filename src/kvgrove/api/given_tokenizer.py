"""The `tokenizer` keyword of `load`."""

import os
from collections.abc import Mapping
from pathlib import Path

import tokenizers

from kvgrove.config import refuse
from kvgrove.text.tokenizer import Tokenizer


def read_given_tokenizer(given: object) -> Tokenizer:
    """A copy: the caller's tokenizer keeps its padding and truncation, and may change later."""
    if isinstance(given, str | os.PathLike) and os.path.isdir(os.path.expanduser(given)):
        return Tokenizer.from_folder(Path(given).expanduser())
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
    return Tokenizer(own.to_str().encode(), names, templates)
