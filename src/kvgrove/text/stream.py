"""Generated tokens to text: whole characters only, and no part of a stop string."""

import codecs
from collections import deque
from collections.abc import Sequence

from kvgrove.text.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # In bytes, so also in tokens.


class TextStream:
    """The text of one reply, released as soon as no later token can take it back.

    `safe_tokens` counts the pushed tokens whose text is wholly released. After a stop,
    `remainder` is the released text past them: the start of the token that held the stop.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt_tokens: Sequence[int], stop: Sequence[str]
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._stop = stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # A prompt of ids may end inside a character, which the reply then completes.
        self._decoder.decode(b"".join(map(self._token_bytes, prompt_tokens[-_LONGEST_CHARACTER:])))
        self._pieces: list[str] = []
        self._held = ""
        self._released = 0  # In characters.
        self._pushed = 0
        self._ends: deque[tuple[int, int]] = deque()  # (tokens, characters), not yet released.
        self._safe_characters = 0
        self.safe_tokens = 0
        self.stopped_by: str | None = None

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def remainder(self) -> str:
        return self.text[self._safe_characters :]

    def push(self, token: int) -> str:
        """Take one token, and return the text that has become safe."""
        if self.stopped_by is not None:
            return ""
        self._pushed += 1
        return self._take(self._decoder.decode(self._token_bytes(token)), last=False)

    def flush(self) -> str:
        """End the reply, and return what was held back. A cut character becomes U+FFFD."""
        if self.stopped_by is not None or not self._pushed:
            return ""
        return self._take(self._decoder.decode(b"", final=True), last=True)

    def _take(self, text: str, *, last: bool) -> str:
        self._held += text
        if not self._decoder.getstate()[0]:
            self._ends.append((self._pushed, self._released + len(self._held)))
        hits = [(self._held.find(s), len(s), s) for s in self._stop if s in self._held]
        if hits:
            position, _, self.stopped_by = min(hits)
            return self._release(position)
        return self._release(len(self._held) if last else self._first_possible_stop())

    def _first_possible_stop(self) -> int:
        held = self._held
        first = len(held)
        for stop in self._stop:
            position = held.find(stop[0], max(len(held) - len(stop), 0), first)
            while position >= 0 and not stop.startswith(held[position:]):
                position = held.find(stop[0], position + 1, first)
            if position >= 0:
                first = position
        return first

    def _release(self, count: int) -> str:
        piece, self._held = self._held[:count], self._held[count:]
        self._pieces.append(piece)
        self._released += count
        while self._ends and self._ends[0][1] <= self._released:
            self.safe_tokens, self._safe_characters = self._ends.popleft()
        return piece
