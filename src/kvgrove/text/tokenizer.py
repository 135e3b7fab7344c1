"""Turns text into tokens, and tokens into text: all at once, or as a reply is written."""

from __future__ import annotations

import codecs
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import tokenizers
from blake3 import blake3

from kvgrove.errors import ContextOverflow, InvalidRequest
from kvgrove.text.controls import Controls
from kvgrove.text.length import count_exceeds
from kvgrove.text.marked import Marked, concatenate, resolve_marks, without_marks
from kvgrove.text.thinking import ThinkingTracker

LONG_TEXT = 20_000  # Characters: some 10 ms of work.
_USUAL_TOKEN = 4  # In characters.
_LONGEST_CHARACTER = 4  # In bytes, so also in tokens.
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies write a printable byte as itself, and the others from U+0100 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    """A model's `tokenizer.json`, with its special tokens' names and its chat templates.

    It is thread-safe, and never pads or truncates, whatever the file asks for. `adjust` applies
    settings from other files. They stay out of `digest`, as they change the meaning of no id.
    """

    def __init__(
        self,
        definition: bytes,
        names: Mapping[str, str],
        chat_templates: Mapping[str, str],
        *,
        response_template: Mapping[str, Any] | None = None,
        adjust: Callable[[Any], None] = lambda _: None,
    ) -> None:
        self._backend = tokenizers.Tokenizer.from_buffer(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        if getattr(self._backend.model, "dropout", None):
            self._backend.model.dropout = None
        adjust(self._backend)
        self._bytes: dict[int, bytes] = {}
        self._whole: dict[int, str] = {}  # For streams: the tokens seen that are whole characters.
        self.digest: str = blake3(definition).hexdigest()
        self.controls = Controls(self._backend, _run)
        self.controls.add_markers(chat_templates.values())
        self.names = names  # "bos_token" and the like, for chat templates.
        self.chat_templates = chat_templates  # By name; the usual one is "default".
        self.response_template = response_template  # How replies are parsed, if the model says.
        self.bos_id: int | None = self._backend.token_to_id(names.get("bos_token", ""))
        self.eos_id: int | None = self._backend.token_to_id(names.get("eos_token", ""))
        self.opening, self.closing = self._added_around_text()

    def replace_chat_template(self, template: str) -> None:
        """Use `template` for every chat. Only for a tokenizer that is not in use yet."""
        self.chat_templates = {"default": template}
        self.controls.add_markers([template])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenize `text`. Control tokens are parsed, except in parts marked `plain`."""
        check_text(text)
        text = resolve_marks(text)
        try:
            encoding = _run(self._backend, text)
            ids: list[int] = encoding.ids
            if isinstance(text, Marked) and not self.controls.texts.keys().isdisjoint(ids):
                ids = self.controls.keep_plain(text, encoding)
        except Exception as error:  # A vocabulary without bytes or an unknown token, for one.
            raise _unreadable(error) from error
        return [*self.opening, *ids, *self.closing] if add_special_tokens else ids

    def exceeds(self, text: str, limit: int) -> bool:
        """Whether `text` is sure to have over `limit` tokens, at a cost that `limit` bounds.

        After False it may still have, but then `encode` costs about as much as for one that fits.
        """
        if len(text) < max(LONG_TEXT, _USUAL_TOKEN * limit):
            return False
        check_text(text)
        try:
            return count_exceeds(self._backend, without_marks(text), limit)
        except Exception as error:
            raise _unreadable(error) from error

    def check_fits(
        self, text: str, context_size: int, subject: str = "The prompt", remedy: str = "Shorten it."
    ) -> None:
        """Raise ContextOverflow if `text` `exceeds` the context. Check its tokens too, later."""
        if self.exceeds(text, context_size):
            raise ContextOverflow(
                f"{subject} has more than {context_size} tokens, in {len(text):,} characters, "
                f"but context_size is {context_size}. {remedy}"
            )

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenize `text` to follow other tokens: without the space that some put first."""
        for anchor in "\n0!a":
            before = self.encode(anchor, add_special_tokens=False)
            ids = self.encode(concatenate(anchor, text), add_special_tokens=False)
            if before and ids[: len(before)] == before:
                return ids[len(before) :]
        return self.encode(text, add_special_tokens=False)

    def token_starts(self, text: str) -> list[int]:
        """For each token of `encode(text)`, the character of `text` where it begins."""
        if len(without_marks(text)) < len(
            text
        ):  # It was not tokenized as it stands, so this is a guess.
            lengths = (len(self.show([token])) for token in self.encode(text)[:-1])
            return [min(start, len(text)) for start in accumulate(lengths, initial=0)]
        starts = [start for start, _ in _run(self._backend, text).offsets]
        return [0] * len(self.opening) + starts + [len(text)] * len(self.closing)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, control tokens included."""
        ids = list(ids)
        if not self._misread.keys().isdisjoint(ids):
            return self.show(ids)
        return str(self._backend.decode(ids, skip_special_tokens=False))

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
        if self.digest == other.digest and self._added_digest == other._added_digest:
            return True
        return self._vocabulary_digest == other._vocabulary_digest

    @cached_property
    def _added_digest(self) -> int:
        added = self._backend.get_added_tokens_decoder()
        return hash(frozenset((token, each.content) for token, each in added.items()))

    @cached_property
    def _misread(self) -> dict[int, bytes]:
        """Added tokens whose accented letters a byte-level decoder would take for bytes."""
        if "ByteLevel" not in self._decoder_steps:
            return {}

        def is_piece(text: str) -> bool:
            """Whether the vocabulary has it as a byte, or as bytes with white space."""
            like_bytes = len(text) == 1 or "\u0120" in text or "\u010a" in text
            return like_bytes and self._backend.model.token_to_id(text) is not None

        return {
            token: each.content.encode()
            for token, each in self._backend.get_added_tokens_decoder().items()
            if not each.content.isascii() and not is_piece(each.content)
        }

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
                return self._misread.get(token) or bytes(map(_BYTE_OF_LETTER.__getitem__, piece))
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


class TextStream:
    """The text of one reply, released as soon as no later token can take it back.

    `safe_tokens` counts the pushed tokens whose text is wholly released. After a stop,
    `remainder` is the released text past them: the start of the token that held the stop.
    With `thinking`, stop strings count only in the answer.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_tokens: Sequence[int],
        stop: Sequence[str],
        thinking: ThinkingTracker | None = None,
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._whole = tokenizer._whole
        self._stop = stop
        self._stop_starts = frozenset(text[:1] for text in stop)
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
        self._thinking = thinking  # Until the answer begins.
        self._is_idle = self.is_whole and thinking is None  # Whether a token may just pass through.

    @property
    def is_whole(self) -> bool:
        """Whether the tokens so far end between two characters."""
        return not self._decoder.getstate()[0]

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def remainder(self) -> str:
        return self.text[self._safe_characters :]

    def push(self, token: int) -> str:
        """Take one token, and return the text that has become safe."""
        piece = self._whole.get(token) if self._is_idle else None
        if piece is not None and (not self._stop or self._stop_starts.isdisjoint(piece)):
            self._pieces.append(piece)  # The short way, which nearly every token takes.
            self.safe_tokens = self._pushed = self._pushed + 1
            self._safe_characters = self._released = self._released + len(piece)
            return piece
        if self.stopped_by is not None:
            return ""
        self._pushed += 1
        text = self._decoder.decode(self._token_bytes(token))
        if self._is_idle and self.is_whole:
            self._whole[token] = text
        released = self._take(text, last=False)
        self._is_idle = self.is_whole and not (self._held or self.stopped_by or self._thinking)
        return released

    def flush(self) -> str:
        """End the reply, and return what was held back. A cut character becomes U+FFFD."""
        if self.stopped_by is not None or not self._pushed:
            return ""
        self._is_idle = False
        return self._take(self._decoder.decode(b"", final=True), last=True)

    def _take(self, text: str, *, last: bool) -> str:
        self._held += text
        if self.is_whole:
            self._ends.append((self._pushed, self._released + len(self._held)))
        if (thinking := self._thinking) is None:
            return self._take_answer(last)
        before = self._release(thinking.skip(self._held))
        if thinking.stage == "thinking":
            return before + self._release(len(self._held) * last)
        if thinking.stage != "answer" and not last:
            return before
        self._thinking = None
        return before + self._take_answer(last)

    def _take_answer(self, last: bool) -> str:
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


def _run(backend: Any, text: str) -> Any:
    if len(text) < LONG_TEXT:
        return backend.encode(text, add_special_tokens=False)
    # Only the batch call lets go of the GIL, which running replies need.
    return backend.encode_batch([text], add_special_tokens=False)[0]


def _unreadable(error: Exception) -> InvalidRequest:
    return InvalidRequest(f"The model's tokenizer cannot read this text: {error}")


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
