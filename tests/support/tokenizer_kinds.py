"""Tiny tokenizers, one for each way in which real ones treat spaces, digits and control tokens."""

import json
import re
from collections import Counter
from functools import cache

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from kvgrove.text.tokenizer import Tokenizer

UNKNOWN, BOS, EOS, USER, END = CONTROLS = ("<unk>", "<s>", "</s>", "<|user|>", "<|end|>")
NAMES = {"bos_token": BOS, "eos_token": EOS}
CORPUS = [
    "The capital of France is Paris. Answer: Yes, it's what they'll say.\n\nAnswer: No",
    "the then there other   in an and a aa aaaa aaaaaaaa, 1 11 111 12 23 123 2024 café",
    "<s> </s> <| |> user end\n\n\n    return the rating: 10...",
]
_DIGITS_IN_THREES = (
    r"(?i:'s|'t|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPACE = "▁"


def _byte_level_with_prefix_space():
    backend = _train(pre_tokenizers.ByteLevel(add_prefix_space=True), byte_level=True)
    backend.add_special_tokens(list(CONTROLS))
    backend.add_tokens(["<think>", "    "])
    return backend


def _digits_in_threes():
    """As in Llama 3, with Qwen's composing of accents and folding of wide letters on top."""
    split = pre_tokenizers.Split(Regex(_DIGITS_IN_THREES), "isolated")
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend = _train(pre_tokenizers.Sequence([split, bytes_]), byte_level=True)
    backend.normalizer = normalizers.NFKC()
    backend.add_special_tokens([AddedToken(text, normalized=True) for text in CONTROLS])
    return _frame(backend, f"{BOS} $A")


def _prepending_normalizer():
    """As in Llama 2 and Phi-3: no words, and a space after each control token."""
    backend = _sentencepiece()
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)]
    )
    swallowing = [
        AddedToken(USER, rstrip=True, normalized=False),
        AddedToken(END, lstrip=True, normalized=False),
    ]
    backend.add_special_tokens([UNKNOWN, BOS, EOS, *swallowing])
    return _frame(backend, f"{BOS} $A")


def _metaspace_first():
    """As in Mistral: no words, and a space only at the very start."""
    backend = _sentencepiece()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.add_special_tokens(list(CONTROLS))
    return _frame(backend, f"{BOS} $A")


def _unigram():
    """As in T5: an unknown token, control tokens among the pieces, and EOS after the text."""
    text = _SPACE.join(CORPUS).replace(" ", _SPACE)
    words = re.findall(f"{_SPACE}[^{_SPACE}]{{1,4}}", text)
    counts = Counter([*text, *words, *(word[1:] for word in words)])
    pieces = [(piece, -1 - 9 / count) for piece, count in counts.items() if piece not in CONTROLS]
    backend = tokenizers.Tokenizer(models.Unigram([(t, 0.0) for t in CONTROLS] + pieces, 0, False))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(list(CONTROLS))
    return _frame(backend, f"$A {EOS}")


KINDS = {
    "prefix space": _byte_level_with_prefix_space,
    "digits in threes": _digits_in_threes,
    "prepending normalizer": _prepending_normalizer,
    "metaspace first": _metaspace_first,
    "unigram": _unigram,
}


@cache
def definition(kind):
    """The content of `tokenizer.json`."""
    return KINDS[kind]().to_str().encode()


def tokenizer_of(kind, chat_template=None):
    return Tokenizer(definition(kind), NAMES, {"default": chat_template} if chat_template else {})


def _train(pre_tokenizer, *, byte_level):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet()) if byte_level else []
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(alphabet) + 100, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece():
    learned = json.loads(_train(pre_tokenizers.Metaspace(), byte_level=False).to_str())["model"]
    pieces = [*CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"], _SPACE * 2]
    vocab = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    merges = [tuple(pair) for pair in learned["merges"] if "".join(pair) not in CONTROLS]
    model = models.BPE(vocab, [*merges, (_SPACE, _SPACE)], unk_token=UNKNOWN, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return backend


def _frame(backend, template):
    specials = [(text, backend.token_to_id(text)) for text in (BOS, EOS)]
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=specials)
    return backend
