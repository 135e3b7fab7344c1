"""The messages of `kvgrove chat`, their prompt, and the session file that keeps both."""

import contextlib
import json
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from kvgrove import Context, Engine, frontend, plain
from kvgrove.calls.chat import default_reserve, dropped_messages
from kvgrove.chat.overflow import kept_messages, system_count
from kvgrove.cli.replies import has_chat_template
from kvgrove.cli.status import note
from kvgrove.errors import ContextOverflow, InvalidRequest, StateError
from kvgrove.state_file.file import open_state, read_notes

Messages = list[dict[str, str]]

# A model without a chat template continues a plain transcript, and would play both parts.
TRANSCRIPT_STOPS = ["\nUser:", "\nAssistant:"]


class SavedChat(NamedTuple):
    """What a session file says of its chat."""

    messages: Messages
    today: date  # The date that its template got.


class Prompter:
    """Makes the prompts of one chat, without the oldest turns once the context is full."""

    def __init__(self, engine: Engine, template: Mapping[str, Any], max_tokens: int | None) -> None:
        self._engine, self._template = engine, template
        size = engine.context_size
        self._reserve = max(min(max_tokens or size, size // 4), default_reserve(size))

    def prompt(self, messages: Messages, *, open_reply: bool) -> tuple[Context, int]:
        """The prompt, and how many of the messages it leaves out."""
        if not has_chat_template(self._engine):
            return self._transcript(messages, open_reply)
        given = self._engine, messages, self._template
        keywords: dict[str, Any] = {"add_generation_prompt": open_reply, "overflow": "drop"}
        try:
            context = frontend.chat(*given, reserve=self._reserve, **keywords)
        except ContextOverflow:  # A long message still gets a reply, in the room that is left.
            context = frontend.chat(*given, **keywords)
        return context, dropped_messages(context)

    def _transcript(self, messages: Messages, open_reply: bool) -> tuple[Context, int]:
        engine, limit = self._engine, self._engine.context_size - self._reserve
        lines = [f"{each['role'].title()}: {each['content'].strip()}\n" for each in messages]

        def context(kept: list[int]) -> Context:
            text = "".join(lines[index] for index in kept) + "Assistant:" * open_reply
            return engine.context(plain(text), prefill=False)

        sizes = [len(engine.tokenize(plain(line))) for line in lines]
        room = limit - sum(sizes[: system_count(messages)])
        kept = kept_messages(messages, sizes, room, lambda kept: len(context(kept)) <= limit)
        return context(kept), len(messages) - len(kept)


def read_session(path: Path, system: str | None) -> SavedChat | None:
    """Read a session's chat. None if it is yet to be written; any other file is refused."""
    if not path.parent.is_dir():
        raise InvalidRequest(f"There is no folder {path.parent}. Create it first.")
    if not path.exists():
        return None
    notes, messages, today = read_notes(path), None, date.today()
    with contextlib.suppress(ValueError, RecursionError):
        today = date.fromisoformat(notes.get("today", str(today)))
        messages = json.loads(notes.get("messages", "null"))
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise StateError(f"{path} holds saved state, but no chat. Name another file.")
    if system is not None and messages[:1] != [{"role": "system", "content": system}]:
        raise InvalidRequest(
            f"{path} was begun with another system message. Leave --system out, or name a new file."
        )
    return SavedChat(messages, today)


def restore_session(path: Path, engine: Engine) -> None:
    """Put a session's state into the cache, unless it is of no use to this engine."""
    try:
        engine.restore(path)
    except (StateError, ContextOverflow):
        with open_state(path) as file:
            file.verify()  # A damaged file is refused, so that it is not overwritten.
        note(f"{path} is from another model or a larger context. Going on from its messages.")


def write_session(path: Path, context: Context, chat: SavedChat) -> None:
    """Save a chat with its prompt's state, so that the next run computes none of it again."""
    notes = {"messages": json.dumps(chat.messages), "today": str(chat.today)}
    frontend.save_with_notes(context, path, **notes)


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )
