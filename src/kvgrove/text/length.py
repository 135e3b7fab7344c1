"""Finds out that a text has too many tokens, by tokenizing only its start.

Tokenizing takes a second and 200 MB for each megabyte. So the text is read in windows, each of
which begins where a token of the whole text does, and the count stops once it passes the limit.
"""

import re
from bisect import bisect_left
from typing import Any

_WINDOW = 16_384  # In characters, as is the margin.
_MARGIN = 1_024  # Tokens this near a window's end may depend on the text after it.
_SLACK = 16  # Tokens that a window may gain at its start, where some tokenizers put a space.
_LONG_SPACE = re.compile(rf"(?<!\s)\s{{{_MARGIN // 2},}}")


def count_exceeds(backend: Any, text: str, limit: int) -> bool:
    """Whether a count that errs on the low side passes `limit`, for a `tokenizers.Tokenizer`."""
    text = _without_swallowed_space(backend, text)
    count = start = 0
    while count <= limit and start + _WINDOW <= len(text):
        window = text[start : start + _WINDOW]
        # Only the batch call lets go of the GIL, which running replies need.
        tokens, characters = _settled(backend.encode_batch([window], add_special_tokens=False)[0])
        count += max(tokens - _SLACK, 0)
        start += characters
    return count > limit


def _settled(encoding: Any) -> tuple[int, int]:
    """How many of a window's tokens no later text changes, and where the next window begins."""

    def start_of(token: int) -> int:
        return int(encoding.token_to_chars(token)[0])

    cut = bisect_left(range(len(encoding)), _WINDOW - _MARGIN, key=start_of)
    if cut == len(encoding):  # The tokenizer drops the end, or takes it as one token.
        return cut - 1, _WINDOW
    # From the start of a word, digits and spaces are grouped as they are in the whole text.
    word = encoding.word_to_tokens(encoding.token_to_word(cut))[0]
    if start_of(word) >= _WINDOW // 2:
        cut = word
    return cut, start_of(cut)


def _without_swallowed_space(backend: Any, text: str) -> str:
    """`text` without the long runs of white space that an added token beside them swallows."""
    added = backend.get_added_tokens_decoder().values()
    left = tuple(token.content for token in added if token.lstrip)
    right = tuple(token.content for token in added if token.rstrip)

    def shorten(run: re.Match[str]) -> str:
        swallowed = text.startswith(left, run.end()) or text.endswith(right, 0, run.start())
        return " " if swallowed else run[0]

    return _LONG_SPACE.sub(shorten, text) if left or right else text
