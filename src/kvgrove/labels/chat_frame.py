"""The text that a model's chat template puts around a question and before its answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvgrove.calls.chat import chat_context, open_chat
from kvgrove.calls.context import Context
from kvgrove.errors import InvalidRequest
from kvgrove.runtime.instance import Instance

NO_THINKING = {"enable_thinking": False, "thinking": False}

# These stand in for the messages while the template runs.
_QUESTION, _ANSWER = "kvgrove-question", "kvgrove-answer"
_USER = {"role": "user", "content": _QUESTION}
_ASSISTANT = {"role": "assistant", "content": _ANSWER}


@dataclass
class ChatFrame:
    """A model's chat template, run once with thinking off. A model without one gets plain text."""

    instance: Instance

    @cached_property
    def is_chat(self) -> bool:
        return bool(self.instance.tokenizer.chat_templates)

    @cached_property
    def before(self) -> str:
        """The text before the user's message."""
        return self._render([_USER]).partition(_QUESTION)[0] if self.is_chat else ""

    @cached_property
    def after(self) -> str:
        """The text from the end of the user's message to the first word of the answer."""
        if not self.is_chat:
            return "\n"
        return self._opened if self.answer_follows_generation_prompt else self._continued

    @cached_property
    def answer_follows_generation_prompt(self) -> bool:
        """Whether the model expects an answer right after the template's generation prompt.

        That prompt may hold more than a past reply begins with, such as an empty thought. But it
        is of no use if it leaves thinking open, or stops short of the answer's channel.
        """
        chat = open_chat(self.instance, [_USER], NO_THINKING)._prompt.chat
        assert chat is not None
        return chat.turn.stage != "thinking" and self._opened.startswith(self._continued)

    def joint(self, context: Context) -> str:
        """Return the text that leads from the end of `context` into a message of the user."""
        if not self.is_chat:
            return "\n\n"
        text = context.text
        user_end = self._render([_USER], add_generation_prompt=False).rpartition(_QUESTION)[2]
        history = self._render([_USER, _ASSISTANT, _USER])
        between = history.partition(_ANSWER)[2].rpartition(_QUESTION)[0]
        user_start = between.removeprefix(user_end)
        skipped = len(self.before) if text.startswith(self.before) else 0
        ended = text.rfind(user_end.strip(), skipped) if user_end.strip() else -1
        if ended < 0 or text.rfind(user_start) > ended:  # A document, or a message that is open.
            return "\n\n"
        return user_start if text.endswith(user_end) else between

    @cached_property
    def _opened(self) -> str:
        return self._render([_USER]).rpartition(_QUESTION)[2]

    @cached_property
    def _continued(self) -> str:
        text = self._render([_USER, _ASSISTANT], continue_final_message=True)
        return text.rpartition(_QUESTION)[2].removesuffix(_ANSWER)

    def _render(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        chat = chat_context(self.instance, messages, NO_THINKING, **options)
        if _QUESTION not in (text := chat._prompt.transcript.text or ""):
            raise InvalidRequest("The model's chat template leaves out the user's message.")
        return text
