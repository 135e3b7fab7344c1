"""A byte-level BPE tokenizer, written out by hand so that its bytes never change.

Ids 0 to 2 are the control tokens, the next 256 are the bytes, and the rest are merges that spell
common lower-case words. Capitals and digits never merge: each is one token.
"""

CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
FIRST_BYTE_ID = len(CONTROL_TOKENS)
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_PIECES = ("\n\n", "  ", "..", "user", "assistant", "system", "ing", "er", "ed", "es", "on", "an")
_WORDS = (
    "the of and to in is that it for was on are as with they at be this from have or by one had "
    "not but what all were when we there can your which said if do will each about how up out then "
    "she many some so these would other into has more her two like him see time could no make than "
    "first been its who now people my made over did down only way find use may water long little "
    "very after words called just where most know good bad yes story tree capital rating review"
)


def byte_ids(text):
    """The ids of `text` with one token for each byte."""
    return [FIRST_BYTE_ID + byte for byte in text.encode()]


def tokenizer_json(size, add_bos):
    """The content of `tokenizer.json`, with exactly `size` tokens."""
    tokens, merges = _vocabulary(size)
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, "special": True, **flags}
            for index, token in enumerate(CONTROL_TOKENS)
        ],
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Digits", "individual_digits": True}, byte_level],
        },
        "post_processor": _bos_processor() if add_bos else None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [" ".join(pair) for pair in merges],
        },
    }


def _byte_symbols():
    """The byte-level alphabet: printable bytes stand for themselves, the others move past 255."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def _vocabulary(size):
    symbols = _byte_symbols()
    tokens, merges = [*CONTROL_TOKENS, *symbols], []
    smallest = len(tokens)
    for word in (*_PIECES, *(" " + word for word in _WORDS.split())):
        parts = _merge([symbols[byte] for byte in word.encode()], merges)
        while len(parts) > 1:
            merges.append((parts[0], parts[1]))
            tokens.append(parts[0] + parts[1])
            parts = _merge(parts, merges[-1:])
    if not smallest <= size <= len(tokens):
        raise ValueError(f"The tiny tokenizer has from {smallest} to {len(tokens)} tokens.")
    return tokens[:size], merges[: size - smallest]


def _merge(parts, merges):
    for left, right in merges:
        merged = []
        for part in parts:
            if part == right and merged and merged[-1] == left:
                merged[-1] += part
            else:
                merged.append(part)
        parts = merged
    return parts


def _bos_processor():
    bos = CONTROL_TOKENS[1]
    opening = {"SpecialToken": {"id": bos, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [opening, first],
        "pair": [opening, first, second],
        "special_tokens": {bos: {"id": bos, "ids": [1], "tokens": [bos]}},
    }
