"""Messages to the text of a prompt, by the model's own template, with their content plain."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kvgrove.chat.functions import describe_tools
from kvgrove.chat.replies.detect import template_of
from kvgrove.chat.replies.history import as_the_model_wrote, with_parsed_calls
from kvgrove.chat.replies.tools import ToolChoice, read_tools
from kvgrove.errors import InvalidRequest
from kvgrove.text.marked import Marked
from kvgrove.text.tokenizer import Tokenizer, check_text

Message = Mapping[str, Any]

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
_MEDIA = {"image": "an image", "audio": "audio", "video": "a video", "file": "a file"}
_FIRST_PRIVATE_USE = 0xF0000
_PRIVATE_USE = re.compile("[\U000f0000-\U0010ffff]")


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    add_generation_prompt: bool,
    continue_final_message: bool,
    keywords: Mapping[str, Any],
    choice: ToolChoice | None = None,
) -> Marked:
    """The prompt's text, to be tokenized without `add_special_tokens`: the template writes them."""
    from kvgrove.chat.sandbox import run_template  # Importing jinja2 takes a tenth of a second.

    source = choose_template(tokenizer, has_tools=bool(keywords.get("tools")))
    if add_generation_prompt and continue_final_message:
        raise InvalidRequest(
            "add_generation_prompt opens a new message and continue_final_message continues "
            "the last one. Set only one of them."
        )
    template = template_of(tokenizer, source)
    data = {"tools": describe_tools(keywords.get("tools")), "documents": keywords.get("documents")}
    try:
        tools = read_tools(data["tools"], choice)
        data["messages"] = with_parsed_calls(checked_messages(messages), template, tools)
        disguise = _Disguise(tokenizer, repr(keywords) + source + "".join(_strings_in(data)))
        data = disguise.hide(data)
        data["messages"] = as_the_model_wrote(data["messages"], template)
    except RecursionError:
        raise InvalidRequest(
            "The messages or tools are nested too deeply, or contain themselves."
        ) from None
    end_mark = disguise.unused_character()
    if continue_final_message:
        final = data["messages"][-1]
        if not isinstance(final.get("content"), str):
            raise InvalidRequest("continue_final_message needs a last message with content.")
        final["content"] += end_mark + " "  # The space shows whether the template trims.

    text = run_template(
        source,
        {**tokenizer.names, **keywords, **data, "add_generation_prompt": add_generation_prompt},
    )
    return disguise.reveal(_cut_at(text, end_mark) if continue_final_message else text)


class _Disguise:
    """Carries plain text through a template, which may trim, cut and join it.

    One character of whatever could be or become a control token travels as a private-use
    character, and is marked plain when it is put back. A token with a plain character in it
    is never parsed.
    """

    def __init__(self, tokenizer: Tokenizer, all_text: str) -> None:
        self._controls = tokenizer.controls
        taken = set() if all_text.isascii() else set(_PRIVATE_USE.findall(all_text))
        candidates = map(chr, range(_FIRST_PRIVATE_USE, 0x110000))
        self._unused = (letter for letter in candidates if letter not in taken)
        self._stand_ins: dict[str, str] = {}

    def unused_character(self) -> str:
        for letter in self._unused:
            return letter
        raise InvalidRequest("The messages hold every private-use character. Remove some.")

    def hide(self, value: Any, *, is_name: bool = False) -> Any:
        """A copy of `value` with every string in it disguised.

        Templates look names up, and build control tokens from roles, so a name's edges stay.
        """
        if isinstance(value, Mapping):
            return {
                self.hide(key, is_name=True): self.hide(item, is_name=key in ("role", "type"))
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return self._hide_text(value, edges=not is_name) if isinstance(value, str) else value

    def reveal(self, text: str) -> Marked:
        if not self._stand_ins:
            return Marked(text)
        for stand_in in self._stand_ins.values():  # `tojson` and `string` may have escaped it.
            for escaped in (json.dumps(stand_in), ascii(stand_in)):
                text = text.replace(escaped[1:-1], stand_in)
        stand_ins = re.compile(f"[{''.join(self._stand_ins.values())}]")
        spans = tuple(hit.span() for hit in stand_ins.finditer(text))
        for letter, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, letter)
        return Marked(text, spans)

    def _hide_text(self, text: str, *, edges: bool) -> str:
        check_text(text)
        positions = set(self._controls.starts_in(text))
        if edges and self._controls.may_begin_at_end(text.rstrip()):
            positions.add(len(text.rstrip()) - 1)
        if edges and self._controls.may_end_at_start(text.lstrip()):
            positions.add(len(text) - len(text.lstrip()))
        if not positions:
            return str.__str__(text)  # An ordinary str, also of a marked one or an enum.
        text, pieces, start = str.__str__(text), [], 0
        for position in sorted(positions):
            if text[position] not in self._stand_ins:
                self._stand_ins[text[position]] = self.unused_character()
            pieces += [text[start:position], self._stand_ins[text[position]]]
            start = position + 1
        return "".join([*pieces, text[start:]])


def choose_template(tokenizer: Tokenizer, *, has_tools: bool) -> str:
    """The source of the template that a chat with or without tools is rendered by."""
    templates = tokenizer.chat_templates
    source = (has_tools and templates.get("tool_use")) or templates.get("default")
    if not source:
        raise InvalidRequest(
            "This model has no chat template. Give the prompt as text, or use a chat model."
        )
    return source


def checked_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies of the messages, each with its content as one string and without empty fields."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise InvalidRequest(f"messages must be a list of one or more messages, as in {_EXAMPLE}.")
    checked = []
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InvalidRequest(f"{where} must be a dict with a role, as in {_EXAMPLE}.")
        # Templates ask whether a key is there, and `model_dump()` gives every key.
        given = {key: value for key, value in message.items() if value is not None}
        if not given.get("tool_calls"):
            given.pop("tool_calls", None)
        for key in ("images", "image", "audio", "videos", "video"):
            if key in given and not (isinstance(given[key], list) and not given[key]):
                raise _not_text(where, key)
        may_be_empty = given["role"] == "assistant" or "tool_calls" in given
        if "content" not in given and not may_be_empty:
            raise InvalidRequest(f'{where} has no content. Give it one, if only "".')
        checked.append(given | {"content": content_text(given.get("content"), where)})
    return checked


def content_text(content: object, where: str) -> str:
    """A message's content as one string. `where` names the message in an error."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        kind = type(content).__name__
        raise InvalidRequest(f"The content of {where} must be text or a list of parts, not {kind}.")
    for index, part in enumerate(content):
        if medium := medium_of(part):
            raise _not_text(f"Part {index} of {where}", medium)
        is_text = isinstance(part, Mapping) and part.get("type", "text") == "text"
        if not is_text or not isinstance(part.get("text"), str):
            raise InvalidRequest(
                f'Part {index} of {where} is not of the form {{"type": "text", "text": "..."}}. '
                "Only text is supported."
            )
    return "".join(part["text"] for part in content)


def medium_of(part: object) -> str | None:
    """What a part of a message's content is, such as "an image", if it is not text."""
    if not isinstance(part, Mapping):
        return None
    words = " ".join([str(part.get("type")), *(str(k) for k, v in part.items() if v is not None)])
    return next((medium for word, medium in _MEDIA.items() if word in words), None)


def _not_text(where: str, word: str) -> InvalidRequest:
    medium = next(medium for key, medium in _MEDIA.items() if key in word)
    return InvalidRequest(f"{where} holds {medium}. Only text is supported: leave it out.")


def _strings_in(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return [text for item in value for text in _strings_in(item)]
    return [value] if isinstance(value, str) else []


def _cut_at(text: str, end_mark: str) -> str:
    before, found, after = text.rpartition(end_mark)
    if not found:
        raise InvalidRequest(
            "The model's chat template leaves out the last message, so continue_final_message "
            "cannot continue it."
        )
    return before if after.startswith(" ") else before.rstrip()
