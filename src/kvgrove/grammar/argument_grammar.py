"""A JSON schema as a grammar for values in a notation that is not JSON."""

import json
from typing import Any

from kvgrove.chat.replies.formats import JSON, Notation
from kvgrove.chat.replies.tools import ALL_TYPES, referred
from kvgrove.chat.replies.values import write_value
from kvgrove.grammar.lark import ANY, Lark, quoted, regex_terminal
from kvgrove.grammar.narrowing import (
    NUMBER_KEYWORDS,
    allowed_values,
    cannot_follow,
    narrowed,
    not_supported,
)
from kvgrove.grammar.schema import Schema, guided, standing_alone

_NEVER_FOLLOWED = {"not", "if"}
_FOLLOWED_ONLY_IN_JSON = {
    *("contains", "uniqueItems", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
}
_UNIONS = ("anyOf", "oneOf", "allOf")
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
        self._anything: Schema = {}
        self._names: dict[tuple[int, int], str] = {}
        # Each value that has a name. The list keeps its schema alive, and so that id unique.
        self._values: list[tuple[str, Schema, Notation]] = []

    def arguments(self, notation: Notation) -> str:
        schema = self._root
        while "$ref" in schema:
            schema = self._narrowed(self._referred(schema), schema, "$ref")
        self._check(schema, {*_UNIONS, "enum", "const", *_NEVER_FOLLOWED, *_FOLLOWED_ONLY_IN_JSON})
        arguments = self._object(schema, notation)
        for name, schema, notation in self._values:  # It grows meanwhile.
            self._lark.rule(" | ".join(self._choices(schema, notation)), name)
        return arguments

    def _value(self, schema: Any, notation: Notation) -> str:
        """The name of the rule for a value and for the text that the notation puts after each."""
        if schema is False:
            raise cannot_follow("a part of it allows nothing")
        schema = schema if isinstance(schema, dict) and schema else self._anything
        key = id(schema), id(notation)
        if key not in self._names:
            self._names[key] = self._lark.new_name()
            self._values.append((self._names[key], schema, notation))
        return self._names[key]

    def _choices(self, schema: Schema, notation: Notation) -> list[str]:
        self._check(schema, _NEVER_FOLLOWED)
        if "$ref" in schema:
            return [self._value(self._narrowed(self._referred(schema), schema, "$ref"), notation)]
        if union := next((key for key in _UNIONS if schema.get(key)), None):
            self._check(schema, {"allOf"} if len(schema.get("allOf", ())) > 1 else set())
            members = (self._narrowed(member, schema, union) for member in schema[union])
            choices = [self._value(m, notation) for m in members if m is not False]
            return choices or [self._value(False, notation)]
        if "const" in schema or "enum" in schema:
            return [self._exactly(value, notation) for value in allowed_values(schema)]
        named = schema.get("type") or sorted(ALL_TYPES - {"integer"})
        if not notation.quote and not schema.get("type") and "properties" not in schema:
            # Any text reads as some value, unless that is a number or a list out of its bounds.
            named = "array" if schema.keys() & {"items", "minItems", "maxItems"} else "string"
            named = "number" if schema.keys() & NUMBER_KEYWORDS else named
        kinds = [named] if isinstance(named, str) else named
        return [self._typed(kind, schema, notation) for kind in kinds]

    def _narrowed(self, member: Any, schema: Schema, keyword: str) -> Any:
        """`member` of `schema[keyword]`, with what the rest of `schema` asks of it too."""
        self._lark.spend(len(schema))  # References may run in a circle.
        both = narrowed(member, schema, keyword)
        if both is not member:
            self._lark.spend(len(json.dumps(both)))
        return both

    def _typed(self, kind: str, schema: Schema, notation: Notation) -> str:
        if kind == "string":
            return self._lark.shared_rule(self._string(schema, notation))
        if kind in ("boolean", "null"):
            values = (True, False) if kind == "boolean" else (None,)
            return self._lark.either(self._exactly(value, notation) for value in values)
        inner = (notation.objects if kind == "object" else notation.lists) or notation
        if kind not in ("object", "array"):
            bounds = {key: schema[key] for key in NUMBER_KEYWORDS if key in schema}
            body = self._lark.shared_rule(guided({"type": kind, **bounds}))
        elif inner is JSON:
            body = self._lark.shared_rule(
                guided(standing_alone(schema | {"type": kind}, self._root))
            )
        else:
            self._check(schema, _FOLLOWED_ONLY_IN_JSON)
            body = (self._object if kind == "object" else self._array)(schema, inner)
        return f"{body} {self._lark.literal(notation.after_value)}"

    def _exactly(self, value: Any, notation: Notation) -> str:
        return self._lark.literal(write_value(value, notation) + notation.after_value)

    def _string(self, schema: Schema, notation: Notation) -> str:
        lark, quote, rules = self._lark, notation.quote, []
        if isinstance(pattern := schema.get("pattern"), str):
            rules.append(regex_terminal(_anchored(pattern), "dw"))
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
        first, others = schema.get("prefixItems", []), schema.get("items")
        if isinstance(others, list):  # A tuple, as draft 7 writes it.
            first, others = others, schema.get("additionalItems")
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        most = None if most is None else int(most)
        fixed = [self._value(item, notation) for item in first[:most]]
        if (most is not None and least > most) or (others is False and least > len(fixed)):
            raise cannot_follow("a list in it can never have its minItems")
        items = f" {comma} ".join(fixed)
        if others is not False and (most is None or most > len(fixed)):
            item, done = self._value(others, notation), len(fixed) or 1
            count = f"{{{max(least - done, 0)},{'' if most is None else most - done}}}"
            more = "" if most == done else f"({comma} {item}){count}"
            items = f"{items} {more}" if fixed else f"({item} {more}){'?' * (not least)}"
        return self._lark.rule(f'"[" {items} "]"')

    def _referred(self, schema: Schema) -> Schema:
        target = referred(self._root, schema["$ref"])
        if not isinstance(target, dict):
            raise cannot_follow(f"no {str(schema['$ref'])[:100]!r} in it")
        return target

    def _check(self, schema: Schema, unsupported: set[str]) -> None:
        if found := sorted(key for key in unsupported if schema.get(key)):
            raise not_supported(found[0])


def _anchored(pattern: str) -> str:
    """A schema's pattern may match anywhere, but a terminal matches all of its text."""
    anything = ANY.strip("/")
    start = "" if pattern.startswith("^") else anything
    end = "" if pattern.endswith("$") and not pattern.endswith("\\$") else anything
    return f"{start}(?:{pattern[not start : len(pattern) - (not end)]}){end}"
