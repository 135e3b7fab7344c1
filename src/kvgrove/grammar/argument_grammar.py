"""A JSON schema as a grammar for values in a notation that is not JSON."""

from typing import Any

from kvgrove.chat.replies.formats import JSON, Notation
from kvgrove.chat.replies.tools import ALL_TYPES, referred
from kvgrove.chat.replies.values import write_value
from kvgrove.errors import InvalidRequest
from kvgrove.grammar.lark import ANY, Lark, quoted
from kvgrove.grammar.schema import Schema, guided, moved

_NOT_FOLLOWED = {
    *("not", "if", "contains", "uniqueItems", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
}
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[A-Za-z0-9._+-]+@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
}
_FREE_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"


class ArgumentRules:
    """Adds to a grammar the rules for the arguments of one tool, whose schema is `root`."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._root = lark, root
        self._made: dict[tuple[int, int], str] = {}
        self._anything: Schema = {}

    def arguments(self, notation: Notation) -> str:
        schema = self._root
        if "$ref" in schema:
            schema = self._referred(schema)
        self._check(schema, {"anyOf", "oneOf", "allOf"})
        return self._object(schema, notation)

    def _value(self, schema: Any, notation: Notation) -> str:
        """A value, and the text that the notation puts after each."""
        if schema is False:
            raise InvalidRequest("Cannot follow this tool's schema: a part of it allows nothing.")
        schema = schema if isinstance(schema, dict) and schema else self._anything
        key = id(schema), id(notation)
        if key not in self._made:
            self._made[key] = name = self._lark.rule()  # Named first: a schema may hold itself.
            self._lark.rule(" | ".join(self._choices(schema, notation)), name)
        return self._made[key]

    def _choices(self, schema: Schema, notation: Notation) -> list[str]:
        if "$ref" in schema:
            return [self._value(self._referred(schema), notation)]
        if members := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            self._check(schema, {"properties", "allOf" * (len(members) > 1)})
            return [self._value(member, notation) for member in members]
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            return [self._exactly(value, notation) for value in values]
        named = schema.get("type") or sorted(ALL_TYPES - {"integer"})
        if not notation.quote and not schema.get("type") and "properties" not in schema:
            named = "string"  # Any text reads as some value.
        kinds = [named] if isinstance(named, str) else named
        return [self._typed(kind, schema, notation) for kind in kinds]

    def _typed(self, kind: str, schema: Schema, notation: Notation) -> str:
        if kind == "string":
            return self._string(schema, notation)
        if kind in ("boolean", "null"):
            values = (True, False) if kind == "boolean" else (None,)
            return self._lark.either(self._exactly(value, notation) for value in values)
        inner = (notation.objects if kind == "object" else notation.lists) or notation
        if kind not in ("object", "array"):
            bounds = {key: schema[key] for key in _NUMBER_KEYWORDS if key in schema}
            body = self._lark.rule(guided({"type": kind, **bounds}))
        elif inner is JSON:
            body = self._lark.rule(guided(self._standing_alone(schema | {"type": kind})))
        else:
            self._check(schema, set())
            body = (self._object if kind == "object" else self._array)(schema, inner)
        return f"{body} {self._lark.literal(notation.after_value)}"

    def _exactly(self, value: Any, notation: Notation) -> str:
        return self._lark.literal(write_value(value, notation) + notation.after_value)

    def _string(self, schema: Schema, notation: Notation) -> str:
        from llguidance import regex_to_lark

        lark, quote, rules = self._lark, notation.quote, []
        if isinstance(pattern := schema.get("pattern"), str):
            rules.append(f"/{regex_to_lark(_anchored(pattern), 'dw')}/")
        if schema.get("format") in _FORMATS:
            rules.append(f"/{_FORMATS[schema['format']]}/")
        if "minLength" in schema or "maxLength" in schema:
            least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
            rules.append(f"/(?s:.{{{least},{'' if most is None else int(most)}}})/")
        if not notation.escapes:
            ending = quote or notation.after_value
            text = lark.terminal(" & ".join([*rules, lark.without([ending.strip()])]))
            return f"{lark.literal(quote)} {lark.through(text, ending)}"
        # The other rules count characters as they are written, so then there are no escapes.
        letter = rf"[^{quote}\\\x00-\x1f]" + ("" if rules else rf"|\\[{quote}\\nrt]")
        text = lark.terminal(" & ".join([*rules, f"/({letter})*/"]))
        return lark.terminal(f"{quoted(quote)} {text} {quoted(quote)}")

    def _object(self, schema: Schema, notation: Notation) -> str:
        lark, (before, after) = self._lark, notation.key
        others, required = schema.get("additionalProperties", {}), schema.get("required", [])
        listed = dict(schema.get("properties", {}))
        listed |= {key: others for key in required if key not in listed}
        comma = lark.literal(notation.separator)
        # Built from the last key back: the pairs from here on, with and without one before them.
        first = later = ""
        if others is not False:
            taken = f" & ~({' | '.join(map(quoted, listed))})" if listed else ""
            name = lark.terminal(_FREE_KEY + taken)
            if lark.literal(before) == quoted(before):  # Text, which a listed key begins with too.
                key = lark.through(lark.terminal(f"{quoted(before)} {name}"), after)
            else:
                key = f"{lark.literal(before)} {lark.through(name, after)}"
            pair = lark.rule(f"{key} {self._value(others, notation)}")
            later = lark.rule(f"({comma} {pair})*")
            first = lark.rule(f"({pair} {later})?")
        for key in reversed(sorted(listed, key=str.lower) if notation.sorts_keys else listed):
            pair = f"{lark.literal(before + key + after)} {self._value(listed[key], notation)}"
            first = lark.either([f"{pair} {later}", *[first] * (key not in required)])
            later = lark.rule(f"({comma} {pair}){'?' * (key not in required)} {later}")
        opening, closing = map(lark.literal, notation.brackets)
        return lark.rule(f"{opening} {first} {closing}")

    def _array(self, schema: Schema, notation: Notation) -> str:
        comma = self._lark.literal(notation.separator)
        fixed = [self._value(item, notation) for item in schema.get("prefixItems", [])]
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        items = f" {comma} ".join(fixed)
        if schema.get("items") is not False and (most is None or most > len(fixed)):
            item, done = self._value(schema.get("items"), notation), len(fixed) or 1
            count = f"{{{max(least - done, 0)},{'' if most is None else int(most) - done}}}"
            more = "" if most == done else f"({comma} {item}){count}"
            items = f"{items} {more}" if fixed else f"({item} {more}){'?' * (not least)}"
        return self._lark.rule(f'"[" {items} "]"')

    def _standing_alone(self, schema: Schema) -> Schema:
        """A part of the root schema, with all that its references need."""
        if '"$ref"' not in guided(schema):
            return schema
        place = "#/$defs/root"
        return moved(schema, place) | {"$defs": {"root": moved(self._root, place)}}

    def _referred(self, schema: Schema) -> Schema:
        target = referred(self._root, schema["$ref"])
        if not isinstance(target, dict):
            raise InvalidRequest(f"Cannot follow this tool's schema: no {schema['$ref']!r} in it.")
        return target

    def _check(self, schema: Schema, also: set[str]) -> None:
        if found := sorted(key for key in _NOT_FOLLOWED | also if schema.get(key)):
            raise InvalidRequest(
                f"Cannot follow this tool's schema: in this model's format of calls, {found[0]} "
                "is not supported there. Leave it out, or do not make the tool strict."
            )


def _anchored(pattern: str) -> str:
    """A schema's pattern may match anywhere, but a terminal matches all of its text."""
    anything = ANY.strip("/")
    start = "" if pattern.startswith("^") else anything
    end = "" if pattern.endswith("$") and not pattern.endswith("\\$") else anything
    return f"{start}(?:{pattern[not start : len(pattern) - (not end)]}){end}"
