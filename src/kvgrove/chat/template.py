"""What a model's chat template does, found out by having it write small trial chats."""

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from kvgrove.chat.replies.calls import ToolCall, read_block
from kvgrove.chat.replies.cursor import Cursor, Malformed, read_whole
from kvgrove.chat.replies.formats import (
    FAMILIES,
    JSON,
    THINK,
    THINKING,
    UNWRITTEN,
    CallFormat,
    Thinking,
)
from kvgrove.chat.replies.tools import read_tools
from kvgrove.chat.time_limit import TemplateTimeout
from kvgrove.errors import Error, InvalidRequest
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
_FIRST = ToolCall("probe", {"a": "Zqb", "b": True, "c": None}, "call00001")
_SECOND = ToolCall("probe", {"a": "Zqc"}, "call00002")
_RESULT = {"role": "tool", "tool_call_id": _FIRST.id, "name": "probe", "content": "Zqd"}
_THOUGHT, _ANSWER = "Zqe", "Zqf"
_ANSWERED = {"role": "assistant", "content": _ANSWER}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_FIRST.as_dict()]}
_NEXT_TURN = [{"role": "assistant", "content": "Zqg"}, {"role": "user", "content": "Zqh"}]
_REMARK = "Zqi"
# It has the parts of a schema that templates pass over or fail on. Each text begins with "Zr".
_INTRICATE = {
    "type": "object",
    "properties": {
        "type": {"anyOf": [{"$ref": "#/$defs/inner"}, {"type": "null"}], "description": "Zra"},
        "Zrb": {"type": "array", "items": {"anyOf": [{"const": "Zrc"}, {"type": "integer"}]}},
        "number": {"type": "integer", "enum": [1, 2], "default": 1},
    },
    "$defs": {"inner": {"type": "object", "properties": {"Zrd": {"description": "Zre"}}}},
}


@dataclass(frozen=True)
class ChatTemplate:
    """A chat template, and what it does with thinking and calls. Each answer is found once."""

    source: str
    names: tuple[tuple[str, str], ...]  # The special tokens, by the names that templates use.
    added_tokens: frozenset[str]
    _taken: dict[tuple[str, str], bool] = field(default_factory=dict, compare=False)

    def takes(self, before: str, role: str) -> bool:
        """Whether a message of `role` is written in its place after one of the role `before`.

        `before` is "start" for a chat's first message.
        """
        if (before, role) not in self._taken:
            self._taken[before, role] = self._try_roles(before, role)
        return self._taken[before, role]

    def written_tool(self, tool: Mapping[str, Any]) -> str:
        """The prompt of a trial chat with this tool. Empty if the template fails."""
        return self._render([_QUESTION], tools=[tool])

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
    def abridges(self) -> bool:
        """Whether it shortens even a lone message of a user. Its author then means to omit text."""
        text = _QUESTION["content"] * 100
        written = self._render([_QUESTION | {"content": text}])
        return bool(written) and text.lower() not in written.lower()

    @cached_property
    def lists_tools(self) -> bool:
        """Whether it has a place for tools. One that fails on ours may take another shape."""
        written = self._render([_QUESTION])
        return _FIRST.name in written if written else "tools" in self.source

    @cached_property
    def describes_tools(self) -> bool:
        return _DESCRIPTION in self._render([_QUESTION])

    @cached_property
    def shows_schemas(self) -> bool:
        """Whether it writes all of any schema, and takes a tool that has nothing but a name."""
        functions = [{**_FUNCTION, "parameters": _INTRICATE}, {"name": "Zrf"}]
        tools = [{"type": "function", "function": function} for function in functions]
        written = self._render([_QUESTION], tools=tools)
        return all(f"Zr{letter}" in written for letter in "abcdef")

    @cached_property
    def keeps_earlier_thinking(self) -> bool:
        key, tags = self.thinking_key or "content", self.thinking or THINK
        thought = _THOUGHT if self.thinking_key else tags.opening + _THOUGHT + tags.closing
        return _THOUGHT in self._render([_QUESTION, _ANSWERED | {key: thought}, _NEXT_TURN[1]])

    @cached_property
    def writes_calls(self) -> bool:
        # A template that fails on our call may still take one in a shape of its own.
        written = self._reply(_FIRST)
        return _FIRST.name in written if written else "tool_calls" in self.source

    @cached_property
    def writes_several_calls(self) -> bool:
        return _SECOND.arguments["a"] in self._reply(_FIRST, _SECOND)

    @cached_property
    def takes_one_call_each(self) -> bool:
        """Whether a message may have only one call, in the template and in the model's format."""
        is_single = bool(self.forms) and self.forms[0].separator is None
        return is_single and self.writes_calls and not self.writes_several_calls

    @cached_property
    def writes_remarks(self) -> bool:
        """Whether content beside a call is written before the call, also in later turns."""
        calling = _CALLING | {"content": _REMARK, self.thinking_key or "_": _THOUGHT}
        written = self._render([_QUESTION, calling, _RESULT, *_NEXT_TURN])
        return _in_order(written, [_REMARK, _FIRST.arguments["a"]])

    @cached_property
    def takes_any_id(self) -> bool:
        """Mistral's templates refuse an id that has not 9 characters."""
        return bool(self._reply(_FIRST._replace(id="call_0")))

    @cached_property
    def writes_lone_results(self) -> bool:
        """Whether it writes a tool's result after a message that has no `tool_calls`."""
        return _RESULT["content"] in self._render([_QUESTION, _ANSWERED, _RESULT])

    @cached_property
    def forms(self) -> tuple[CallFormat, ...]:
        """The formats of the model's calls, with the template's own first. Empty if unknown."""
        if not self.writes_calls:
            for sign, forms in UNWRITTEN if self.describes_tools else ():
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

    def _try_roles(self, before: str, role: str) -> bool:
        if not self._render([_QUESTION]):
            return True  # It fails for a reason of its own, which the real chat will show.
        is_later_system = role == "system" and before not in ("start", "system")
        if is_later_system and self._render([_QUESTION]) == self._render(
            [_QUESTION], opens_reply=False
        ):
            return False  # Nothing would open the reply: the end of a user's message does that.
        starts: dict[str, list[Any]] = {
            "start": [],
            "system": [{"role": "system", "content": "Zqj"}],
            "assistant": [_QUESTION, _ANSWERED],
            "tool": [_QUESTION, _CALLING if self.writes_calls else _ANSWERED, _RESULT],
        }
        chat = [*starts.get(before, [_QUESTION]), {"role": role, "content": "Zqk"}]
        if role == "assistant" or (role == "system" and before not in ("user", "tool")):
            chat.append({"role": "user", "content": "Zql"})
        return all(
            _in_order(self._render(messages), [message["content"] for message in messages])
            for messages in (chat, chat + _NEXT_TURN)
        )

    def _reply(self, *calls: ToolCall, **fields: str) -> str:
        """What the template writes for an assistant's message. Empty if it fails."""
        message: dict[str, Any] = {"role": "assistant", "content": "", **fields}
        if calls:
            message["tool_calls"] = [call.as_dict() for call in calls]
        asked, answered = (
            self._render(messages, opens_reply=len(messages) == 1).rpartition(_QUESTION["content"])
            for messages in ([_QUESTION], [_QUESTION, message])
        )
        return answered[2].removeprefix(asked[2]) or " " * bool(answered[1])

    def _render(self, messages: list[Any], *, opens_reply: bool = True, tools: Any = _TOOLS) -> str:
        """The text of a trial chat. Empty if the template fails."""
        from kvgrove.chat.sandbox import run_template  # Importing jinja2 takes a tenth of a second.

        chat = {"messages": messages, "tools": tools, "add_generation_prompt": opens_reply}
        others = {**dict(self.names), "documents": None, "strftime_now": date(2000, 1, 1).strftime}
        try:
            return run_template(self.source, others | chat)
        except TemplateTimeout:
            raise
        except Error:
            return ""


_template: Callable[..., ChatTemplate] = lru_cache(maxsize=16)(ChatTemplate)


def template_of(tokenizer: Tokenizer, *, has_tools: bool) -> ChatTemplate:
    """The template that renders this model's chats with or without tools."""
    templates = tokenizer.chat_templates
    source = (has_tools and templates.get("tool_use")) or templates.get("default")
    if not source:
        raise InvalidRequest(
            "This model has no chat template. If it is a chat model, as many of Ollama's files "
            "are, give the Jinja template of its original release as chat_template= "
            "(--chat-template). Otherwise give the prompt as text."
        )
    return _template(source, tuple(tokenizer.names.items()), tokenizer.controls.added)


def _in_order(text: str, pieces: list[str]) -> bool:
    return re.search(".*".join(map(re.escape, pieces)), text, re.DOTALL) is not None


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
