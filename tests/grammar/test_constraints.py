import json
import re

import pytest

import kvgrove
from kvgrove.grammar.constraint import Grammars
from tests.support.checks import work
from tests.support.steps import Steps
from tests.support.tokenizer_kinds import KINDS, tokenizer_of

pytestmark = pytest.mark.all_backends

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "mood": {"enum": ["good", "bad"]},
    },
    "required": ["name", "age", "mood"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "regex", [r"\d{3}-\d{2}", "(yes|no)", r"[a-z ]{1,12}\.", "^é🦒[AB]/\n$", r"<\|im_end\|>A?", ""]
)
def test_every_sample_matches_its_regex(engine, regex):
    replies = engine.sample("A", n=8, temperature=1.5, seed=0, regex=regex)

    assert all(re.fullmatch(regex, reply.text, re.ASCII) for reply in replies)
    assert {reply.finish_reason for reply in replies} == {"stop"}
    assert all(engine.detokenize(reply.tokens) == reply.text for reply in replies)
    assert not any(2 in reply.tokens for reply in replies)


@pytest.mark.parametrize("schema", [PERSON, json.dumps(PERSON)])
def test_every_sample_fits_its_schema(engine, schema):
    replies = engine.sample("A", n=8, temperature=1, seed=0, json_schema=schema)

    people = [json.loads(reply.text) for reply in replies]
    assert all(list(person) == ["name", "age", "mood"] for person in people)
    assert all(len(person["name"]) <= 8 and 0 <= person["age"] <= 120 for person in people)
    assert {person["mood"] for person in people} <= {"good", "bad"}
    assert len({reply.text for reply in replies}) > 1


def test_a_real_model_answers_in_json(smollm):
    schema = {"properties": {"capital": {"type": "string"}}, "required": ["capital"]}
    schema |= {"type": "object", "additionalProperties": False}

    reply = smollm.generate("The capital of France, as JSON: ", json_schema=schema, max_tokens=12)

    assert json.loads(reply.text) == {"capital": "Paris"}


def test_forced_text_goes_in_as_one_chunk(new_engine):
    engine = new_engine(speculate=False)
    steps = Steps(engine)

    reply = engine.generate("AB", regex="[0-9]THIRTEENCHARS[0-9]{2}")

    assert len(reply.tokens) == 16
    assert steps.sizes == [2, 1 + 13, 1]


def test_logprobs_are_the_models_own_also_for_forced_tokens(new_engine, assert_same):
    reply = new_engine().generate("A", regex="XYZ[0-9]QRS[0-9]END")

    own = new_engine().logprobs(reply.context, last=len(reply.tokens))
    assert len(reply.tokens) == 11
    assert_same(reply.logprobs, own.astype(float))


@pytest.mark.parametrize("keywords", [{"chunk_size": 3}, {"speculate": False}, {}])
@pytest.mark.slow_on_transformers
def test_a_constrained_reply_is_the_same_however_it_is_computed(new_engine, keywords, assert_same):
    request = {"json_schema": PERSON, "temperature": 1, "seed": 3}
    expected = new_engine().generate("AB", **request)
    engine = new_engine(**keywords)

    in_batch = engine.generate(["CD", "AB", "ABC"], **request)[1]
    with work(engine) as again:
        warm = engine.generate("AB", **request)

    assert again.cached > 0
    for reply in (in_batch, warm, engine.generate("AB", use_cache=False, **request)):
        assert_same(reply, expected)


def test_limits_and_stops_cut_forced_text(engine):
    cut = engine.generate("A", regex="ABCDEFGH", max_tokens=3)
    stopped = engine.generate("A", regex="ABCDEFGH", stop=["DE"])
    whole = engine.generate("A", regex="ABC", max_tokens=3)

    assert (cut.text, cut.finish_reason, len(cut.logprobs)) == ("ABC", "length", 3)
    assert (stopped.text, stopped.stopped_by, stopped.context.text) == ("ABC", "DE", "AABC")
    assert (whole.text, whole.finish_reason) == ("ABC", "stop")


def test_forced_text_ends_at_the_context_size(new_engine):
    reply = new_engine(context_size=40).generate("A" * 30, regex="B{50}", max_tokens=99)

    assert (reply.text, reply.finish_reason) == ("B" * 10, "length")


@pytest.mark.parametrize("eos", [2, 0])
def test_any_eos_may_end_a_match_but_none_before_it(new_engine, tiny_model, eos):
    engine = new_engine(tiny_model(eos=[2, 0]))

    reply = engine.generate("A", regex="[0-9]{3,}", logit_bias={eos: 100})

    assert (len(reply.text), reply.stopped_by) == (3, eos)


def test_ids_that_the_tokenizer_lacks_are_never_allowed(new_engine, tiny_model):
    engine = new_engine(tiny_model(vocab_padding=20))

    reply = engine.generate("A", regex="(?s).{5}", logit_bias={450: 100, 1: 100})

    assert len(reply.text) == 5
    assert not {450, 1} & set(reply.tokens)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"regex": "("}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no token"),
        ({"regex": re.compile("a")}, "regex must be a str"),
        ({"json_schema": {"type": "foo"}}, "foo"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": {"const": {1, 2}}}, "not valid JSON"),
        ({"json_schema": [1]}, "must be a dict"),
        ({"regex": "a", "json_schema": {}}, "not both"),
    ],
)
def test_a_bad_grammar_is_refused_before_any_work(engine, keywords, cause):
    with work(engine) as failing, pytest.raises(kvgrove.InvalidRequest, match=cause):
        engine.generate("A", **keywords)

    assert failing.computed == 0


def test_a_dead_end_fails_its_own_job_only(smollm):
    with smollm.stream("Hello", max_tokens=4, ignore_eos=True) as other:
        with pytest.raises(kvgrove.InvalidRequest, match="regex"):
            smollm.generate("Hello", regex="[ab]\x04")  # The vocabulary lacks this byte.

        assert len(other.result().tokens) == 4


@pytest.mark.parametrize("kind", KINDS)
def test_forced_text_gets_no_leading_space_from_any_tokenizer(kind):
    tokenizer = tokenizer_of(kind)
    constraint = Grammars(tokenizer, tokenizer._backend.get_vocab_size(), []).compile(
        regex="the capital <s>"
    )

    forced = constraint.forced()
    for token in forced:
        constraint.advance(token)

    assert tokenizer.show(forced) == "the capital <s>"
    assert constraint.finished
    assert tokenizer.controls.texts.keys().isdisjoint(forced)
