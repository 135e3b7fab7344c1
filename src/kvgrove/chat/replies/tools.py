"""The tools that a chat offers, and what their JSON schemas say of a call's arguments."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ALL_TYPES = frozenset(_TYPE_NAMES.values())
_DEEPEST_UNION = 6  # References may run in a circle.


class Tool(NamedTuple):
    """A function that the model may call."""

    parameters: Mapping[str, Any]
    strict: bool  # Whether a grammar holds its calls to `parameters`.

    def types_of(self, key: str) -> frozenset[str]:
        """The JSON types that the argument `key` may have."""
        return self._types(self._property(self.parameters, key), _DEEPEST_UNION)

    def in_order(self, value: Any, schema: Any = None) -> Any:
        """Arguments with their keys in the schema's order, in which a grammar has them written."""
        schema = self._followed(self.parameters if schema is None else schema)
        if isinstance(value, list):
            return [self.in_order(item, schema.get("items", {})) for item in value]
        listed = schema.get("properties")
        if not isinstance(value, Mapping) or not isinstance(listed, Mapping):
            return value
        keys = dict.fromkeys([*(key for key in listed if key in value), *value])
        return {key: self.in_order(value[key], listed.get(key, {})) for key in keys}

    def _property(self, schema: Any, key: str) -> Any:
        listed = self._followed(schema).get("properties")
        return listed.get(key) if isinstance(listed, Mapping) else None

    def _followed(self, schema: Any) -> Mapping[str, Any]:
        if isinstance(schema, Mapping) and "$ref" in schema:
            schema = referred(self.parameters, schema["$ref"])
        return schema if isinstance(schema, Mapping) else {}

    def _types(self, schema: Any, depth: int) -> frozenset[str]:
        schema = self._followed(schema)
        named = schema.get("type")
        members = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(named, str | list):
            types = set(map(str, [named] if isinstance(named, str) else named))
        elif isinstance(values, list):
            types = set(map(type_name, values))
        elif isinstance(members, list) and depth and len(members) <= len(ALL_TYPES):
            types = {name for member in members for name in self._types(member, depth - 1)}
        else:
            return ALL_TYPES
        if "number" in types:
            types.add("integer")
        return frozenset(types | {"null"} if schema.get("nullable") else types)


class ToolChoice(NamedTuple):
    """What a client of the server asks of a reply's calls."""

    allowed: Collection[str]
    strict: Collection[str]
    required: bool
    parallel: bool


def read_tools(listed: object, choice: ToolChoice | None) -> dict[str, Tool]:
    """The tools that may be called, by name. Each is given bare, or inside `function`."""
    tools = {}
    for entry in listed if isinstance(listed, list | tuple) else ():
        function = entry.get("function", entry) if isinstance(entry, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
            continue  # Only the template knows what to make of it.
        if choice is None or name in choice.allowed:
            parameters = function.get("parameters")
            if not parameters or not isinstance(parameters, Mapping):
                parameters = {"properties": {}}
            strict = function.get("strict") is True if choice is None else name in choice.strict
            tools[name] = Tool({"type": "object", **parameters}, strict)
    return tools


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "")


def referred(root: Any, reference: object) -> Any:
    """The part of the schema `root` that a `$ref` names, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    for step in reference.split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        try:
            root = root[int(step) if isinstance(root, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
    return root
