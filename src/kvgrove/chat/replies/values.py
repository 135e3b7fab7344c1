"""A call's arguments in any notation: read as they arrive, and written."""

import contextlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from kvgrove.chat.replies.cursor import Cursor, Malformed, Reading, read_whole
from kvgrove.chat.replies.formats import JSON, JSON_CONSTANTS, PYTHON_CONSTANTS, Notation
from kvgrove.chat.replies.tools import Tool, type_name

_DEEPEST = 50  # Levels of lists and objects. A client must be able to send the call back.
_LENIENT = Notation(quote="'")
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:=,(){}\[\]<>\n]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,400})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_UNESCAPED = {quote: re.compile(rf"[^\\{quote}]*") for quote in "\"'"}
_PYTHON_ESCAPE = re.compile(r'\\(x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|u[0-9a-fA-F]{4}|.)|"', re.S)


def read_arguments(
    cursor: Cursor, notation: Notation, tool: Tool, then: str
) -> Reading[dict[str, Any]]:
    """Read the arguments of a call to `tool`, which the text `then` follows."""
    if not notation.quote:
        return (yield from _elements(cursor, notation, tool, then))
    yield from cursor.expect(notation.brackets[0])
    return (yield from _pairs(cursor, notation, notation.brackets[1], 0))


def read_value(cursor: Cursor, notation: Notation = JSON, depth: int = 0) -> Reading[Any]:
    """Read one value. In all notations but JSON, Python's spellings count as well."""
    if depth > _DEEPEST:
        raise Malformed
    yield from cursor.space()
    if (text := (yield from _string(cursor, notation))) is not None:
        return text
    if (yield from cursor.take("{")):
        return (yield from _pairs(cursor, notation, "}", depth + 1))
    if (yield from cursor.take("[")):
        items: list[Any] = []
        while not (yield from cursor.take_words("]")):
            yield from cursor.expect("," if items else "")
            items.append((yield from read_value(cursor, notation, depth + 1)))
        return items
    word = yield from cursor.run(_WORD)
    for constants in (JSON_CONSTANTS, PYTHON_CONSTANTS)[: 1 if notation is JSON else 2]:
        if word in constants:
            return (True, False, None)[constants.index(word)]
    if not _NUMBER.fullmatch(word) or not math.isfinite(float(word)):
        raise Malformed
    return json.loads(word)


def parse_value(text: str, notation: Notation = JSON) -> Any:
    """The one value that all of `text` spells. Raises `Malformed`."""
    cursor = Cursor(text, ended=True)
    value = read_whole(read_value(cursor, notation))
    if text[cursor.position :].strip():
        raise Malformed
    return value


def typed(text: str, types: frozenset[str]) -> Any:
    """A value that is written without quotes, as a string unless `types` has room for more."""
    try:
        value = parse_value(text, _LENIENT)
    except Malformed:
        return text
    if isinstance(value, str):
        return text
    if "string" not in types:
        return value
    # "3.10" may be a version, so a number counts only if it spells the same text again.
    loses_digits = type(value) in (int, float) and json.dumps(value) != text.strip()
    return value if type_name(value) in types and not loses_digits else text


def write_arguments(arguments: Mapping[str, Any], notation: Notation) -> str:
    keys = sorted(arguments, key=str.lower) if notation.sorts_keys else arguments
    before, after = notation.key
    pairs = (
        f"{before}{key}{after}{write_value(arguments[key], notation)}{notation.after_value}"
        for key in keys
    )
    return notation.brackets[0] + notation.separator.join(pairs) + notation.brackets[1]


def write_value(value: Any, notation: Notation) -> str:
    if isinstance(value, Mapping):
        notation = notation.objects or notation
    elif isinstance(value, list):
        notation = notation.lists or notation
    if notation is JSON:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, Mapping):
        return write_arguments(value, notation)
    if isinstance(value, list):
        return f"[{notation.separator.join(write_value(item, notation) for item in value)}]"
    if isinstance(value, str):
        if notation.escapes:
            value = json.dumps(value, ensure_ascii=False)[1:-1]
            if notation.quote == "'":
                value = value.replace('\\"', '"').replace("'", "\\'")
        return f"{notation.quote}{value}{notation.quote}"
    if value is None or isinstance(value, bool):
        return notation.constants[(True, False, None).index(value)]
    return json.dumps(value)


def _pairs(cursor: Cursor, notation: Notation, closing: str, depth: int) -> Reading[dict[str, Any]]:
    pairs: dict[str, Any] = {}
    are_keywords = closing == ")"
    while not (yield from cursor.take_words(closing)):
        yield from cursor.expect("," if pairs else "")
        yield from cursor.space()
        if (key := (yield from _string(cursor, notation))) is None:
            key = (yield from cursor.run(_BARE_KEY)).strip()
            if notation is JSON or not key:
                raise Malformed
        yield from cursor.expect("=" if are_keywords else ":")
        yield from cursor.space()
        if are_keywords and (quote := (yield from cursor.peek())) in _UNESCAPED:
            pairs[key] = yield from _keyword_string(cursor, quote)
        else:
            pairs[key] = yield from read_value(cursor, notation, depth)
    return pairs


def _elements(cursor: Cursor, notation: Notation, tool: Tool, then: str) -> Reading[dict[str, Any]]:
    """Read arguments that each stand between tags, with no quotes and no escapes."""
    (opening, after_key), closing = notation.key, notation.after_value.strip()
    key_end, _, value_start = after_key.partition(">")
    pairs = {}
    while (yield from cursor.take_words(opening)):
        key = yield from cursor.until(key_end + ">")
        yield from cursor.expect(value_start)
        types, start = tool.types_of(key := key.strip()), cursor.position
        if "string" not in types:  # Its own quotes say which closing tags are a part of it.
            with contextlib.suppress(Malformed):
                pairs[key] = yield from read_value(cursor, _LENIENT)
                yield from cursor.expect(closing)
                continue
            cursor.position = start
        text = yield from cursor.until(closing)
        # A closing tag that nothing of the call follows is a part of the value.
        while not ((yield from cursor.at_words(opening)) or (yield from cursor.at_words(then))):
            text += closing + (yield from cursor.until(closing))
        if _opens_another_argument(text, opening.strip(), key_end + ">", tool):
            raise Malformed  # The model left this one open, so the closing tag is the other's.
        if after_key.endswith("\n"):
            text = text.removeprefix("\n").removesuffix("\n")
        pairs[key] = typed(text, types)
    return pairs


def _opens_another_argument(value: str, before_key: str, after_key: str, tool: Tool) -> bool:
    """Whether `value` holds an argument's tag at the start of a line, or with a listed key."""
    tags = rf"(\n[ \t]*)?{re.escape(before_key)}([^<>\n]*){re.escape(after_key)}"
    return any(line or tool.schemas_of(key) for line, key in set(re.findall(tags, value)))


def _string(cursor: Cursor, notation: Notation) -> Reading[str | None]:
    """Read a string, if one comes next."""
    if not notation.escapes and (yield from cursor.take(notation.quote)):
        return (yield from cursor.until(notation.quote))
    quote = yield from cursor.peek()
    if quote != '"' and (quote != "'" or notation is JSON):
        return None
    cursor.position += 1
    return _unescape((yield from _to_quote(cursor, quote)), is_json=notation is JSON)


def _keyword_string(cursor: Cursor, quote: str) -> Reading[str]:
    """Read a string that may hold its own quote: templates write these without escapes."""
    cursor.position += 1
    text = yield from _to_quote(cursor, quote)
    while not (yield from _at_argument_end(cursor)):
        text += quote + (yield from _to_quote(cursor, quote))
    return _unescape(text, is_json=False)


def _at_argument_end(cursor: Cursor) -> Reading[bool]:
    start = cursor.position
    found = (yield from cursor.take_words(") ]")) or (yield from cursor.take_words(") ,"))
    if not found and (yield from cursor.take_words(",")):
        found = bool((yield from cursor.run(_BARE_KEY))) and (yield from cursor.at("="))
    cursor.position = start
    return found


def _to_quote(cursor: Cursor, quote: str) -> Reading[str]:
    """Take the text up to the next `quote` that is not escaped, and step over that."""
    start = cursor.position
    while True:
        yield from cursor.run(_UNESCAPED[quote])
        if (yield from cursor.take(quote)):
            return cursor.text[start : cursor.position - 1]
        if not (yield from cursor.take("\\")) or not (yield from cursor.peek()):
            raise Malformed
        cursor.position += 1


def _unescape(text: str, *, is_json: bool) -> str:
    if not is_json:
        text = _PYTHON_ESCAPE.sub(_as_json_escape, text)
    try:
        value: str = json.loads(f'"{text}"', strict=False)
        value.encode()  # Half of a surrogate pair could not be sent or tokenized.
    except ValueError:
        raise Malformed from None
    return value


def _as_json_escape(match: re.Match[str]) -> str:
    escaped = match[1] or '"'
    if len(escaped) > 1 and escaped[0] != "u":
        return json.dumps(chr(int(escaped[1:], 16)))[1:-1]
    if len(escaped) > 1 or escaped in '"\\/bfnrt':
        return "\\" + escaped
    return "'" if escaped == "'" else "\\\\" + escaped
