"""Adds text to tokens. The result is that of tokenizing the whole, but only the end is read.

The end of the text is tokenized twice, without and with the addition. Where the two results
part, the new tokens replace the old. That needs no knowledge of the tokenizer's rules: whatever
it does to the start of a text, it does to both.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kvgrove.cache.tree import shared_length
from kvgrove.text.marked import Marked, concatenate
from kvgrove.text.tokenizer import LONG_TEXT, Tokenizer, check_text

_WINDOW_CHARACTERS = 32
_WINDOW_TOKENS = 24
# A window's tokens count as the true ones if this many, before the first that changes, agree.
_OVERLAP = 3
_MOST_DEFERRED = 32  # Additions that wait for one long text. Each is a level of recursion.
# Pre-tokenizers start afresh at the end of a word, so digits and spaces are grouped after it
# as they are in the whole text. An apostrophe may continue a word.
_WORD_END = re.compile(r"(?<=[^\W_])[\s!-&(-/:-@\[-`{-~\u3001\u3002\uff0c]")


@dataclass(slots=True)
class Transcript:
    """Tokens, with as much as is known of the text that they came from. It never changes.

    Decoding cannot stand in for that text: tokenizers drop and normalize characters.
    A long text is tokenized when `tokens` is first read, so `check_fits` can refuse it before.
    """

    tokens: tuple[int, ...]
    text: str | None = None  # That of the last tokens. None if they came as ids.
    typed: bool = False  # Whether tokenizing `text` gives all of the tokens.
    framed: bool = False  # Whether that was with `add_special_tokens`.

    @classmethod
    def of_text(cls, tokenizer: Tokenizer, text: str, *, framed: bool = True) -> Transcript:
        if len(text) < LONG_TEXT:
            return _typed(tokenizer, text, framed)
        check_text(text)
        return _Deferred(tokenizer, text, lambda: _typed(tokenizer, text, framed))

    def check_fits(
        self, context_size: int, subject: str = "The prompt", remedy: str = "Shorten it."
    ) -> None:
        """As `Tokenizer.check_fits`, for text that is not tokenized yet."""

    def add_ids(self, ids: Sequence[int]) -> Transcript:
        return Transcript((*self.tokens, *ids)) if ids else self

    def add_text(self, tokenizer: Tokenizer, text: str) -> Transcript:
        check_text(text)
        if not text:
            return self
        if len(text) < LONG_TEXT:
            return self._add_now(tokenizer, text)
        return _Deferred(tokenizer, text, lambda: self._add_now(tokenizer, text))

    def _add_now(self, tokenizer: Tokenizer, text: str) -> Transcript:
        if self.typed and self.text is not None:
            return self._add_to_typed(tokenizer, self.text, text)
        if self.tokens in ((), tokenizer.opening):
            return _typed(tokenizer, text, framed=True)
        return self._add_to_ids(tokenizer, text)

    def _add_to_typed(self, tokenizer: Tokenizer, source: str, text: str) -> Transcript:
        closing = tokenizer.closing if self.framed else ()
        for window in _windows(tokenizer, source):
            old, new, kept = _compare(tokenizer, window, text)
            ending = old[kept - _OVERLAP :] + closing
            if kept >= _OVERLAP and self.tokens[-len(ending) :] == ending:
                ids = (
                    self.tokens[: len(self.tokens) - len(ending) + _OVERLAP] + new[kept:] + closing
                )
                return Transcript(ids, concatenate(source, text), typed=True, framed=self.framed)
        return _typed(tokenizer, concatenate(source, text), self.framed)

    def _add_to_ids(self, tokenizer: Tokenizer, text: str) -> Transcript:
        """Add text after ids. They need not be the tokenizer's own choice, so few are changed."""
        if self.text is None:
            window = _recover_text(tokenizer, self.tokens)
        else:
            window = next(_windows(tokenizer, self.text), "") or self.text
        old, new, kept = _compare(tokenizer, window, text)
        # From the first change, go back to where both tokenizations have a boundary.
        for cut in range(kept, -1, -1) if old else ():
            count = _count_spelling(tokenizer, self.tokens, old[cut:])
            if count is not None:
                ids = self.tokens[: len(self.tokens) - count] + new[cut:]
                return Transcript(ids, concatenate(window, text))
        return self.add_ids(tokenizer.encode_continuation(text))


class _Deferred(Transcript):
    """A transcript that ends in a long text, and whose fields are made when one is first read."""

    def __init__(
        self, tokenizer: Tokenizer, ending: str, make: Callable[[], Transcript], depth: int = 0
    ) -> None:
        self._tokenizer, self._ending, self._depth = tokenizer, ending, depth
        self._make: Callable[[], Transcript] | None = make

    def __getattr__(self, name: str) -> object:
        if name not in Transcript.__slots__:
            raise AttributeError(name)
        if (make := self._make) is not None:
            made = make()
            Transcript.__init__(self, made.tokens, made.text, made.typed, made.framed)
            self._make = None  # Last, for other threads. It frees the transcripts before this.
        return object.__getattribute__(self, name)

    def check_fits(
        self, context_size: int, subject: str = "The prompt", remedy: str = "Shorten it."
    ) -> None:
        if self._make is not None:
            self._tokenizer.check_fits(self._ending, context_size, subject, remedy)

    def add_text(self, tokenizer: Tokenizer, text: str) -> Transcript:
        if self._make is None or self._depth == _MOST_DEFERRED or not text:
            return super().add_text(tokenizer, text)
        check_text(text)
        ending = concatenate(self._ending, text)
        return _Deferred(tokenizer, ending, lambda: self._add_now(tokenizer, text), self._depth + 1)


def _typed(tokenizer: Tokenizer, text: str, framed: bool) -> Transcript:
    return Transcript(tuple(tokenizer.encode(text, framed)), text, typed=True, framed=framed)


def _compare(
    tokenizer: Tokenizer, window: str, text: str
) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The tokens of `window` without and with `text`, and how many they share."""
    old = tuple(tokenizer.encode(window, add_special_tokens=False))
    new = tuple(tokenizer.encode(concatenate(window, text), add_special_tokens=False))
    return old, new, shared_length(old, new)


def _windows(tokenizer: Tokenizer, source: str) -> Iterator[str]:
    """Ever longer endings of `source`, each from the end of a word."""
    least = _WINDOW_CHARACTERS + tokenizer.controls.longest
    while 2 * least < len(source):
        text = source[-2 * least :]
        if ends := [match.start() for match in _WORD_END.finditer(text, 0, least)]:
            yield text[ends[-1] :]
        least *= 2


def _recover_text(tokenizer: Tokenizer, ids: tuple[int, ...]) -> str:
    """The text of the last few tokens. A control token spelled by other tokens is plain."""
    controls, opening = tokenizer.controls.texts, tokenizer.opening
    tokens = ids[-_WINDOW_TOKENS:]
    is_all = len(tokens) == len(ids)
    if is_all and tokens[: len(opening)] == opening:
        tokens = tokens[len(opening) :]
    start = len(tokens)
    while start and tokens[start - 1] not in controls:
        start -= 1
    text = tokenizer.decode(tokens) if is_all and not start else tokenizer.show(tokens[start:])
    if "\ufffd" in text:  # A broken character would not give its tokens back.
        return Marked.whole(text.rpartition("\ufffd")[2])
    return concatenate(controls[tokens[start - 1]] if start else "", Marked.whole(text))


def _count_spelling(
    tokenizer: Tokenizer, ids: tuple[int, ...], ending: tuple[int, ...]
) -> int | None:
    """How many of the last `ids` spell the same bytes as `ending`, if some do."""
    wanted = b"".join(map(tokenizer.token_bytes, ending))
    count, spelled = 0, b""
    for token in reversed(ids[max(len(ids) - len(wanted), 0) :]):
        if len(spelled) < len(wanted):
            count, spelled = count + 1, tokenizer.token_bytes(token) + spelled
    return count if spelled == wanted else None
