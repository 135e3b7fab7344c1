"""Rebuilds the `tokenizer.json` that a GGUF file's vocabulary was converted from.

The definition's bytes are part of the fingerprint: to change them outdates all saved state.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvgrove.checkpoint import Checkpoint, GgufCheckpoint
from kvgrove.checkpoint.gguf.metadata import Metadata
from kvgrove.text.gguf_splits import PRE_TOKENIZERS, byte_level
from kvgrove.text.load import read_tokenizer_folder
from kvgrove.text.tokenizer import Tokenizer

Definition = dict[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SPACE = "\u2581"
_LONGEST_PIECE = 512  # SentencePiece's own limit.


class _StoredVocabulary(NamedTuple):
    tokens: list[str]
    kinds: list[int]
    ids: dict[str, int]
    names: dict[str, str]


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """The tokenizer and chat templates of any checkpoint."""
    if isinstance(checkpoint, GgufCheckpoint):
        return tokenizer_from_metadata(checkpoint.metadata)
    return read_tokenizer_folder(checkpoint.folder)


def tokenizer_from_metadata(metadata: Metadata) -> Tokenizer:
    architecture = metadata.text("general.architecture", "")
    defaults = {"add_space_prefix": False} if architecture == "gemma3" else {}
    keys = metadata.under("tokenizer.ggml", defaults)
    model = keys.text("model")
    readers = {"gpt2": _byte_pairs, "llama": _sentence_pieces, "gemma4": _letter_pairs}
    if model not in readers:
        raise keys.unsupported(f"the tokenizer {model[:80]!r}", f"Supported: {', '.join(readers)}.")
    if model != "llama" and keys.text("metaspace.prepend_scheme", "never") != "never":
        raise keys.unsupported("tokenizer.ggml.metaspace.prepend_scheme")
    for key in ("normalizer.lowercase", "normalizer.strip_accents"):
        if keys.flag(key, False):
            raise keys.unsupported(f"tokenizer.ggml.{key}")
    vocabulary = _read_vocabulary(keys)
    parts, adds_bos = readers[model](keys, vocabulary)
    is_phi3 = model == "llama" and architecture == "phi3"
    definition = {
        "version": "1.0",
        "added_tokens": _added_tokens(vocabulary, swallow_space=is_phi3),
        "post_processor": _post_processor(keys, vocabulary, adds_bos),
        **parts,
    }
    text = json.dumps(definition, ensure_ascii=False, separators=(",", ":")).encode()
    templates = _chat_templates(metadata.under("tokenizer"))
    del definition, parts  # A large vocabulary's merges take a hundred megabytes.
    try:
        return Tokenizer(text, vocabulary.names, templates)
    except Exception as error:  # tokenizers raises the base class.
        raise keys.damaged(f"its tokenizer cannot be built ({str(error)[:200]})") from error


def _read_vocabulary(keys: Metadata) -> _StoredVocabulary:
    tokens = [text or f"[EMPTY_{i}]" for i, text in enumerate(keys.array("tokens", str))]
    kinds = keys.array("token_type", int, len(tokens))
    named = {
        f"{name}_token": keys.token_id(f"{key}_token_id", len(tokens))
        for name, key in _NAMED_TOKENS.items()
    }
    count = len(tokens)
    while count and kinds[count - 1] == _UNUSED and count - 1 not in named.values():
        count -= 1  # Rows of padding, which have made-up names.
    ids = dict(zip(tokens, range(count), strict=False))
    if not ids or len(ids) != count:
        raise keys.wrong("tokens", "one or more tokens that all differ")
    names = {name: tokens[token] for name, token in named.items() if token is not None}
    return _StoredVocabulary(tokens[:count], kinds[:count], ids, names)


def _byte_pairs(keys: Metadata, vocabulary: _StoredVocabulary) -> tuple[Definition, bool]:
    name = keys.text("pre", "default")
    if name not in PRE_TOKENIZERS:
        raise keys.unsupported(
            f"the pre-tokenizer {name[:80]!r}",
            "A guess would give wrong tokens. Try a newer conversion of the model. "
            f"Supported: {', '.join(sorted(PRE_TOKENIZERS))}.",
        )
    rules = PRE_TOKENIZERS[name]
    parts = {
        "normalizer": {"type": "NFC"} if keys.flag("normalizer.nfc", rules.composes) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": rules.steps},
        "decoder": byte_level(split=True),
        "model": {
            "type": "BPE",
            "ignore_merges": rules.whole_words,
            "vocab": vocabulary.ids,
            "merges": _listed_merges(keys, vocabulary),
        },
    }
    return parts, rules.adds_bos


def _sentence_pieces(keys: Metadata, vocabulary: _StoredVocabulary) -> tuple[Definition, bool]:
    merges = _merges_by_score(keys, vocabulary)
    return _with_byte_fallback(vocabulary, merges, keys.flag("add_space_prefix", True)), True


def _letter_pairs(keys: Metadata, vocabulary: _StoredVocabulary) -> tuple[Definition, bool]:
    """Gemma 4's tokenizer: SentencePiece's letters, listed merges, and no space first."""
    return _with_byte_fallback(vocabulary, _listed_merges(keys, vocabulary), False), True


def _with_byte_fallback(
    vocabulary: _StoredVocabulary, merges: list[str], space_prefix: bool
) -> Definition:
    normalizers: list[Definition] = [_replace(" ", _SPACE)]
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if space_prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    tokens, kinds = vocabulary.tokens, vocabulary.kinds
    unknown = tokens[kinds.index(_UNKNOWN)] if _UNKNOWN in kinds else None
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": vocabulary.names.get("unk_token", unknown),
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": vocabulary.ids,
            "merges": merges,
        },
    }


def _listed_merges(keys: Metadata, vocabulary: _StoredVocabulary) -> list[str]:
    merges = keys.array("merges", str)
    for merge in merges:  # tokenizers may panic on one that it has no token for.
        if merge.replace(" ", "") not in vocabulary.ids:
            raise keys.damaged(f"the merge {merge[:80]!r} gives no token")
    return merges


def _merges_by_score(keys: Metadata, vocabulary: _StoredVocabulary) -> list[str]:
    """SentencePiece joins whichever neighbours make the piece with the highest score."""
    scores, ids = keys.array("scores", float, len(keys.array("tokens", str))), vocabulary.ids
    normal = (index for index, kind in enumerate(vocabulary.kinds) if kind == _NORMAL)
    # Runs of spaces share one score. To extend a run first is to join from the left.
    order = sorted(normal, key=lambda index: (-scores[index], -len(vocabulary.tokens[index])))
    merges = []
    for piece in map(vocabulary.tokens.__getitem__, order):
        if len(piece) > _LONGEST_PIECE:
            raise keys.damaged(f"a token has {len(piece):,} characters")
        if " " not in piece:  # No text has a plain space once it is normalized.
            merges += [
                f"{piece[:cut]} {piece[cut:]}"
                for cut in range(len(piece) - 1, 0, -1)
                if piece[:cut] in ids and piece[cut:] in ids
            ]
    return merges


def _replace(old: str, new: str) -> Definition:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _added_tokens(vocabulary: _StoredVocabulary, swallow_space: bool) -> list[Definition]:
    """The tokens that are matched whole. GGUF cannot say that Phi-3's take the space after them."""
    return [
        {
            "id": index,
            "content": text,
            "special": kind != _USER_DEFINED,
            "rstrip": swallow_space and text not in ("<unk>", "<s>", "<|endoftext|>"),
            **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
        }
        for index, (text, kind) in enumerate(zip(vocabulary.tokens, vocabulary.kinds, strict=True))
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]


def _post_processor(
    keys: Metadata, vocabulary: _StoredVocabulary, adds_bos: bool
) -> Definition | None:
    def added(end: str, default: bool) -> list[str]:
        if not keys.flag(f"add_{end}_token", default):
            return []
        if f"{end}_token" not in vocabulary.names:
            raise keys.wrong(f"{end}_token_id", "a token id")
        return [vocabulary.names[f"{end}_token"]]

    def pieces(texts: list[str]) -> list[Definition]:
        return [{"SpecialToken": {"id": text, "type_id": 0}} for text in texts]

    before, after = added("bos", adds_bos), added("eos", False)
    if keys.text("model") == "gemma4" and "bos_token" in vocabulary.names:
        before = [vocabulary.names["bos_token"]]  # Early files deny it; llama.cpp overrules them.
    if not before and not after:
        return None
    single = [*pieces(before), {"Sequence": {"id": "A", "type_id": 0}}, *pieces(after)]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {
            text: {"id": text, "ids": [vocabulary.ids[text]], "tokens": [text]}
            for text in before + after
        },
    }


def _chat_templates(keys: Metadata) -> Mapping[str, str]:
    others = keys.under("chat_template")
    default = {"default": keys.text("chat_template")} if "chat_template" in keys else {}
    return {name: others.text(name) for name in others.values} | default
