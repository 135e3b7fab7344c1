"""Applies the keywords that stand beside a `$ref`, a union or an `enum` to what those offer.

llguidance does this for JSON. These functions serve the other notations of arguments.
"""

import operator
from typing import Any

from kvgrove.chat.replies.tools import type_name
from kvgrove.errors import InvalidRequest
from kvgrove.grammar.schema import Schema, without_definitions

NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_NUMBER_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_LENGTH_BOUNDS = {"minLength": operator.ge, "maxLength": operator.le}
_LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
# The keywords of each group get their meaning from each other, so two schemas cannot mix them.
_GROUPS = (
    ("properties", "additionalProperties", "patternProperties"),
    ("items", "prefixItems", "additionalItems"),
)
_OTHERS = (
    *("type", "enum", "const", "required", "pattern", "format", "multipleOf"),
    *("$ref", "anyOf", "oneOf", "allOf", "contains", "uniqueItems", "propertyNames"),
    *("dependentRequired", "dependentSchemas", "dependencies", "not", "if"),
)
_KEYWORDS = frozenset((*_LOWER, *_UPPER, *_GROUPS[0], *_GROUPS[1], *_OTHERS))


def narrowed(member: Any, schema: Schema, keyword: str) -> Any:
    """A schema for what both `member` and `schema` without `keyword` allow. False is nothing."""
    beside = {key: value for key, value in schema.items() if key in _KEYWORDS and key != keyword}
    if not beside or member is False:
        return member
    both = without_definitions(member) if isinstance(member, dict) else {}
    for group in _GROUPS:
        ours, theirs = ({key: s[key] for key in group if key in s} for s in (both, beside))
        if ours and theirs and ours != theirs:
            raise not_supported(f"{next(iter(theirs))} beside {keyword}")
    for key, value in beside.items():
        if key not in both or both[key] == value:
            both[key] = value
        elif key in _LOWER or key in _UPPER:
            both[key] = (max if key in _LOWER else min)(both[key], value)
        elif key == "required":
            both[key] = [*both[key], *value]
        elif key == "type":
            both[key] = sorted(_types(both) & _types(beside))
            if not both[key]:
                return False
        else:
            raise not_supported(f"{key} beside {keyword}")
    return both


def allowed_values(schema: Schema) -> list[Any]:
    """The values of `enum` or `const` that the keywords beside it allow."""
    tested = {"type", "enum", "const", "format", *_NUMBER_BOUNDS, *_LENGTH_BOUNDS}
    if untested := schema.keys() & _KEYWORDS - tested:
        raise not_supported(f"{min(untested)} beside enum or const")
    types = _types(schema) if "type" in schema else None

    def is_allowed(value: Any) -> bool:
        kind = type_name(value)
        kind = "integer" if kind == "number" and value.is_integer() else kind
        if (types is not None and kind not in types) or value != schema.get("const", value):
            return False
        if kind not in ("string", "integer", "number"):
            return True
        bounds, size = (_LENGTH_BOUNDS, len(value)) if kind == "string" else (_NUMBER_BOUNDS, value)
        return all(holds(size, schema[key]) for key, holds in bounds.items() if key in schema)

    values = list(filter(is_allowed, schema["enum"] if "enum" in schema else [schema["const"]]))
    if not values:
        raise cannot_follow("an enum or const in it has no value that is allowed")
    return values


def cannot_follow(cause: str) -> InvalidRequest:
    return InvalidRequest(f"Cannot follow this tool's schema: {cause}.")


def not_supported(keyword: str) -> InvalidRequest:
    return cannot_follow(
        f"in this model's format of calls, {keyword} is not supported there. Leave it out, or do "
        "not make the tool strict"
    )


def _types(schema: Schema) -> set[str]:
    named = schema["type"]
    types = {named} if isinstance(named, str) else set(named)
    return types | {"integer"} if "number" in types else types
