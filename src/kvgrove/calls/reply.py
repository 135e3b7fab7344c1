"""`Reply`: a finished generation."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from functools import cache, cached_property
from typing import Any, Literal

from kvgrove.calls.context import Context
from kvgrove.chat.conversation import Conversation
from kvgrove.chat.replies.parts import Part, as_message
from kvgrove.chat.replies.reader import read_reply
from kvgrove.errors import Error


@dataclass
class Reply:
    """What a generation gave: the new part, without the stop.

    Logprobs are the model's own, before temperature, penalties and constraints. The lists that
    were not asked for are None.
    """

    text: str
    tokens: list[int]
    logprobs: list[float] = field(repr=False)
    finish_reason: Literal["stop", "length", "cancelled"]
    stopped_by: str | int | None
    prompt_tokens: int
    cached_tokens: int  # Prompt tokens that were not computed for this call.
    dropped_tokens: int  # By a sliding window.
    top_logprobs: list[dict[int, float]] | None = field(repr=False)
    prompt_logprobs: list[float] | None = field(repr=False)  # From the second token on.
    prompt_top_logprobs: list[dict[int, float]] | None = field(repr=False)
    make_context: InitVar[Callable[[], Context]]

    def __post_init__(self, make_context: Callable[[], Context]) -> None:
        self._context = _LazyContext(make_context)
        self._chat: Conversation | None = None  # The chat that it answers.
        self._message: dict[str, Any] | None = None
        self._schema: Any = None  # A pydantic class, or `dict` for any other schema.

    @property
    def context(self) -> Context:
        """The prompt and the reply, ready to extend."""
        return self._context.get()

    @property  # Before Python 3.12, a cached_property would hold one lock for all replies.
    def message(self) -> dict[str, Any]:
        """The reply as the assistant's next message: its content, its thinking and its calls.

        Keys that would be empty are left out. After a prompt that `chat` did not make, all is
        content.
        """
        if self._message is None:
            self._message = as_message(self._parts())
        return self._message

    @cached_property
    def parsed(self) -> Any:
        """The value of a reply under `json_schema`: an instance, if that was a pydantic class.

        It is None if there was no schema, or the reply was cut short or is a call.
        """
        if self._schema is None or self.finish_reason != "stop":
            return None
        content = self.message.get("content", "")
        try:
            value = json.loads(content)
        except ValueError:  # A stop string ended it early.
            return None
        return value if self._schema is dict else self._schema.model_validate_json(content)

    def _parts(self) -> list[Part]:
        if self._chat is None:
            return [Part("content", self.text)]
        cut, ending = self.finish_reason != "stop", self._chat.ending(self.stopped_by)
        return read_reply(self._chat.turn, self.text, cut=cut, ending=ending)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle keeps the message, since reading one needs the model's tokenizer."""
        return self.__dict__ | {"_message": self.message, "_chat": None}


def thinking_tokens(reply: Reply) -> int:
    """How many of a reply's tokens are thinking, with the tags around it."""
    if reply._chat is None or "reasoning_content" not in reply.message:
        return 0
    return reply._chat.thinking_tokens(reply.tokens)


class _LazyContext:
    """A reply's context. It needs the engine, so a copy shares it and a pickle leaves it."""

    def __init__(self, make: Callable[[], Context] | None = None) -> None:
        self._make = None if make is None else cache(make)

    def get(self) -> Context:
        if self._make is None:
            raise Error("A reply that was pickled has no context. Add its tokens to the prompt's.")
        return self._make()

    def __deepcopy__(self, memo: object) -> _LazyContext:
        return self

    def __reduce__(self) -> tuple[type[_LazyContext], tuple[()]]:
        return _LazyContext, ()
