"""Reading a reply by its tokenizer's own `response_template`, in the form that transformers has."""

import contextlib
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import regex

from kvgrove.chat.replies.calls import ToolCall, call_of, read_block
from kvgrove.chat.replies.cursor import Cursor, Malformed, read_whole
from kvgrove.chat.replies.formats import JSON, OBJECT, PYTHON_LIST, CallFormat, Notation, Thinking
from kvgrove.chat.replies.parts import Part, PartCollector
from kvgrove.chat.replies.tools import Tool
from kvgrove.chat.replies.turn import Turn
from kvgrove.chat.replies.values import parse_value, typed
from kvgrove.errors import ModelError

Spec = Mapping[str, Any]

_THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TIMEOUT = 5  # In seconds, for one search: the patterns are a stranger's.
_MOST_BROKEN_CALLS = 32  # Each may have much of the reply read again. After these, none is read.


class _Untyped(str):
    """A value that was written without quotes, so that only a tool's schema gives its type."""


@dataclass(frozen=True)
class _Field:
    """A part of a reply, with the patterns that open and close it."""

    name: str
    opening: Any
    closing: Any
    spec: Spec


class DeclaredReader:
    """Reads a reply field by field. What is no valid call, or no field we know, stays content."""

    def __init__(self, turn: Turn, template: Spec) -> None:
        self._turn, self._parts = turn, PartCollector(turn)
        fields = _fields(template)
        self._fields = [f for f in fields if f.opening and (turn.tools or f.name != "tool_calls")]
        self._ends = [f for f in fields if f.opening is None and f.closing is not None]
        self._field: _Field | None = None  # The one that is open.
        self._opened: Any = None  # The match that opened it.
        self._position, self._ended, self._cut = 0, False, False
        # The prompt may have opened a field. What it holds is no part of the reply.
        anchor = _pattern(template, "start_anchor")
        anchors = list(anchor.finditer(turn.prompt, timeout=_TIMEOUT)) if anchor else []
        self._text = str(turn.prompt[anchors[-1].end() :]) if anchors else ""
        self._start = len(self._text)
        self._stop = sys.maxsize  # Where the token that ended the reply begins.
        self._drops_space = turn.drops_space
        # If content has an opening tag, text outside all fields is framing. It is held back,
        # since it is the content after all if the model opens no field.
        is_tagged = any(f.name == "content" and f.opening for f in fields)
        self._outside: list[str] | None = [] if is_tagged else None
        self._broken_calls = 0

    def push(self, text: str) -> list[Part]:
        if self._drops_space and text:
            text, self._drops_space = text.removeprefix(" "), False
        self._text += text
        while self._step():
            pass
        return self._parts.take()

    def finish(self, *, cut: bool, ending: str = "") -> list[Part]:
        self._ended, self._cut, self._stop = True, cut, len(self._text)
        parts = self.push(ending)  # It may close a field.
        if self._outside and self._opened is None:
            self._parts.add_content("".join(self._outside))
        self._parts.end()
        return parts + self._parts.take()

    def _step(self) -> bool:
        """Read up to the next pattern that is certain. False if more text is needed."""
        field = self._field
        if field is None:
            watched = [(f, f.opening) for f in self._fields] + [(f, f.closing) for f in self._ends]
        else:
            watched = [(field, field.closing)] if field.closing else []
        found, match, safe = self._search(watched)
        if field is not None and field.name == "tool_calls":
            return self._close_calls(field, match, safe)
        self._hand_on(safe)
        if found is None:
            return False
        self._position = match.end()
        self._field = found if field is None and found.opening else None
        if self._field is not None:
            self._opened = match
            if self._field.name in _THINKING_KEYS:
                self._parts.begin_thinking()
        return True

    def _search(self, watched: list[tuple[_Field, Any]]) -> tuple[_Field | None, Any, int]:
        """The first match that more text cannot change, and up to where the text is in none."""
        text, safe = self._text, len(self._text)
        hits: list[Any] = []
        for field, pattern in watched:
            match = _first(pattern, text, self._position, ended=self._ended)
            if match is not None and match.end() > match.start():
                is_literal = "open_pattern" not in field.spec and "close_pattern" not in field.spec
                may_grow = match.end() == len(text) and not is_literal
                if match.partial or (may_grow and not self._ended):
                    safe = min(safe, match.start())
                else:
                    hits.append((match.start(), -match.end(), len(hits), field, match))
        if hits and min(hits)[0] < safe:
            start, _, _, field, match = min(hits)
            return field, match, start
        return None, None, safe

    def _close_calls(self, field: _Field, match: Any, safe: int) -> bool:
        self._position = safe if match is None else match.end()
        if match is None and not self._ended:
            return False
        captures = self._opened.groupdict() | (match.groupdict() if match else {})
        if match is not None or not self._cut:
            with contextlib.suppress(Malformed):
                body = self._text[self._opened.end() : min(safe, self._stop)]
                calls = _calls(field.spec, body, captures, self._turn.tools)
                if self._position > self._start:
                    self._parts.add_calls(calls, self._text[self._opened.start() : self._position])
                self._field = None
                return True
        self._broken_calls += 1
        if self._broken_calls == _MOST_BROKEN_CALLS:
            self._fields.remove(field)
        if match is None or field not in self._fields:  # No closing tag made a call of it.
            self._field, self._position, self._outside = None, self._opened.start(), None
            self._hand_on(self._opened.end())
        return True  # Else that closing tag may have been inside an argument.

    def _hand_on(self, end: int) -> None:
        """Give the text up to `end` to the field that is open, or else to the content."""
        text = self._text[max(self._position, self._start) : min(end, self._stop)]
        if self._field is None and self._outside is not None:
            self._outside.append(text)
        elif self._field is not None and self._field.name in _THINKING_KEYS:
            self._parts.add_thinking(text)
        else:
            self._parts.add_content(text)
        self._position = end


def thinking_tags(template: Spec, known: Thinking | None) -> Thinking | None:
    """The tags of the template's thinking if they are plain text, for a grammar. Else `known`."""
    for field in _fields(template):
        opening, closing = field.spec.get("open"), field.spec.get("close")
        if field.name in _THINKING_KEYS and isinstance(opening, str) and isinstance(closing, str):
            is_known = known is not None and known.opening.strip() == opening.strip()
            return known if is_known else Thinking(opening, closing)
    return known


def call_formats(template: Spec) -> tuple[CallFormat, ...]:
    """The format of the template's calls if they are JSON objects in tags, for a grammar."""
    spec = template["fields"].get("tool_calls", {}) if _fields(template) else {}
    opening, closing, transform = spec.get("open"), spec.get("close"), spec.get("transform")
    is_object = transform in (None, {"type": "function", "function": "{content}"})
    is_json = spec.get("content") == "json" and not spec.get("content_args")
    if is_object and is_json and isinstance(opening, str) and isinstance(closing, str):
        return (CallFormat(opening, OBJECT, closing),)
    return ()


def _first(pattern: Any, text: str, start: int, *, ended: bool) -> Any:
    """The leftmost match, be it whole or one that more text could complete."""
    match = pattern.search(text, start, partial=not ended, timeout=_TIMEOUT)
    if match is None or match.partial or ended:
        return match
    # A search prefers a whole match to a partial one that starts before it.
    for position in range(start, match.start()):
        if earlier := pattern.match(text, position, partial=True, timeout=_TIMEOUT):
            return earlier
    return match


def _fields(template: Spec) -> list[_Field]:
    try:
        if template.get("version", 1) != 1:
            raise ValueError(f"its version is {template['version']}")
        return [
            _Field(name, _pattern(spec, "open"), _pattern(spec, "close"), spec)
            for name, spec in template["fields"].items()
            if name in ("content", "tool_calls", *_THINKING_KEYS)
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(error) from None


def _pattern(spec: Spec, key: str) -> Any:
    try:
        if f"{key}_pattern" in spec:
            return regex.compile(spec[f"{key}_pattern"], regex.DOTALL)
        texts = [spec[key]] if isinstance(spec.get(key), str) else spec.get(key) or []
        longest_first = map(regex.escape, sorted(texts, key=len, reverse=True))
        return regex.compile("|".join(longest_first)) if texts else None
    except (TypeError, regex.error) as error:
        raise _damaged(error) from None


def _damaged(cause: Exception) -> ModelError:
    return ModelError(
        f"The tokenizer's response_template is damaged or of an unknown kind ({cause}). Correct "
        "or remove it in tokenizer_config.json."
    )


def _calls(spec: Spec, body: str, captures: Spec, tools: Mapping[str, Tool]) -> list[ToolCall]:
    try:
        value = _parse(body, spec.get("content", "text"), spec.get("content_args", {}), tools)
        if (shape := spec.get("transform")) is not None:
            scopes = value if spec.get("transform_each") else [{"content": value}]
            value = [_filled(shape, {**captures, **scope}) for scope in scopes]
    except (AttributeError, LookupError, TypeError, ValueError, regex.error):
        raise Malformed from None
    calls = [call_of(item, tools) for item in (value if isinstance(value, list) else [value])]
    for call in calls:
        for key, item in call.arguments.items():
            if isinstance(item, _Untyped):
                call.arguments[key] = typed(str(item), tools[call.name].types_of(key))
    if not calls:
        raise Malformed
    return calls


def _parse(text: str, kind: str, options: Spec, tools: Mapping[str, Tool]) -> Any:
    """The value of a field's text, by one of the content parsers that transformers defines."""

    def inner(text: str, parser: Spec | None) -> Any:
        if parser is None:
            return _Untyped(text)
        kind, options = parser.get("name", "text"), parser.get("args", {})
        if not options.get("allow_non_json"):
            return _parse(text, kind, options, tools)
        with contextlib.suppress(Malformed):  # Quotes belong to a value unless the model has some.
            if options.get("string_delims"):
                return _parse(text, kind, options, tools)
        return _Untyped(text.strip())

    if kind == "text":
        return _Untyped(text.strip() if options.get("strip", True) else text)
    if kind in ("int", "float", "bool"):
        return parse_value(text.lower())
    if kind == "json":
        quotes = [pair[0] for pair in options.get("string_delims", [])]
        is_lax = quotes or options.get("unquoted_keys")
        return parse_value(text, Notation(quote=(*quotes, "'")[0]) if is_lax else JSON)
    if kind == "python-call-list":
        cursor, form = Cursor(text, ended=True), replace(PYTHON_LIST, opening="[", closing="]")
        calls = read_whole(read_block(cursor, form, tools))[0]
        return [{"name": call.name, "arguments": call.arguments} for call in calls]
    if kind == "kv-lines":
        lines = text.split(options.get("line_sep", "\n"))
        pairs = (line.partition(options.get("kv_sep", ":")) for line in lines)
        parser = options.get("value_parser")
        return {key.strip(): inner(item.strip(), parser) for key, has, item in pairs if has}
    if kind != "xml-inline":
        raise Malformed
    values: dict[str, list[Any]] = {}
    by = options.get("value_parser_by")
    for tag in _argument_tags(regex.compile(options["tag_pattern"], regex.DOTALL), text):
        parser = options.get("value_parser")
        parser = by["parsers"].get(tag[by["group"]], parser) if by else parser
        values.setdefault(tag["key"], []).append(inner(tag["value"], parser))
    merges = options.get("merge_duplicates")
    return {key: found if merges and found[1:] else found[-1] for key, found in values.items()}


def _argument_tags(pattern: Any, text: str) -> list[Any]:
    """The matches of an argument's pattern. Raises `Malformed` if the model left a tag open."""
    tags = list(pattern.finditer(text, timeout=_TIMEOUT))
    inner = [pattern.search(text, tag.start("value"), tag.end(), timeout=_TIMEOUT) for tag in tags]
    rest = pattern.search(text, tags[-1].end() if tags else 0, partial=True, timeout=_TIMEOUT)
    if any(match and match[0].startswith("<") for match in [*inner, rest]):
        raise Malformed
    return tags


def _filled(shape: Any, scope: Spec) -> Any:
    """`shape`, with each string like "{content.name}" replaced by that value of `scope`."""
    if isinstance(shape, dict):
        return {key: _filled(item, scope) for key, item in shape.items()}
    if isinstance(shape, list):
        return [_filled(item, scope) for item in shape]
    if not isinstance(shape, str) or not re.fullmatch(r"\{[\w.]+\}", shape):
        return shape
    value: Any = scope
    for key in shape[1:-1].split("."):
        value = value[key]
    return value
