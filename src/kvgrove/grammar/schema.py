"""A caller's JSON schema, made into one that llguidance follows and that a model can finish."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from kvgrove.chat.replies.tools import referred
from kvgrove.errors import InvalidRequest

Schema = dict[str, Any]

# In a whole schema. llguidance fails on many more, and its time is quadratic in the optional ones.
MOST_PROPERTIES, MOST_OPTIONAL = 10_000, 5_000

# One way to write the white space lets keys and punctuation be forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_UNIONS = ("anyOf", "oneOf", "allOf")
_OTHER_PARTS = ("items", "prefixItems", "additionalProperties", "additionalItems")
_ALLOWS_MORE = {"additionalProperties", "patternProperties", "unevaluatedProperties", "$ref"}


def read_schema(given: object) -> Schema:
    """A prepared copy of a schema that is given as a dict, as JSON text or as a pydantic class."""
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    try:
        value = json.loads(given) if isinstance(given, str) else given
        if isinstance(value, Mapping):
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
    return "%json " + json.dumps({**schema, "x-guidance": options})


def moved(schema: Schema, place: str) -> Schema:
    """A copy of `schema` whose references into itself hold once it lies at `place`."""
    copy: Schema = json.loads(json.dumps(schema))
    copy.pop("$id", None)
    for part in _walk(copy):
        target = part.get("$ref")
        if isinstance(target, str) and (target == "#" or target.startswith("#/")):
            part["$ref"] = place + target[1:]
    return copy


def _prepare(root: Schema) -> None:
    parts = list(_walk(root))
    _check_size(parts)
    stay_open = _combined_parts(root, parts)
    for part in parts:
        # The standard makes a format that is not known a mere note.
        if isinstance(part.get("format"), str) and not _is_known_format(part["format"]):
            del part["format"]
        if "propertyNames" in part:
            _restate_property_names(root, part)
        if id(part) not in stay_open and _is_plain_object(part):
            part["additionalProperties"] = False  # Or a model invents keys until its limit.


def _check_size(parts: list[Schema]) -> None:
    count = optional = 0
    for part in parts:
        if isinstance(listed := part.get("properties"), dict):
            required = part["required"] if isinstance(part.get("required"), list) else []
            count += len(listed)
            optional += len(listed.keys() - map(str, required))
    if count > MOST_PROPERTIES or optional > MOST_OPTIONAL:
        raise InvalidRequest(
            f"This schema has {count:,} properties, {optional:,} of them optional. A schema may "
            f"have at most {MOST_PROPERTIES:,}, and {MOST_OPTIONAL:,} optional ones. Split it."
        )


def _walk(schema: object) -> Iterator[Schema]:
    """`schema` and each schema inside it."""
    pending = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            yield part
            pending += [part.get(key) for key in (*_UNIONS, *_OTHER_PARTS)]
            pending += [[*part[key].values()] for key in _MAPS if isinstance(part.get(key), dict)]


def _combined_parts(root: Schema, parts: list[Schema]) -> set[int]:
    """The ids of the schemas that describe an object only together with another."""
    pending = [part.get("allOf") for part in parts]
    for part in parts:
        if "properties" in part or "required" in part:
            pending += [part.get("anyOf"), part.get("oneOf"), referred(root, part.get("$ref"))]
    found: set[int] = set()
    while pending:
        for part in _walk(pending.pop()):
            if id(part) not in found:
                found.add(id(part))
                pending.append(referred(root, part.get("$ref")))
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
    if not isinstance(names, dict):
        return
    rules = names.keys() - {"type", "title", "description", "format", "default", "examples"}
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

    trial = f"start: {guided({'type': 'string', 'format': name})}"
    return bool(re.fullmatch(r"[a-z0-9-]{1,30}", name)) and not LLMatcher.validate_grammar(trial)
