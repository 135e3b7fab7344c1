"""What a model's generation_config.json does to its replies."""

import json

import pytest

import kvgrove
from kvgrove import frontend
from tests.support.tiny import random_ids, write_tiny

PROMPT = random_ids(20)


@pytest.fixture
def engine_with(new_engine, tmp_path_factory):
    def load(**settings):
        folder = write_tiny(tmp_path_factory.mktemp("settings"))
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | settings))
        return new_engine(folder)

    return load


@pytest.fixture
def usual(engine):
    return engine.generate(PROMPT, max_tokens=12).tokens


def test_a_suppressed_token_is_never_drawn_unless_the_call_asks(engine, engine_with, usual):
    strict = engine_with(suppress_tokens=[*usual[:3], 10**6])
    bans = dict.fromkeys(usual[:3], float("-inf"))

    reply = strict.generate(PROMPT, max_tokens=12)

    assert reply.tokens == engine.generate(PROMPT, max_tokens=12, logit_bias=bans).tokens != usual
    assert strict.generate(PROMPT, max_tokens=1, logit_bias={usual[0]: 0}).tokens == usual[:1]


def test_bans_at_the_start_end_with_it(engine_with, usual):
    later = next(place for place, token in enumerate(usual) if token != usual[0])

    first = engine_with(begin_suppress_tokens=usual[:1]).generate(PROMPT, max_tokens=12)
    other = engine_with(begin_suppress_tokens=[usual[later]]).generate(PROMPT, max_tokens=12)

    assert first.tokens[0] != usual[0]
    assert other.tokens == usual


def test_min_new_tokens_holds_back_the_end(engine_with):
    reply = engine_with(min_new_tokens=3, sequence_bias=[[[2], 100.0]]).generate(PROMPT)

    assert (len(reply.tokens), reply.stopped_by) == (3, 2)


def test_a_bad_word_is_banned_at_its_last_token_also_across_the_prompts_end(engine_with, usual):
    engine = engine_with(bad_words_ids=[[PROMPT[-1], *usual[:2]]])

    for _ in range(2):  # The second reply is drafted from the first.
        tokens = engine.generate(PROMPT, max_tokens=12).tokens
        assert (tokens[0], tokens[1] == usual[1]) == (usual[0], False)


def test_the_models_stop_strings_end_a_reply(engine_with):
    assert engine_with(stop_strings=["C"]).generate("A", regex="ABCD").text == "AB"


@pytest.mark.parametrize(
    "settings",
    [{"suppress_tokens": ["a"]}, {"bad_words_ids": [[]]}, {"stop_strings": [1]}],
    ids=str,
)
def test_a_ban_that_cannot_be_read_is_refused(engine_with, settings):
    with pytest.raises(kvgrove.ModelError, match=r"generation_config\.json"):
        engine_with(**settings)


def test_the_models_sampling_is_offered_and_not_applied(engine_with, usual):
    engine = engine_with(temperature=0.6, top_p=0.9, top_k=-1, min_p=None)

    assert frontend.model_sampling(engine) == {"temperature": 0.6, "top_p": 0.9}
    assert (
        frontend.model_sampling(engine_with(temperature=0.6, do_sample=False))["temperature"] == 0
    )
    assert engine.generate(PROMPT, max_tokens=12).tokens == usual
