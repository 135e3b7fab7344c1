"""Bad input gets an error that names it, before any work, and the engine works on."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvgrove
from tests.support.tiny import VOCAB_SIZE

pytestmark = pytest.mark.all_backends

CALLS = ["generate", "sample", "stream", "logits", "logprobs"]
PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def engine(tiny_folder):
    with kvgrove.load(tiny_folder, threads=1, context_size=200) as shared:
        yield shared


def assert_refused(engine, call, *arguments, match=None, **keywords):
    before = engine.stats().computed_tokens
    with pytest.raises(kvgrove.InvalidRequest, match=match):
        getattr(engine, call)(*arguments, **keywords)
    engine.logits([0])
    assert engine.stats().computed_tokens == before + 1


@pytest.mark.parametrize(
    "prompt",
    [
        "",
        "lone \ud800 surrogate",
        b"bytes",
        None,
        5,
        {5, 6},
        {"role": "user", "content": "Hi"},
        [{"role": "user", "content": "Hi"}],
        [[]],
        [5, VOCAB_SIZE],
        [5, -1],
        [5, 2**32 + 5],
        [5, 2**64 + 5],
        [5, 6.5],
        [5, math.nan],
        [5, None],
        [5, "text"],
        [True, False],
        [[[5, 6]]],
        np.array([5.5, 6.0]),
        np.array([5, 2**32 + 5]),
        np.array([5, 2**63 + 5], np.uint64),
        np.array(5),
        np.zeros((2, 0), int),
        np.ones((2, 2, 2), int),
    ],
    ids=ascii,
)
def test_a_bad_prompt(engine, prompt):
    for call in CALLS:
        assert_refused(engine, call, prompt)


@pytest.mark.parametrize("prompt", ["\x04", [49152], [-1], [2**32 + 5]], ids=ascii)
def test_a_bad_prompt_for_a_real_tokenizer(smollm, prompt):
    with pytest.raises(kvgrove.InvalidRequest):
        smollm.generate(prompt)


@pytest.mark.parametrize("call", ["generate", "stream", "logits", "logprobs"])
def test_a_bad_item_of_a_batch_is_named_by_its_index(engine, call):
    for bad in ("", [VOCAB_SIZE], None):
        assert_refused(engine, call, [PROMPT] * 13 + [bad, PROMPT], match=r"\b13\b")
    before = engine.stats().computed_tokens
    with pytest.raises(kvgrove.ContextOverflow, match=r"\b13\b"):
        getattr(engine, call)([PROMPT] * 13 + [[5] * 201])
    assert engine.stats().computed_tokens == before


BAD_KEYWORDS = {
    "max_tokens": [-1, 1.5, "3", True],
    "temperature": [-0.1, math.nan, math.inf, "1", 10**400],
    "top_k": [-2, 2.5, "3"],
    "top_p": [-0.1, 1.1, math.nan, "1"],
    "min_p": [-0.1, 1.1, math.nan],
    "repetition_penalty": [0, -1, math.nan, math.inf],
    "presence_penalty": [math.nan, math.inf, "1"],
    "frequency_penalty": [math.nan, -math.inf, [1]],
    "logit_bias": [{999999: 1}, {-1: 1}, {5: math.nan}, {5: "1"}, {"A": 1}, {1.5: 1}, [5]],
    "stop": ["", [""], [5], 5, [None], b"A"],
    "stop_tokens": [[VOCAB_SIZE], [-1], ["A"], [1.5], "AB"],
    "seed": [1.5, "1", [1, 2, 3, 4, 5, 6, 7, 8, 9], [], ["1"]],
    "top_logprobs": [-1, 1.5, "2"],
    "overflow": ["truncate", 1, ["slide"]],
    "keep": [-1, 1.5, 200, 500],
    "ignore_eos": ["no"],
    "use_cache": ["no"],
    "prompt_logprobs": ["no"],
}


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name, values in BAD_KEYWORDS.items() for value in values],
    ids=lambda part: str(part)[:20],
)
def test_a_bad_keyword_value_is_named(engine, name, value):
    keywords = {"overflow": "slide", name: value}
    for call in ("generate", "sample", "stream"):
        assert_refused(engine, call, PROMPT, match=name, **keywords)


def test_an_unknown_keyword_is_named(engine):
    with pytest.raises(kvgrove.InvalidRequest, match="max_new_tokens"):
        engine.generate(PROMPT, max_new_tokens=3)


def test_banning_every_token(engine):
    with pytest.raises(kvgrove.InvalidRequest):
        engine.generate(PROMPT, logit_bias=dict.fromkeys(range(VOCAB_SIZE), -math.inf))


@pytest.mark.parametrize("count", [-1, 1.5, "2", None, 2**20 + 1])
def test_a_bad_number_of_samples(engine, count):
    assert_refused(engine, "sample", PROMPT, n=count, match=r"\bn\b")


def test_sample_takes_one_prompt(engine):
    assert_refused(engine, "sample", [PROMPT, PROMPT])


@pytest.mark.parametrize(("call", "too_many"), [("logits", 4), ("logprobs", 3)])
def test_a_bad_number_of_last_rows(engine, call, too_many):
    for last in (too_many, -1, 1.5, "2", 2**64):
        assert_refused(engine, call, PROMPT, last=last, match="last")


def test_bad_input_to_the_tokenizer(engine):
    for text in (None, 5, b"bytes", ["a"], "\ud800"):
        assert_refused(engine, "tokenize", text)
    for ids in (None, "text", [-1], [VOCAB_SIZE], [2**32 + 5], [1.5], [[5]]):
        assert_refused(engine, "detokenize", ids)
    assert (engine.tokenize(""), engine.detokenize([])) == ([], "")


BAD_LOAD_KEYWORDS = {
    "memory": [0, -1, 100, "lots", "5 parsecs", "-1GB", math.nan, math.inf, True],
    "context_size": [0, -1, 1.5, "100"],
    "chunk_size": [0, -1, 1.5, "100"],
    "threads": [0, -1, 1.5, "2", 10**6],
    "precision": ["fast", 16],
    "speculate": ["no"],
    "rope_scaling": ["linear", 4],
}


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name, values in BAD_LOAD_KEYWORDS.items() for value in values],
)
def test_a_bad_load_keyword_is_named(new_engine, name, value):
    with pytest.raises(kvgrove.InvalidRequest, match=name):
        new_engine(**{name: value})


def test_a_context_longer_than_a_learned_position_table(new_engine, tiny_gpt2_folder):
    with pytest.raises(kvgrove.InvalidRequest, match=r"1,?024"):
        new_engine(tiny_gpt2_folder, context_size=1025)


def test_huge_limits_cost_nothing_until_used(new_engine):
    engine = new_engine(memory="1000TB", chunk_size=10**12)
    reply = engine.generate(PROMPT, max_tokens=10**30, logit_bias={2: 100})
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize("target", ["sse9", "AVX2 ", "neon avx2"])
def test_an_unknown_kernel_target(new_engine, monkeypatch, target):
    monkeypatch.setenv("KVGROVE_ISA", target)
    with pytest.raises(kvgrove.Error, match="KVGROVE_ISA"):
        new_engine()


def test_the_errors_share_a_base():
    names = ["InvalidRequest", "ContextOverflow", "CacheFull", "ModelError", "StateError"]
    assert all(issubclass(getattr(kvgrove, name), kvgrove.Error) for name in names)
    assert issubclass(kvgrove.InvalidRequest, ValueError)


extreme = st.floats() | st.floats(0, 2) | st.sampled_from([5e-324, 1e-45, 3e38, 1e308, -1e308])


@settings(max_examples=300)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "temperature": extreme,
            "top_k": st.integers(0, 2**70),
            "top_p": st.floats(0, 1),
            "min_p": st.floats(0, 1),
            "repetition_penalty": extreme,
            "presence_penalty": extreme,
            "frequency_penalty": extreme,
            "logit_bias": st.dictionaries(st.integers(0, 8), extreme, max_size=3),
            "top_logprobs": st.integers(0, 2**70),
        },
    )
)
def test_extreme_settings_are_refused_or_give_valid_tokens(engine, keywords):
    try:
        reply = engine.generate(PROMPT, max_tokens=4, seed=0, ignore_eos=True, **keywords)
    except kvgrove.InvalidRequest:
        return
    assert [0 <= token < VOCAB_SIZE for token in reply.tokens] == [True] * 4
    assert np.isfinite(reply.logprobs).all()


def test_a_chat_message_that_contains_itself(engine):
    arguments = {}
    arguments["again"] = arguments
    call = {"function": {"name": "f", "arguments": arguments}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    with pytest.raises(kvgrove.InvalidRequest, match="nested too deeply"):
        engine.chat(messages)
