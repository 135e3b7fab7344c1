"""A chat's messages as a context."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from kvgrove import checks
from kvgrove.calls.context import Context, Prompt, check_scope
from kvgrove.chat.conversation import Conversation
from kvgrove.chat.replies.tools import ToolChoice
from kvgrove.errors import ContextOverflow
from kvgrove.runtime.instance import Instance
from kvgrove.text.joins import Transcript

# The date that templates get where a result must be the same on every day.
FIXED_DATE = date(2026, 1, 1)

_DEFAULT_RESERVE = 512


def open_chat(
    instance: Instance,
    messages: Sequence[Mapping[str, Any]],
    template_keywords: Mapping[str, Any],
    *,
    scope: str | None = None,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool = False,
    overflow: str = "error",
    reserve: int | None = None,
    choice: ToolChoice | None = None,
    default_date: date | None = None,
) -> Context:
    """Render messages, for a reply that is read as thinking, content and calls.

    Unless `add_generation_prompt` says, a reply is opened or continued. The template gets the
    engine's `today`, or else `default_date`, or else the present.
    """
    instance.check_open()
    check_scope(scope)
    if add_generation_prompt is None:
        add_generation_prompt = not continue_final_message
    drops = checks.choice("overflow", overflow, ("error", "drop")) == "drop"
    size = instance.context_size
    if reserve is not None:
        reserve = checks.whole_number("reserve", reserve, 0, size - 1)
    limit = size - (default_reserve(size) if reserve is None else reserve)
    chat = Conversation(
        instance.tokenizer,
        messages,
        template_keywords,
        opens=add_generation_prompt,
        continues=continue_final_message,
        choice=choice,
        today=instance.today or default_date,
        drop_to=limit if drops else None,
    )
    transcript = Transcript.of_text(instance.tokenizer, chat.text, framed=False)
    if drops or reserve is not None:
        subject = "Without its earlier turns, the chat" if drops else "The chat"
        _check_room(transcript, size, reserve or 0, subject)
    return Context(instance, Prompt(transcript, scope, chat))


def chat_context(
    instance: Instance,
    messages: Sequence[Mapping[str, Any]],
    keywords: Mapping[str, Any],
    **options: Any,
) -> Context:
    """`open_chat` for labels: the date is fixed, and a grammar holds from the very next token."""
    chat = open_chat(instance, messages, keywords, default_date=FIXED_DATE, **options)
    return Context(instance, chat._prompt._replace(chat=None))


def default_reserve(context_size: int) -> int:
    """The tokens that a chat which drops turns leaves free for its reply."""
    return min(_DEFAULT_RESERVE, context_size // 4)


def dropped_messages(context: Context) -> int:
    """How many messages were dropped from the chat that made this context."""
    chat = context._prompt.chat
    return 0 if chat is None else chat.dropped_messages


def _check_room(transcript: Transcript, context_size: int, reserve: int, subject: str) -> None:
    transcript.check_fits(context_size, subject)
    if len(transcript.tokens) + reserve > context_size:
        beside = f" and {reserve} are reserved for the reply" * bool(reserve)
        raise ContextOverflow(
            f"{subject} has {len(transcript.tokens)} tokens{beside}, but context_size is "
            f"{context_size}. Shorten it."
        )
