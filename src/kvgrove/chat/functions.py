"""Python functions as tools: their signatures and docstrings, in the shape that templates list."""

import collections.abc
import enum
import inspect
import re
import types
import typing
from collections.abc import Callable
from typing import Any

from kvgrove.errors import InvalidRequest

_SIMPLE = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_SECTION = re.compile(r"^(Args|Returns|Raises):[ \t]*$", re.MULTILINE)
_ARGUMENT = re.compile(r"^([ \t]*)(\w+)(?: \(.*?\))?:(.*(?:\n\1[ \t].*)*)", re.MULTILINE)


def describe_tools(tools: Any) -> Any:
    """`tools`, with a description in place of each function."""
    if not isinstance(tools, list | tuple):
        return tools
    return [describe(tool) if callable(tool) else tool for tool in tools]


def describe(function: Callable[..., Any]) -> dict[str, Any]:
    """A tool, from type hints and a docstring in Google's style, as transformers makes it."""
    name = getattr(function, "__name__", None)
    try:
        hints, signature = typing.get_type_hints(function), inspect.signature(function)
    except (NameError, TypeError, ValueError) as error:
        raise InvalidRequest(
            f"Cannot read the signature of the tool {function!r}: {error}"
        ) from None
    if name is None or not name.isidentifier():
        raise InvalidRequest(f"The tool {function!r} has no name. Define it with def.")
    summary, *rest = _SECTION.split(inspect.getdoc(function) or "")
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    notes = {
        key: " ".join(text.split()) for _, key, text in _ARGUMENT.findall(sections.get("Args", ""))
    }
    properties, required = {}, []
    for key, parameter in signature.parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if key not in hints:
            raise InvalidRequest(f"The argument {key} of the tool {name} needs a type hint.")
        properties[key] = _schema(hints[key], name) | _described(notes.get(key))
        if parameter.default is parameter.empty:
            required.append(key)
    parameters = {"type": "object", "properties": properties, "required": required}
    if not required:
        del parameters["required"]
    tool = {"name": name, "description": summary.strip(), "parameters": parameters}
    if "return" in hints:
        try:
            tool["return"] = _schema(hints["return"], name) | _described(sections.get("Returns"))
        except InvalidRequest:
            tool["return"] = {"type": "object"}  # The model never has to write one.
    return {"type": "function", "function": tool}


def _described(text: str | None) -> dict[str, Any]:
    if not text:
        return {}
    if listed := re.search(r"\(choices:\s*\[(.*?)\]\)\s*$", text):
        choices = [one.strip().strip("\"'") for one in listed[1].split(",")]
        return {"enum": choices, "description": text[: listed.start()].strip()}
    return {"description": text.strip()}


def _schema(hint: Any, tool: str) -> dict[str, Any]:
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin in _SIMPLE:
        return {"type": _SIMPLE[origin]}
    if origin in (typing.Union, types.UnionType):
        members = [_schema(member, tool) for member in inner if member is not type(None)]
        schema = members[0] if len(members) == 1 else {"anyOf": members}
        if len(members) > 1 and all(member.keys() == {"type"} for member in members):
            schema = {"type": sorted(member["type"] for member in members)}
        return schema | {"nullable": True} if type(None) in inner else schema
    if origin is typing.Literal or (isinstance(origin, type) and issubclass(origin, enum.Enum)):
        values = list(inner) or [member.value for member in typing.cast(Any, origin)]
        kinds = list(dict.fromkeys(_schema(type(value), tool)["type"] for value in values))
        return {"type": kinds[0] if len(kinds) == 1 else kinds, "enum": values}
    if origin is tuple and inner and ... not in inner:
        return {"type": "array", "prefixItems": [_schema(item, tool) for item in inner]}
    if origin in (list, tuple, collections.abc.Sequence):
        return {"type": "array"} | ({"items": _schema(inner[0], tool)} if inner else {})
    if origin in (dict, collections.abc.Mapping):
        values_of = {"additionalProperties": _schema(inner[1], tool)} if inner else {}
        return {"type": "object"} | values_of
    raise InvalidRequest(
        f"The tool {tool} takes a {hint!r}, which JSON cannot hold. Use numbers, text, lists and "
        "dicts, or give the tool as a dict with its schema."
    )
