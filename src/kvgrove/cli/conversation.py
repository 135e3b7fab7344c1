"""The messages of `kvgrove chat`, their prompt, and the session file that keeps both."""

import json
from pathlib import Path

from kvgrove import Context, Engine, plain
from kvgrove.cli.replies import has_chat_template
from kvgrove.errors import InvalidRequest, StateError
from kvgrove.frontend import save_with_notes
from kvgrove.state_file.file import read_notes

Messages = list[dict[str, str]]

# A model without a chat template continues a plain transcript, and would play both parts.
TRANSCRIPT_STOPS = ["\nUser:", "\nAssistant:"]


def as_context(engine: Engine, messages: Messages, *, open_reply: bool) -> Context:
    if has_chat_template(engine):
        return engine.chat(messages, add_generation_prompt=open_reply)
    lines = [f"{message['role'].title()}: {message['content'].strip()}\n" for message in messages]
    return engine.context(plain("".join(lines) + "Assistant:" * open_reply), prefill=False)


def read_session(path: Path, system: str | None) -> Messages | None:
    """Read a session's messages. None if it is yet to be written; any other file is refused."""
    if not path.parent.is_dir():
        raise InvalidRequest(f"There is no folder {path.parent}. Create it first.")
    if not path.exists():
        return None
    try:
        messages = json.loads(read_notes(path).get("messages", "null"))
    except (ValueError, RecursionError):
        messages = None
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise StateError(f"{path} holds saved state, but no chat. Name another file.")
    if system is not None and messages[:1] != [{"role": "system", "content": system}]:
        raise InvalidRequest(
            f"{path} was begun with another system message. Leave --system out, or name a new file."
        )
    return messages


def write_session(path: Path, engine: Engine, messages: Messages) -> None:
    """Save the messages with their state, so that the next run computes none of it again."""
    if not messages:
        path.unlink(missing_ok=True)
        return
    context = as_context(engine, messages, open_reply=False)
    # A reply that ran to the end of the context leaves no room to close its message.
    save_with_notes(context[: engine.context_size], path, messages=json.dumps(messages))


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )
