"""Adding text to tokens, with the result of tokenizing the whole and the cost of the addition.

The end of the text is tokenized twice, without and with the addition. Where the two results
part, the new tokens replace the old. That needs no knowledge of the tokenizer's rules: whatever
it does to the start of a text, it does to both.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from kvgrove.text.marked import concatenate, plain, tail
from kvgrove.text.tokenizer import Tokenizer, check_text

__all__ = ["Transcript", "plain", "shared_length"]

_WINDOW_CHARACTERS = 32
_WINDOW_TOKENS = 24
# A window's tokens count as the true ones if this many, before the first that changes, agree.
_OVERLAP = 3
# Pre-tokenizers start afresh at the end of a word, so digits and spaces are grouped after it
# as they are in the whole text. An apostrophe may continue a word.
_WORD_END = re.compile(r"(?<=[^\W_])[\s!-&(-/:-@\[-`{-~\u3001\u3002\uff0c]")


@dataclass(frozen=True, slots=True)
class Transcript:
    """Tokens, with as much as is known of the text that they came from.

    Decoding cannot stand in for that text: tokenizers drop and normalize characters.
    """

    tokens: tuple[int, ...]
    source: str | None = None  # The text of the last tokens. None if they came as ids.
    typed: bool = False  # Whether tokenizing `source` gives all of `tokens`.
    framed: bool = False  # Whether that was with `add_special_tokens`.

    @classmethod
    def of_text(cls, tokenizer: Tokenizer, text: str, *, framed: bool = True) -> Transcript:
        return cls(tuple(tokenizer.encode(text, framed)), text, typed=True, framed=framed)

    def add_ids(self, ids: Sequence[int]) -> Transcript:
        return Transcript(self.tokens + tuple(ids)) if ids else self

    def add_text(self, tokenizer: Tokenizer, text: str) -> Transcript:
        check_text(text)
        if not text:
            return self
        if self.typed:
            return self._add_to_typed(tokenizer, text)
        if self.tokens in ((), tokenizer.opening):
            return Transcript.of_text(tokenizer, text)
        return self._add_to_ids(tokenizer, text)

    def _add_to_typed(self, tokenizer: Tokenizer, text: str) -> Transcript:
        source = self.source or ""
        whole = concatenate(source, text)
        closing = tokenizer.closing if self.framed else ()
        end = len(self.tokens) - len(closing)
        reach = _WINDOW_CHARACTERS + tokenizer.controls.longest
        while start := _word_end_before(source, len(source) - reach):
            old, new, kept = _compare(tokenizer, tail(source, start), text)
            first = end - (len(old) - kept)
            agreed = self.tokens[max(first - _OVERLAP, 0) : end]
            if kept >= _OVERLAP and agreed == old[kept - _OVERLAP :]:
                tokens = self.tokens[:first] + (new[kept:] + closing)
                return Transcript(tokens, whole, typed=True, framed=self.framed)
            reach = 4 * (len(source) - start)
        return Transcript.of_text(tokenizer, whole, framed=self.framed)

    def _add_to_ids(self, tokenizer: Tokenizer, text: str) -> Transcript:
        """Ids need not be the tokenizer's own choice, so change as few of them as will do."""
        if self.source is None:
            window = _recover_text(tokenizer, self.tokens)
        else:
            last = len(self.source) - _WINDOW_CHARACTERS - tokenizer.controls.longest
            window = tail(self.source, _word_end_before(self.source, last))
        old, new, kept = _compare(tokenizer, window, text)
        # From the first change, go back to where both tokenizations have a boundary.
        for cut in range(kept, -1, -1) if old else ():
            first = _start_of_ending(tokenizer, self.tokens, old[cut:])
            if first is not None:
                return Transcript(self.tokens[:first] + new[cut:], concatenate(window, text))
        return self.add_ids(tokenizer.encode_continuation(text))


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest common prefix of two sequences of one type."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # By halves, so that the comparing is done in C.
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def _compare(
    tokenizer: Tokenizer, window: str, text: str
) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The tokens of `window` without and with `text`, and how many they share."""
    old = tuple(tokenizer.encode(window, add_special_tokens=False))
    new = tuple(tokenizer.encode(concatenate(window, text), add_special_tokens=False))
    return old, new, shared_length(old, new)


def _word_end_before(text: str, position: int) -> int:
    """The last end of a word before `position`, or 0."""
    reach = _WINDOW_CHARACTERS
    while position > 0:
        start = max(position - reach, 0)
        if ends := [match.start() for match in _WORD_END.finditer(text, start, position)]:
            return ends[-1]
        position, reach = start, 2 * reach
    return 0


def _recover_text(tokenizer: Tokenizer, tokens: tuple[int, ...]) -> str:
    """The text of the last few tokens. What they only spell stays plain."""
    controls, opening = tokenizer.controls.texts, tokenizer.opening
    body = len(opening) if tokens[: len(opening)] == opening else 0
    start = len(tokens)
    while start > max(len(tokens) - _WINDOW_TOKENS, body) and tokens[start - 1] not in controls:
        start -= 1
    text = tokenizer.decode(tokens[start:]) if start == body else tokenizer.show(tokens[start:])
    if "\ufffd" in text:  # A broken character would not give its tokens back.
        return plain(text.rpartition("\ufffd")[2])
    before = controls.get(tokens[start - 1], "") if start > body else ""
    return concatenate(before, plain(text))


def _start_of_ending(
    tokenizer: Tokenizer, tokens: tuple[int, ...], ending: tuple[int, ...]
) -> int | None:
    """The index from which `tokens` spell the same bytes as `ending`, if there is one."""
    wanted = b"".join(map(tokenizer.token_bytes, ending))
    start, spelled = len(tokens), b""
    while start and len(spelled) < len(wanted):
        start -= 1
        spelled = tokenizer.token_bytes(tokens[start]) + spelled
    return start if spelled == wanted else None
