"""The fields of a pydantic class or a JSON schema: for the model to read, and as columns."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from kvgrove.chat.replies.tools import referred
from kvgrove.grammar.schema import read_schema

_Json = dict[str, Any]

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}
_NAMES = {"string": "text", "integer": "whole number", "boolean": "true or false"}
_DEEPEST, _MOST_LINES = 4, 1000  # What the model is shown of a schema, which may contain itself.


def is_pydantic_class(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def answer_schema(given: Any) -> _Json:
    """Read a class or a schema, and require each field that may be null.

    A small model would skip such a field without looking for its value.
    """
    read_schema(given)  # It refuses a bad schema, but leaves out the fields' descriptions.
    original = given.model_json_schema() if is_pydantic_class(given) else dict(given)
    schema: _Json = json.loads(json.dumps(original))
    definitions = schema.get("$defs")
    for part in (schema, *(definitions.values() if isinstance(definitions, dict) else ())):
        if (fields := _fields(part)) and isinstance(required := part.get("required", []), list):
            nullable = (name for name in fields if "null" in _types(schema, fields[name]))
            part["required"] = required + [name for name in nullable if name not in required]
    return schema


def field_types(given: Any) -> dict[str, type]:
    """Give each top-level field the type of its column. A list or an object is held as text."""
    schema = given.model_json_schema(by_alias=False) if is_pydantic_class(given) else given
    columns = {}
    for name, part in _fields(_resolved(schema, schema)).items():
        kinds = _types(schema, part) - {"null"}
        columns[name] = _TYPES.get(kinds.pop(), str) if len(kinds) == 1 else str
    return columns


def describe(schema: _Json) -> str:
    """Tell the model what to write, with a line for each field."""
    lines = list(islice(_lines(schema, schema, 0), _MOST_LINES))
    if "object" not in _types(schema, schema):
        return "\n".join([f"Answer in JSON, as {_kind(schema, schema, 0)}.", *lines])
    return "\n".join(["Answer in JSON, with these fields:", *lines])


def _lines(root: _Json, part: Any, depth: int) -> Iterator[str]:
    for choice in _alternatives(root, part) if depth < _DEEPEST else ():
        for name, field in _fields(choice).items():
            note = field.get("description") if isinstance(field, dict) else None
            line = f"{'  ' * depth}- {name} ({_kind(root, field, depth)})"
            yield f"{line}: {note}" if note else line
            yield from _lines(root, field, depth + 1)
        for item in _alternatives(root, choice.get("items")):
            yield from _lines(root, item, depth) if _fields(item) and not _fields(choice) else ()


def _kind(root: _Json, part: Any, depth: int) -> str:
    """Name what a schema allows, such as "number, optional"."""
    names: list[str] = []
    for choice in _alternatives(root, part):
        values = [choice["const"]] if "const" in choice else choice.get("enum")
        if isinstance(values, list):
            names += (json.dumps(value, ensure_ascii=False) for value in values)
        elif "items" in choice and depth < _DEEPEST:
            names.append(f"list of {_kind(root, choice['items'], depth + 1)}")
        elif "type" in choice:
            names.append(str(choice.get("format") or _NAMES.get(choice["type"], choice["type"])))
    # At the word "null", a small model writes null whatever the text says.
    others = " or ".join(name for name in dict.fromkeys(names) if name != "null") or "any value"
    return f"{others}, optional" if "null" in names else others


def _types(root: _Json, part: Any) -> set[str]:
    choices = _alternatives(root, part)
    return {choice.get("type", "object" if _fields(choice) else "any") for choice in choices}


def _alternatives(root: _Json, part: Any) -> Iterator[_Json]:
    """Split a union into schemas that each have at most one type."""
    part = _resolved(root, part)
    union = part.get("anyOf") or part.get("oneOf")
    for member in union if isinstance(union, list) else [part] * bool(part):
        choice = _resolved(root, member)
        kinds = choice.get("type")
        if kinds is None:
            yield choice
            continue
        for kind in kinds if isinstance(kinds, list) else [kinds]:
            yield {"type": "null"} if kind == "null" else choice | {"type": str(kind)}


def _resolved(root: _Json, part: Any) -> _Json:
    if isinstance(part, dict) and "$ref" in part:
        part = referred(root, part["$ref"])
    return part if isinstance(part, dict) else {}


def _fields(part: Any) -> _Json:
    fields = part.get("properties") if isinstance(part, dict) else None
    return fields if isinstance(fields, dict) else {}
