"""A block of tool calls in one format: read as it arrives, and written."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kvgrove.chat.replies.cursor import Cursor, Malformed, Reading
from kvgrove.chat.replies.formats import JSON, CallFormat
from kvgrove.chat.replies.tools import Tool
from kvgrove.chat.replies.values import parse_value, read_arguments, read_value, write_arguments

_NAME = re.compile(r"[^\s<>(){}\[\]\"']*")
_OBJECT_KEYS = {"name", "arguments", "parameters", "id", "type"}
_LONGEST_NOTE = 80

# A model may write a call otherwise than its template does. The end of the call's id then says how,
# so that the request which sends the call back says how to write it again: a letter for the layout
# of its JSON, and a digit for its format among the model's.
_LAYOUTS: dict[str, dict[str, Any]] = {
    "x": {"ensure_ascii": False, "separators": (",", ":")},
    "y": {"ensure_ascii": True},
    "z": {"ensure_ascii": True, "separators": (",", ":")},
}
_USUAL_LAYOUT: dict[str, Any] = {"ensure_ascii": False}
_OWN_ID = re.compile(r"call_[0-9a-f]{24}([xyz]?)(?:_([1-9]))?")


class ToolCall(NamedTuple):
    """A call to a tool."""

    name: str
    arguments: dict[str, Any]
    id: str = ""

    def as_dict(self) -> dict[str, Any]:
        """The call as transformers has it in a message."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class LaidOut(dict[str, Any]):
    """A call's arguments, with the keywords of `json.dumps` that write them as the model did."""

    def __init__(self, arguments: Mapping[str, Any], call_id: object) -> None:
        super().__init__(arguments)
        found = _OWN_ID.fullmatch(str(call_id))
        self.layout = _LAYOUTS.get(found[1]) if found else None


def read_block(
    cursor: Cursor, form: CallFormat, tools: Mapping[str, Tool]
) -> Reading[tuple[list[ToolCall], bool]]:
    """Read the calls after `form.tag`, and say whether their block was closed.

    It is left open only at the end of the text. Raises `Malformed`.
    """
    is_list = form.opening.endswith("[")
    if form.is_object:  # A model that is taught a list sometimes writes one object, and so on.
        is_list = yield from cursor.take_words("[")
    elif is_list:
        yield from cursor.expect("[")
    calls = [(yield from _read_call(cursor, form, tools))]
    while is_list and not (yield from cursor.take_words("]")):
        yield from cursor.expect(",")
        calls.append((yield from _read_call(cursor, form, tools)))
    closing = form.closing.removeprefix("]")
    while closing and form.is_object and (yield from _at_next_object(cursor)):
        calls.append((yield from _read_call(cursor, form, tools)))
    if (yield from cursor.take_words(closing)):
        return calls, True
    yield from cursor.space()
    if (yield from cursor.at(form.tag)):  # The next block shows that this one is over.
        return calls, True
    if (yield from cursor.peek()):
        raise Malformed
    return calls, False


def call_of(value: Any, tools: Mapping[str, Tool]) -> ToolCall:
    """The call that a JSON object stands for. Raises `Malformed`."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = {"id": value.get("id"), **value["function"]}
    if not isinstance(value, dict) or not value.keys() <= _OBJECT_KEYS:
        raise Malformed
    name, given_id = value.get("name"), value.get("id")
    given = [value[key] for key in ("arguments", "parameters") if value.get(key)] or [{}]
    arguments = parse_value(given[0]) if isinstance(given[0], str) else given[0]
    is_known = isinstance(name, str) and name in tools
    if not is_known or len(given) > 1 or not isinstance(arguments, dict):
        raise Malformed
    return ToolCall(str(name), arguments, given_id if isinstance(given_id, str) else "")


def write_calls(calls: Sequence[ToolCall], form: CallFormat) -> str:
    written = [_write_call(call, form) for call in calls]
    if form.separator is not None:
        written = [form.separator.join(written)]
    return (form.between or "").join(form.opening + block + form.closing for block in written)


def spelling_of(call: ToolCall, source: str, forms: Sequence[CallFormat]) -> str:
    """The end of the id of a call that was read from `source`. Empty for the usual spelling."""
    layouts = {"": _USUAL_LAYOUT, **_LAYOUTS}.items()
    letter = next((key for key, how in layouts if json.dumps(call.arguments, **how) in source), "")
    spelled = call._replace(id=f"call_{'0' * 24}{letter}")
    for number, form in sorted(enumerate(forms), key=lambda pair: not pair[1].tag):
        if form.is_object and source.startswith(form.tag) and _write_call(spelled, form) in source:
            return letter + f"_{number}" * bool(number)
    return letter


def format_of(call_id: object, forms: Sequence[CallFormat]) -> CallFormat:
    """The one of `forms` in which the call with this id was written."""
    found = _OWN_ID.fullmatch(str(call_id))
    number = int(found[2] or 0) if found else 0
    return forms[number if number < len(forms) else 0]


def _at_next_object(cursor: Cursor) -> Reading[bool]:
    for separator in ";,":
        if (yield from cursor.at_words(f"{separator} {{")):
            return (yield from cursor.take_words(separator))
    return (yield from cursor.at_words("{"))


def _read_call(cursor: Cursor, form: CallFormat, tools: Mapping[str, Tool]) -> Reading[ToolCall]:
    if form.is_object:
        if not (yield from cursor.at_words("{")):
            raise Malformed
        return call_of((yield from read_value(cursor)), tools)
    call, pieces = ToolCall("", {}), iter(form.pieces)
    for piece in pieces:
        if piece == "$name":
            yield from cursor.space()
            call = call._replace(name=(yield from cursor.run(_NAME)))
            if call.name not in tools:
                raise Malformed
        elif piece == "$id":
            call = call._replace(id=(yield from cursor.run(_NAME)))
        elif piece == "$note":
            if len((yield from cursor.until(next(pieces)))) > _LONGEST_NOTE:
                raise Malformed
        elif piece == "$arguments":
            then = form.call.partition(piece)[2] or form.closing
            arguments = yield from read_arguments(cursor, form.notation, tools[call.name], then)
            call = call._replace(arguments=arguments)
        else:
            yield from cursor.expect(piece)
    return call


def _write_call(call: ToolCall, form: CallFormat) -> str:
    if form.notation is JSON:
        arguments = json.dumps(call.arguments, **LaidOut({}, call.id).layout or _USUAL_LAYOUT)
    else:
        arguments = write_arguments(call.arguments, form.notation)
    fields = {"$name": call.name, "$id": call.id, "$note": form.note, "$arguments": arguments}
    return "".join(fields.get(piece, piece) for piece in form.pieces)
