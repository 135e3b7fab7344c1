"""A chat's messages as a context."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvgrove.calls.context import Context, Prompt, check_scope
from kvgrove.chat.conversation import Conversation
from kvgrove.chat.render import Message
from kvgrove.chat.replies.tools import ToolChoice
from kvgrove.runtime.instance import Instance
from kvgrove.text.joins import Transcript


def open_chat(
    instance: Instance,
    messages: Sequence[Message],
    template_keywords: Mapping[str, Any],
    *,
    scope: str | None = None,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool = False,
    choice: ToolChoice | None = None,
) -> Context:
    """Render messages, for a reply that is read as thinking, content and calls.

    Unless `add_generation_prompt` says, a reply is opened or continued.
    """
    instance.check_open()
    check_scope(scope)
    if add_generation_prompt is None:
        add_generation_prompt = not continue_final_message
    chat = Conversation(
        instance.tokenizer,
        messages,
        template_keywords,
        opens=add_generation_prompt,
        continues=continue_final_message,
        choice=choice,
    )
    transcript = Transcript.of_text(instance.tokenizer, chat.text, framed=False)
    return Context(instance, Prompt(transcript, scope, chat))


def chat_context(
    instance: Instance, messages: Sequence[Message], keywords: Mapping[str, Any], **options: Any
) -> Context:
    """`open_chat`, for mere text: a grammar holds from the very next token."""
    chat = open_chat(instance, messages, keywords, **options)
    return Context(instance, chat._prompt._replace(chat=None))
