"""Logprobs over windows, and hidden states."""

import numpy as np
import pytest

import kvgrove
from tests.support.checks import assert_same_bits, work
from tests.support.reference import log_softmax
from tests.support.tiny import random_ids


@pytest.fixture(scope="module")
def theirs(tiny_folder):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_folder, dtype=torch.float32)
    return torch.inference_mode()(lambda ids: model(torch.tensor([ids]), output_hidden_states=True))


@pytest.mark.parametrize(("window", "stride"), [(64, 32), (64, None), (40, 39), (7, 1), (50, 20)])
def test_windows_give_the_logprobs_of_the_same_windows_in_transformers(
    new_engine, theirs, window, stride
):
    ids, expected = random_ids(30 if stride == 1 else 171), []
    for start in range(0, len(ids), stride or window // 2):
        piece = ids[start : start + window]
        rows = log_softmax(theirs(piece).logits[0].numpy())
        expected += [rows[n - 1, piece[n]] for n in range(len(expected) + 1 - start, len(piece))]
        if start + window >= len(ids):
            break
    engine = new_engine(context_size=64, precision="portable")
    ours = engine.logprobs(ids, window=window, stride=stride)

    assert (ours.dtype, len(ours)) == (np.float32, len(ids) - 1)
    assert ours == pytest.approx(expected, abs=0.1)
    assert np.exp(-ours.mean()) == pytest.approx(np.exp(-np.mean(expected)), rel=0.005)


@pytest.mark.all_backends
@pytest.mark.parametrize("window", [32, 64])
def test_windows_that_do_not_overlap_skip_no_token(new_engine, assert_same, window):
    ids, roomy = random_ids(129), new_engine()
    ours = new_engine(context_size=64).logprobs(ids, window=window, stride=window)

    pieces = [ids[start : start + window + 1] for start in range(0, 128, window)]
    assert_same(ours, np.concatenate(roomy.logprobs(pieces)))


def test_windows_take_a_batch_and_last(new_engine):
    engine, long, short = new_engine(context_size=64), random_ids(300), random_ids(20)
    with work(engine) as ending:
        last = engine.logprobs(long, window=64, last=10)
    batch = engine.logprobs([long, [5], short], window=64)

    assert ending.computed <= 64
    assert_same_bits(last, batch[0][-10:])
    assert_same_bits(batch[2], engine.logprobs(short))
    assert (len(batch[1]), len(engine.logprobs(long, window=64, last=0))) == (0, 0)


@pytest.mark.parametrize(
    "keywords",
    [{"stride": 8}, {"window": 1}, {"window": 65}, {"window": 8, "stride": 9}, {"window": 8.0}],
)
def test_bad_windows_are_refused(new_engine, keywords):
    with pytest.raises(kvgrove.InvalidRequest, match=list(keywords)[-1]):
        new_engine(context_size=64).logprobs([5, 6], **keywords)


@pytest.mark.parametrize(
    ("call", "advice"),
    [("generate", "overflow='slide'"), ("logprobs", "window="), ("logits", "Shorten it, or")],
)
def test_a_prompt_past_the_context_gets_advice_that_works_for_its_call(new_engine, call, advice):
    with pytest.raises(kvgrove.ContextOverflow) as refusal:
        getattr(new_engine(context_size=64), call)(random_ids(65))

    assert advice in str(refusal.value)
    assert ("slide" in str(refusal.value)) == (call == "generate")


@pytest.mark.all_backends
def test_hidden_states_are_those_of_transformers(engine, theirs):
    ids = random_ids(45)
    expected = np.array([layer[0].numpy() for layer in theirs(ids).hidden_states])
    ours = engine.hidden_states(ids, last=45)

    assert (ours.dtype, ours.shape) == (np.float32, (3, 45, 64))
    assert np.abs(ours - expected).mean() < 0.005 * np.abs(expected).mean()
    assert engine.hidden_states(ids, layers=[-1, 0, 2]) == pytest.approx(
        ours[[2, 0, 2], -1], abs=1e-4
    )


def test_hidden_states_have_equal_bits_cold_warm_and_in_a_batch(new_engine):
    ids, engine = random_ids(70), new_engine(chunk_size=16)
    cold = new_engine().hidden_states(ids, layers=[1, -1], last=5)
    engine.logits([*ids, 5])
    with work(engine) as done:
        warm, _ = engine.hidden_states([ids, [7] * 9], layers=[1, -1], last=5)

    assert_same_bits(warm, cold)
    assert done.computed == 5 + 9


@pytest.mark.parametrize("layers", [[3], [-4], [], 1, "1", [1.0]], ids=repr)
def test_bad_layers_are_refused(engine, layers):
    with pytest.raises(kvgrove.InvalidRequest, match="layers must be"):
        engine.hidden_states([5], layers=layers)
