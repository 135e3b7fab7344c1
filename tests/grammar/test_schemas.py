"""JSON schemas as pydantic and zod write them, for content and for calls in every format."""

import datetime
import enum
import json
import pathlib
import random
from typing import Annotated, Literal

import pydantic
import pytest

from kvgrove import InvalidRequest
from kvgrove.chat.replies.calls import ToolCall, write_calls
from kvgrove.chat.replies.formats import FAMILIES
from kvgrove.chat.replies.parts import as_message
from kvgrove.chat.replies.reader import read_reply
from kvgrove.chat.replies.tools import Tool
from kvgrove.chat.replies.turn import Turn
from kvgrove.grammar.limits import MOST_KEYS
from tests.support.chats import SPECIAL
from tests.support.tiny import VOCAB_SIZE

NAME = {"properties": {"name": {"type": "string"}}, "required": ["name"], "type": "object"}
AGE = {"properties": {"age": {"type": "integer"}}, "type": "object"}
FORMS = [form for family in FAMILIES for form in family]


@pytest.fixture
def fits(grammars, accepts):
    return lambda schema, value: accepts(grammars.compile(json_schema=schema), json.dumps(value))


@pytest.mark.parametrize(
    ("schema", "is_open"),
    [
        (NAME, False),
        ({"anyOf": [NAME, {"type": "null"}]}, False),
        ({"$ref": "#/$defs/a", "$defs": {"a": NAME}}, False),
        (NAME | {"additionalProperties": True}, True),
        (NAME | {"patternProperties": {"^age$": {}}}, True),
        (NAME | {"required": ["name", "age"]}, True),
        ({"type": "object"}, True),
        ({"allOf": [NAME, AGE]}, True),
        ({"allOf": [{"$ref": "#/$defs/a"}, AGE], "$defs": {"a": NAME}}, True),
        (NAME | {"anyOf": [AGE]}, True),
    ],
)
def test_a_plain_object_gets_only_its_own_keys(fits, schema, is_open):
    before = json.dumps(schema)

    assert fits(schema, {"name": "a", "age": 1}) == is_open
    assert is_open or fits(schema, {"name": "a"})
    assert json.dumps(schema) == before


def test_keywords_are_not_looked_for_in_names_or_values(fits):
    value = {"format": "x", "properties": {}}
    schema = {"properties": {"format": {"const": value}, "propertyNames": {"type": "null"}}}

    assert fits(schema, {"format": value, "propertyNames": None})


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (pathlib.Path, "/a", 1),
        (bytes, "a", 1),
        (pydantic.SecretStr, "a", 1),
        (datetime.date, "2020-01-02", "soon"),
        (dict[Colour, int], {"blue": 1}, {"green": 1}),
        (dict[Literal["a", "b"], int], {"a": 1}, {"a": "b"}),
        (dict[datetime.date, int], {"2020-01-02": 1}, {"2020-01-02": "a"}),
        (dict[Annotated[str, pydantic.Field(max_length=2)], int], {"ab": 1}, {"abc": 1}),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog"}, {"kind": 1}),
    ],
    ids=str,
)
def test_schemas_as_pydantic_writes_them(fits, hint, good, bad):
    model = pydantic.create_model("Model", value=(hint, ...))

    assert fits(model, {"value": good})
    assert not fits(model, {"value": bad})


def test_a_record_as_zod_writes_it(fits):
    record = {"type": "object", "additionalProperties": {"type": "number"}}

    assert fits(record | {"propertyNames": {"type": "string"}}, {"a": 1})
    assert fits(record | {"propertyNames": {"pattern": "^a"}}, {"ab": 1})
    assert not fits(record | {"propertyNames": {"pattern": "^a"}}, {"b": 1})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"not": {"type": "string"}}, "not"),
        ({"properties": {f"p{n}": {} for n in range(15_000)}}, f"at most {MOST_KEYS:,}"),
    ],
    ids=["oneOf", "not", "large"],
)
def test_a_refusal_names_the_cause_and_no_option_that_we_lack(grammars, schema, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        grammars.compile(json_schema=schema)

    assert not any(word in str(refusal.value) for word in ("coerce", "lenient", "panic", "%json"))


class Stop(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(max_length=3)]
    after: "Stop | None" = None


class Trip(pydantic.BaseModel):
    note: str
    code: Annotated[str, pydantic.Field(pattern="^[A-Z]{2}$")]
    colour: Colour = Colour.RED
    days: Annotated[int, pydantic.Field(ge=1, le=12)] | None
    stops: Annotated[list[Stop], pydantic.Field(min_length=1, max_length=2)]
    pair: tuple[bool, float]
    prices: dict[str, bool] = {}


TRIP = {
    "note": "a </b> 'é'\n\"天\"",
    "code": "NO",
    "days": None,
    "stops": [{"name": "a", "after": {"name": ""}}],
    "pair": [True, -1.5],
    "prices": {"x": False},
}
WRONG = [{"code": "N"}, {"days": 13}, {"stops": []}, {"pair": [1, 1]}, {"colour": "x"}, {"more": 1}]


def forced(form, schema=None):
    tools = {"trip": Tool(schema or Trip.model_json_schema(), strict=True)}
    return Turn(tools=tools, forms=(form,), required=True, parallel=False)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.opening + form.call[:9])
def test_a_strict_call_is_held_to_its_schema_in_its_own_format(grammars, accepts, form):
    def allows(arguments):
        call = ToolCall("trip", arguments, "abcdefghi")
        return accepts(grammars.for_turn(forced(form)), write_calls([call], form))

    assert allows(TRIP)
    assert [change for change in WRONG if allows(TRIP | change)] == []
    assert not allows({key: value for key, value in TRIP.items() if key != "days"})


@pytest.mark.parametrize("form", [family[0] for family in FAMILIES], ids=lambda form: form.call[:9])
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(grammars, tokenizer, form):
    draws = random.Random(0)
    closers = {t for t in range(VOCAB_SIZE) if tokenizer.show([t]) in "\"',]})"}
    closers |= set(range(VOCAB_SIZE, VOCAB_SIZE + len(SPECIAL)))
    for _ in range(8):
        constraint, text = grammars.for_turn(forced(form)), b""
        while not constraint.finished:
            allowed = constraint.allowed().nonzero()[0].tolist()
            tokens = [draws.choice(allowed)]
            if draws.random() < 0.5:  # A string or a number has to end sometime.
                tokens = [draws.choice([t for t in allowed if t in closers] or allowed)]
                for ending in (form.notation.after_value, form.notation.key[1]):
                    ids = tokenizer.encode(ending, False)
                    if ids and constraint._matcher.validate_tokens(ids) == len(ids):
                        tokens = ids
                        break
            for token in tokens:
                constraint.advance(token)
                text += tokenizer.token_bytes(token)

        message = as_message(read_reply(forced(form), text.decode(), cut=False))
        assert message.keys() == {"role", "tool_calls"}, text
        (call,) = message["tool_calls"]
        Trip.model_validate_json(json.dumps(call["function"]["arguments"]), strict=True)


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
PAIR = [{"type": "integer"}, {"type": "boolean"}]
# A schema, a value that it allows, and one that only a part of it allows.
COMBINED = {
    "ref": ({"$ref": "#/$defs/digit", "maximum": 5}, 5, 6),
    "looser": ({"$ref": "#/$defs/digit", "maximum": 50}, 9, 10),
    "anyOf": ({"anyOf": [DIGIT, {"type": "null"}], "minimum": 3}, 3, 2),
    "type": ({"anyOf": [DIGIT, {"type": "boolean"}], "type": "number"}, 3, True),
    "allOf": ({"allOf": [{"type": "string"}], "maxLength": 2}, "ab", "abc"),
    "enum": ({"enum": [1, 7, "a"], "type": "integer", "maximum": 5}, 1, 7),
    "length": ({"enum": ["a", "abc"], "maxLength": 2}, "a", "abc"),
    "untyped": ({"maximum": 5}, 5, 6),
    "tuple": ({"type": "array", "items": PAIR, "additionalItems": False}, [1, True], [True, 1]),
    "rest": (
        {"type": "array", "items": PAIR, "additionalItems": DIGIT},
        [1, True, 2],
        [1, True, 12],
    ),
    "short": ({"type": "array", "prefixItems": PAIR, "maxItems": 1}, [1], [1, True]),
}


@pytest.mark.parametrize("form", [FAMILIES[n][0] for n in (1, 3, 6)], ids=["tags", "gemma", "list"])
@pytest.mark.parametrize("name", COMBINED)
def test_keywords_beside_a_reference_or_a_union_hold_too(grammars, accepts, form, name):
    value, good, bad = COMBINED[name]
    schema = {"type": "object", "properties": {"n": value}, "$defs": {"digit": DIGIT}}

    def allows(n):
        text = write_calls([ToolCall("trip", {"n": n}, "abcdefghi")], form)
        return accepts(grammars.for_turn(forced(form, schema)), text)

    assert (allows(good), allows(bad)) == (True, False)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"type": "string", "not": {"const": "a"}}, "not is not supported"),
        ({"enum": ["a", "b"], "pattern": "a"}, "pattern beside enum"),
        ({"anyOf": [{"type": "string", "pattern": "a"}], "pattern": "b"}, "pattern beside anyOf"),
        ({"enum": [7], "maximum": 5}, "no value"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(grammars, value, cause):
    with pytest.raises(InvalidRequest, match=cause):
        grammars.for_turn(forced(FAMILIES[3][0], {"properties": {"n": value}}))
