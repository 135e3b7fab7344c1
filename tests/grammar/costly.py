"""Schemas, regexes and tools that are deep or wide. Each maker takes a size."""

import random

from kvgrove.chat.replies.formats import FAMILIES
from kvgrove.chat.replies.tools import Tool
from kvgrove.chat.replies.turn import Turn
from kvgrove.grammar import limits

FORMS = [family[0] for family in FAMILIES]
INTEGER, TEXT = {"type": "integer"}, {"type": "string"}


def keys(count, stem="k"):
    return [f"{stem}{number}" for number in range(count)]


def record(properties, required=True, **more):
    names = list(properties) * required
    return {"type": "object", "properties": properties, "required": names, **more}


def spread(count, required):
    groups = [keys(min(count - n, 100), f"k{n}_") for n in range(0, count, 100)]
    return record({g[0]: record(dict.fromkeys(g[1:], TEXT), required) for g in groups}, required)


def nested(levels):
    schema = INTEGER
    for _ in range(levels - 3):
        schema = {"type": "array", "items": schema}
    return record({"a": schema})


def linked(count, link):
    parts = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(count - 1)}
    return record({"a": {"$ref": "#/$defs/d0"}}) | {"$defs": parts | {f"d{count - 1}": {}}}


def lists_of_one_definition(count):
    item = {"$ref": "#/$defs/a"}
    lists = {
        key: {"type": "array", "items": item, "maxItems": n + 1}
        for n, key in enumerate(keys(count))
    }
    return record(lists) | {"$defs": {"a": record(dict.fromkeys(keys(5), INTEGER))}}


def one(value):
    return record({"a": value})


def each(count, make):
    return [make(number) for number in range(count)]


# For each kind: its maker, and the size that must work. The size after that is refused.
SCHEMAS_AT_LIMITS = {
    "required keys": (lambda n: record(dict.fromkeys(keys(n), TEXT)), limits.MOST_KEYS),
    "optional keys": (lambda n: record(dict.fromkeys(keys(n), INTEGER), False), limits.MOST_KEYS),
    "names alone": (lambda n: {"type": "object", "required": keys(n)}, limits.MOST_KEYS),
    "properties": (lambda n: spread(n, True), limits.MOST_PROPERTIES),
    "optional properties": (lambda n: spread(n, False), limits.MOST_OPTIONAL),
    "levels": (nested, limits.MOST_LEVELS),
    "references": (lambda n: linked(n, dict), limits.MOST_REFERENCES),
    "pattern": (lambda n: one(TEXT | {"pattern": "^" + "(a|b)" * n + "$"}), limits.MOST_OPERATORS),
}
# For each kind: its maker, and the largest size to try.
SCHEMAS = {name: (make, 15 * size) for name, (make, size) in SCHEMAS_AT_LIMITS.items()} | {
    "doubling": (
        lambda n: linked(n, lambda r: record(dict.fromkeys("ab", r | {"type": "object"}))),
        60,
    ),
    "deep references": (lambda n: linked(n, lambda r: one(one(one(one(one(one(r))))))), 2000),
    "a circle": (lambda n: one({"$ref": "#/properties/a", "maximum": n}), 9),
    "lists": (lists_of_one_definition, 3000),
    "at least one key": (
        lambda n: record(dict.fromkeys(keys(n), TEXT), False, minProperties=1),
        2000,
    ),
    "enum": (lambda n: one({"enum": keys(n)}), 200_000),
    "const": (lambda n: one({"const": "ab c" * n}), 400_000),
    "forced text": (lambda n: one(TEXT | {"pattern": "^a*$", "minLength": n}), 10**10),
    "forced items": (
        lambda n: one({"type": "array", "minItems": n, "items": {"const": 1}}),
        10**10,
    ),
    "forced copies": (
        lambda n: one({"type": "array", "minItems": n, "items": {"const": "ab " * 3000}}),
        10**6,
    ),
    "forced circle": (lambda n: record({"k" * n: {"$ref": "#"}}), 100_000),
    "unions": (lambda n: one({"anyOf": each(n, lambda i: one({"const": i}))}), 20_000),
    "oneOf": (lambda n: one({"oneOf": each(n, lambda i: one({"const": f"v{i}"}))}), 10_000),
    "products": (
        lambda n: one(
            {
                "allOf": each(
                    n, lambda i: {"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]}
                )
            }
        ),
        100,
    ),
    "ranges": (
        lambda n: one(
            {
                "anyOf": each(
                    n, lambda i: {"type": "number", "minimum": i + 0.1234567, "maximum": 1e15}
                )
            }
        ),
        20_000,
    ),
    "key patterns": (lambda n: one({"patternProperties": {f"^a{i}_": {} for i in range(n)}}), 5000),
    "many patterns": (
        lambda n: one({"anyOf": each(n, lambda i: TEXT | {"pattern": f"^{'.?' * 1900}{i}$"})}),
        300,
    ),
    "key names": (
        lambda n: one(
            {"propertyNames": {"enum": keys(n)}, "additionalProperties": spread(n, True)}
        ),
        3000,
    ),
}
REGEXES = {
    "optional letters": (lambda n: "a?" * n + "b", 20_000),
    "late optional letters": (lambda n: "[01]{3}" + ".?" * n + "b", 4000),
    "empty choices": (lambda n: "[01]" + "(a|)" * n + "b", 10_000),
    "forced": (lambda n: f"((a{{{n}}}){{{n}}}){{{n}}}", 5000),
    "ambiguous": (lambda n: f"((.{{0,{n}}}){{0,{n}}}){{0,{n}}}x", 200),
    "groups": (lambda n: "(" * n + "a" + ")*" * n, 20_000),
    "case folding": (lambda n: "(?i)" + r"\p{Any}" * n, 20_000),
    "words": (lambda n: "|".join(keys(n)), 50_000),
    "classes": (lambda n: "".join(rf"[\w--\x{{{0x100 + i:x}}}]" for i in range(n)), 10_000),
}
LARKS = {
    "doubling terminals": (
        lambda n: f'start: T{n}\nT0: "a"\n' + "".join(f"T{i + 1}: T{i} T{i}\n" for i in range(n)),
        100,
    ),
    "doubling options": (
        lambda n: f'start: t{n}\nt0: "a"?\n' + "".join(f"t{i + 1}: t{i} t{i}\n" for i in range(n)),
        100,
    ),
    "a chain": (
        lambda n: (
            f'start: r0\nr{n}: "a" | "(" r0\n' + "".join(f"r{i}: r{i + 1}\n" for i in range(n))
        ),
        10_000,
    ),
    "a regular chain": (
        lambda n: f'start: r0\nr{n}: "a"\n' + "".join(f"r{i}: r{i + 1}\n" for i in range(n)),
        10_000,
    ),
    "ambiguous rules": (lambda n: f'start: s\ns: {"s " * n}| /./ | ""', 10_000),
    "brackets": (lambda n: f'start: {"(" * n}"a"{")" * n}', 50_000),
    "endless": (lambda n: f'start: "{"a" * n}" start', 50_000),
}


def forced_call(form, tools):
    return Turn(tools=tools, forms=(form,), required=True)


def many_tools(count, strict=True):
    def parameters(number):
        kinds = (TEXT, INTEGER, {"type": "array", "items": TEXT}, {"enum": keys(3)})
        return record({f"p{number}_{n}": kind for n, kind in enumerate(kinds)})

    return {f"tool{n}": Tool(parameters(n), strict or not n) for n in range(count)}


def requests(seed):
    """One request of each kind: its name, and the arguments of `Grammars.for_turn`."""
    draws = random.Random(seed)

    def size(largest):
        return max(round(largest ** (1 - draws.random() ** 2)), 2)

    def custom(syntax, definition):
        return {"run": Tool(one(TEXT), True, (syntax, definition))}

    for kinds in (SCHEMAS, REGEXES, LARKS, {"tools": (many_tools, 3000)}):
        for kind, (make, largest) in kinds.items():
            number, count = draws.randrange(len(FORMS) + 2), size(largest)
            given, form = make(count), FORMS[number % len(FORMS)]
            if number >= len(FORMS) and kinds in (SCHEMAS, REGEXES):
                keyword = "regex" if kinds is REGEXES else "json_schema"
                yield f"{kind}, {count}, as content", Turn(), {keyword: given}
                continue
            if kinds is SCHEMAS:
                given = {"run": Tool(given, True)}
            elif kind != "tools":
                given = custom("regex" if kinds is REGEXES else "lark", given)
            yield f"{kind}, {count}, format {number % len(FORMS)}", forced_call(form, given), {}


def write_some(constraint, tokens=40):
    """Follow a constraint for a few tokens, taking the last that it allows."""
    for _ in range(tokens):
        if constraint.finished:
            return
        for token in constraint.forced()[:100] or [int(constraint.allowed().nonzero()[0][-1])]:
            constraint.advance(token)
