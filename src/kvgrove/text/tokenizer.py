"""A model's `tokenizer.json`, with the names and the chat template that lie beside it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from blake3 import blake3

from kvgrove.checkpoint.folder import read_json
from kvgrove.errors import InvalidRequest, ModelError
from kvgrove.text.controls import Controls
from kvgrove.text.marked import concatenate

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies write a printable byte as itself, and the others from U+0100 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    """Thread-safe. Never pads or truncates, whatever the file asks for."""

    def __init__(
        self, definition: bytes, names: Mapping[str, str], chat_templates: Mapping[str, str]
    ) -> None:
        self._backend = tokenizers.Tokenizer.from_buffer(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        if getattr(self._backend.model, "dropout", None):
            self._backend.model.dropout = None
        self._bytes: dict[int, bytes] = {}
        self.digest: str = blake3(definition).hexdigest()
        self.controls = Controls(self._backend)
        self.names = names  # "bos_token" and the like, for chat templates.
        self.chat_templates = chat_templates  # By name; the usual one is "default".
        self.bos_id: int | None = self._backend.token_to_id(names.get("bos_token", ""))
        self.eos_id: int | None = self._backend.token_to_id(names.get("eos_token", ""))
        self.opening, self.closing = self._added_around_text()

    @classmethod
    def from_folder(cls, folder: Path) -> Tokenizer:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise ModelError(
                f"{path} is missing. Copy it from the model's repository, or write it with "
                "transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
            )
        config = _read_optional(folder / "tokenizer_config.json")
        names = _token_names(_read_optional(folder / "special_tokens_map.json"))
        templates = _chat_templates(folder, config)
        try:
            stored = path.read_bytes()
            return cls(
                stored.decode(json.detect_encoding(stored)).encode(),
                names | _token_names(config),
                templates,
            )
        except Exception as error:  # tokenizers raises the base class.
            raise _damaged(path, error) from error

    @cached_property
    def size(self) -> int:
        """One more than the highest id."""
        added = self._backend.get_added_tokens_decoder()
        return int(max([self._backend.get_vocab_size(False), *(token + 1 for token in added)]))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenize `text`. Control tokens are parsed, except in parts marked `plain`."""
        check_text(text)
        try:
            ids = self.controls.encode(text)
        except Exception as error:  # A vocabulary without bytes or an unknown token, for one.
            raise InvalidRequest(f"The model's tokenizer cannot read this text: {error}") from error
        return [*self.opening, *ids, *self.closing] if add_special_tokens else ids

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenize `text` to follow other tokens: without the space that some put first."""
        for anchor in "\n0!a":
            before = self.encode(anchor, add_special_tokens=False)
            ids = self.encode(concatenate(anchor, text), add_special_tokens=False)
            if before and ids[: len(before)] == before:
                return ids[len(before) :]
        return self.encode(text, add_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, control tokens included."""
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """What `token` adds in the middle of a text. Empty for an id past the vocabulary."""
        found = self._bytes.get(token)
        if found is None:
            found = self._bytes[token] = self._work_out_bytes(token)
        return found

    def show(self, ids: Iterable[int]) -> str:
        """The text of a run of tokens from the middle of a sequence, for people."""
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def has_same_tokens(self, other: Tokenizer) -> bool:
        """Whether each id means the same to both, even if their files are written differently."""
        return self.digest == other.digest or self._vocabulary_digest == other._vocabulary_digest

    @cached_property
    def _vocabulary_digest(self) -> str:
        return blake3(json.dumps(self._backend.get_vocab(), sort_keys=True).encode()).hexdigest()

    @cached_property
    def _decoder_steps(self) -> frozenset[str]:
        decoder = self._backend.decoder
        state = "" if decoder is None else decoder.__getstate__().decode()
        return frozenset(re.findall(r'"type":\s*"(\w+)"', state))

    def _work_out_bytes(self, token: int) -> bytes:
        piece = self._backend.id_to_token(token)
        if piece is None:
            return b""
        if "ByteLevel" in self._decoder_steps:
            try:
                return bytes(map(_BYTE_OF_LETTER.__getitem__, piece))
            except KeyError:
                return str(piece).encode()  # An added token is stored as it reads.
        if "ByteFallback" in self._decoder_steps and (byte := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders treat the first token of a text specially, so look at a second copy.
        return self.decode([token, token])[len(self.decode([token])) :].encode()

    def _added_around_text(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens that `add_special_tokens` puts before and after any text."""
        if not self._backend.num_special_tokens_to_add(False):
            return (), ()
        encoding = self._backend.encode(next(iter(self.controls.texts.values()), "a"))
        own = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return tuple(encoding.ids[: own[0]]), tuple(encoding.ids[own[-1] + 1 :])


def check_text(text: object) -> None:
    """Raise `InvalidRequest` unless `text` is a string that UTF-8 can hold."""
    if not isinstance(text, str):
        raise InvalidRequest(f"Text must be a str, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"The text holds half of a surrogate pair, {text[error.start]!a}, which is no "
            "character. Decode it again with the encoding that it was written in."
        ) from None


def _damaged(path: Path, cause: object) -> ModelError:
    return ModelError(f"{path} is damaged or cut short ({cause}). Download or copy it again.")


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise _damaged(path, error) from error


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _token_names(config: Mapping[str, Any]) -> dict[str, str]:
    named = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in config.items()
        if key.endswith("_token")
    }
    return {key: value for key, value in named.items() if isinstance(value, str)}


def _chat_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    if (own_file := folder / "chat_template.jinja").exists():
        others = (folder / "additional_chat_templates").glob("*.jinja")
        return {path.stem: _read_text(path) for path in others} | {"default": _read_text(own_file)}
    template = config.get("chat_template") or []
    if isinstance(template, str):
        return {"default": template}
    try:
        return {str(entry["name"]): str(entry["template"]) for entry in template}
    except (KeyError, TypeError) as error:
        raise _damaged(folder / "tokenizer_config.json", "its chat_template is no text") from error
