"""Finding a model's formats, by having its chat template write a thought and some calls."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from kvgrove.chat.replies.calls import Call, read_block
from kvgrove.chat.replies.cursor import Cursor, Malformed, read_whole
from kvgrove.chat.replies.formats import (
    FAMILIES,
    JSON,
    THINKING,
    UNWRITTEN,
    CallFormat,
    Thinking,
)
from kvgrove.chat.replies.tools import read_tools
from kvgrove.errors import Error
from kvgrove.text.tokenizer import Tokenizer

_TYPES = {"a": "string", "b": "boolean", "c": "integer"}
_DESCRIPTION = "Shows the format."
_FUNCTION = {
    "name": "probe",
    "description": _DESCRIPTION,
    "parameters": {
        "type": "object",
        "properties": {key: {"type": kind, "description": key} for key, kind in _TYPES.items()},
        "required": ["a"],
    },
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_QUESTION = {"role": "user", "content": "Zqa"}
_FIRST = Call("probe", {"a": "Zqb", "b": True, "c": None}, "call00001")
_SECOND = Call("probe", {"a": "Zqc"}, "call00002")
_RESULT = {"role": "tool", "tool_call_id": _FIRST.id, "name": "probe", "content": "Zqd"}
_THOUGHT, _ANSWER = "Zqe", "Zqf"


@dataclass(frozen=True)
class Template:
    """A chat template, and what it does with thinking and calls. Each answer is found once."""

    source: str
    names: tuple[tuple[str, str], ...]  # The special tokens, by the names that templates use.
    added_tokens: frozenset[str]

    @cached_property
    def thinking(self) -> Thinking | None:
        """How the model marks its thinking, if the template or the vocabulary shows that."""
        for known in (self.source, self.added_tokens):
            for form in THINKING:
                if form.opening.strip() in known or form.closing.strip() in known:
                    return form
        return None

    @cached_property
    def thinking_key(self) -> str | None:
        """The key of a message under which the template looks for its thinking."""
        for key in ("reasoning_content", "thinking", "reasoning"):
            if any(_THOUGHT in self._reply(*calls, **{key: _THOUGHT}) for calls in ([_FIRST], [])):
                return key
        # Some write it only when a keyword turns thinking on.
        return "reasoning_content" if "reasoning_content" in self.source else None

    @cached_property
    def writes_space(self) -> bool:
        """Whether the template itself puts a space before the assistant's words."""
        return self._reply(content=_ANSWER).startswith(f" {_ANSWER}")

    @cached_property
    def lists_tools(self) -> bool:
        return _DESCRIPTION in self._render([_QUESTION], opens_reply=True)

    @cached_property
    def writes_calls(self) -> bool:
        # A template that fails on our call may still take one in a shape of its own.
        written = self._reply(_FIRST)
        return _FIRST.name in written if written else "tool_calls" in self.source

    @cached_property
    def writes_several_calls(self) -> bool:
        return _SECOND.arguments["a"] in self._reply(_FIRST, _SECOND)

    @cached_property
    def takes_all_parts(self) -> bool:
        """Whether one message may have thinking, content and a call."""
        return bool(self._reply(_FIRST, content=_ANSWER, **{self.thinking_key or "_": _THOUGHT}))

    @cached_property
    def takes_any_id(self) -> bool:
        """Mistral's templates refuse an id that has not 9 characters."""
        return bool(self._reply(_FIRST._replace(id="call_0")))

    @cached_property
    def writes_results(self) -> bool:
        messages = [_QUESTION, {"role": "assistant", "content": _ANSWER}, _RESULT]
        return _RESULT["content"] in self._render(messages, opens_reply=True)

    @cached_property
    def forms(self) -> tuple[CallFormat, ...]:
        """The formats of the model's calls, with the template's own first. Empty if unknown."""
        if not self.writes_calls:
            for sign, forms in UNWRITTEN if self.lists_tools else ():
                if sign in self.source or sign in self.added_tokens:
                    return forms
            return ()
        written = self._reply(_FIRST)
        for family in FAMILIES:
            # Formats that differ only in their white space read each other's calls.
            for form in sorted(family, key=lambda form: form.notation.key[1] not in written):
                if (block := _find_block(written, form)) is not None:
                    own = _as_written(form, block, self._reply(_FIRST, _SECOND))
                    others = (other for other in family if other is not form)
                    if form.is_object and not form.tag:  # They differ only in their opening.
                        others = (replace(other, call=own.call) for other in others)
                    return (own, *others)
        return ()

    def _reply(self, *calls: Call, **fields: str) -> str:
        """What the template writes for an assistant's message. Empty if it fails."""
        message: dict[str, Any] = {"role": "assistant", "content": "", **fields}
        if calls:
            message["tool_calls"] = [call.as_dict() for call in calls]
        asked, answered = (
            self._render(messages, opens_reply=len(messages) == 1).rpartition(_QUESTION["content"])
            for messages in ([_QUESTION], [_QUESTION, message])
        )
        return answered[2].removeprefix(asked[2]) or " " * bool(answered[1])

    def _render(self, messages: list[Any], *, opens_reply: bool) -> str:
        from kvgrove.chat.sandbox import run_template  # Importing jinja2 takes a tenth of a second.

        variables = {"messages": messages, "tools": _TOOLS, "add_generation_prompt": opens_reply}
        try:
            return run_template(self.source, {**dict(self.names), "documents": None, **variables})
        except Error:
            return ""


_template: Callable[..., Template] = lru_cache(maxsize=16)(Template)


def template_of(tokenizer: Tokenizer, source: str) -> Template:
    return _template(source, tuple(tokenizer.names.items()), tokenizer.controls.added)


def _find_block(written: str, form: CallFormat) -> str | None:
    """The part of `written` that is the trial call in this format, if there is one."""
    start = written.find(form.tag) if form.tag else 0
    if start >= 0:
        cursor = Cursor(written, ended=True)
        cursor.position = start + len(form.tag)
        with contextlib.suppress(Malformed):
            calls, _ = read_whole(read_block(cursor, form, read_tools(_TOOLS, None)))
            is_list = written[start + len(form.tag) :].lstrip().startswith("[")
            if calls[0][:2] == _FIRST[:2] and is_list == form.opening.endswith("["):
                return written[start : cursor.position]
    return None


def _as_written(form: CallFormat, block: str, two_calls: str) -> CallFormat:
    """`form` with the white space and the spellings of `block`, which holds the trial call."""
    notation, closing = form.notation, form.closing.strip()
    if notation is not JSON:
        true, false = ("True", "False") if "True" in block else ("true", "false")
        constants = (true, false, "None" if "None" in block else "null")
        quote = '"' if '="' in block and notation.escapes else notation.quote
        form = replace(form, notation=replace(notation, constants=constants, quote=quote))
    if '"parameters"' in block:
        form = replace(form, call=form.call.replace('"arguments"', '"parameters"'))
    if form.separator is None and closing and block.endswith(closing):
        inside = block[len(form.tag) : -len(closing)]
        gap = re.search(rf"{re.escape(closing)}(\s*){re.escape(form.tag)}", two_calls)
        form = replace(
            form,
            opening=form.tag + inside[: len(inside) - len(inside.lstrip())],
            closing=inside[len(inside.rstrip()) :] + closing,
            between=gap[1] if gap else form.between,
        )
    return form
