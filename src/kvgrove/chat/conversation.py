"""A chat that has been rendered, and what follows from it for its reply and for the cache."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

from kvgrove.cache.tree import shared_length
from kvgrove.chat.functions import describe_tools
from kvgrove.chat.render import Message, checked_messages, choose_template, render_chat
from kvgrove.chat.replies.detect import Template, template_of
from kvgrove.chat.replies.formats import BARE, THINK, CallFormat, Thinking
from kvgrove.chat.replies.tools import ToolChoice, read_tools
from kvgrove.chat.replies.turn import Turn
from kvgrove.errors import Error, InvalidRequest
from kvgrove.text.tokenizer import Tokenizer

_NEAR = 4  # In tokens: a tag or a word that is cut in two is tokenized otherwise.


class Conversation:
    """Messages and their prompt. `choice` is given for a client of the server."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Message],
        keywords: Mapping[str, Any],
        *,
        opens: bool,
        continues: bool,
        choice: ToolChoice | None = None,
    ) -> None:
        self._tokenizer, self._continues, self._choice = tokenizer, continues, choice
        self._keywords = dict(keywords)
        if "tools" in keywords:
            self._keywords["tools"] = describe_tools(keywords["tools"])
        self._messages = checked_messages(messages)
        self.tools = read_tools(self._keywords.get("tools"), choice)
        self.text = self._render(self._messages, opens=opens, continues=continues)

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

    def ending(self, stopped_by: str | int | None) -> str:
        """The text of the token that ended a reply. Empty if something else did."""
        return self._tokenizer.show([stopped_by]) if isinstance(stopped_by, int) else ""

    def thinking_tokens(self, tokens: Sequence[int]) -> int:
        """How many tokens of a reply that thinks come before the end of its thinking."""
        pieces = list(map(self._tokenizer.token_bytes, tokens))
        thought, closing, _ = b"".join(pieces).partition(
            self.turn.thinking.closing.strip().encode()
        )
        return sum(end <= len(thought + closing) for end in accumulate(map(len, pieces)))

    def why_rewritten(
        self, tokens: Sequence[int], matched: int, runs: Sequence[Sequence[int]]
    ) -> str | None:
        """How the history differs from the last turn, if that ends a match of `matched` tokens.

        `runs` follow the match in the cache.
        """
        messages = self._messages[: len(self._messages) - self._continues]
        replies = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
        if not replies or not replies[-1]:
            return None
        try:
            before = self._render(messages[: replies[-1]], opens=True, continues=False)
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

    @property
    def _template(self) -> Template:
        has_tools = bool(self._keywords.get("tools"))
        return template_of(self._tokenizer, choose_template(self._tokenizer, has_tools=has_tools))

    def _render(self, messages: Sequence[Message], *, opens: bool, continues: bool) -> str:
        return render_chat(
            self._tokenizer,
            messages,
            add_generation_prompt=opens,
            continue_final_message=continues,
            keywords=self._keywords,
            choice=self._choice,
        )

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
        begun = self._messages[-1]["content"] if self._continues else ""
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
