"""The tools that a chat offers, and what their JSON schemas say of a call's arguments."""

from collections.abc import Collection, Iterator, Mapping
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
_DEEPEST_UNION = 32


class Tool(NamedTuple):
    """A function that the model may call."""

    parameters: Mapping[str, Any]
    strict: bool  # Whether a grammar holds its calls to `parameters`.
    # The syntax ("lark" or "regex") and the definition that the one argument, `input`, follows.
    input_grammar: tuple[str, str] | None = None

    def types_of(self, key: str) -> frozenset[str]:
        """The JSON types that the argument `key` may have."""
        known: dict[int, frozenset[str]] = {}
        schemas = self.schemas_of(key) or [self.parameters.get("additionalProperties")]
        return frozenset().union(*(self._types(schema, known, 0) for schema in schemas))

    def schemas_of(self, key: str) -> list[Any]:
        """The schemas of the argument `key`: several, if the arguments are a union."""
        listed = (schema.get("properties") for schema in self._alternatives())
        return [each[key] for each in listed if isinstance(each, Mapping) and key in each]

    def in_order(self, value: Any, schema: Any = None) -> Any:
        """Arguments with their keys in the schema's order, in which a grammar has them written."""
        if not isinstance(value, list | Mapping):
            return value
        schema = self._followed(self.parameters if schema is None else schema)
        if isinstance(value, list):
            return [self.in_order(item, schema.get("items", {})) for item in value]
        listed = schema.get("properties")
        if not isinstance(value, Mapping) or not isinstance(listed, Mapping):
            return value
        keys = dict.fromkeys([*(key for key in listed if key in value), *value])
        return {key: self.in_order(value[key], listed.get(key, {})) for key in keys}

    def _followed(self, schema: Any) -> Mapping[str, Any]:
        if isinstance(schema, Mapping) and "$ref" in schema:
            schema = referred(self.parameters, schema["$ref"])
        return schema if isinstance(schema, Mapping) else {}

    def _alternatives(self) -> Iterator[Mapping[str, Any]]:
        """The schema of the arguments, and each one that it refers to or combines."""
        waiting: list[Any] = [self.parameters]
        seen = set()
        while waiting:
            schema = waiting.pop()
            if isinstance(schema, Mapping) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                waiting += [referred(self.parameters, schema.get("$ref"))]
                waiting += [schema.get("then"), schema.get("else")]
                waiting += _members(schema, "anyOf", "oneOf", "allOf")

    def _types(self, schema: Any, known: dict[int, frozenset[str]], depth: int) -> frozenset[str]:
        """The types that `schema` allows. `known` has those of the schemas seen so far, by id."""
        if not isinstance(schema, Mapping) or depth > _DEEPEST_UNION:
            return ALL_TYPES
        if id(schema) in known:
            return known[id(schema)]
        known[id(schema)] = frozenset()  # A reference that runs in a circle adds no type.
        types = _own_types(schema)
        for part in [referred(self.parameters, schema.get("$ref")), *_members(schema, "allOf")]:
            types &= self._types(part, known, depth + 1)
        if members := _members(schema, "anyOf", "oneOf"):
            types &= frozenset().union(*(self._types(one, known, depth + 1) for one in members))
        known[id(schema)] = types | {"null"} if schema.get("nullable") else types
        return known[id(schema)]


class ToolChoice(NamedTuple):
    """What a client of the server asks of a reply's calls."""

    allowed: Collection[str]
    strict: Collection[str]
    required: bool
    parallel: bool
    input_grammars: Mapping[str, tuple[str, str]] = {}  # As in `Tool`, by the tool's name.


def read_tools(listed: object, choice: ToolChoice | None) -> dict[str, Tool]:
    """The tools that may be called, by name. Each is given bare, or inside `function`."""
    tools = {}
    for entry in listed if isinstance(listed, list | tuple) else ():
        if (function := function_of(entry)) is None:
            continue
        name = function["name"]
        if choice is None or name in choice.allowed:
            parameters = function.get("parameters")
            if not parameters or not isinstance(parameters, Mapping):
                parameters = {"properties": {}}
            strict = function.get("strict") is True if choice is None else name in choice.strict
            grammar = choice.input_grammars.get(name) if choice else None
            tools[name] = Tool({"type": "object", **parameters}, strict or bool(grammar), grammar)
    return tools


def function_of(tool: object) -> Mapping[str, Any] | None:
    """The part of a tool that has its name. None if only the template knows what to make of it."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    has_name = isinstance(function, Mapping) and isinstance(function.get("name"), str)
    return function if has_name else None


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "")


def _own_types(schema: Mapping[str, Any]) -> frozenset[str]:
    """The types that a schema's `type`, `const` or `enum` allows."""
    named = schema.get("type")
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(named, str | list):
        types = frozenset(map(str, [named] if isinstance(named, str) else named))
    else:
        types = frozenset(map(type_name, values)) if isinstance(values, list) else ALL_TYPES
    return types | {"integer"} if "number" in types else types


def _members(schema: Mapping[str, Any], *keys: str) -> list[Any]:
    return [one for key in keys if isinstance(schema.get(key), list) for one in schema[key]]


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
