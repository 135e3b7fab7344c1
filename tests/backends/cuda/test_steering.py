"""Steering, the logit lens and permuted inputs on a card: near the CPU's, and exact."""

import pytest

from tests.backends.test_input_order import PROMPT, shuffle_columns
from tests.calls.test_steering import random_steering
from tests.models.test_adapters import adapt
from tests.support.cards import assert_near
from tests.support.checks import assert_same_bits, work

pytestmark = pytest.mark.triton


def test_steering_and_the_lens(card_engine, new_engine, card_folder):
    on_cpu = new_engine(card_folder, precision="portable")
    steering, lens = random_steering(on_cpu, [0, -1]), {"layers": [0, -1], "last": 4}
    cold, warm = card_engine(steer=steering).logits(PROMPT, **lens), card_engine(steer=steering)
    warm.context(PROMPT[:9])

    with work(warm) as counts:
        assert_same_bits(warm.logits(PROMPT, **lens), cold)

    assert counts.cached == 9
    for ours, theirs in zip(
        cold, on_cpu.variant(steer=steering).logits(PROMPT, **lens), strict=True
    ):
        assert_near(ours, theirs)
    assert_same_bits(warm.logits(PROMPT, layers=[0])[0], cold[0, -1])


def test_a_card_permutes_inputs_but_not_an_adapters(
    card_engine, new_engine, card_folder, tmp_path, monkeypatch
):
    from kvgrove.backends.cuda import weights

    adapt(card_folder, tmp_path / "lora")
    copy = shuffle_columns(card_folder, tmp_path / "copy", monkeypatch, weights)

    ours = card_engine(copy, adapter=tmp_path / "lora").logits(PROMPT, last=18)

    assert_near(ours, new_engine(card_folder, adapter=tmp_path / "lora").logits(PROMPT, last=18))
