"""The log line for a turn that misses most of its conversation. It never quotes the chat."""

import logging
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvgrove import Context, frontend
from kvgrove.calls.chat import dropped_messages
from kvgrove.calls.explain import Match
from kvgrove.server.wire import Json
from kvgrove.text.tokenizer import Tokenizer

_REMEMBERED_CHATS = 32  # For each tenant.
_LEAST_MISS = 64  # Tokens. Fewer are not worth a line.
_DROPPED = "The chat outgrew the context, so its oldest turns were dropped."


class _Outline(NamedTuple):
    """A chat without its text: a hash stands for each part."""

    tools: int
    keywords: int
    messages: list[int]
    spoken: list[int]  # Those of the messages that are not the system's.
    tokens: int

    def overlap_with(self, earlier: "_Outline") -> int:
        """How many messages it shares with `earlier`, or 0 if it is no later turn of that chat."""
        shared = len(set(self.spoken) & set(earlier.spoken))
        if not shared or 2 * shared < len(set(earlier.spoken)):
            return 0
        goes_further = (
            len(self.spoken) > len(earlier.spoken) or earlier.spoken[-1] in self.spoken[:-1]
        )
        return shared if goes_further else 0


class MissLog:
    """Remembers each tenant's latest chats, to tell a later turn from a new conversation."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._chats: dict[str | None, deque[_Outline]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_CHATS)
        )

    def note(
        self,
        scope: str | None,
        context: Context,
        messages: Sequence[Json],
        tools: object,
        keywords: Mapping[str, object],
    ) -> None:
        """Take a chat before it is computed, and log if it misses its last turn. This blocks."""
        hashes = [hash(repr(message)) for message in messages]
        spoken = [one for one, m in zip(hashes, messages, strict=True) if m["role"] != "system"]
        chat = _Outline(hash(repr(tools)), hash(repr(keywords)), hashes, spoken, len(context))
        earlier = list(self._chats[scope])
        self._chats[scope].appendleft(chat)
        before = max(earlier, key=chat.overlap_with, default=None)
        if before is None or not chat.overlap_with(before):
            return
        _, match = frontend.explain_with(context, {})
        expected = min(before.tokens, chat.tokens)
        if expected - match.cached >= max(_LEAST_MISS, expected / 2):
            reused = self._tokenizer.show(context.tokens[: match.cached])
            index = _first_missing(messages, reused)
            logging.getLogger(__name__).warning(
                f"A turn reuses only {match.cached:,} of the {before.tokens:,} tokens of the turn "
                f"before. The match ends at message {index} ({messages[index]['role']}). "
                + (_DROPPED if dropped_messages(context) else _cause(before, chat, match))
            )


def _first_missing(messages: Sequence[Json], reused: str) -> int:
    """The index of the first message that is not whole in `reused`, the start of the prompt."""
    position = 0
    for index, message in enumerate(messages):
        for text in (message.get("reasoning_content", "").strip(), message["content"].strip()):
            if (position := reused.find(text, position)) < 0:
                return index
            position += len(text)
    return len(messages) - 1


def _cause(before: _Outline, chat: _Outline, match: Match) -> str:
    if chat.tools != before.tools:
        return "The client changed the tools."
    if chat.keywords != before.keywords:
        return "The client changed the reasoning effort or the template's keywords."
    for index, (old, new) in enumerate(zip(before.messages, chat.messages, strict=False)):
        if old != new:
            return f"The client changed, added or removed message {index}."
    if match.rewritten:
        return match.rewritten
    if match.reason == "evicted" or match.replayed:
        return "Its state was evicted. Start the server with more --memory, or with --cache-dir."
    return "The messages are the same, so the template wrote them otherwise or they were evicted."
