"""Giving a chat's tools a shape of which its template shows the model everything.

Many templates write a tool as JSON, and need none of this. Others, such as Gemma 4's and
gpt-oss's, write the parts of a schema that they know, and pass over the rest.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvgrove.chat.markers import Markers
from kvgrove.chat.messages import Message
from kvgrove.chat.replies.tools import function_of, referred
from kvgrove.chat.template import ChatTemplate
from kvgrove.chat.time_limit import check_time

_MOST_EXPANDED = 1_000  # Schemas of one tool that references may add.
_DEEPEST_REFERENCE = 8
_ONE_SCHEMA = ("items", "additionalProperties", "then", "else")
_MANY_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
# Gemma 4's template passes over a property that has the name of one of these keywords.
_KEYWORDS = frozenset({"description", "type", "properties", "required", "nullable"})
_HOW_TO_CALL = 'To call one, reply with only {"name": <its name>, "arguments": <a JSON object>}.'


def tools_that_fit(tools: Any, template: ChatTemplate) -> Any:
    """`tools`, with schemas made simple and then spelled out, as far as the template needs that."""
    if not isinstance(tools, list) or not template.describes_tools or template.shows_schemas:
        return tools
    return [_fitted(tool, template) for tool in tools]


def with_tools_listed(
    messages: list[Message], tools: Sequence[Any], *, bare: bool
) -> list[Message]:
    """The messages with the tools in their system message, for a template that lists none.

    With `bare`, the model is also told to write a call as bare JSON.
    """
    lines = [
        json.dumps(function_of(tool) or tool, ensure_ascii=False, default=str) for tool in tools
    ]
    text = "\n".join(["You can call these tools:", *lines, *[_HOW_TO_CALL] * bare])
    first = messages[0]
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{first['content']}\n\n{text}"}, *messages[1:]]


def _fitted(tool: Any, template: ChatTemplate) -> Any:
    if (function := function_of(tool)) is None:
        return tool
    given = function.get("parameters")
    given = given if isinstance(given, Mapping) else {}
    description = str(function.get("description") or "")

    def as_tool(description: str, parameters: Any) -> dict[str, Any]:
        parameters = {"type": "object", "properties": {}} | parameters
        fitted = {**function, "description": description, "parameters": parameters}
        return {"type": "function", "function": fitted}

    simplifier = _Simplifier(given)
    parameters = simplifier.simple(given, ())
    markers: Markers[None] = Markers()
    written = template.written_tool(as_tool(description, _marked(parameters, markers)))
    if written and simplifier.is_whole and not markers.missing(written):
        return as_tool(description, parameters)
    spelled = json.dumps(given, ensure_ascii=False, default=str)
    description = f"{description} The JSON Schema of its parameters: {spelled}".lstrip()
    return as_tool(description, parameters if written else {})


class _Simplifier:
    """Puts what a reference names in its place, and makes a union with null `nullable`."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root, self._expanded = root, 0
        self.is_whole = True  # False once something was left out, as a circle of references is.

    def simple(self, given: Any, references: tuple[str, ...]) -> Any:
        """A simple copy of the schema `given`, to which `references` have led."""
        if not isinstance(given, Mapping):
            return given
        check_time()
        self._expanded += bool(references)
        own = {key: value for key, value in given.items() if key not in ("$defs", "definitions")}
        schema = _with_parts(own, lambda part: self.simple(part, references))
        if "$ref" in schema:
            schema = self._merged(self._target(schema.pop("$ref"), references), schema)
        for key in ("anyOf", "oneOf", "allOf"):
            members = schema[key] if isinstance(schema.get(key), list) else []
            others = [member for member in members if member != {"type": "null"}]
            if len(others) == 1 and isinstance(others[0], dict):
                del schema[key]
                schema = self._merged(others[0], schema) | (
                    {"nullable": True} if members[1:] else {}
                )
        has_choices = "enum" in schema or "oneOf" in schema
        if has_choices and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"])  # gpt-oss's joins it to text.
        return schema

    def _merged(self, inner: dict[str, Any], outer: dict[str, Any]) -> dict[str, Any]:
        """One schema for `outer` and the schema `inner` that it has referred to or wrapped."""
        merged = inner | outer
        lost = {key for key in inner if inner[key] != merged[key]} - {"title", "default"}
        if "description" in lost:
            merged["description"] = f"{outer['description']} {inner['description']}"
        self.is_whole &= lost <= {"description"}
        return merged

    def _target(self, reference: Any, references: tuple[str, ...]) -> dict[str, Any]:
        target = referred(self._root, reference)
        has_room = len(references) < _DEEPEST_REFERENCE and self._expanded < _MOST_EXPANDED
        if not isinstance(target, Mapping) or reference in references or not has_room:
            self.is_whole = False
            return {"type": "object"}
        return dict(self.simple(target, (*references, reference)))


def _marked(given: Any, markers: Markers[None]) -> Any:
    """A copy of a schema, with a marker in each property's name, description and listed value."""
    if not isinstance(given, Mapping):
        return given
    schema = _with_parts(given, lambda part: _marked(part, markers))
    for key in ("description", "const"):
        if key in schema and schema[key] != "":
            schema[key] = markers.new(None)
    if isinstance(schema.get("enum"), list):
        schema["enum"] = [markers.new(None) for _ in schema["enum"]]
    if isinstance(listed := schema.get("properties"), Mapping):
        schema["properties"] = {markers.new(None): part for part in listed.values()}
        if not _KEYWORDS.isdisjoint(listed):
            markers.new(None)  # It is written nowhere, so the schema counts as incomplete.
    return schema


def _with_parts(schema: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy of `schema`, with `change` applied to each schema directly inside it."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in _MANY_SCHEMAS and isinstance(value, list):
            copy[key] = list(map(change, value))
        elif key in ("properties", "patternProperties") and isinstance(value, Mapping):
            copy[key] = {name: change(part) for name, part in value.items()}
        elif key in _ONE_SCHEMA:
            copy[key] = change(value)
    return copy
