"""Every sampling keyword, against the same rule written plainly in NumPy."""

from collections import Counter

import numpy as np
import pytest

from tests.support.reference import log_softmax
from tests.support.tiny import VOCAB_SIZE, random_ids, write_tiny

pytestmark = pytest.mark.all_backends

PROMPT = random_ids(60)


def adjusted(logits, prompt, written, keywords):
    """The repetition penalty is transformers'; the other two are OpenAI's, on the reply alone."""
    logits = logits.astype(np.float64)
    for token, bias in keywords.get("logit_bias", {}).items():
        logits[token] += bias
    seen, penalty = list({*prompt, *written}), keywords.get("repetition_penalty", 1)
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    for token, count in Counter(written).items():
        logits[token] -= keywords.get("presence_penalty", 0)
        logits[token] -= keywords.get("frequency_penalty", 0) * count
    return logits


def distribution(logits, keywords):
    probs = np.exp(log_softmax(adjusted(logits, PROMPT, [], keywords) / keywords["temperature"]))
    order = np.argsort(-probs, kind="stable")
    probs[order[keywords.get("top_k", len(order)) :]] = 0
    before = np.cumsum(probs[order]) - probs[order]
    probs[order[before >= keywords.get("top_p", 2) * probs.sum()]] = 0
    probs[probs < keywords.get("min_p", 0) * probs.max()] = 0
    return probs / probs.sum()


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.6},
        {"presence_penalty": 1.5},
        {"presence_penalty": -1.5},
        {"frequency_penalty": 0.7},
        {"frequency_penalty": -0.7},
        {"logit_bias": {7: 4.5, 300: 3}},
        {"logit_bias": {7: 6, 8: 6}, "presence_penalty": 0.5, "frequency_penalty": 0.4},
        {"repetition_penalty": 0.7, "presence_penalty": 0.5, "frequency_penalty": 0.4},
    ],
    ids=str,
)
def test_greedy_decoding_takes_the_largest_adjusted_logit(engine, keywords):
    reply = engine.generate(PROMPT, max_tokens=80, ignore_eos=True, **keywords)

    tokens = list(reply.tokens)
    rows = engine.logits(PROMPT + tokens[:-1], last=80)
    assert tokens == [
        adjusted(row, PROMPT, tokens[:index], keywords).argmax() for index, row in enumerate(rows)
    ]
    assert reply.logprobs == pytest.approx(log_softmax(rows)[range(80), tokens], abs=1e-5)
    if keywords:
        assert reply.tokens != engine.generate(PROMPT, max_tokens=80, ignore_eos=True).tokens


@pytest.mark.parametrize(
    "keywords",
    [
        {"temperature": 1},
        {"temperature": 0.4},
        {"temperature": 3},
        {"temperature": 1, "top_k": 5},
        {"temperature": 1, "top_k": 10**12},
        {"temperature": 1, "top_p": 0.3},
        {"temperature": 0.5, "top_p": 0.7},
        {"temperature": 1, "min_p": 0.3},
        {"temperature": 2, "min_p": 0.6},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.7, "min_p": 0.1},
        {"temperature": 0.5, "top_k": 6, "logit_bias": {7: 5, 447: 6}},
        {"temperature": 0.7, "top_k": 10, "repetition_penalty": 0.5},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(engine, keywords):
    draws, logits = 1500, engine.logits(PROMPT)
    expected = distribution(logits, keywords) * draws

    replies = engine.sample(PROMPT, n=draws, max_tokens=1, seed=0, ignore_eos=True, **keywords)

    tokens = [reply.tokens[0] for reply in replies]
    counts = np.bincount(tokens, minlength=VOCAB_SIZE)
    assert not counts[expected == 0].any()
    assert counts[expected >= 15].all()
    # Along the tokens by probability, a wrong temperature or cut adds up instead of averaging out.
    order = np.argsort(-expected)
    assert np.abs(np.cumsum((counts - expected)[order])).max() < 2 * draws**0.5
    logprobs = [reply.logprobs[0] for reply in replies]
    assert logprobs == pytest.approx(log_softmax(logits)[tokens], abs=1e-5)


@pytest.mark.parametrize(
    "keywords",
    [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-6}, {"temperature": 1e-300}],
    ids=str,
)
def test_the_narrowest_settings_are_greedy(engine, keywords, assert_same):
    reply = engine.generate(PROMPT, max_tokens=20, **{"temperature": 1, **keywords})
    assert_same(reply, engine.generate(PROMPT, max_tokens=20))


@pytest.mark.parametrize("keywords", [{"top_k": 0}, {"top_p": 1}, {"min_p": 0}], ids=str)
def test_the_widest_settings_change_nothing(engine, keywords, assert_same):
    seeded = {"max_tokens": 20, "temperature": 1, "seed": 4}
    reply = engine.generate(PROMPT, **seeded, **keywords)
    assert_same(reply, engine.generate(PROMPT, **seeded))


@pytest.fixture(scope="module")
def flat_folder(tmp_path_factory):
    """A model whose logits are all equal."""

    def flatten(weights):
        weights["lm_head.weight"][:] = 0

    return write_tiny(tmp_path_factory.mktemp("flat"), tied=False, edit=flatten)


def test_ties_go_to_the_lowest_id(new_engine, flat_folder):
    engine = new_engine(flat_folder)
    one = {"max_tokens": 1, "ignore_eos": True}

    reply = engine.generate(PROMPT, top_logprobs=3, **one)
    biased = engine.generate(PROMPT, logit_bias={300: 1, 77: 1, 446: 1}, **one)
    drawn = engine.sample(PROMPT, n=60, temperature=1, top_k=3, seed=0, **one)

    assert (reply.tokens[0], list(reply.top_logprobs[0])) == (0, [0, 1, 2])
    assert biased.tokens[0] == 77
    assert {reply.tokens[0] for reply in drawn} == {0, 1, 2}


def test_draws_are_independent_across_prompts_positions_and_samples(new_engine, flat_folder):
    engine = new_engine(flat_folder)
    keywords = {"max_tokens": 40, "temperature": 1, "ignore_eos": True}

    replies = engine.generate([[5], [6], [5, 5], [5, 6], [6, 5]], seed=0, **keywords)
    replies += engine.sample([7], n=5, seed=0, **keywords)
    replies += engine.sample([7], n=5, seed=1, **keywords)

    # On equal logits, two draws from one random number would be one token.
    pairs = [tuple(reply.tokens[at : at + 2]) for reply in replies for at in range(39)]
    assert len(set(pairs)) > len(pairs) - 8


def test_a_seed_draws_the_same_alone_and_anywhere_in_a_batch(new_engine, assert_same):
    keywords = {"max_tokens": 25, "temperature": 1}
    others = [random_ids(5 + index, index + 1) for index in range(3)]
    alone = new_engine().generate(PROMPT, seed=7, **keywords)
    engine = new_engine()

    assert_same(engine.generate([*others, PROMPT], seed=7, **keywords)[3], alone)
    assert_same(engine.generate([PROMPT, *others], seed=7, **keywords)[0], alone)
    assert_same(engine.stream(PROMPT, seed=7, **keywords).result(), alone)
    other, same = engine.generate([PROMPT, PROMPT], seed=[8, 7], **keywords)
    assert_same(same, alone)
    assert other.tokens != alone.tokens


def test_large_and_negative_seeds_are_seeds_of_their_own(engine):
    seeds = [0, 1, -1, 2**32, 2**64, 2**64 + 1, np.int64(5)]
    keywords = {"max_tokens": 10, "temperature": 1, "ignore_eos": True}
    replies = engine.generate([PROMPT] * len(seeds), seed=seeds, **keywords)
    assert len({tuple(reply.tokens) for reply in replies}) == len(seeds)


def test_no_seed_draws_afresh(engine):
    keywords = {"max_tokens": 20, "temperature": 1, "ignore_eos": True}
    replies = [*engine.generate([PROMPT, PROMPT], **keywords), engine.generate(PROMPT, **keywords)]
    assert len({tuple(reply.tokens) for reply in replies}) == 3


def test_samples_differ_from_each_other_and_repeat_on_a_rerun(new_engine, assert_same):
    keywords = {"max_tokens": 15, "temperature": 1, "seed": 0, "ignore_eos": True}
    engine = new_engine()

    replies = engine.sample(PROMPT, n=8, **keywords)

    assert len({tuple(reply.tokens) for reply in replies}) == 8
    for rerun in (engine, new_engine()):
        for again, reply in zip(rerun.sample(PROMPT, n=8, **keywords), replies, strict=True):
            assert_same(again, reply)


@pytest.mark.parametrize("count", [1, 5, VOCAB_SIZE])
def test_top_logprobs_are_the_models_own(engine, count):
    reply = engine.generate(
        PROMPT, max_tokens=6, top_logprobs=count, temperature=2, seed=0, logit_bias={9: 3}
    )

    rows = log_softmax(engine.logits([*PROMPT, *reply.tokens[:-1]], last=len(reply.tokens)))
    for top, row, token, logprob in zip(
        reply.top_logprobs, rows, reply.tokens, reply.logprobs, strict=True
    ):
        assert list(top) == np.argsort(-row, kind="stable")[:count].tolist()
        assert list(top.values()) == pytest.approx(row[list(top)], abs=1e-5)
        assert top.get(token, logprob) == logprob


def test_prompt_logprobs_start_at_the_second_token(new_engine, assert_same):
    reply = new_engine().generate(PROMPT, max_tokens=0, prompt_logprobs=True, top_logprobs=2)

    engine = new_engine()
    rows = log_softmax(engine.logits(PROMPT[:-1], last=59))
    assert reply.prompt_logprobs == pytest.approx(rows[range(59), PROMPT[1:]], abs=1e-5)
    assert_same(np.float32(reply.prompt_logprobs), engine.logprobs(PROMPT))
    assert [list(top) for top in reply.prompt_top_logprobs] == np.argsort(-rows)[:, :2].tolist()


def test_a_bias_of_minus_infinity_bans_a_token(engine):
    best = int(engine.logits(PROMPT).argmax())
    replies = engine.sample(
        PROMPT, n=40, max_tokens=1, temperature=0.2, seed=0, logit_bias={best: -np.inf}
    )
    assert best not in {token for reply in replies for token in reply.tokens}
