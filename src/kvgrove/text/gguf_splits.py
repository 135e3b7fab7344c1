"""How each pre-tokenizer that GGUF names cuts text into words, as steps of a `tokenizer.json`."""

from typing import Any, NamedTuple


class PreTokenizer(NamedTuple):
    """The steps that cut text into words, and the settings that go with them."""

    steps: tuple[dict[str, Any], ...]
    whole_words: bool = False  # A word that is a token is taken without merging.
    adds_bos: bool = False  # Where the file does not say.
    composes: bool = False  # Text is put in Unicode's NFC form first.


def byte_level(*, split: bool) -> dict[str, Any]:
    """The step that turns text into bytes. With `split`, it first cuts words as GPT-2 does."""
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": split,
    }


def _split(*choices: str) -> tuple[dict[str, Any], ...]:
    pattern = {"Regex": "|".join([*choices, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])}
    words = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return words, byte_level(split=False)


_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = _LEAD + r"\p{L}+"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SIGNS, _SIGNS_OR_PATH = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_MARKED_WORD, _UNMARKED_SIGNS = _LEAD + r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"

_GPT2 = (byte_level(split=True),)
_SINGLE_DIGITS = PreTokenizer(({"type": "Digits", "individual_digits": True}, *_GPT2))
_GPT4 = _split(_ENDING, _WORD, _DIGITS, _SIGNS)
_GPT4O = _split(*(f"{word}{_ENDING}?" for word in _CASED_WORDS), _DIGITS, _SIGNS_OR_PATH)
_LLAMA3 = PreTokenizer(_GPT4, whole_words=True, adds_bos=True)
_QWEN2 = PreTokenizer(_split(_ENDING, _WORD, _DIGIT, _SIGNS), composes=True)
_TEKKEN = PreTokenizer(
    _split(*_CASED_WORDS, _DIGIT, _SIGNS_OR_PATH), whole_words=True, adds_bos=True
)

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(_GPT2),
    **dict.fromkeys(("smollm", "refact", "starcoder"), _SINGLE_DIGITS),  # Granite 3 too.
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "qwen35": PreTokenizer(_split(_ENDING, _MARKED_WORD, _DIGIT, _UNMARKED_SIGNS), composes=True),
    "dbrx": PreTokenizer(_GPT4),  # OLMo 2 and Phi-4.
    "smaug-bpe": PreTokenizer(_GPT4, whole_words=True),  # SmolLM3, with Llama 3's vocabulary.
    "gpt-4o": PreTokenizer(_GPT4O),  # Phi-4 mini and gpt-oss.
    **dict.fromkeys(("tekken", "pixtral"), _TEKKEN),
}
