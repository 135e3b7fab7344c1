"""A chat that has been rendered, and what follows from it for its reply and for the cache."""

import json
from collections.abc import Mapping, Sequence, Sized
from datetime import date
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any, Literal

from kvgrove.cache.tree import shared_length
from kvgrove.chat.messages import Message, calls_of
from kvgrove.chat.overflow import kept_messages
from kvgrove.chat.render import Renderer
from kvgrove.chat.replies.formats import BARE, THINK, CallFormat, Thinking
from kvgrove.chat.replies.tools import ToolChoice
from kvgrove.chat.replies.turn import Turn
from kvgrove.chat.template import ChatTemplate
from kvgrove.chat.time_limit import check_time, time_limit
from kvgrove.errors import Error, InvalidRequest
from kvgrove.text.tokenizer import Tokenizer

_NEAR = 4  # In tokens: a tag or a word that is cut in two is tokenized otherwise.


class Conversation:
    """Messages and their prompt.

    `choice` is given for a client of the server. With `drop_to`, the oldest turns are dropped
    until the prompt has at most so many tokens, if that is possible.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Mapping[str, Any]],
        keywords: Mapping[str, Any],
        *,
        opens: bool,
        continues: bool,
        choice: ToolChoice | None = None,
        today: date | None = None,
        drop_to: int | None = None,
    ) -> None:
        self._tokenizer, self._keywords, self._choice = tokenizer, dict(keywords), choice
        self._opens, self._continues = opens, continues
        with time_limit(len(messages) if isinstance(messages, Sized) else 0):
            self._renderer = renderer = Renderer(tokenizer, messages, keywords, choice, today)
            self._template, self.tools = renderer.template, renderer.tools
            self._kept = range(len(messages)) if drop_to is None else self._drop(drop_to)
            self.text = renderer.render(self._kept, opens=opens, continues=continues)
            renderer.prove(self._kept, opens=opens)
        self.dropped_messages = len(messages) - len(self._kept)
        self._preamble: str | None = None

    @cached_property
    def turn(self) -> Turn:
        """What the reader and the grammar of the reply need to know."""
        template, choice = self._template, self._choice
        declared = self._tokenizer.response_template
        forms = template.forms if self.tools else ()
        thinking = template.thinking
        if declared is not None:
            from kvgrove.chat.replies.declared import call_formats, thinking_tags

            forms = forms or (call_formats(declared) if self.tools else ())
            thinking = thinking_tags(declared, thinking)
        if choice is not None and self.tools and not forms:
            forms, declared = self._without_format(choice), None if choice.required else declared
        elif self.tools and self._renderer.asks_for_bare_calls:
            forms = (BARE,)
        # A library call's `text` holds all that is written, so it thinks under a schema only if
        # the caller asks for that.
        is_asked = any(self._keywords.get(key) for key in ("enable_thinking", "reasoning_effort"))
        is_off = self._keywords.get("enable_thinking") is False
        return Turn(
            prompt=self.text,
            thinking=thinking or THINK,
            stage=self._stage(thinking or THINK),
            may_think=thinking is not None and not is_off and (is_asked or choice is not None),
            drops_space=not self._continues and (template.writes_space or self._hides_space()),
            tools=self.tools,
            forms=forms,
            required=choice is not None and choice.required,
            parallel=choice is None or choice.parallel,
            calls_beside_schema=bool(forms) and choice is not None,
            response_template=declared,
        )

    @property  # Before Python 3.12, a cached_property would hold one lock for all chats.
    def preamble(self) -> str:
        """The start of `text`, up to what the first message after the system's says."""
        if self._preamble is None:
            try:
                pairs = zip(self._renderer.empty_chat(1), self.text, strict=False)
                size = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            except InvalidRequest:  # The template takes only messages of a shape of its own.
                size = 0
            self._preamble = self.text[:size]
        return self._preamble

    def opening_tokens(self, tokens: Sequence[int]) -> int:
        """How many of the prompt's `tokens` spell its `preamble`."""
        size = len(self.preamble.encode())
        ends = accumulate(len(self._tokenizer.token_bytes(token)) for token in tokens)
        return sum(1 for _ in takewhile(lambda end: end <= size, ends))

    def ending(self, stopped_by: str | int | None) -> str:
        """The text of the token that ended a reply. Empty if something else did."""
        return self._tokenizer.show([stopped_by]) if isinstance(stopped_by, int) else ""

    def thinking_tokens(self, tokens: Sequence[int]) -> int:
        """How many tokens of a reply that thinks come before the end of its thinking."""
        pieces = list(map(self._tokenizer.token_bytes, tokens))
        closing = self.turn.thinking.closing.strip().encode()
        size = sum(map(len, b"".join(pieces).partition(closing)[:2]))
        return sum(end <= size for end in accumulate(map(len, pieces)))

    def why_rewritten(
        self, tokens: Sequence[int], matched: int, runs: Sequence[Sequence[int]]
    ) -> str | None:
        """What the template or the client has changed, if that ends a match of `matched` tokens.

        `runs` follow the match in the cache.
        """
        if self._is_in_date(tokens, matched):
            return (
                "The chat template writes the date here, and the cached prompt has another. "
                "Give a fixed date, with load(today=...) or --today."
            )
        indices = self._kept[: len(self._kept) - self._continues]
        messages = [self._renderer.messages[index] for index in indices]
        replies = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
        if not replies or not replies[-1]:
            return None
        try:
            before = self._renderer.render(indices[: replies[-1]], opens=True)
        except Error:
            return None
        earlier = tuple(self._tokenizer.encode(before, add_special_tokens=False))
        kept = shared_length(earlier, tuple(tokens))
        if abs(kept - matched) > _NEAR:
            return None
        tags = self._template.thinking or THINK
        *older, last = (_thought_of(messages[index], tags) for index in replies)
        if last not in self.text or any(old in before and old not in self.text for old in older):
            return "The chat template rewrites the history here: it drops earlier thinking."
        if not self.text.startswith(before):
            return "The chat template rewrites the history here, now that more messages follow."
        cached = map(self._tokenizer.show, runs)
        if not last and any(text.lstrip().startswith(tags.opening.strip()) for text in cached):
            return "The history drops the cached reply's thinking: send reasoning_content back."
        return None

    def _is_in_date(self, tokens: Sequence[int], position: int) -> bool:
        """Whether the token at `position` is a part of a date that the template wrote."""
        show = self._tokenizer.show
        for written in filter(None, list(self._renderer.dates)):
            size = len(written)
            before = show(tokens[max(position - size, 0) : position])
            after = show(tokens[position : position + size + 1])
            if written in before[max(len(before) - size + 1, 0) :] + after[: size + 1]:
                return True
        return False

    def _drop(self, limit: int) -> Sequence[int]:
        """The indices of the messages that stay, in a prompt of at most `limit` tokens."""
        renderer, tokenizer = self._renderer, self._tokenizer

        def count(text: str) -> int:
            check_time()
            is_long = tokenizer.exceeds(text, limit)
            return limit + 1 if is_long else len(tokenizer.encode(text, add_special_tokens=False))

        def fits(kept: list[int]) -> bool:
            text = renderer.render(kept, opens=self._opens, continues=self._continues)
            return count(text) <= limit

        fixed, with_turn = (count(renderer.empty_chat(turns)) for turns in (1, 2))
        frame = max((with_turn - fixed) // 2, 1)
        sizes = [frame + count(_text_of(each, self._template)) for each in renderer.messages]
        return kept_messages(renderer.messages, sizes, limit - fixed, fits)

    def _without_format(self, choice: ToolChoice) -> tuple[CallFormat, ...]:
        """The formats for a model whose calls we do not know. A forced call needs none."""
        if choice.required:
            return (BARE,)
        if self._tokenizer.response_template is not None and not choice.strict:
            return ()
        cause = "has no tool calls that we know" if self._template.lists_tools else "has no tools"
        raise InvalidRequest(
            f"the model's chat template {cause}, so a call must be forced. Set 'tool_choice' to "
            "'required' or to a function."
        )

    def _stage(self, thinking: Thinking) -> Literal["start", "thinking", "answer", "content"]:
        opening, closing = thinking.opening.strip(), thinking.closing.strip()
        begun = self._renderer.messages[-1]["content"] if self._continues else ""
        ending = self.text[-len(thinking.opening + thinking.closing) - 8 :].rstrip()
        if ending.endswith(opening) or begun.rfind(opening) > begun.rfind(closing):
            return "thinking"
        if ending.endswith(closing) and not thinking.answer:
            return "answer"
        return "content" if self._continues else "start"

    def _hides_space(self) -> bool:
        """Whether the tokenizer decodes a text without the space of its first token."""
        return not self._tokenizer.decode(self._tokenizer.encode_continuation(" a")).startswith(" ")


def _thought_of(message: Message, tags: Thinking) -> str:
    """A message's thinking, be it under its own key or still inside the content."""
    start, closed, _ = message["content"].partition(tags.closing.strip())
    inside = start.rpartition(tags.opening.strip())[2] if closed else ""
    return str(message.get("reasoning_content") or inside).strip()


def _text_of(message: Message, template: ChatTemplate) -> str:
    """Roughly what a template writes of a message, without its frame."""
    calls = [call["function"] for call in calls_of(message)]
    text = message["content"]
    if template.keeps_earlier_thinking:
        text = f"{message.get('reasoning_content', '')}{text}"
    elif message["role"] == "assistant":
        text = text.rpartition((template.thinking or THINK).closing.strip())[2]
    written = json.dumps(calls, ensure_ascii=False, skipkeys=True, default=str) if calls else ""
    return f"{text}{written}"
