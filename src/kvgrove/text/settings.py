"""What the files beside `tokenizer.json` change in it, as transformers 5 applies them.

`add_bos_token` and `add_eos_token` are not among them: where there is a `tokenizer.json`,
transformers goes by that file too.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from tokenizers import AddedToken, Regex, decoders, pre_tokenizers

from kvgrove.checkpoint.folder import CONFIG, read_json
from kvgrove.errors import ModelError
from kvgrove.text.gguf_splits import PRE_TOKENIZERS

TOKENIZER_CONFIG = "tokenizer_config.json"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MISTRALS = ("ministral", "ministral3", "mistral", "mistral3", "pixtral", "voxtral")
_SPACE = "\u2581"


@dataclass(frozen=True)
class TokenizerSettings:
    """The fields of `tokenizer_config.json` and of the older files that it replaces."""

    path: Path  # For messages.
    fields: Mapping[str, Any]
    model: Mapping[str, Any]  # The model's config, if it lies beside them.

    @classmethod
    def read(cls, folder: Path) -> "TokenizerSettings":
        fields, older, added, model = (
            read_json(folder / name) if (folder / name).exists() else {}
            for name in (TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", CONFIG)
        )
        if "added_tokens_decoder" in fields:
            fields = older | fields
        else:
            fields |= older | {"added_tokens": added}
        return cls(folder / TOKENIZER_CONFIG, fields, model)

    @property
    def names(self) -> dict[str, str]:
        """The text of "bos_token" and the like."""
        return {name: token.content for name, token in self._named().items()}

    def apply(self, backend: Any) -> None:
        """Change a `tokenizers.Tokenizer` that was read from `tokenizer.json`."""
        if self.fields.get("fast_tokenizer_files"):
            self._warn("fast_tokenizer_files is not read: tokenizer.json is used")
        self._set_spaces(backend)
        fix = self.fields.get("fix_mistral_regex")
        if fix is True or (fix is None and self._has_wrong_mistral_regex(backend)):
            self._fix_mistral_regex(backend)
        self._add_tokens(backend)
        if self.fields.get("split_special_tokens") is True:
            backend.encode_special_tokens = True

    def _add_tokens(self, backend: Any) -> None:
        known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        rows = (self.model.get("text_config") or self.model).get("vocab_size")
        for listed_id, token, overrides in self._wanted_tokens():
            old = known.get(token.content)
            if old is not None and not (overrides and _flags(old) != _flags(token)):
                continue
            found = backend.token_to_id(token.content)
            own_id = backend.get_vocab_size() if found is None else found
            if isinstance(rows, int) and own_id >= rows:
                continue  # The model could not read it, so it stays text.
            if listed_id not in (None, own_id):
                self._warn(
                    f"{token.content!r} is listed with the id {listed_id}, but gets {own_id}, "
                    "as in transformers. Check that tokenizer.json belongs to this model"
                )
            backend.add_tokens([token])
            known[token.content] = token

    def _wanted_tokens(self) -> Iterator[tuple[int | None, Any, bool]]:
        """Each token with its id if that is listed, and whether its flags replace the file's."""
        named = list(self._named().values())
        extra = self.fields.get("extra_special_tokens")
        others = extra or self.fields.get("additional_special_tokens") or []
        if isinstance(others, list):
            named += [self._token(value, special=True) for value in others]
        try:
            listed = {int(i): t for i, t in (self.fields.get("added_tokens_decoder") or {}).items()}
            older = {int(i): text for text, i in self.fields.get("added_tokens", {}).items()}
        except (AttributeError, TypeError, ValueError):
            raise self._damaged("its added tokens are not listed by id") from None
        special = {token.content for token in named}
        for token_id, value in sorted(listed.items()):
            yield token_id, self._token(value, special=False), True
        for token_id, text in sorted(older.items()):
            yield token_id, self._token(text, special=text in special), False
        for token in named:
            yield None, token, False

    def _named(self) -> dict[str, Any]:
        extra = self.fields.get("extra_special_tokens")
        named = {key: value for key, value in self.fields.items() if key.endswith("_token")}
        named |= extra if isinstance(extra, dict) else {}
        return {
            name: self._token(value, special=True)
            for name, value in named.items()
            if value and isinstance(value, str | dict)
        }

    def _token(self, value: object, *, special: bool) -> Any:
        fields: dict[str, Any] = value if isinstance(value, dict) else {"content": value}
        flags = {name: fields[name] for name in _FLAGS if isinstance(fields.get(name), bool)}
        if not isinstance(fields.get("content"), str):
            raise self._damaged(f"the token {str(value)[:80]} has no text")
        return AddedToken(fields["content"], **flags | ({"special": True} if special else {}))

    def _set_spaces(self, backend: Any) -> None:
        """Where a space is put before the text. Only some tokenizer classes read these fields."""
        kind = str(self.fields.get("tokenizer_class")).removesuffix("Fast")
        prefix, legacy = self.fields.get("add_prefix_space"), self.fields.get("legacy")
        words = backend.pre_tokenizer
        if kind == "GPT2Tokenizer" and isinstance(prefix, bool):
            if prefix or isinstance(words, pre_tokenizers.ByteLevel):
                backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
        elif kind == "Qwen2Tokenizer" and prefix and isinstance(words, pre_tokenizers.Sequence):
            as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=False)
            backend.pre_tokenizer = pre_tokenizers.Sequence([words[0], as_bytes])
        is_llama = kind == "LlamaTokenizer" and self.model.get("model_type") in (None, "llama")
        if is_llama and (prefix, legacy) != (None, None) and backend.token_to_id(_SPACE):
            scheme = "never" if prefix is False else "always" if legacy else "first"
            backend.normalizer = None
            backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
            steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
            strip = [] if prefix is False else [decoders.Strip(" ", 1, 0)]
            backend.decoder = decoders.Sequence(steps + strip)

    def _has_wrong_mistral_regex(self, backend: Any) -> bool:
        """Whether Mistral's Tekken vocabulary comes with Llama 3's rule for splitting words.

        That rule takes three digits at a time, and Tekken has no token for such a number.
        """
        words = backend.pre_tokenizer
        return (
            self.model.get("model_type") in _MISTRALS
            and isinstance(words, pre_tokenizers.Sequence)
            and b"p{N}{1,3}" in cast(Any, words).__getstate__()
            and backend.token_to_id("100") is None
        )

    def _fix_mistral_regex(self, backend: Any) -> None:
        if isinstance(steps := backend.pre_tokenizer, pre_tokenizers.Sequence):
            pattern = PRE_TOKENIZERS["tekken"].steps[0]["pattern"]["Regex"]
            words = pre_tokenizers.Split(Regex(pattern), "isolated")
            backend.pre_tokenizer = pre_tokenizers.Sequence([words, *list(cast(Any, steps))[1:]])

    def _warn(self, problem: str) -> None:
        warnings.warn(f"In {self.path}, {problem}.", RuntimeWarning, stacklevel=2)

    def _damaged(self, problem: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {problem}. Download or copy it again.")


def _flags(token: Any) -> list[bool]:
    return [getattr(token, name) for name in _FLAGS]
