"""A caller's JSON schema, made into one that llguidance follows and that a model can finish."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from kvgrove.chat.replies.tools import referred
from kvgrove.errors import InvalidRequest
from kvgrove.grammar import limits
from kvgrove.grammar.limits import check_json, check_limit

Schema = dict[str, Any]

# One way to write the white space lets keys and punctuation be forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_UNIONS = ("anyOf", "oneOf", "allOf")
_OTHER_PARTS = ("items", "prefixItems", "additionalProperties", "additionalItems")
_NOTES = ("title", "description", "default", "examples", "$comment")
_ALLOWS_MORE = {"additionalProperties", "patternProperties", "unevaluatedProperties", "$ref"}


def read_schema(given: object) -> Schema:
    """A prepared copy of a schema that is given as a dict, as JSON text or as a pydantic class."""
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    try:
        check_json(given)
        value = json.loads(given) if isinstance(given, str) else given
        if isinstance(value, Mapping):
            if value is not given:
                check_json(value)
            schema: Schema = json.loads(json.dumps(dict(value), allow_nan=False))
            _prepare(schema)
            return schema
    except InvalidRequest:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"json_schema is not valid JSON: {error}.") from None
    raise InvalidRequest(
        "json_schema must be a dict, the JSON text of one or a pydantic class, "
        f"not {type(value).__name__}."
    )


def guided(schema: Schema) -> str:
    """A prepared schema as a rule in llguidance's Lark syntax."""
    own = schema.get("x-guidance", {})
    options = _LAYOUT | own if isinstance(own, dict) else own
    return "%json " + json.dumps({**schema, "x-guidance": options}, separators=(",", ":"))


def moved(schema: Schema, place: str) -> Schema:
    """A copy of `schema` whose references into itself hold once it lies at `place`."""
    copy: Schema = json.loads(json.dumps(schema))
    copy.pop("$id", None)
    for part in _walk(copy):
        target = part.get("$ref")
        if isinstance(target, str) and (target == "#" or target.startswith("#/")):
            part["$ref"] = place + target[1:]
    return copy


def standing_alone(part: Schema, root: Schema) -> Schema:
    """A copy of a part of `root`, with the definitions that it needs and no others."""
    names: dict[str, str] = {}
    originals, copies, characters = [part], [], 0
    for original in originals:
        text = json.dumps(without_definitions(original))
        characters += len(text)
        check_limit("This tool's schema", characters, limits.MOST_CHARACTERS, "characters")
        copies.append(json.loads(text))
        for inner in _walk(copies[-1]):
            if (target := referred(root, reference := inner.get("$ref", ""))) is not None:
                if reference not in names:
                    names[reference] = f"d{len(names)}"
                    originals.append(target)
                inner["$ref"] = f"#/$defs/{names[reference]}"
    definitions = dict(zip(names.values(), copies[1:], strict=True))
    return {**copies[0], "$defs": definitions} if definitions else copies[0]


def without_definitions(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return {key: v for key, v in schema.items() if key not in ("$defs", "definitions", "$id")}


def _prepare(root: Schema) -> None:
    parts = list(_walk(root))
    references = {part["$ref"] for part in parts if isinstance(part.get("$ref"), str)}
    check_limit("This schema", len(references), limits.MOST_REFERENCES, "targets of $ref")
    stay_open = _combined_parts(root, parts)
    properties = optional = 0
    for part in parts:
        for note in _NOTES:
            part.pop(note, None)
        # The standard makes a format that is not known a mere note.
        if isinstance(part.get("format"), str) and not _is_known_format(part["format"][:40]):
            del part["format"]
        if "propertyNames" in part:
            _restate_property_names(root, part)
        if id(part) not in stay_open and _is_plain_object(part):
            part["additionalProperties"] = False  # Or a model invents keys until its limit.
        listed, required = _names(part.get("properties")), _names(part.get("required"))
        properties += len(listed | required)
        optional += len(listed - required)
        check_limit("An object of this schema", len(listed | required), limits.MOST_KEYS, "keys")
        check_limit("This schema", properties, limits.MOST_PROPERTIES, "properties")
        check_limit("This schema", optional, limits.MOST_OPTIONAL, "optional properties")
    check_json(root)  # Restating `propertyNames` repeats parts.


def _names(names: object) -> set[str]:
    return set(map(str, names)) if isinstance(names, dict | list) else set()


def _walk(schema: object, seen: set[int] | None = None) -> Iterator[Schema]:
    """`schema` and each schema inside it. Those in `seen` are skipped, and the others added."""
    pending, seen = [schema], set() if seen is None else seen
    while pending:
        part = pending.pop()
        if not isinstance(part, list | dict) or id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, list):
            pending += part
            continue
        yield part
        for key, inner in part.items():
            if key in _MAPS and isinstance(inner, dict):
                pending += inner.values()
            elif key in _UNIONS or key in _OTHER_PARTS:
                pending.append(inner)


def _combined_parts(root: Schema, parts: list[Schema]) -> set[int]:
    """The ids of the schemas that describe an object only together with another."""
    pending = [part["allOf"] for part in parts if "allOf" in part]
    for part in parts:
        if "properties" in part or "required" in part:
            pending += [part.get("anyOf"), part.get("oneOf"), referred(root, part.get("$ref"))]
    found: set[int] = set()
    while pending:
        pending += [referred(root, part.get("$ref")) for part in _walk(pending.pop(), found)]
    return found


def _is_plain_object(part: Schema) -> bool:
    listed, required = part.get("properties"), part.get("required", [])
    least = part.get("minProperties", 0)
    return (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in listed for key in required)
        and isinstance(least, int)
        and least <= len(listed)
        and part.keys().isdisjoint({*_ALLOWS_MORE, *_UNIONS})
    )


def _restate_property_names(root: Schema, part: Schema) -> None:
    """Say what `propertyNames` says with keywords that llguidance has, where that can be done."""
    names = part["propertyNames"]
    if isinstance(names, dict) and "$ref" in names:
        names = referred(root, names["$ref"])
    names = {} if names is True else names
    if not isinstance(names, dict) or len(names) > 20:  # No schema of names has so many keywords.
        return
    rules = names.keys() - {"type", "format", *_NOTES}
    values = part.get("additionalProperties", {})
    if rules and ("properties" in part or "patternProperties" in part):
        return
    if rules == {"const"} or (rules == {"enum"} and isinstance(names["enum"], list)):
        keys = names["enum"] if "enum" in names else [names["const"]]
        part |= {"properties": {str(key): values for key in keys}, "additionalProperties": False}
    elif rules == {"pattern"}:
        part |= {"patternProperties": {names["pattern"]: values}, "additionalProperties": False}
    elif rules and rules <= {"minLength", "maxLength"}:
        pattern = f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
        part |= {"patternProperties": {pattern: values}, "additionalProperties": False}
    elif rules:
        return
    elif "properties" in part:
        part.setdefault("additionalProperties", True)
    del part["propertyNames"]


@lru_cache(maxsize=256)
def _is_known_format(name: str) -> bool:
    from llguidance import LLMatcher

    sample = f"start: {guided({'type': 'string', 'format': name})}"
    return bool(re.fullmatch(r"[a-z0-9-]{1,30}", name)) and not LLMatcher.validate_grammar(sample)
